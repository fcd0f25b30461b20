//! The launches of attention, of its KV cache and of its indexer.

use tensorweld_codegen::{Bounds, Step};
use tensorweld_graph::{NodeId, PAGE_TOKENS, Result};
use tensorweld_ops as ops;

use super::state::{Room, page_shape};
use super::{Launch, Lowering, Operand};
use crate::definition::UNITS;
use crate::kernels::attention::cache::{Append, PageShape};
use crate::kernels::attention::choose::{Choose, Scores, Search};
use crate::kernels::attention::{Attend, Attention, Combine, SplitKv, Tiling};
use crate::kernels::banks::Banking;

/// Split attention aims at this many cubes for a token: four to each multiprocessor of a large GPU.
const ATTENTION_CUBES: usize = 528;

impl Lowering<'_> {
    /// The shape and the banks of the KV cache that an anchor appends to or reads. Its buffers are bound by
    /// [`Operand::State`] of `graph.state_of(anchor)`.
    pub(super) fn pages(&self, anchor: NodeId) -> (PageShape, Banking) {
        let state = self.graph.state(anchor).expect("its type rule demands state");
        // Kernels count a window's pages through the rings of all slots.
        let ring = state.extent().ring_pages().unwrap_or(1);
        let Banking { item_bytes, per_bank, banks } = self.banking(anchor);
        (page_shape(state, self.settings), Banking { item_bytes: item_bytes / ring, per_bank: per_bank * ring, banks })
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

    pub(super) fn choose_keys(&mut self, step: &Step, id: NodeId, k: usize) -> Result<Vec<Launch>> {
        let (shape, pages) = self.pages(id);
        let search = Search::new(shape, pages, self.graph.input_types(id)[1].width(), k)?;
        let (bound, longest, mut launches) = (self.bounds.tokens, Room::of_context(self.settings).pages, Vec::new());
        let is_scored = bound <= Bounds::FEW && bound * longest * Search::PAGE_BYTES <= self.most_scratch();
        let mut operands = self.operands(step);
        self.scratch.bytes = self.scratch.bytes.max(bound * search.list_bytes());
        if is_scored {
            self.scratch.page_bytes = self.scratch.page_bytes.max(bound * Search::PAGE_BYTES);
            let reads = operands[..step.reads.len()].iter().cloned().chain([Operand::Scratch]).collect();
            let cubes = (longest * PAGE_TOKENS).div_ceil(UNITS).min(ATTENTION_CUBES.div_ceil(bound.min(4)));
            launches.push(self.launch(Scores(search), step, reads, cubes));
        }
        operands.push(Operand::Scratch);
        launches.push(self.launch(Choose { search, is_scored }, step, operands, 1));
        Ok(launches)
    }

    fn attention(&self, id: NodeId) -> Attention {
        let settings: ops::Attend = *self.graph[id].op.anchor().expect("it is an attention");
        let types = self.graph.input_types(id);
        let [_, heads, _] = self.graph[id].ty.shape.padded();
        let [key_width, value_width] = settings.widths(types[0], types[1]);
        let listed = types.get(2).map(|chosen| chosen.width());
        Attention { page: self.pages(id).0, heads, key_width, value_width, listed, settings }
    }

    fn longest(&self, attention: Attention) -> usize {
        Room::of_context(self.settings).pages.div_ceil(attention.page.extent.block()).min(attention.most_pages())
    }

    /// How the attention `id` leaves its partial results in scratch, if in this rung it does so for every row.
    ///
    /// Its reader can then combine them itself, through [`Partials`](crate::kernels::attention::Partials) bound to
    /// [`Operand::Scratch`], if the attention's step is lowered by [`attend_uncombined`](Self::attend_uncombined) and
    /// nothing between the two uses scratch.
    pub(super) fn split_kv(&self, id: NodeId) -> Result<Option<SplitKv>> {
        let attention = self.attention(id);
        let bound = self.bounds.tokens;
        let tiling = Tiling::new(attention, bound, self.settings.target)?;
        let fits = self.longest(attention) * bound * tiling.partial_bytes() <= self.most_scratch();
        Ok((bound <= Bounds::FEW && fits).then(|| SplitKv::new(tiling)))
    }

    /// The launch that fills scratch, for an attention that [`split_kv`](Self::split_kv) describes.
    pub(super) fn attend_uncombined(&mut self, step: &Step, id: NodeId) -> Result<Launch> {
        let attention = self.attention(id);
        let bound = self.bounds.tokens;
        let tiling = Tiling::new(attention, bound, self.settings.target)?;
        let longest = self.longest(attention);
        let page_bytes = bound * tiling.partial_bytes();
        let (fixed, growing) = match attention.page.extent.block() {
            _ if attention.is_bounded() => (longest * page_bytes, 0),
            1 => (0, page_bytes),
            block => (page_bytes, page_bytes.div_ceil(block)),
        };
        self.scratch.bytes = self.scratch.bytes.max(fixed);
        self.scratch.page_bytes = self.scratch.page_bytes.max(growing);
        let mut operands = self.operands(step);
        operands.truncate(step.reads.len());
        operands.push(Operand::Scratch);
        let kernel = Attend { tiling, pages: self.pages(id).1, split: true };
        let mut launch = self.launch(kernel, step, operands, tiling.cubes());
        launch.grid.fixed[1] = ATTENTION_CUBES.div_ceil(tiling.cubes() * bound.min(4)).min(longest) as u32;
        Ok(launch)
    }

    pub(super) fn attend(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let Some(split) = self.split_kv(id)? else {
            let tiling = Tiling::new(self.attention(id), self.bounds.tokens, self.settings.target)?;
            let kernel = Attend { tiling, pages: self.pages(id).1, split: false };
            return Ok(vec![self.launch(kernel, step, self.operands(step), tiling.cubes())]);
        };
        let first = self.attend_uncombined(step, id)?;
        let combine = Combine(split);
        let cubes = combine.cubes();
        Ok(vec![first, self.launch(combine, step, vec![Operand::Scratch, Operand::Value(id)], cubes)])
    }
}
