//! A model with its kernels chosen and its memory planned.

use std::collections::BTreeSet;
use std::mem::{replace, take};

use tensorweld_codegen::offload::{Offload, OffloadedStep};
use tensorweld_codegen::{ArenaLayout, Bucket, ComputeType, Fused, Memory, Plan, Result};
use tensorweld_driver::{Pipeline, RowWork, Source, Target};
use tensorweld_graph::{DType, NodeId, Rows, Workload, ensure};

use crate::definition::MAX_CUBES;
use crate::device_error;
use crate::kernels::matmul::activations::row_words;
use crate::kernels::matmul::tensor_core::{Arithmetic, CORE_ROWS, PackedLayout};
use crate::kernels::sample::{KERNELS, SamplerShape};
use crate::lowering::operands::{choose_operands, matmul_arithmetics};
use crate::lowering::state::{Capacity, StateLayout};
use crate::lowering::{KernelRegistry, Launch, Launches, Lowering, Merges, Operand, Scratch, compute_type};
use crate::settings::{Precision, Settings};
use crate::weights::WeightStore;

/// The most output of one forward pass, unless the sequences that decode together need more. The logits of every token
/// would otherwise outweigh all other activations.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The most tokens in a forward pass that is replayed as a CUDA graph. With more, the host runs ahead of the device
/// anyway.
pub(crate) const MAX_GRAPH_TOKENS: usize = 256;
/// A bucket that tensor cores have however few sequences there are, for short prompts and long drafts.
const MEDIUM_BATCH: usize = 64;
/// The bucket that tensor cores have for prefills that do not fill a batch.
const SHORT_PREFILL: usize = 512;

/// The memory plan and the launches for one batch-size bucket.
pub(crate) struct BucketPlan {
    pub plan: Plan,
    pub launches: Launches,
}

/// What sampling on the device needs of a model.
pub(crate) struct Sampling {
    /// The logits of each entry point: those of the main model, and then those of any drafter.
    pub logits: Vec<NodeId>,
    pub shape: SamplerShape,
    /// The registry's indices of [`SamplerShape::kernels`].
    pub kernels: [usize; KERNELS],
}

/// A model with its kernels chosen and its memory planned. Making one needs neither a device nor the weights' data.
pub struct Compiled {
    pub(crate) fused: Fused,
    pub(crate) settings: Settings,
    /// Where the weights and constants go on the device.
    pub(crate) store: WeightStore,
    /// The experts that live in system memory, if any do.
    pub(crate) offload: Option<Offload>,
    pub(crate) state: StateLayout,
    pub(crate) registry: KernelRegistry,
    /// The plan of each batch-size bucket, smallest first.
    pub(crate) buckets: Vec<BucketPlan>,
    /// `None` if these steps give no logits, as in a vision tower or an early pipeline stage.
    pub(crate) sampling: Option<Sampling>,
    /// The layout that the state takes on when it outgrows its banks, with that layout's buckets.
    wide_layout: Option<(StateLayout, Vec<BucketPlan>)>,
}

impl Compiled {
    /// Chooses the kernels and plans the memory of every bucket. An op with no GPU kernel is an error.
    pub fn new(fused: Fused, settings: Settings) -> Result<Self> {
        Self::with_offload(fused, settings, None)
    }

    /// Does what [`new`](Self::new) does, for steps of which `offload` has the offloaded ones.
    pub fn with_offload(mut fused: Fused, mut settings: Settings, offload: Option<Offload>) -> Result<Self> {
        let planned = offloaded_steps(&offload).iter().map(|step| step.index);
        let offloaded = (0..fused.steps.len()).filter(|&index| fused.steps[index].is_offloaded());
        ensure!(planned.eq(offloaded), "the offloaded steps are not those that the CPU has planned");
        if settings.precision == Precision::Single {
            settings.target = Target { gemm: None, attention: None, ..settings.target };
        }
        choose_operands(&mut fused, settings);
        let mut store = WeightStore::new(&fused, settings)?;
        store.add_offloaded(offloaded_steps(&offload));
        let state = StateLayout::new(&fused, settings)?;
        let registry = KernelRegistry::default();
        let mut compiled = Self {
            fused,
            settings,
            store,
            offload,
            state,
            registry,
            buckets: Vec::new(),
            sampling: None,
            wide_layout: None,
        };
        compiled.lower()?;
        Ok(compiled)
    }

