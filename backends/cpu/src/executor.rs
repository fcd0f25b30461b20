//! Compiles a model's fused steps for the CPU, loads its weights, and runs forward passes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{
    Bucket, Buffer, Ceilings, ComputeType, Constants, Executor, Fused, KvCacheType, Link, Memory, Message, Observation,
    Plan, ProgressFn, Result, StateItem, ThreadUsage, TransferBuffer, Work, row_words,
};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, Graph, NodeId, Op, Rows};
use tensorweld_reference::Sampler;
use tensorweld_reference::host::{HostState, StateLayout};

use crate::Isa;
use crate::kernel::{Kernel, Launch};
use crate::matmul::WeightStore;
use crate::pool::Pool;
use crate::select::KernelSelector;
use crate::shared::Grid;

/// How to run on the CPU.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The instruction set, which this CPU must have.
    pub isa: Isa,
    /// The number of threads, the caller's included.
    pub threads: usize,
    /// The most tokens in a forward pass.
    pub batch: usize,
    /// The element type of the KV cache.
    pub cache: KvCacheType,
    /// Whether activations are rounded to BF16 in front of BF16 and FP8 weights, where the CPU is then twice as fast.
    pub rounds_to_bf16: bool,
    /// The most bytes of routed experts that are repacked into memory. The others stay in the file, for the system to
    /// page in and out, and are repacked at each use. That is slower, and gives the same bits.
    pub resident_expert_bytes: usize,
}

/// A model with its kernels chosen and its memory planned, from headers alone.
pub struct Compiled {
    fused: Fused,
    settings: Settings,
    kernels: Vec<Arc<dyn Kernel>>,
    store: WeightStore,
}

impl Compiled {
    /// Selects a kernel for each step, and plans where the weights go. It reads no weights.
    pub fn new(fused: Fused, checkpoint: &Checkpoint, settings: Settings) -> Result<Self> {
        let mut store = WeightStore::new(settings.resident_expert_bytes);
        let isa = settings.isa;
        let kernels =
            isa.dispatch(KernelSelector::new(&fused, checkpoint, settings.cache, settings.rounds_to_bf16, &mut store));
        let kernels = kernels.ok_or_else(|| tensorweld_graph::Error(format!("this CPU does not have {isa}")))??;
        Ok(Self { fused, settings, kernels, store })
    }

    /// The model's graph and its fused steps.
    pub fn fused(&self) -> &Fused {
        &self.fused
    }

    /// A description of each step's kernel, for dumps.
    pub fn kernels(&self) -> impl Iterator<Item = String> + '_ {
        self.kernels.iter().map(|kernel| format!("{}, {}", self.settings.isa, kernel.describe()))
    }

    /// The memory that the model takes once loaded, unless logits are requested for every token. The embedding table
    /// and mapped experts stay in the file, and are not counted.
    pub fn memory(&self) -> Memory {
        let Settings { batch, threads, cache, .. } = self.settings;
        let bucket = self.fused.rows_per_output().map_or(Bucket::prefill(batch), |_| self.fused.buckets(batch)[0]);
        Memory {
            weights: self.store.bytes(),
            working: 4 * (Plan::new(&self.fused, bucket).words + threads * self.scratch_words() + self.staging_words()),
            ..StateLayout::memory(&self.fused, cache, batch)
        }
    }

    fn scratch_words(&self) -> usize {
        self.kernels.iter().map(|kernel| kernel.scratch_words()).max().unwrap_or(0)
    }

    fn staging_words(&self) -> usize {
        self.settings.batch * self.kernels.iter().map(|kernel| kernel.staging_words()).max().unwrap_or(0)
    }

    /// Reads and repacks the weights. `progress` is told the bytes that are done, and their total.
    pub fn load(self, checkpoint: &Checkpoint, progress: ProgressFn<'_>) -> Result<Cpu> {
        let mut pool = Pool::new(self.settings.threads, self.scratch_words())?;
        let staging = Buffer::new(4 * self.staging_words(), "rounded activations")?;
        let Self { fused, settings, kernels, store } = self;
        let plans = Vec::from_iter(fused.buckets(settings.batch).into_iter().map(|bucket| Plan::new(&fused, bucket)));
        let usual_words = plans[..plans.len() - 1].iter().map(|plan| plan.words).max().unwrap_or(0);
        let state_of = |work: &Work| if let Work::Anchor(id) = work { fused.graph.state_of(*id) } else { None };
        Ok(Cpu {
            arena: Buffer::new(4 * usual_words, "activations")?,
            constants: Constants::evaluate(&fused.graph, checkpoint)?,
            weights: store.fill(&mut pool, progress)?,
            state: HostState::new(StateLayout::of(&fused.graph, fused.states(), settings.cache, settings.batch)),
            states: fused.steps.iter().map(|step| state_of(&step.work)).collect(),
            outputs: fused.graph.outputs().iter().map(|&(_, id)| (id, 0..0)).collect(),
            samplers: (0..settings.threads).map(|_| Mutex::default()).collect(),
            isa: settings.isa,
            observation: None,
            link: None,
            staging,
            fused,
            kernels,
            plans,
            pool,
        })
    }
}

