//! The launches of attention, of its KV cache and of its indexer.

use std::collections::BTreeMap;

use tensorweld_codegen::{Bucket, Fused, Step, Work};
use tensorweld_graph::{Graph, NodeId, PAGE_TOKENS, Result};
use tensorweld_ops as ops;

use super::state::{Room, page_shape};
use super::{Launch, Lowering, Operand};
use crate::Settings;
use crate::definition::UNITS;
use crate::kernels::attention::cache::{Append, PageShape};
use crate::kernels::attention::choose::{Choose, Scores, Search};
use crate::kernels::attention::{Attend, Attention, Combine, Flash, FlashTiling, SplitKv, Tiling};
use crate::kernels::banks::Banking;

/// The portable kernels aim at this many cubes for a token: four to each multiprocessor of a large GPU.
const ATTENTION_CUBES: usize = 528;
/// With more rows than this, a cube for each row's choice of keys fills a device.
const MAX_SCORED_ROWS: usize = 64;
/// The most that flash attention takes for partial results.
const MAX_FLASH_SCRATCH: usize = 192 << 20;

/// The shape of an attention anchor, or `None` for any other node.
fn attention_of(graph: &Graph, id: NodeId, settings: Settings) -> Option<Attention> {
    let attend: ops::Attend = *graph[id].op.anchor()?;
    let page = page_shape(graph.state(id).expect("its type rule demands state"), settings);
    let types = graph.input_types(id);
    let [_, heads, _] = graph[id].ty.shape.padded();
    let [key_width, value_width] = attend.widths(types[0], types[1]);
    let listed = types.get(2).map(|chosen| chosen.width());
    Some(Attention { page, heads, key_width, value_width, listed, settings: attend })
}

/// The shape of a step that is an attention, if it runs on `settings.target.attention`. That holds at every row count.
pub(super) fn flash_shape(graph: &Graph, step: &Step, settings: Settings) -> Option<Attention> {
    let Work::Anchor(id) = step.work else { return None };
    attention_of(graph, id, settings).filter(|&shape| FlashTiling::new(shape, 1, settings.target).is_some())
}

/// The distinct ones in a model.
pub(crate) fn flash_shapes(fused: &Fused, settings: Settings) -> Vec<Attention> {
    let tuned = fused.steps.iter().filter_map(|step| flash_shape(&fused.graph, step, settings));
    BTreeMap::from_iter(tuned.map(|shape| (format!("{shape:?}"), shape))).into_values().collect()
}

/// The kernel that runs an attention in one rung.
enum AttentionKernel {
    Flash(Flash),
    Portable(Attend),
}

impl AttentionKernel {
    fn split(&self) -> Option<SplitKv> {
        match self {
            Self::Flash(kernel) => Some(kernel.split),
            Self::Portable(kernel) => kernel.split,
        }
    }
}