    /// Plans every bucket for the present settings and state layout, adding any new kernels to the registry.
    pub(crate) fn lower(&mut self) -> Result<()> {
        let largest = self.largest_bucket()?;
        let mut sizes = self.fused.buckets(largest.tokens);
        if self.fused.rows_per_output().is_none() {
            sizes.splice(2..2, further_buckets(self.settings).filter(|bucket| bucket.tokens < largest.tokens));
        }
        for bucket in &mut sizes {
            bucket.outputs = bucket.outputs.min(largest.outputs);
        }
        sizes.dedup();
        if !self.settings.target.has_one_row_kernels && sizes.len() > 1 {
            sizes.remove(0);
        }

        let Self { fused, settings, store, offload, state, registry, .. } = self;
        let plan_bucket = |bucket: Bucket| {
            let launches = Lowering::new(*settings, bucket, &fused.graph, store, state, registry)
                .lower(fused, offloaded_steps(offload))?;
            let Merges { fused, aliases, .. } = &launches.merges;
            let plan = Plan::with_aliases(fused, bucket, arena_layout(settings.target), aliases);
            Ok(BucketPlan { plan, launches })
        };
        self.buckets = sizes.into_iter().map(plan_bucket).collect::<Result<_>>()?;
        self.sampling = self.plan_sampling();
        Ok(())
    }

    /// Adds the kernels for a state in more banks, if all sequences together could outgrow the present ones within
    /// `budget`. Those kernels are a little slower, so they are used only once that happens.
    pub(crate) fn plan_wide_layout(&mut self, budget: Capacity) -> Result<()> {
        let sequences = self.settings.sequences;
        // Each sequence may have a snapshot, or a fork on which it drafts.
        let wanted = Capacity {
            slots: 2 * sequences,
            pages: sequences.saturating_mul(Capacity::for_full_context(self.settings).pages),
        };
        let wide = self.state.widened(wanted.min(budget), self.max_banks());
        if wide != self.state {
            let narrow = replace(&mut self.state, wide);
            let narrow_buckets = take(&mut self.buckets);
            self.lower()?;
            self.wide_layout = Some((replace(&mut self.state, narrow), replace(&mut self.buckets, narrow_buckets)));
        }
        Ok(())
    }

    /// The most banks that every state can have, given the other buffers that its kernels bind. Up to this many, the
    /// same steps are merged, and so the memory plans stay the same.
    fn max_banks(&self) -> usize {
        let of_launch = |launch: &Launch| {
            let states = launch.operands.iter().filter(|operand| matches!(operand, Operand::State(_))).count();
            // Merging leaves two bindings, for the batch table and scratch.
            let others = 2 + launch.operands.len() - states;
            self.settings.target.bindings.saturating_sub(others).checked_div(states)
        };
        let launches = self.buckets.iter().flat_map(|bucket| bucket.launches.steps.iter().flatten());
        launches.filter_map(of_launch).fold(usize::MAX, usize::min)
    }

    /// Changes to the layout with more banks, if that holds `needed`.
    pub(crate) fn use_wide_layout(&mut self, needed: Capacity) -> Result<()> {
        let Some(wide) = self.wide_layout.take_if(|(state, _)| state.max_capacity().holds(needed)) else {
            let purpose = "more state than the GPU's buffers can hold".to_owned();
            let bytes = needed.slots * self.state.item_bytes(false) + needed.pages * self.state.item_bytes(true);
            return Err(device_error(tensorweld_driver::Error::OutOfMemory { purpose, bytes }));
        };
        (self.state, self.buckets) = wide;
        Ok(())
    }