/// A loaded model on the CPU. A forward pass allocates nothing.
pub struct Cpu {
    fused: Fused,
    kernels: Vec<Arc<dyn Kernel>>,
    /// The state declaration that each step uses.
    states: Vec<Option<NodeId>>,
    /// The memory plan for each batch-size bucket.
    plans: Vec<Plan>,
    /// See [`Launch::staging`].
    staging: Buffer,
    pool: Pool,
    /// The activations.
    arena: Buffer,
    constants: Constants,
    weights: Buffer,
    state: HostState,
    /// Where in the arena the last forward pass left each of the graph's outputs.
    outputs: HashMap<NodeId, Range<usize>>,
    /// One for each thread, since each takes its own rows of logits.
    samplers: Vec<Mutex<Sampler>>,
    isa: Isa,
    /// The values and timings that are being captured, if any.
    observation: Option<Observation>,
    /// The link to the other ranks, if this is one rank's part of a model.
    pub(crate) link: Option<Arc<dyn Link>>,
}

/// The words of the arena that a node fills in this batch, if it lives there.
fn arena_range(graph: &Graph, plan: &Plan, batch: &Batch, id: NodeId) -> Option<Range<usize>> {
    let ty = graph[id].ty;
    plan.place(id).map(|place| place.start..place.start + batch.rows(ty.rows) * row_words(ty))
}

impl Cpu {
    /// The steps of a pipeline stage that a batch runs, which are none if it is for another entry point.
    fn steps_of(&self, batch: &Batch, stage: usize) -> Range<usize> {
        let steps = self.fused.stages[stage].clone();
        if self.fused.entry(stage) == batch.entry { steps } else { steps.start..steps.start }
    }

