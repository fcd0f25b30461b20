//! What a CPU kernel is, and which one each step gets.

use std::collections::HashMap;
use std::sync::Arc;

use half::f16;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, NodeId, Threads};
use tensorweld_ops as ops;

use crate::attention::{Append, Attend, Cached};
use crate::blocks::Blocks;
use crate::choice::{Indexer, TopK};
use crate::conv::Conv;
use crate::fetch::{Earlier, Embed, LookUp, SelectRows};
use crate::isa::WithSimd;
use crate::latent::Latents;
use crate::matmul::{Matmuls, WeightStore};
use crate::pool::Pool;
use crate::rows::RowProgram;
use crate::scan::Scan;
use crate::simd::Simd;
use tensorweld_codegen::{Fused, KvCacheType, Program, Result, Step, Work};
use tensorweld_reference::host::{Fallback, HeadLayout, StateView};

/// The most segments whose slots a kernel works on between two barriers.
pub(crate) const SEGMENTS_PER_JOB: usize = 32;

/// One step, compiled.
pub(crate) trait Kernel: Send + Sync {
    /// What was chosen, for dumps.
    fn describe(&self) -> String;

    /// The scratch memory that each thread needs, in 32-bit words.
    fn scratch_words(&self) -> usize {
        0
    }

    fn run(&self, launch: Launch<'_, '_>);
}

/// One run of a step.
pub(crate) struct Launch<'a, 'o> {
    pub pool: &'a mut Pool,
    pub batch: &'a Batch,
    /// The rows of the results. Never zero.
    pub rows: usize,
    /// The step's reads, cut to this batch's rows. Those of state and of packed weights are empty.
    pub inputs: &'a [&'a [f32]],
    pub outputs: &'a mut [&'o mut [f32]],
    /// Every repacked matrix.
    pub weights: &'a [u8],
    pub state: Option<StateView<'a>>,
}

impl Kernel for Fallback {
    fn describe(&self) -> String {
        let slow = "reference (slow: no CPU kernel takes this op with these shapes)";
        if self.has_kernel() { "the op's own kernel" } else { slow }.to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        Fallback::run(self, launch.batch, launch.inputs, launch.state, launch.outputs[0], Some(launch.pool));
    }
}

impl Threads for Pool {
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        Pool::for_chunks(self, values, size.max(1), |index, chunk, _| work(index, chunk));
    }
}

/// Stands for a step that the executor does itself.
struct Transfer;

impl Kernel for Transfer {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    fn run(&self, _: Launch<'_, '_>) {
        unreachable!("a part of a model runs stage by stage");
    }
}

/// Chooses a kernel for every step, and notes the matrices that they need in `store`.
pub(crate) struct ChooseKernels<'a> {
    pub fused: &'a Fused,
    pub checkpoint: &'a Checkpoint,
    pub cache: KvCacheType,
    pub store: &'a mut WeightStore,
    /// Kernels that hold memory, by their op and operands.
    pub holders: HashMap<String, Arc<dyn Kernel>>,
}

impl WithSimd for ChooseKernels<'_> {
    type Output = Result<Vec<Arc<dyn Kernel>>>;

    fn with<S: Simd>(mut self, s: S) -> Self::Output {
        let mut programs = HashMap::new();
        self.fused.steps.iter().map(|step| self.choose(s, step, &mut programs)).collect()
    }
}

impl<'a> ChooseKernels<'a> {
    fn choose<S: Simd>(
        &mut self,
        s: S,
        step: &'a Step,
        programs: &mut HashMap<&'a Program, Arc<dyn Kernel>>,
    ) -> Result<Arc<dyn Kernel>> {
        match &step.work {
            Work::Rows(program) => {
                Ok(programs.entry(program).or_insert_with(|| Arc::new(RowProgram::new(s, program))).clone())
            }
            Work::Matmuls(units) => {
                Ok(Arc::new(Matmuls::new(s, &self.fused.graph, step, units, self.checkpoint, self.store)?))
            }
            Work::Receive | Work::Send => Ok(Arc::new(Transfer)),
            Work::Anchor(id) => match self.fused.graph.state(*id).map_or(self.cache, |state| self.cache.of(state)) {
                KvCacheType::F16 => self.anchor::<S, f16>(s, *id),
                KvCacheType::F32 | KvCacheType::Int8 | KvCacheType::Int4 => self.anchor::<S, f32>(s, *id),
            },
        }
    }

    /// One kernel for all equal anchors.
    fn shared<K: Kernel + 'static>(&mut self, id: NodeId, make: impl FnOnce() -> K) -> Arc<dyn Kernel> {
        let key = format!("{:?}{:?}", self.fused.graph[id].op, self.fused.graph.input_types(id));
        self.holders.entry(key).or_insert_with(|| Arc::new(make())).clone()
    }

    fn anchor<S: Simd, E: Cached>(&mut self, s: S, id: NodeId) -> Result<Arc<dyn Kernel>> {
        let graph = &self.fused.graph;
        let (op, operands) = (&graph[id].op, graph.input_types(id));
        let layout = || graph.state(id).and_then(HeadLayout::of).expect("validation found a cache");
        Ok(if op.anchor::<ops::Embed>().is_some() {
            let weight = graph[graph.inputs(id)[1]].op.weight().expect("validation found a weight");
            Arc::new(Embed { weight: weight.clone(), blocks: weight.blocks(self.checkpoint)? })
        } else if op.anchor::<ops::SelectRows>().is_some() {
            Arc::new(SelectRows { width: operands[0].width(), run: 1 })
        } else if let Some(&ops::JoinRows { run }) = op.anchor() {
            Arc::new(SelectRows { width: operands[0].width(), run })
        } else if let Some(&op) = op.anchor() {
            Arc::new(Earlier { op, width: operands[0].width() })
        } else if op.anchor::<ops::LookUp>().is_some() {
            Arc::new(LookUp { width: operands[1].shape.last() })
        } else if op.anchor::<ops::Append>().is_some() {
            Arc::new(Append::<S, E>::new(s, layout(), &operands))
        } else if let Some(&attend) = op.anchor::<ops::Attend>() {
            match attend.value_width {
                None => Arc::new(Attend::<S, E>::new(s, attend, layout(), &operands)),
                Some(_) => self.shared(id, || Latents::<S, E>::new(s, attend, layout(), &operands)),
            }
        } else if let Some(&choice) = op.anchor::<ops::ChooseKeys>() {
            self.shared(id, || Indexer::<S, E>::new(s, choice, layout(), &operands))
        } else if let Some(&ops::TopK { k }) = op.anchor() {
            Arc::new(TopK { width: operands[0].width(), k })
        } else if let Some(&ops::CausalConv { spacing }) = op.anchor() {
            Arc::new(Conv::new(s, spacing, &operands))
        } else if op.anchor::<ops::Pool>().is_some() {
            Arc::new(Blocks::new(s, &operands))
        } else if let Some(scan) = op.anchor::<ops::Scan>().and_then(|it| Scan::new(s, it.shape(&operands), &operands))
        {
            Arc::new(scan)
        } else {
            let own = Fallback::new(graph, id, self.checkpoint)?.expect("the step is an anchor");
            Arc::new(if op.anchor::<ops::NGrams>().is_some() { own.with_scattered_reads() } else { own })
        })
    }
}
