//! A model with its kernels chosen and its memory planned.

use std::collections::BTreeSet;

use tensorweld_codegen::{ArenaLayout, Bucket, ComputeType, Fused, KvCacheType, Memory, Plan, ProgressFn, Result};
use tensorweld_driver::{Driver, RowWork, Source, Target};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{DType, NodeId, Rows, Workload, ensure};

use crate::Gpu;
use crate::kernels::matmul::activations::row_words;
use crate::kernels::matmul::pipeline::Arithmetic;
use crate::kernels::matmul::pipeline::packed::{CORE_ROWS, Packed};
use crate::kernels::sample::Sampler;
use crate::lowering::operands::{choose_operands, each_arithmetic, multiplier};
use crate::lowering::state::{Room, StateLayout};
use crate::lowering::{Catalogue, Launches, Lowering, MAX_CUBES, Merges, Scratch};
use crate::weights::Store;

/// A step gives at most this much output. Every token's logits would otherwise outweigh all other activations.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The most tokens in a step that is replayed as a graph. In a larger one the host runs ahead of the device anyway.
pub(crate) const MAX_REPLAYED_TOKENS: usize = 64;
/// A GEMM's patches suit one size of step, so its plans lie closer together: for many sequences, and for short prompts.
const MIDDLE_RUNGS: [Bucket; 2] = [
    Bucket { tokens: MAX_REPLAYED_TOKENS, outputs: MAX_REPLAYED_TOKENS },
    Bucket { tokens: 512, outputs: MAX_REPLAYED_TOKENS },
];

/// What a GPU may round the operands of its matrix products and its attention to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Nothing but what the graph quantises. Every kernel is a portable one.
    Single,
    /// Half precision, wherever tensor cores can use that.
    Half,
    /// The same, but activations in front of FP8 weights are rounded to FP8 too.
    Fp8,
}

/// How to run on a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// What the device can do.
    pub target: Target,
    /// The most tokens in a step.
    pub batch: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The element type of paged state.
    pub cache: KvCacheType,
    /// What operands may be rounded to.
    pub precision: Precision,
}

/// Where values lie, and what is launched, for steps up to one size.
pub(crate) struct Rung {
    pub plan: Plan,
    pub launches: Launches,
}

/// A model with its kernels chosen and its memory planned, from headers alone.
pub struct Compiled {
    pub(crate) fused: Fused,
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) state: StateLayout,
    pub(crate) catalogue: Catalogue,
    /// Smallest first.
    pub(crate) rungs: Vec<Rung>,
    /// The logits and the kernels that sample from them, if these steps give any: the trunk's and a draft block's.
    pub(crate) sampling: Option<(Vec<NodeId>, [usize; 2])>,
}

impl Compiled {
    /// Reads no weight. An op with no GPU kernel is an error.
    pub fn new(mut fused: Fused, mut settings: Settings) -> Result<Self> {
        if settings.precision == Precision::Single {
            settings.target = Target { gemm: None, attention: None, ..settings.target };
        }
        choose_operands(&mut fused, settings);
        let store = Store::new(&fused, settings)?;
        let state = StateLayout::new(&fused, settings, Room::of_context(settings))?;
        let (catalogue, rungs, sampling) = Default::default();
        let mut compiled = Self { fused, settings, store, state, catalogue, rungs, sampling };
        compiled.lower()?;
        Ok(compiled)
    }

    /// Makes the rungs for the present settings and state.
    pub(crate) fn lower(&mut self) -> Result<()> {
        let limit = self.limit()?;
        let mut ladder = self.fused.buckets(limit.tokens);
        if self.settings.target.gemm.is_some() && self.fused.joined_run().is_none() {
            let between = MIDDLE_RUNGS.into_iter().filter(|bounds| bounds.tokens < limit.tokens);
            ladder.splice(2..2, between);
        }
        ladder.iter_mut().for_each(|bounds| bounds.outputs = bounds.outputs.min(limit.outputs));
        ladder.dedup();
        if !self.settings.target.has_one_row_kernels && ladder.len() > 1 {
            ladder.remove(0);
        }

        let Self { fused, settings, store, state, catalogue, .. } = self;
        let rung = |bounds: Bucket| {
            let launches = Lowering::new(*settings, bounds, &fused.graph, store, state, catalogue).lower(fused)?;
            let Merges { fused, aliases, .. } = &launches.merges;
            Ok(Rung { plan: Plan::with_aliases(fused, bounds, arena_layout(settings.target), aliases), launches })
        };
        self.rungs = ladder.into_iter().map(rung).collect::<Result<_>>()?;

        // An entry point's first output is its logits.
        let outputs = || fused.graph.outputs().iter().map(|&(_, id)| id);
        let first_outputs =
            fused.graph.entries().filter_map(|(entry, _)| outputs().find(|&id| fused.graph[id].entry == entry));
        let is_logits =
            |&id: &NodeId| fused.graph[id].ty.rows == Rows::Outputs && self.rungs[0].plan.place(id).is_some();
        let logits: Vec<NodeId> =
            first_outputs.filter(|_| fused.joined_run().is_none()).take_while(is_logits).collect();
        let kernels =
            logits.first().map(|&id| Sampler::kernels(fused.graph[id].ty.width()).map(|it| catalogue.add(it)));
        self.sampling = kernels.map(|kernels| (logits, kernels));
        Ok(())
    }