    /// The most state that the kernels can address.
    pub(crate) fn max_capacity(&self) -> Capacity {
        self.wide_layout.as_ref().map_or(&self.state, |(state, _)| state).max_capacity()
    }

    /// Finds the logits, which are each entry point's first output, and registers the kernels that sample from
    /// them.
    fn plan_sampling(&mut self) -> Option<Sampling> {
        if self.fused.rows_per_output().is_some() {
            return None;
        }
        let graph = &self.fused.graph;
        let outputs = || graph.outputs().iter().map(|&(_, id)| id);
        let first_outputs = graph.entries().filter_map(|(entry, _)| outputs().find(|&id| graph[id].entry == entry));
        let is_logits = |&id: &NodeId| graph[id].ty.rows == Rows::Outputs && self.buckets[0].plan.place(id).is_some();
        let logits: Vec<NodeId> = first_outputs.take_while(is_logits).collect();
        let vocabulary = graph[*logits.first()?].ty.width();
        let shape = SamplerShape { vocabulary, rows: self.max_bucket().outputs, sequences: self.settings.sequences };
        let kernels = shape.kernels().map(|kernel| self.registry.add(kernel));
        Some(Sampling { logits, shape, kernels })
    }

    /// The largest bucket, within the batch size, for which every value fits one of the device's buffers.
    fn largest_bucket(&self) -> tensorweld_graph::Result<Bucket> {
        let Fused { graph, steps, .. } = &self.fused;
        let buffer_bytes = self.settings.target.buffer_bytes;
        let max_row_bytes = |axis: Rows| {
            let written = steps.iter().filter(|step| step.rows == axis).flat_map(|step| &step.writes);
            written.map(|&id| 4 * (arena_layout(self.settings.target).row_words)(graph[id].ty)).fold(1, usize::max)
        };
        let token_bytes = max_row_bytes(Rows::Tokens).max(4 * graph.vector_width());
        // Ranks that have only a part of the logits must still come to the same buckets.
        let head_nodes = steps.iter().filter(|step| step.rows == Rows::Outputs).flat_map(|step| &step.nodes);
        let shards = head_nodes.filter_map(|&id| graph[*graph.inputs(id).get(1)?].op.weight()?.shard.as_ref());
        let output_bytes =
            shards.map(|shard| 4 * shard.whole.padded()[1]).fold(max_row_bytes(Rows::Outputs), usize::max);
        ensure!(
            token_bytes.max(output_bytes) <= buffer_bytes,
            "a row is too wide for this device's buffers; use --device cpu"
        );
        let tokens = self.settings.batch.min(buffer_bytes / token_bytes).min(MAX_CUBES);
        if let Some(run) = self.fused.rows_per_output() {
            let outputs = (tokens / run).min(buffer_bytes / output_bytes).max(1);
            return Ok(Bucket { tokens: outputs * run, outputs });
        }
        let tokens = tokens.min(self.settings.target.max_batch_tokens);
        let outputs = (MAX_OUTPUT_BYTES / output_bytes).max(self.settings.sequences).min(buffer_bytes / output_bytes);
        Ok(Bucket { tokens, outputs: outputs.clamp(1, tokens) })
    }

    /// The fused steps, with the operands that this backend chose for their matmuls.
    pub(crate) fn fused(&self) -> &Fused {
        &self.fused
    }

    /// The target that the kernels are made for.
    pub(crate) fn target(&self) -> Target {
        self.settings.target
    }

    /// Describes all that decides the bits of the results and the layout of the state, apart from the model, the
    /// settings, the kind of device and this build. It is part of the key of spilled prefixes.
    pub(crate) fn arithmetic(&self) -> String {
        let Target { card, gemm, attention, matrix, has_one_row_kernels, max_batch_tokens, .. } = self.settings.target;
        let name = |pipeline: Option<Pipeline>| pipeline.map_or("portable kernels".to_owned(), |it| it.to_string());
        let gemm = name(gemm);
        let attention = name(attention);
        let multiprocessors = card.map_or(String::new(), |card| format!(", {} multiprocessors", card.multiprocessors));
        format!(
            "matmuls by {gemm}, attention by {attention}{multiprocessors}, matrix unit {matrix:?}, one-row kernels \
             {has_one_row_kernels}, at most {max_batch_tokens} rows"
        )
    }