impl Lowering<'_> {
    /// The shape and the banks of the KV cache that an anchor appends to or reads. Its buffers are bound by
    /// [`Operand::State`] of `graph.state_of(anchor)`.
    pub(super) fn pages(&self, anchor: NodeId) -> (PageShape, Banking) {
        let shape = page_shape(self.graph.state(anchor).expect("its type rule demands state"), self.settings);
        // Kernels count a window's pages through the rings of all slots.
        let ring = shape.ring.unwrap_or(1);
        let Banking { item_bytes, per_bank, banks } = self.banking(anchor);
        (shape, Banking { item_bytes: item_bytes / ring, per_bank: per_bank * ring, banks })
    }

    pub(super) fn append(&mut self, step: &Step, id: NodeId) -> Launch {
        let (shape, pages) = self.pages(id);
        let kernel = Append { shape, pages };
        let cubes = kernel.cubes();
        self.launch(kernel, step, self.operands(step), cubes)
    }

    /// The scratch that kernels for a few rows may ask for, of each kind. Both kinds lie in one buffer.
    fn most_scratch(&self) -> usize {
        self.settings.target.buffer_bytes / 2
    }

    /// The pages of the longest sequence. They size scratch, and spare a grid the cubes that could never have work.
    fn context_pages(&self) -> usize {
        Room::of_context(self.settings).pages
    }

    pub(super) fn choose_keys(&mut self, step: &Step, id: NodeId, k: usize) -> Result<Vec<Launch>> {
        let (shape, pages) = self.pages(id);
        let search = Search::new(shape, pages, self.graph.input_types(id)[1].width(), k)?;
        let bound = self.bounds.tokens;
        // On the usual buffers of 2 GiB, the scores of 64 rows fit in any context below four million tokens.
        let scores_fit = bound * self.context_pages() * Search::PAGE_BYTES <= self.most_scratch();
        let is_scored = bound <= MAX_SCORED_ROWS && scores_fit;
        let mut launches = Vec::new();
        let mut operands = self.operands(step);
        self.scratch.bytes = self.scratch.bytes.max(bound * search.list_bytes());
        if is_scored {
            self.scratch.page_bytes = self.scratch.page_bytes.max(bound * Search::PAGE_BYTES);
            let reads = operands[..step.reads.len()].iter().cloned().chain([Operand::Scratch]).collect();
            let cubes =
                ATTENTION_CUBES.div_ceil(bound.min(4)).min((self.context_pages() * PAGE_TOKENS).div_ceil(UNITS));
            launches.push(self.launch(Scores(search), step, reads, cubes));
        }
        operands.push(Operand::Scratch);
        launches.push(self.launch(Choose { search, is_scored }, step, operands, 1));
        Ok(launches)
    }

    fn multiprocessors(&self) -> usize {
        self.settings.target.card.map_or(1, |card| card.multiprocessors)
    }

    fn attention_kernel(&self, id: NodeId) -> Result<AttentionKernel> {
        let attention = attention_of(self.graph, id, self.settings).expect("it is an attention");
        let (_, pages) = self.pages(id);
        let bound = self.bounds.tokens;
        if let Some(tiling) = FlashTiling::new(attention, bound, self.settings.target) {
            let split = tiling.split(bound, self.multiprocessors(), self.most_scratch().min(MAX_FLASH_SCRATCH));
            return Ok(AttentionKernel::Flash(Flash { tiling, pages, split }));
        }
        let tiling = Tiling::new(attention, bound, self.settings.target)?;
        let split = tiling.split(bound, self.most_scratch()).filter(|_| bound <= Bucket::SMALL_BATCH);
        Ok(AttentionKernel::Portable(Attend { tiling, pages, split }))
    }

    /// How the attention `id` leaves its partial results in scratch, if in this rung it does so for every row.
    ///
    /// Its reader can then combine them itself, through [`Partials`](crate::kernels::attention::Partials) bound to
    /// [`Operand::Scratch`], if the attention's step is lowered by [`attend_uncombined`](Self::attend_uncombined) and
    /// nothing between the two uses scratch.
    pub(super) fn split_kv(&self, id: NodeId) -> Result<Option<SplitKv>> {
        Ok(self.attention_kernel(id)?.split().filter(|split| split.takes_all_rows()))
    }

    /// An attention's first launch. It leaves the rows that it splits in scratch, and stores the results of any others.
    pub(super) fn attend_uncombined(&mut self, step: &Step, id: NodeId) -> Result<Launch> {
        let kernel = self.attention_kernel(id)?;
        let bound = self.bounds.tokens;
        let mut operands = self.operands(step);
        if let Some(split) = kernel.split() {
            let bytes = split.scratch_bytes(bound, self.context_pages());
            self.scratch.bytes = self.scratch.bytes.max(bytes);
            if split.takes_all_rows() {
                operands.truncate(step.reads.len());
            }
            operands.push(Operand::Scratch);
        }
        Ok(match kernel {
            AttentionKernel::Flash(kernel) => {
                let cubes = kernel.cubes(bound, self.context_pages(), self.multiprocessors());
                let mut launch = self.launch(kernel, step, operands, cubes);
                launch.grid.rows_per_cube = bound as u32;
                launch
            }
            AttentionKernel::Portable(kernel) => {
                let cubes = kernel.tiling.cubes();
                let max_chunks = kernel.split.map_or(1, |split| split.chunks_within(self.context_pages()));
                let mut launch = self.launch(kernel, step, operands, cubes);
                launch.grid.fixed[1] = ATTENTION_CUBES.div_ceil(cubes * bound.min(4)).min(max_chunks) as u32;
                launch
            }
        })
    }

    pub(super) fn attend(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let mut launches = vec![self.attend_uncombined(step, id)?];
        if let Some(split) = self.attention_kernel(id)?.split() {
            let combine = Combine(split);
            let cubes = combine.cubes();
            launches.push(self.launch(combine, step, vec![Operand::Scratch, Operand::Value(id)], cubes));
        }
        Ok(launches)
    }
}
