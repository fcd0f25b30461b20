//! Plans where weights and constants go on the device, from the file's headers alone. [`upload`] then fills those
//! places.

mod fields;
pub(crate) mod layout;
mod magnitude;
mod repack;
pub(crate) mod scheme;
mod upload;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use layout::{Layout, Order, TILE};
use scheme::codebook;
use tensorweld_codegen::offload::{OffloadedStep, TileProgram};
use tensorweld_codegen::{Fused, Work};
use tensorweld_driver::{Binding, BufferId, Target};
use tensorweld_formats::Format;
use tensorweld_graph::{DType, NodeId, Rows, Weight, ensure};
use tensorweld_ops::Embed;

use crate::Settings;
use crate::lowering::operands::weight_order;

/// Weights share buffers up to this size. Drivers round each allocation up, some to 2 MiB.
const BANK_BYTES: usize = 1 << 30;
/// A part of a matrix has a multiple of this many tiles, which keeps every binding aligned.
const PART_TILE_MULTIPLE: usize = 8;
/// A launch has at most 65,535 cubes on an axis.
const MAX_TILES: usize = 1 << 15;

/// A range of one of the store's buffers.
#[derive(Debug, Clone)]
pub(crate) struct BufferRange {
    bank: usize,
    bytes: Range<usize>,
}

impl BufferRange {
    pub fn binding(&self, banks: &[BufferId]) -> Binding {
        Binding { buffer: banks[self.bank], bytes: self.bytes.clone() }
    }
}

/// A matrix, or a stack of them, on the device. It is cut into parts that each fit a buffer. Tiles are counted through
/// the whole stack.
#[derive(Debug, Clone)]
pub(crate) struct StoredMatrix {
    pub layout: Layout,
    pub matrices: usize,
    /// The number of tiles in each matrix.
    pub tiles: usize,
    /// The tiles in every part but the last. If there are several, it is a power of two of tiles, or of matrices.
    pub part_tiles: usize,
    parts: Vec<BufferRange>,
    codebook: Option<BufferRange>,
}

impl StoredMatrix {
    /// The tiles from this one to the end of its part.
    fn tiles_from(&self, tile: usize) -> BufferRange {
        let mut place = self.parts[tile / self.part_tiles].clone();
        place.bytes.start += tile % self.part_tiles * self.layout.tile_bytes();
        place
    }

    /// The bindings with which a kernel reads from a tile on: the tiles as quads of words, the same as single words,
    /// and the codebook if there is one.
    pub fn places(&self, tile: usize) -> impl Iterator<Item = BufferRange> + use<> {
        [self.tiles_from(tile), self.tiles_from(tile)].into_iter().chain(self.codebook.clone())
    }
}

/// The device memory that no kernel writes: weights, constants and codebooks.
pub(crate) struct WeightStore {
    max_buffer_bytes: usize,
    /// The size of each buffer, in bytes.
    banks: Vec<usize>,
    /// Each weight in each order that it is needed in. A weight that two kinds of kernel read is stored twice.
    matrices: HashMap<(Weight, Order), StoredMatrix>,
    /// The matrices of LoRA adapters, which are stored as the graph has them.
    factors: HashMap<Weight, BufferRange>,
    constants: HashMap<NodeId, BufferRange>,
    codebooks: HashMap<Format, BufferRange>,
    /// The tables of the programs that multiply offloaded experts, by the programs' names.
    program_tables: HashMap<String, (Arc<TileProgram>, BufferRange)>,
}

impl WeightStore {
    pub fn new(Fused { graph, steps, .. }: &Fused, settings: Settings) -> tensorweld_graph::Result<Self> {
        let mut store = Self {
            max_buffer_bytes: settings.target.buffer_bytes,
            banks: Vec::new(),
            matrices: HashMap::new(),
            factors: HashMap::new(),
            constants: HashMap::new(),
            codebooks: HashMap::new(),
            program_tables: HashMap::new(),
        };
        let weight = |id: NodeId| graph[id].op.weight().expect("validation found a weight");
        // Matmuls come first, so that an embedding table which is also the LM head has the layout that they need.
        let mut tables = Vec::new();
        for step in steps {
            let mut packed = Vec::new();
            match &step.work {
                Work::Matmuls(groups) if !step.is_offloaded() => {
                    for matmul in groups.iter().flat_map(|group| &group.matmuls) {
                        store.add_matrix(weight(matmul.weight), weight_order(graph, step, matmul, settings))?;
                    }
                }
                Work::LoraUpdates => {
                    for (_, operands) in step.lora_updates(graph) {
                        operands[1..3].iter().try_for_each(|&factor| store.add_factor(weight(factor)))?;
                    }
                }
                Work::Anchor(id) if graph[*id].op.anchor::<Embed>().is_some() => packed.push(step.reads[1]),
                _ => {}
            }
            let is_constant = |id: &&NodeId| graph[**id].ty.rows == Rows::Shared && graph[**id].ty.dtype == DType::F32;
            for &id in step.reads.iter().filter(is_constant).filter(|id| !packed.contains(id)) {
                store.add_constant(id, graph[id].ty.width());
            }
            tables.append(&mut packed);
        }
        for table in tables.into_iter().map(weight) {
            if store.table(table).is_none() {
                store.add_matrix(table, Order::Portable)?;
            }
        }
        Ok(store)
    }