    /// The multiply-accumulates for a row in each launch of a fused step, whose `launches` are taken to share its work
    /// equally.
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

    /// Whether any matmul takes FP8 activations.
    pub(crate) fn uses_fp8(&self) -> bool {
        matmul_arithmetics(&self.fused, self.settings).any(|(_, arithmetic)| arithmetic.is_fp8())
    }

    /// The index of each fused step that runs on tensor cores, with the slowest type that it multiplies in.
    pub(crate) fn compute_types(&self) -> impl Iterator<Item = (usize, ComputeType)> {
        let steps = self.fused.steps.iter().enumerate();
        steps.filter_map(|(index, step)| Some((index, compute_type(&self.fused.graph, step, self.settings)?)))
    }

    /// The graph's int8 values that no matmul reads as int8, because tensor cores multiply the floats behind them in
    /// half precision.
    pub(crate) fn unquantised(&self) -> Vec<NodeId> {
        let graph = &self.fused.graph;
        let inputs = matmul_arithmetics(&self.fused, self.settings).filter(|&(id, _)| graph[id].ty.dtype != DType::F32);
        let (int8, halves): (Vec<_>, Vec<_>) =
            inputs.partition(|(_, arithmetic)| matches!(arithmetic, Arithmetic::Int8 { .. }));
        let mut int8 = BTreeSet::from_iter(int8.into_iter().map(|(id, _)| id));
        let offloaded = self.fused.steps.iter().filter(|step| step.is_offloaded());
        int8.extend(offloaded.flat_map(|step| &step.nodes).map(|&linear| graph.inputs(linear)[0]));
        halves.into_iter().map(|(id, _)| id).filter(|id| !int8.contains(id)).collect()
    }

    /// The bucket of the largest forward pass.
    pub(crate) fn max_bucket(&self) -> Bucket {
        self.buckets[self.buckets.len() - 1].plan.bucket
    }

    /// The smallest bucket that admits a forward pass of this size, or else the largest.
    fn bucket_for(&self, size: Bucket) -> &BucketPlan {
        let tokens = size.tokens.min(self.max_bucket().tokens);
        let outputs = size.outputs.min(self.max_bucket().outputs);
        let admits = |bucket: Bucket| tokens <= bucket.tokens && outputs <= bucket.outputs;
        self.buckets.iter().find(|bucket| admits(bucket.plan.bucket)).expect("the largest admits that")
    }

    /// The memory plan that a forward pass of this size uses.
    pub(crate) fn plan(&self, bucket: Bucket) -> &Plan {
        &self.bucket_for(bucket).plan
    }

    /// For each fused step, a description of each of its launches in a forward pass of this size.
    pub fn launches(&self, bucket: Bucket) -> Vec<Vec<String>> {
        let describe = |kernels: Vec<usize>| kernels.into_iter().map(|kernel| self.registry.describe(kernel)).collect();
        self.launched_kernels(bucket).into_iter().map(describe).collect()
    }

    /// For each fused step, the registry's index of each kernel that it launches in a forward pass of this size.
    fn launched_kernels(&self, bucket: Bucket) -> Vec<Vec<usize>> {
        let Launches { steps, offloaded, .. } = &self.bucket_for(bucket).launches;
        let kernels = |launches: &Vec<Launch>| Vec::from_iter(launches.iter().map(|launch| launch.kernel));
        let mut launched = Vec::from_iter(steps.iter().map(kernels));
        for (step, launches) in offloaded_steps(&self.offload).iter().zip(offloaded) {
            launched[step.index].extend(kernels(&launches.matmuls));
        }
        launched
    }

