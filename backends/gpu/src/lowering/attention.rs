//! The launches of attention, of its KV cache and of its indexer.

use std::collections::BTreeMap;

use tensorweld_codegen::{Bucket, Fused, Step, Work};
use tensorweld_graph::{Graph, NodeId, PAGE_TOKENS, Result};
use tensorweld_ops as ops;

use super::state::{Capacity, page_shape};
use super::{
    context::Lowering,
    launch::{Launch, Operand},
};
use crate::definition::UNITS;
use crate::kernels::attention::cache::{Append, PageShape};
use crate::kernels::attention::indexer::{IndexerShape, ScoreKeys, SelectKeys};
use crate::kernels::attention::{
    AttentionShape, Combine, FlashAttention, FlashTiling, PortableAttention, PortableTiling, SplitKv,
};
use crate::kernels::banks::Banking;
use crate::settings::Settings;

/// The portable kernels aim at this many cubes for a token: four to each multiprocessor of a large GPU.
const ATTENTION_CUBES: usize = 528;
/// Up to this many rows, the indexer's scores get a launch of their own. With more, one cube for each row fills a
/// device.
const MAX_SCORED_ROWS: usize = 64;
/// The most scratch that flash attention takes for the partial results of split-KV.
const MAX_FLASH_SCRATCH: usize = 192 << 20;

/// The shape of an attention anchor, or `None` for any other node.
fn attention_shape(graph: &Graph, id: NodeId, settings: Settings) -> Option<AttentionShape> {
    let attend: ops::Attend = *graph[id].op.anchor()?;
    let page = page_shape(graph.state(id).expect("its type rule demands state"), settings);
    let types = graph.input_types(id);
    let [_, heads, _] = graph[id].ty.shape.padded();
    let [key_width, value_width] = attend.widths(types[0], types[1]);
    let selected = types.get(2).map(|chosen| chosen.width());
    Some(AttentionShape { page, heads, key_width, value_width, selected, settings: attend })
}

/// The shape of a step's attention, if it runs as flash attention. The answer is the same for every bucket.
pub(super) fn flash_shape(graph: &Graph, step: &Step, settings: Settings) -> Option<AttentionShape> {
    let Work::Anchor(id) = step.work else { return None };
    attention_shape(graph, id, settings).filter(|&shape| FlashTiling::new(shape, 1, settings.target).is_some())
}

/// The distinct shapes for which a model uses flash attention.
pub(crate) fn flash_shapes(fused: &Fused, settings: Settings) -> Vec<AttentionShape> {
    let shapes = fused.steps.iter().filter_map(|step| flash_shape(&fused.graph, step, settings));
    BTreeMap::from_iter(shapes.map(|shape| (format!("{shape:?}"), shape))).into_values().collect()
}

/// The kernel that runs an attention in one bucket.
enum AttentionKernel {
    FlashAttention(FlashAttention),
    Portable(PortableAttention),
}

impl AttentionKernel {
    fn split(&self) -> Option<SplitKv> {
        match self {
            Self::FlashAttention(kernel) => Some(kernel.split),
            Self::Portable(kernel) => kernel.split,
        }
    }
}