    /// The most rows for which every value fits a buffer.
    fn limit(&self) -> tensorweld_graph::Result<Bucket> {
        let (Fused { graph, steps, .. }, room) = (&self.fused, self.settings.target.buffer_bytes);
        let widest = |axis: Rows| {
            let written = steps.iter().filter(|step| step.rows == axis).flat_map(|step| &step.writes);
            written.map(|&id| 4 * (arena_layout(self.settings.target).row_words)(graph[id].ty)).fold(1, usize::max)
        };
        let (token, output) = (widest(Rows::Tokens).max(4 * graph.vector_width()), widest(Rows::Outputs));
        ensure!(token.max(output) <= room, "a row is too wide for this device's buffers; use --device cpu");
        let tokens = self.settings.batch.min(room / token).min(MAX_CUBES);
        if let Some(run) = self.fused.joined_run() {
            let outputs = (tokens / run).min(room / output).max(1);
            return Ok(Bucket { tokens: outputs * run, outputs });
        }
        let tokens = tokens.min(self.settings.target.max_step_rows);
        Ok(Bucket { tokens, outputs: (room.min(MAX_OUTPUT_BYTES) / output).clamp(1, tokens) })
    }

    /// The steps.
    pub fn fused(&self) -> &Fused {
        &self.fused
    }

    /// What its kernels are made for.
    pub fn target(&self) -> Target {
        self.settings.target
    }

    /// All that decides the bits of its results and the layout of its state, apart from the model, the settings, the
    /// kind of device and this build.
    pub fn arithmetic(&self) -> String {
        let Target { card, gemm, attention, matrix, has_one_row_kernels, max_step_rows, .. } = self.settings.target;
        let [gemm, attention] =
            [gemm, attention].map(|it| it.map_or("portable kernels".to_owned(), |it| it.to_string()));
        let multiprocessors = card.map_or(String::new(), |card| format!(", {} multiprocessors", card.multiprocessors));
        format!(
            "matmuls by {gemm}, attention by {attention}{multiprocessors}, matrix unit {matrix:?}, one-row kernels \
             {has_one_row_kernels}, at most {max_step_rows} rows"
        )
    }

    /// What each of the `launches` of a fused step does for a row.
    pub(crate) fn row_work(&self, step: usize, launches: usize) -> RowWork {
        /// No window is shorter, so up to here attention's work grows in proportion to the context.
        const SHORT_CONTEXT: u64 = 128;
        let macs = |context: u64| {
            let of_node = |&id: &NodeId| self.fused.graph.cost(id, Workload::new(1, 0, context), 1).macs;
            self.fused.steps[step].nodes.iter().map(of_node).sum::<u64>().div_ceil(launches.max(1) as u64)
        };
        let fixed = macs(0);
        let longest = self.settings.context as u64;
        // An indexer does nothing in a short context.
        let slopes = [SHORT_CONTEXT, longest].map(|context| macs(context).saturating_sub(fixed).div_ceil(context));
        RowWork { fixed, per_token: slopes[0].max(slopes[1]), max: macs(longest) }
    }

    /// Whether any of its products takes FP8 activations.
    pub fn uses_fp8(&self) -> bool {
        each_arithmetic(&self.fused, self.settings).any(|(_, arithmetic)| arithmetic.is_fp8())
    }

    /// The fused steps that run on tensor cores, each with the slowest type that it multiplies in.
    pub(crate) fn multipliers(&self) -> impl Iterator<Item = (usize, ComputeType)> {
        let steps = self.fused.steps.iter().enumerate();
        steps.filter_map(|(index, step)| Some((index, multiplier(&self.fused.graph, step, self.settings)?)))
    }