    /// For each fused step, notes on how it was merged with others in a forward pass of this size.
    pub fn merges(&self, bucket: Bucket) -> Vec<Vec<String>> {
        self.bucket_for(bucket).launches.merges.notes.clone()
    }

    /// The source of the distinct kernels that a forward pass of this size launches or, given `None`, of all kernels.
    pub fn sources(&self, bucket: Option<Bucket>) -> Result<Vec<Source>> {
        let launched = |bucket| self.launched_kernels(bucket).into_iter().flatten().collect();
        let kernels: BTreeSet<usize> = bucket.map_or_else(|| (0..self.registry.len()).collect(), launched);
        Ok(self.registry.sources(Vec::from_iter(kernels), self.settings.target)?)
    }

    /// The memory that the model takes on the device, apart from what [`Offload`] allows for experts.
    pub(crate) fn memory(&self) -> Memory {
        let scratch = self.scratch();
        let sampling = self.sampling.as_ref().map_or(0, |sampling| sampling.shape.bytes());
        let states = self.state.states.iter();
        let drafts = states.filter(|&(&id, state)| state.is_paged && self.fused.graph.is_draft_state(id));
        Memory {
            weights: self.store.bytes(),
            working: self.arena_bytes() + self.vector_bytes() + scratch.bytes + sampling + self.state.largest_item(),
            slot: self.state.item_bytes(false),
            page: self.state.item_bytes(true),
            draft_page: drafts.map(|(_, state)| state.banking.item_bytes).sum(),
            page_extra: scratch.page_bytes + self.state.largest_page(),
        }
    }

    /// The size of the arena of activations, which all buckets share.
    pub(crate) fn arena_bytes(&self) -> usize {
        self.buckets.iter().map(|bucket| 4 * bucket.plan.words).fold(0, usize::max)
    }

    /// The size of a batch's input vectors, such as image embeddings.
    pub(crate) fn vector_bytes(&self) -> usize {
        4 * self.fused.graph.vector_width() * self.max_bucket().tokens
    }

    /// The scratch memory that is enough for every bucket.
    pub(crate) fn scratch(&self) -> Scratch {
        self.buckets.iter().map(|bucket| bucket.launches.scratch).fold(Scratch::default(), |max, scratch| Scratch {
            bytes: max.bytes.max(scratch.bytes),
            page_bytes: max.page_bytes.max(scratch.page_bytes),
        })
    }
}

pub(crate) fn offloaded_steps(offload: &Option<Offload>) -> &[OffloadedStep] {
    offload.as_ref().map_or(&[], |offload| offload.host.steps())
}

/// The buckets between a small batch and a whole one. Only tensor cores have them, since there a GEMM's output tiles
/// and attention's split-KV suit only a narrow range of batch sizes. Those for decoding double until they hold every
/// sequence.
fn further_buckets(settings: Settings) -> impl Iterator<Item = Bucket> {
    let doubling = std::iter::successors(Some(2 * Bucket::SMALL_BATCH), |tokens| Some(2 * tokens));
    let is_needed = move |&tokens: &usize| tokens == MEDIUM_BATCH || tokens / 2 < settings.sequences;
    let decoding = doubling.take_while(|&tokens| tokens <= MAX_GRAPH_TOKENS).filter(is_needed);
    let short_prefill =
        Bucket { tokens: SHORT_PREFILL, outputs: settings.sequences.clamp(MEDIUM_BATCH, SHORT_PREFILL) };
    let all = decoding.map(|tokens| Bucket { tokens, outputs: tokens }).chain([short_prefill]);
    all.filter(move |_| settings.target.gemm.is_some())
}

/// How activations are stored in the arena. Int8 values have the layout that the device's matmuls read.
fn arena_layout(target: Target) -> ArenaLayout {
    let portable =
        ArenaLayout { row_words, int8_rows: 1, alignment: Target::ALIGNMENT / 4, bank: target.buffer_bytes / 4 };
    if target.gemm.is_some() {
        ArenaLayout { row_words: PackedLayout::row_words, int8_rows: CORE_ROWS, ..portable }
    } else {
        portable
    }
}
