//! The launches of every anchor but the product.

use tensorweld_codegen::{Bounds, Step};
use tensorweld_graph::{Error, GpuKernel, NodeId, Op, PAGE_TOKENS, Result, ensure};
use tensorweld_ops as ops;

use super::state::{Room, page_shape};
use super::{Launch, Lowering, Operand};
use crate::custom::Custom;
use crate::definition::UNITS;
use crate::kernels::attention::cache::{Append, PageShape};
use crate::kernels::attention::choose::{Choose, Scores, Search};
use crate::kernels::attention::{Attend, Attention, Combine, Tiling};
use crate::kernels::banks::Banking;
use crate::kernels::blocks::Blocks;
use crate::kernels::conv::Conv;
use crate::kernels::fetch::{Choice, CopyRows, Embed, LookUp};
use crate::kernels::routing::TopK;
use crate::kernels::scan::Scan;

/// Split attention aims at this many cubes for a token: four to each multiprocessor of a large GPU.
const ATTENTION_CUBES: usize = 528;
/// A step of many rows has a cube of the scan for each this many, and its segments share those out.
const SCAN_ROWS: u32 = 32;

fn row_choice(op: &Op) -> Option<Choice> {
    let run = op.anchor().map(|ops::SelectRows| 1).or(op.anchor().map(|&ops::JoinRows { run }| run));
    run.map(Choice::Requested).or(op.anchor().map(|&ops::Earlier { lag }| Choice::Earlier(lag)))
}

