//! Where weights and constants go on the device, planned from headers, and their upload.

pub(crate) mod layout;
mod magnitude;
mod parse;
mod repack;
pub(crate) mod scheme;
mod upload;

use std::collections::HashMap;
use std::ops::Range;

use layout::{Layout, Order, TILE};
use scheme::codebook;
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
const FEWEST_TILES: usize = 8;
/// A launch has at most 65,535 cubes on an axis.
const MAX_TILES: usize = 1 << 15;

/// A range of one of the store's buffers.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    bank: usize,
    bytes: Range<usize>,
}

impl Place {
    pub fn binding(&self, banks: &[BufferId]) -> Binding {
        Binding { buffer: banks[self.bank], bytes: self.bytes.clone() }
    }
}

/// A matrix, or a stack of them, in parts that each fit a buffer. Tiles are counted through the whole stack.
#[derive(Debug, Clone)]
pub(crate) struct Stored {
    pub layout: Layout,
    pub matrices: usize,
    /// In each matrix.
    pub tiles: usize,
    /// The tiles in every part but the last. If there are several, it is a power of two of tiles, or of matrices.
    pub part_tiles: usize,
    parts: Vec<Place>,
    codebook: Option<Place>,
}

impl Stored {
    /// The tiles from this one to the end of its part.
    fn tail(&self, tile: usize) -> Place {
        let mut place = self.parts[tile / self.part_tiles].clone();
        place.bytes.start += tile % self.part_tiles * self.layout.tile_bytes();
        place
    }

    /// What a kernel binds to read from a tile on: the tiles as quads and again as words, and any codebook.
    pub fn places(&self, tile: usize) -> impl Iterator<Item = Place> + use<> {
        [self.tail(tile), self.tail(tile)].into_iter().chain(self.codebook.clone())
    }
}

/// Everything that no kernel writes.
pub(crate) struct Store {
    limit: usize,
    /// The size of each buffer.
    banks: Vec<usize>,
    /// A weight that meets two kinds of arithmetic is stored for each.
    matrices: HashMap<(Weight, Order), Stored>,
    constants: HashMap<NodeId, Place>,
    codebooks: HashMap<Format, Place>,
}

impl Store {
    pub fn new(Fused { graph, steps, .. }: &Fused, settings: Settings) -> tensorweld_graph::Result<Self> {
        let (banks, matrices, constants, codebooks) = Default::default();
        let mut store = Self { limit: settings.target.buffer_bytes, banks, matrices, constants, codebooks };
        let weight = |id: NodeId| graph[id].op.weight().expect("validation found a weight");
        // Products come first, so that a table which is also the head has the layout that they need.
        let mut tables = Vec::new();
        for step in steps {
            let mut packed = Vec::new();
            match &step.work {
                Work::Matmuls(units) => {
                    for product in units.iter().flat_map(|unit| &unit.matmuls) {
                        store.add_matrix(weight(product.weight), weight_order(graph, step, product, settings))?;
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

    pub fn bytes(&self) -> usize {
        self.banks.iter().sum()
    }

    fn place(&mut self, bytes: usize) -> Place {
        let bytes = bytes.max(1).next_multiple_of(Target::ALIGNMENT);
        if self.banks.last().is_none_or(|used| used + bytes > self.limit.min(BANK_BYTES)) {
            self.banks.push(0);
        }
        let bank = self.banks.len() - 1;
        self.banks[bank] += bytes;
        Place { bank, bytes: self.banks[bank] - bytes..self.banks[bank] }
    }

    /// Makes room for a matrix, unless it has some.
    fn add_matrix(&mut self, weight: &Weight, order: Order) -> tensorweld_graph::Result<()> {
        if self.matrices.contains_key(&(weight.clone(), order)) {
            return Ok(());
        }
        let [matrices, outputs, inputs] = weight.shape.padded();
        let layout = Layout { format: weight.format, inputs, order };
        let tiles = outputs.div_ceil(TILE);
        let all = matrices * tiles;
        let fitting = self.limit / layout.tile_bytes();
        let (unit, fitting) = if matrices > 1 { (tiles, fitting) } else { (1, fitting.min(MAX_TILES)) };
        let part_tiles =
            if all <= fitting { all } else { (fitting / unit).checked_ilog2().map_or(1, |power| unit << power) };
        ensure!(
            all <= fitting
                || (part_tiles <= fitting
                    && part_tiles.is_multiple_of(unit)
                    && part_tiles.is_multiple_of(FEWEST_TILES)),
            "{} cannot be cut to fit this device's buffers of {} bytes; use --device cpu",
            weight.tensor,
            self.limit
        );
        let sizes = (0..all).step_by(part_tiles).map(|first| part_tiles.min(all - first));
        let parts = sizes.map(|tiles| self.place(tiles * layout.tile_bytes())).collect();
        let codebook = self.add_codebook(weight.format);
        self.matrices.insert((weight.clone(), order), Stored { layout, matrices, tiles, part_tiles, parts, codebook });
        Ok(())
    }

    fn add_codebook(&mut self, format: Format) -> Option<Place> {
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

    pub fn matrix(&self, weight: &Weight, order: Order) -> &Stored {
        &self.matrices[&(weight.clone(), order)]
    }

    /// A matrix in any order, for looking up its rows.
    pub fn table(&self, weight: &Weight) -> Option<&Stored> {
        let orders = [Order::Portable, Order::Bytes, Order::Halves];
        orders.into_iter().find_map(|order| self.matrices.get(&(weight.clone(), order)))
    }

    pub fn constant(&self, id: NodeId) -> &Place {
        &self.constants[&id]
    }
}