    /// The graph's int8 values that no product here reads as int8, since it multiplies their floats in half precision.
    pub fn unquantised(&self) -> Vec<NodeId> {
        let graph = &self.fused.graph;
        let inputs = each_arithmetic(&self.fused, self.settings).filter(|&(id, _)| graph[id].ty.dtype != DType::F32);
        let (int8, halves): (Vec<_>, Vec<_>) = inputs.partition(|(_, it)| matches!(it, Arithmetic::Int8 { .. }));
        let int8 = BTreeSet::from_iter(int8.into_iter().map(|(id, _)| id));
        halves.into_iter().map(|(id, _)| id).filter(|id| !int8.contains(id)).collect()
    }

    /// The rung for steps of this size, or the largest.
    fn rung(&self, bounds: Bucket) -> &Rung {
        let largest = self.rungs[self.rungs.len() - 1].plan.bucket;
        let (tokens, outputs) = (bounds.tokens.min(largest.tokens), bounds.outputs.min(largest.outputs));
        let admits = |rung: &&Rung| tokens <= rung.plan.bucket.tokens && outputs <= rung.plan.bucket.outputs;
        self.rungs.iter().find(admits).expect("the largest admits that")
    }

    /// The memory plan that steps of this size use.
    pub fn plan(&self, bounds: Bucket) -> &Plan {
        &self.rung(bounds).plan
    }

    /// For each fused step, what each of its launches runs in steps of this size.
    pub fn launches(&self, bounds: Bucket) -> Vec<Vec<String>> {
        let steps = self.rung(bounds).launches.steps.iter();
        steps.map(|launches| launches.iter().map(|launch| self.catalogue.describe(launch.kernel)).collect()).collect()
    }

    /// For each fused step, what became of it in steps of this size, if it does not simply have launches of its own.
    pub fn merges(&self, bounds: Bucket) -> Vec<Vec<String>> {
        self.rung(bounds).launches.merges.notes.clone()
    }

    /// The distinct kernels that steps of this size launch or, with none, all that there are.
    pub fn sources(&self, bounds: Option<Bucket>) -> Result<Vec<Source>> {
        let launched = |bounds| self.rung(bounds).launches.steps.iter().flatten().map(|launch| launch.kernel).collect();
        let kernels: BTreeSet<usize> = bounds.map_or_else(|| (0..self.catalogue.len()).collect(), launched);
        Ok(self.catalogue.sources(Vec::from_iter(kernels), self.settings.target)?)
    }

    /// What it takes on the device.
    pub fn memory(&self) -> Memory {
        let scratch = self.scratch();
        let sampling =
            self.sampling.as_ref().map_or(0, |(logits, _)| Sampler::bytes(self.fused.graph[logits[0]].ty.width()));
        let drafts = self.state.0.iter().filter(|&(&id, it)| it.is_paged && self.fused.graph.is_draft_state(id));
        Memory {
            weights: self.store.bytes(),
            working: self.arena_bytes() + self.vector_bytes() + scratch.bytes + sampling + self.state.largest_item(),
            slot: self.state.item_bytes(false),
            page: self.state.item_bytes(true),
            draft_page: drafts.map(|(_, declared)| declared.banking.item_bytes).sum(),
            page_extra: scratch.page_bytes + self.state.largest_page(),
        }
    }

    pub(crate) fn arena_bytes(&self) -> usize {
        self.rungs.iter().map(|rung| 4 * rung.plan.words).fold(0, usize::max)
    }

    /// The room for a step's vectors.
    pub(crate) fn vector_bytes(&self) -> usize {
        4 * self.fused.graph.vector_width() * self.rungs[self.rungs.len() - 1].plan.bucket.tokens
    }

    /// Enough for every rung.
    pub(crate) fn scratch(&self) -> Scratch {
        self.rungs.iter().map(|rung| rung.launches.scratch).fold(Scratch::default(), |most, own| Scratch {
            bytes: most.bytes.max(own.bytes),
            page_bytes: most.page_bytes.max(own.page_bytes),
        })
    }

    /// Compiles the kernels for the device, and then uploads the weights. It reports kernels, and then bytes.
    pub fn load(
        self,
        driver: Box<dyn Driver>,
        checkpoint: &Checkpoint,
        [kernels, weights]: [ProgressFn<'_>; 2],
    ) -> Result<Gpu> {
        Gpu::load(self, driver, checkpoint, kernels, weights)
    }
}

/// How values are stored on a device. Its int8 has the form that its products read.
fn arena_layout(target: Target) -> ArenaLayout {
    let portable =
        ArenaLayout { row_words, int8_rows: 1, alignment: Target::ALIGNMENT / 4, bank: target.buffer_bytes / 4 };
    if target.gemm.is_some() {
        ArenaLayout { row_words: Packed::row_words, int8_rows: CORE_ROWS, ..portable }
    } else {
        portable
    }
}