impl Lowering<'_> {
    pub(super) fn anchor(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let (op, types, operands) = (&self.graph[id].op, self.graph.input_types(id), self.operands(step));
        let axes = |operand: usize| types[operand].shape.padded();
        let launch = if op.anchor::<ops::Embed>().is_some() {
            return Ok(self.embed(step));
        } else if op.anchor::<ops::LookUp>().is_some() {
            let [_, ids, width] = axes(1);
            self.launch(LookUp { ids, width, axis: step.rows }, step, operands, 1)
        } else if let Some(&settings) = op.anchor() {
            return self.attend(step, id, settings);
        } else if let Some(&ops::ChooseKeys { k, .. }) = op.anchor() {
            let (shape, pages) = self.pages(id);
            return Ok(self.choose_keys(step, Search::new(shape, pages, types[1].width(), k)?));
        } else if let Some(&ops::TopK { k }) = op.anchor() {
            self.launch(TopK { width: types[0].width(), k, axis: step.rows }, step, operands, 1)
        } else if let Some(choice) = row_choice(op) {
            let kernel = CopyRows { width: types[0].width(), choice };
            self.launch(kernel, step, operands, kernel.cubes())
        } else if op.anchor::<ops::Append>().is_some() {
            let (shape, pages) = self.pages(id);
            let kernel = Append { shape, pages };
            let cubes = kernel.cubes();
            self.launch(kernel, step, operands, cubes)
        } else if let Some(&ops::CausalConv { spacing }) = op.anchor() {
            let [_, taps, channels] = axes(1);
            let kernel = Conv { channels, taps, spacing, history: self.banking(id) };
            let cubes = kernel.cubes();
            self.launch(kernel, step, operands, cubes)
        } else if op.anchor::<ops::Pool>().is_some() {
            let [block, parts, width] = axes(2);
            let kernel = Blocks { block, parts, width, recent: self.banking(id) };
            self.launch(kernel, step, operands, kernel.cubes())
        } else if let Some(scan) = op.anchor::<ops::Scan>() {
            let is_long = self.bounds.tokens > Bounds::FEW;
            let kernel = Scan::new(scan.shape(&types), self.banking(id), is_long);
            let cubes = kernel.cubes();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.rows_per_cube = if is_long { SCAN_ROWS } else { 1 };
            launch
        } else {
            let kernel = self.custom(step, id)?;
            let cubes = kernel.kernel.cubes();
            self.launch(kernel, step, operands, cubes)
        };
        Ok(vec![launch])
    }

    fn custom(&self, step: &Step, id: NodeId) -> Result<Custom> {
        let (Op::Anchor(anchor), inputs) = (&self.graph[id].op, self.graph.input_types(id)) else {
            unreachable!("it is an anchor's step")
        };
        let (op, name) = (anchor.name(), &step.name);
        let kernel = anchor.gpu_kernel(&inputs).and_then(GpuKernel::into_inner);
        let kernel = *kernel.ok_or_else(|| Error(format!("op {op} of {name} has no GPU kernel; use --device cpu")))?;
        let is_plain = inputs.iter().enumerate().all(|(at, ty)| !ty.is_state() && !anchor.reads_packed(at));
        ensure!(is_plain, "op {op} of {name} has state or a packed weight, so it cannot bring a GPU kernel");
        Ok(Custom { op, kernel, inputs, axis: step.rows })
    }

    fn banking(&self, anchor: NodeId) -> Banking {
        self.state.0[&self.graph.state_of(anchor).expect("its type rule demands state")].banking
    }

    fn pages(&self, anchor: NodeId) -> (PageShape, Banking) {
        let state = self.graph.state(anchor).expect("its type rule demands state");
        // Kernels count a window's pages through the rings of all slots.
        let (ring, Banking { item_bytes, per_bank, banks }) =
            (state.extent().ring_pages().unwrap_or(1), self.banking(anchor));
        (page_shape(state, self.settings), Banking { item_bytes: item_bytes / ring, per_bank: per_bank * ring, banks })
    }

    /// A launch for each part of the table.
    fn embed(&mut self, step: &Step) -> Vec<Launch> {
        let stored = self.store.matrix(self.graph[step.reads[1]].op.weight().expect("validation found a weight"));
        let part = |first: usize| {
            let tiles = first..stored.tiles.min(first + stored.part_tiles);
            let count = self.graph[step.reads[0]].ty.width();
            let kernel = Embed { layout: stored.layout, tiles, ids: count, axis: step.rows };
            let ([ids, result], cubes) = ([step.reads[0], step.writes[0]].map(Operand::Value), kernel.cubes());
            let operands = [ids].into_iter().chain(stored.places(first).map(Operand::Stored)).chain([result]).collect();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.fixed[1] = count as u32;
            launch
        };
        (0..stored.tiles).step_by(stored.part_tiles).map(part).collect()
    }

    /// The scratch that kernels for a few rows may ask for, of each kind. Both kinds lie in one buffer.
    fn most_scratch(&self) -> usize {
        self.settings.target.buffer_bytes / 2
    }

    fn choose_keys(&mut self, step: &Step, search: Search) -> Vec<Launch> {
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
        launches
    }

    fn attend(&mut self, step: &Step, id: NodeId, settings: ops::Attend) -> Result<Vec<Launch>> {
        let ((page, pages), [_, heads, _]) = (self.pages(id), self.graph[id].ty.shape.padded());
        let (target, bound) = (self.settings.target, self.bounds.tokens);
        let types = self.graph.input_types(id);
        let ([key_width, value_width], listed) =
            (settings.widths(types[0], types[1]), types.get(2).map(|chosen| chosen.width()));
        let attention = Attention { page, heads, key_width, value_width, listed, settings };
        let tiling = Tiling::new(attention, bound, target)?;
        let longest = Room::of_context(self.settings).pages.div_ceil(page.extent.block()).min(attention.most_pages());
        let page_bytes = bound * tiling.partial_bytes();
        let split = bound <= Bounds::FEW && longest * page_bytes <= self.most_scratch();
        let (kernel, mut operands) = (Attend { tiling, pages, split }, self.operands(step));
        if !split {
            return Ok(vec![self.launch(kernel, step, operands, tiling.cubes())]);
        }
        let (fixed, growing) = match page.extent.block() {
            _ if attention.is_bounded() => (longest * page_bytes, 0),
            1 => (0, page_bytes),
            block => (page_bytes, page_bytes.div_ceil(block)),
        };
        self.scratch.bytes = self.scratch.bytes.max(fixed);
        self.scratch.page_bytes = self.scratch.page_bytes.max(growing);
        let result = operands.pop().expect("it has a result");
        operands.push(Operand::Scratch);
        let mut first = self.launch(kernel, step, operands, tiling.cubes());
        first.grid.fixed[1] = ATTENTION_CUBES.div_ceil(tiling.cubes() * bound.min(4)).min(longest) as u32;
        let combine = Combine::new(tiling);
        let cubes = combine.cubes();
        Ok(vec![first, self.launch(combine, step, vec![Operand::Scratch, result], cubes)])
    }
}