    /// Makes room for what offloaded steps need on the device besides their weights.
    pub fn add_offloaded(&mut self, steps: &[OffloadedStep]) {
        for program in steps.iter().flat_map(|step| &step.stacks).map(|stack| &stack.program) {
            if !self.program_tables.contains_key(&program.name) {
                let place = self.place(4 * program.tables.len());
                self.program_tables.insert(program.name.clone(), (program.clone(), place));
            }
        }
    }

    pub fn program_tables(&self, program: &TileProgram) -> &BufferRange {
        &self.program_tables[&program.name].1
    }

    pub fn bytes(&self) -> usize {
        self.banks.iter().sum()
    }

    /// Reserves bytes in the last buffer, or in a new one if they do not fit.
    fn place(&mut self, bytes: usize) -> BufferRange {
        let bytes = bytes.max(1).next_multiple_of(Target::ALIGNMENT);
        if self.banks.last().is_none_or(|used| used + bytes > self.max_buffer_bytes.min(BANK_BYTES)) {
            self.banks.push(0);
        }
        let bank = self.banks.len() - 1;
        self.banks[bank] += bytes;
        BufferRange { bank, bytes: self.banks[bank] - bytes..self.banks[bank] }
    }

    /// Makes room for a matrix, unless it has some.
    fn add_matrix(&mut self, weight: &Weight, order: Order) -> tensorweld_graph::Result<()> {
        if self.matrices.contains_key(&(weight.clone(), order)) {
            return Ok(());
        }
        let [matrices, outputs, inputs] = weight.shape.padded();
        let layout = Layout { format: weight.format, inputs, order };
        let tiles = outputs.div_ceil(TILE);
        let total_tiles = matrices * tiles;
        let fitting = self.max_buffer_bytes / layout.tile_bytes();
        let (granule, fitting) = if matrices > 1 { (tiles, fitting) } else { (1, fitting.min(MAX_TILES)) };
        let part_tiles = if total_tiles <= fitting {
            total_tiles
        } else {
            (fitting / granule).checked_ilog2().map_or(1, |power| granule << power)
        };
        ensure!(
            total_tiles <= fitting
                || (part_tiles <= fitting
                    && part_tiles.is_multiple_of(granule)
                    && part_tiles.is_multiple_of(PART_TILE_MULTIPLE)),
            "{} cannot be cut to fit this device's buffers of {} bytes; use --device cpu",
            weight.tensor,
            self.max_buffer_bytes
        );
        let sizes = (0..total_tiles).step_by(part_tiles).map(|first| part_tiles.min(total_tiles - first));
        let parts = sizes.map(|tiles| self.place(tiles * layout.tile_bytes())).collect();
        let codebook = self.add_codebook(weight.format);
        self.matrices
            .insert((weight.clone(), order), StoredMatrix { layout, matrices, tiles, part_tiles, parts, codebook });
        Ok(())
    }

    /// Makes room for the `A` or the `B` of a LoRA update, unless it has some.
    fn add_factor(&mut self, weight: &Weight) -> tensorweld_graph::Result<()> {
        let Weight { tensor, format, .. } = weight;
        ensure!(format.is_float(), "{tensor} must be floats, not {format}");
        let limit = self.max_buffer_bytes;
        ensure!(
            weight.byte_len() <= limit,
            "{tensor} exceeds this device's buffers of {limit} bytes; load fewer adapters"
        );
        if !self.factors.contains_key(weight) {
            let place = self.place(weight.byte_len());
            self.factors.insert(weight.clone(), place);
        }
        Ok(())
    }

    fn add_codebook(&mut self, format: Format) -> Option<BufferRange> {
        if !self.codebooks.contains_key(&format) {
            let bytes = Some(codebook(format).len()).filter(|&bytes| bytes > 0)?;
            let place = self.place(bytes);
            self.codebooks.insert(format, place);
        }
        self.codebooks.get(&format).cloned()
    }

    /// Makes room for a shared value's floats.
    fn add_constant(&mut self, id: NodeId, width: usize) {
        if !self.constants.contains_key(&id) {
            let place = self.place(4 * width);
            self.constants.insert(id, place);
        }
    }

    pub fn matrix(&self, weight: &Weight, order: Order) -> &StoredMatrix {
        &self.matrices[&(weight.clone(), order)]
    }

    /// An embedding table, in whichever order it was stored.
    pub fn table(&self, weight: &Weight) -> Option<&StoredMatrix> {
        let orders = [Order::Portable, Order::Int8, Order::F16];
        orders.into_iter().find_map(|order| self.matrices.get(&(weight.clone(), order)))
    }

    pub fn factor(&self, weight: &Weight) -> &BufferRange {
        &self.factors[weight]
    }

    pub fn constant(&self, id: NodeId) -> &BufferRange {
        &self.constants[&id]
    }
}