impl Lowering<'_> {
    /// The shape and the banks of the KV cache that an anchor appends to or reads. Its buffers are bound by
    /// [`Operand::State`] of `graph.state_of(anchor)`.
    pub(super) fn kv_pages(&self, anchor: NodeId) -> (PageShape, Banking) {
        let shape = page_shape(self.graph.state(anchor).expect("its type rule demands state"), self.settings);
        // Kernels count a window's pages through the rings of all slots.
        let ring = shape.ring.unwrap_or(1);
        let Banking { item_bytes, per_bank, banks } = self.banking(anchor);
        (shape, Banking { item_bytes: item_bytes / ring, per_bank: per_bank * ring, banks })
    }

    pub(super) fn append(&mut self, step: &Step, id: NodeId) -> Launch {
        let (shape, pages) = self.kv_pages(id);
        let kernel = Append { shape, pages };
        let cubes = kernel.cubes();
        self.launch(kernel, step, self.operands(step), cubes)
    }

    /// The most scratch that split-KV or the indexer's scores may each ask for. Both lie in one buffer.
    fn max_scratch_bytes(&self) -> usize {
        self.settings.target.buffer_bytes / 2
    }

    /// The pages of the longest sequence. They size scratch, and spare a grid the cubes that could never have work.
    fn context_pages(&self) -> usize {
        Capacity::for_full_context(self.settings).pages
    }

    /// The launches of sparse attention's indexer, which selects each token's `k` best keys.
    pub(super) fn choose_keys(&mut self, step: &Step, id: NodeId, k: usize) -> Result<Vec<Launch>> {
        let (shape, pages) = self.kv_pages(id);
        let indexer = IndexerShape::new(shape, pages, self.graph.input_types(id)[1].width(), k)?;
        let max_rows = self.bucket.tokens;
        // On the usual buffers of 2 GiB, the scores of 64 rows fit in any context below four million tokens.
        let scores_fit = max_rows * self.context_pages() * IndexerShape::PAGE_BYTES <= self.max_scratch_bytes();
        let is_prescored = max_rows <= MAX_SCORED_ROWS && scores_fit;
        let mut launches = Vec::new();
        let mut operands = self.operands(step);
        self.scratch.bytes = self.scratch.bytes.max(max_rows * indexer.list_bytes());
        if is_prescored {
            self.scratch.page_bytes = self.scratch.page_bytes.max(max_rows * IndexerShape::PAGE_BYTES);
            let reads = operands[..step.reads.len()].iter().cloned().chain([Operand::Scratch]).collect();
            let cubes =
                ATTENTION_CUBES.div_ceil(max_rows.min(4)).min((self.context_pages() * PAGE_TOKENS).div_ceil(UNITS));
            launches.push(self.launch(ScoreKeys(indexer), step, reads, cubes));
        }
        operands.push(Operand::Scratch);
        launches.push(self.launch(SelectKeys { indexer, is_prescored }, step, operands, 1));
        Ok(launches)
    }

    fn multiprocessors(&self) -> usize {
        self.settings.target.card.map_or(1, |card| card.multiprocessors)
    }

    /// Chooses flash attention if the device and the shape allow it, and otherwise the portable kernel.
    fn attention_kernel(&self, id: NodeId) -> Result<AttentionKernel> {
        let attention = attention_shape(self.graph, id, self.settings).expect("it is an attention");
        let (_, pages) = self.kv_pages(id);
        let max_rows = self.bucket.tokens;
        if let Some(tiling) = FlashTiling::new(attention, max_rows, self.settings.target) {
            let split = tiling.split(max_rows, self.multiprocessors(), self.max_scratch_bytes().min(MAX_FLASH_SCRATCH));
            return Ok(AttentionKernel::FlashAttention(FlashAttention { tiling, pages, split }));
        }
        let tiling = PortableTiling::new(attention, max_rows, self.settings.target)?;
        let split = tiling.split(max_rows, self.max_scratch_bytes()).filter(|_| max_rows <= Bucket::SMALL_BATCH);
        Ok(AttentionKernel::Portable(PortableAttention { tiling, pages, split }))
    }

    /// How the attention `id` leaves its partial results in scratch, if in this bucket it splits every row.
    ///
    /// Its reader can then combine them itself, through [`Partials`](crate::kernels::attention::Partials) bound to
    /// [`Operand::Scratch`]. For that, the attention's step must be lowered by
    /// [`attend_without_combine`](Self::attend_without_combine), and nothing between the two may use scratch.
    pub(super) fn split_kv(&self, id: NodeId) -> Result<Option<SplitKv>> {
        Ok(self.attention_kernel(id)?.split().filter(|split| split.splits_every_row()))
    }

    /// An attention's first launch. It leaves the rows that it splits in scratch, and stores the results of any others.
    pub(super) fn attend_without_combine(&mut self, step: &Step, id: NodeId) -> Result<Launch> {
        let kernel = self.attention_kernel(id)?;
        let max_rows = self.bucket.tokens;
        let mut operands = self.operands(step);
        if let Some(split) = kernel.split() {
            let bytes = split.scratch_bytes(max_rows, self.context_pages());
            self.scratch.bytes = self.scratch.bytes.max(bytes);
            if split.splits_every_row() {
                operands.truncate(step.reads.len());
            }
            operands.push(Operand::Scratch);
        }
        Ok(match kernel {
            AttentionKernel::FlashAttention(kernel) => {
                let cubes = kernel.cubes(max_rows, self.context_pages(), self.multiprocessors());
                let mut launch = self.launch(kernel, step, operands, cubes);
                launch.grid.rows_per_cube = max_rows as u32;
                launch
            }
            AttentionKernel::Portable(kernel) => {
                let cubes = kernel.tiling.cubes();
                let max_chunks = kernel.split.map_or(1, |split| split.chunks_within(self.context_pages()));
                let mut launch = self.launch(kernel, step, operands, cubes);
                launch.grid.z = ATTENTION_CUBES.div_ceil(cubes * max_rows.min(4)).min(max_chunks) as u32;
                launch
            }
        })
    }

    /// The launches of an attention: its main kernel and, with split-KV, the combine.
    pub(super) fn attend(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let mut launches = vec![self.attend_without_combine(step, id)?];
        if let Some(split) = self.attention_kernel(id)?.split() {
            let combine = Combine(split);
            let cubes = combine.cubes();
            launches.push(self.launch(combine, step, vec![Operand::Scratch, Operand::Value(id)], cubes));
        }
        Ok(launches)
    }
}
