//! Selects a kernel for each fused step.

use std::collections::HashMap;
use std::sync::Arc;

use half::f16;
use tensorweld_codegen::{Fused, KvCacheType, Program, Result, Step, Work};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::NodeId;
use tensorweld_ops::BuiltinAnchor;
use tensorweld_reference::host::{Fallback, HeadLayout};

use crate::attention::{AppendKv, FlashAttention, KvElement};
use crate::conv::CausalConv;
use crate::gather::{Earlier, Embed, LookUp, SelectRows};
use crate::isa::WithSimd;
use crate::kernel::{Kernel, Launch};
use crate::lora::LoraUpdates;
use crate::matmul::{Matmuls, WeightStore};
use crate::mla::LatentAttention;
use crate::pooling::BlockPooling;
use crate::rows::RowProgram;
use crate::scan::Scan;
use crate::simd::Simd;
use crate::top_k::{Indexer, TopK};

/// Selects a kernel for every step of a model, and reserves room in `store` for the matrices that they need.
pub(crate) struct KernelSelector<'a> {
    fused: &'a Fused,
    checkpoint: &'a Checkpoint,
    cache: KvCacheType,
    rounds_to_bf16: bool,
    store: &'a mut WeightStore,
    /// The kernel of each distinct row program. Most layers repeat the same programs.
    row_programs: HashMap<&'a Program, Arc<dyn Kernel>>,
    /// The kernels that own working memory, by their op and operand types, so that layers share that memory.
    shared_anchors: HashMap<String, Arc<dyn Kernel>>,
}

impl WithSimd for KernelSelector<'_> {
    type Output = Result<Vec<Arc<dyn Kernel>>>;

    fn with<S: Simd>(mut self, s: S) -> Self::Output {
        self.fused.steps.iter().map(|step| self.select(s, step)).collect()
    }
}

impl<'a> KernelSelector<'a> {
    pub fn new(
        fused: &'a Fused,
        checkpoint: &'a Checkpoint,
        cache: KvCacheType,
        rounds_to_bf16: bool,
        store: &'a mut WeightStore,
    ) -> Self {
        Self {
            fused,
            checkpoint,
            cache,
            rounds_to_bf16,
            store,
            row_programs: HashMap::new(),
            shared_anchors: HashMap::new(),
        }
    }

    fn select<S: Simd>(&mut self, s: S, step: &'a Step) -> Result<Arc<dyn Kernel>> {
        let graph = &self.fused.graph;
        match &step.work {
            Work::Rows(program) => {
                Ok(self.row_programs.entry(program).or_insert_with(|| Arc::new(RowProgram::new(s, program))).clone())
            }
            Work::LoraUpdates => Ok(Arc::new(LoraUpdates::new(s, graph, step, self.checkpoint, self.store)?)),
            Work::Matmuls(groups) => {
                let bf16_dot = s.bf16_dot().filter(|_| self.rounds_to_bf16);
                Ok(Arc::new(Matmuls::new(s, graph, step, groups, self.checkpoint, self.store, bf16_dot)?))
            }
            Work::Receive | Work::Send => Ok(Arc::new(Transfer)),
            // A quantised KV cache is dequantised to f32 as it is read.
            Work::Anchor(id) => match graph.state(*id).map_or(self.cache, |state| self.cache.of(state)) {
                KvCacheType::F16 => self.select_anchor::<S, f16>(s, *id),
                KvCacheType::F32 | KvCacheType::Int8 | KvCacheType::Int4 => self.select_anchor::<S, f32>(s, *id),
            },
        }
    }