    /// Runs consecutive fused steps. `transfers` is needed only if the model is split across devices.
    #[allow(unsafe_code)]
    fn run_steps(
        &mut self,
        batch: &Batch,
        indices: Range<usize>,
        mut transfers: Option<&mut TransferBuffer<'_>>,
    ) -> Result<()> {
        let Self { fused: Fused { graph, steps, .. }, pool, constants, weights, state, observation, .. } = self;
        let mut clock = Instant::now();
        let plan = self.plans.iter().find(|plan| plan.bucket.admits(batch));
        let plan =
            plan.ok_or_else(|| tensorweld_graph::Error(format!("no plan takes {} tokens", batch.rows(Rows::Tokens))))?;
        if self.arena.view::<f32>().len() < plan.words {
            self.arena = Buffer::new(4 * plan.words, "a batch with all its outputs")?;
        }
        if indices.start == 0 {
            state.begin(batch);
        }

        let arena = Grid::new(&mut self.arena.view_mut()[..plan.words], plan.words);
        for step_index in indices {
            let step = &steps[step_index];
            let kernel = &self.kernels[step_index];
            let declaration = self.states[step_index];
            let rows = batch.rows(step.rows);
            if rows == 0 {
                continue;
            }
            let read = |&id: &NodeId| match (arena_range(graph, plan, batch, id), &graph[id].op) {
                // SAFETY: the plan keeps a step's reads apart from its writes, and no slice outlives its step.
                (Some(words), _) => unsafe { arena.shared_cells(0, words) },
                (None, Op::Input(input, _)) => batch.input(*input),
                (None, _) => constants.get(id),
            };
            // SAFETY: as above, and the plan also keeps a step's writes apart from each other.
            let write = |&id: &NodeId| unsafe {
                arena.cells(0, arena_range(graph, plan, batch, id).expect("writes are planned"))
            };
            if let (Work::Receive | Work::Send, Some(transfers)) = (&step.work, &mut transfers) {
                for id in &step.reads {
                    transfers.rows(*id).copy_from_slice(read(id));
                }
                for id in &step.writes {
                    write(id).copy_from_slice(transfers.rows(*id));
                }
            } else if let Some(message) = Message::of(graph, step) {
                message.pass(self.link.as_deref(), bytemuck::cast_slice_mut(write(&message.node())))?;
            } else {
                let inputs: SmallVec<[&[f32]; 32]> = step.reads.iter().map(read).collect();
                let mut outputs: SmallVec<[&mut [f32]; 8]> = step.writes.iter().map(write).collect();
                let state = declaration.map(|declaration| state.view(declaration));
                kernel.run(Launch {
                    pool,
                    batch,
                    rows,
                    inputs: &inputs,
                    outputs: &mut outputs,
                    weights: weights.view(),
                    staging: self.staging.view_mut(),
                    state,
                });
            }
            if let Some(observation) = observation {
                observation.values.extend(
                    step.writes.iter().filter(|id| observation.wanted.contains(id)).map(|id| (*id, read(id).to_vec())),
                );
                observation
                    .thread_usage
                    .extend(pool.usage.replace(ThreadUsage::default()).map(|usage| (step_index, usage)));
                if kernel.staging_words() > 0 {
                    observation.compute_types.insert(step_index, ComputeType::Half);
                }
                observation.lap(step_index, &mut clock);
            }
        }
        for (id, words) in &mut self.outputs {
            *words = arena_range(graph, plan, batch, *id).unwrap_or_default();
        }
        Ok(())
    }
}

impl Executor for Cpu {
    fn run_stage(&mut self, batch: &Batch, stage: usize, transfers: &mut TransferBuffer<'_>) -> Result<()> {
        self.run_steps(batch, self.steps_of(batch, stage), Some(transfers))
    }

    fn run_chunk(&mut self, batch: &Batch, steps: Range<usize>) -> Result<()> {
        self.run_steps(batch, steps, None)
    }

    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        self.state.reserve(slots, pages)
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        (0..self.fused.stages.len()).try_for_each(|stage| self.run_steps(batch, self.steps_of(batch, stage), None))
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        Ok(&self.arena.view()[self.outputs[&self.fused.graph.output(name)?].clone()])
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        let logits = &self.arena.view()[self.outputs[&self.fused.graph.output(output)?].clone()];
        let vocabulary = logits.len() / params.len().max(1);
        let rows_per_thread = params.len().div_ceil(self.samplers.len()).max(1);
        self.pool.for_chunks(samples, rows_per_thread, |chunk, samples, _| {
            let rows = chunk * rows_per_thread..chunk * rows_per_thread + samples.len();
            let logits = &logits[rows.start * vocabulary..rows.end * vocabulary];
            self.samplers[chunk].lock().sample_rows(logits, &params[rows], samples);
        });
        Ok(())
    }

    fn observe(&mut self, observation: &Observation) -> Result<()> {
        self.observation = Some(observation.clone());
        self.pool.usage = Some(ThreadUsage::default());
        Ok(())
    }

    fn take_observations(&mut self, _: &Batch) -> Result<Vec<Observation>> {
        self.pool.usage = None;
        Ok(Vec::from_iter(self.observation.take()))
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        Ok(vec![crate::probe::ceilings(self.isa, &mut self.pool)?])
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.state.copy(from, to);
        Ok(())
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.state.read(item, out);
        Ok(())
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        self.state.write(item, bytes)
    }
}