    /// Selects the kernel for an anchor whose KV cache, if it has one, has elements of type `E`.
    fn select_anchor<S: Simd, E: KvElement>(&mut self, s: S, id: NodeId) -> Result<Arc<dyn Kernel>> {
        let graph = &self.fused.graph;
        let checkpoint = self.checkpoint;
        let operands = graph.input_types(id);
        let layout = || graph.state(id).and_then(HeadLayout::of).expect("validation found a cache");
        let fallback = || Fallback::new(graph, id, checkpoint).map(|kernel| kernel.expect("the step is an anchor"));
        let Some(anchor) = BuiltinAnchor::of(&graph[id].op) else { return Ok(Arc::new(fallback()?)) };
        Ok(match anchor {
            BuiltinAnchor::Append(_) => Arc::new(AppendKv::<S, E>::new(s, layout(), &operands)),
            BuiltinAnchor::Attend(&op) => match op.value_width {
                None => Arc::new(FlashAttention::<S, E>::new(s, op, layout(), &operands)),
                Some(_) => self.shared(id, || LatentAttention::<S, E>::new(s, op, layout(), &operands)),
            },
            BuiltinAnchor::CausalConv(op) => Arc::new(CausalConv::new(s, op.spacing, &operands)),
            BuiltinAnchor::ChooseKeys(&op) => self.shared(id, || Indexer::<S, E>::new(s, op, layout(), &operands)),
            BuiltinAnchor::Earlier(&op) => Arc::new(Earlier { op, width: operands[0].width() }),
            BuiltinAnchor::Embed(_) => {
                let weight = graph[graph.inputs(id)[1]].op.weight().expect("validation found a weight");
                Arc::new(Embed { weight: weight.clone(), blocks: weight.blocks(checkpoint)? })
            }
            BuiltinAnchor::JoinRows(op) => {
                Arc::new(SelectRows { width: operands[0].width(), tokens_per_output: op.run })
            }
            // Fusion puts these into steps of their own kinds, so one that comes here has only its reference.
            BuiltinAnchor::Linear(_) | BuiltinAnchor::Lora(_) => Arc::new(fallback()?),
            BuiltinAnchor::LookUp(_) => Arc::new(LookUp { width: operands[1].shape.last() }),
            BuiltinAnchor::NGrams(_) => Arc::new(fallback()?.with_scattered_reads()),
            BuiltinAnchor::Pool(_) => Arc::new(BlockPooling::new(s, &operands)),
            BuiltinAnchor::ReceiveFromRank(_) | BuiltinAnchor::SendToRanks(_) => Arc::new(Transfer),
            BuiltinAnchor::Scan(op) => match Scan::new(s, op.shape(&operands), &operands) {
                Some(scan) => Arc::new(scan),
                None => Arc::new(fallback()?),
            },
            BuiltinAnchor::SelectRows(_) => Arc::new(SelectRows { width: operands[0].width(), tokens_per_output: 1 }),
            BuiltinAnchor::TopK(op) => Arc::new(TopK { width: operands[0].width(), k: op.k }),
        })
    }

    /// The one kernel that all anchors with this op and these operand types share. `make` builds it for the first.
    fn shared<K: Kernel + 'static>(&mut self, id: NodeId, make: impl FnOnce() -> K) -> Arc<dyn Kernel> {
        let key = format!("{:?}{:?}", self.fused.graph[id].op, self.fused.graph.input_types(id));
        self.shared_anchors.entry(key).or_insert_with(|| Arc::new(make())).clone()
    }
}

/// An anchor without a kernel in this crate runs the CPU kernel that it brings, or else its reference.
impl Kernel for Fallback {
    fn describe(&self) -> String {
        let slow = "reference (slow: no CPU kernel takes this op with these shapes)";
        if self.has_kernel() { "the op's own kernel" } else { slow }.to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        Fallback::run(self, launch.batch, launch.inputs, launch.state, launch.outputs[0], Some(launch.pool));
    }
}

/// Stands for a transfer between pipeline stages or ranks, which the executor does itself.
struct Transfer;

impl Kernel for Transfer {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    fn run(&self, _: Launch<'_, '_>) {
        unreachable!("a part of a model runs stage by stage");
    }
}
