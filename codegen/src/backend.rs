//! The interface that every backend implements, from fused steps to a loaded model.

use std::ops::ControlFlow;

use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Graph, NodeId};

use crate::dump::Steps;
use crate::{Bucket, Executor, Fused, KvCacheType, Memory, RankSettings, Result, Step};

/// Compiles fused steps for one device. The value holds the settings that only its kind of device has.
pub trait Backend {
    /// Whether it can run this step of the graph. A step that it cannot run must be placed on another device.
    fn supports(&self, graph: &Graph, step: &Step) -> bool;

    /// Chooses the kernels and plans the memory. It reads only the checkpoint's headers, and opens no device.
    fn compile(&self, fused: Fused, checkpoint: &Checkpoint, options: CompileOptions)
    -> Result<Box<dyn CompiledModel>>;
}

/// The settings that every backend compiles with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CompileOptions {
    /// The most tokens in a forward pass.
    pub batch: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The most sequences that decode together.
    pub sequences: usize,
    /// The element type of the KV cache.
    pub kv_cache: KvCacheType,
}

/// A model, or one device's part of it, with its kernels chosen and its memory planned. It holds no weights yet.
pub trait CompiledModel {
    /// The steps that it runs. A backend may have changed which values they write.
    fn fused(&self) -> &Fused;

    /// The bytes that it will take on its device.
    fn memory(&self) -> Memory;

    /// Its plan for forward passes of this size, on the device that dumps call `device`.
    fn dump_plan(&self, bucket: Bucket, device: &str) -> Result<Steps>;

    /// The generated source of the kernels that one bucket launches, or with `None`, of all its kernels.
    fn kernel_sources(&self, _bucket: Option<Bucket>) -> Result<Vec<KernelSource>> {
        Ok(Vec::new())
    }

    /// The choices of kernels that decide the bits of its results, if the device and the options do not decide them
    /// all.
    fn arithmetic(&self) -> Option<String> {
        None
    }

    /// Whether any of its matmuls takes FP8 activations.
    fn uses_fp8(&self) -> bool {
        false
    }

    /// The graph's int8 values that it never rounds, because their matmuls read the floats instead.
    fn unquantised(&self) -> Vec<NodeId> {
        Vec::new()
    }

    /// Tests the kernels that depend on details of the hardware, on the device. If some give wrong results, it returns
    /// the model compiled without them.
    fn self_check(&self, _checkpoint: &Checkpoint) -> Result<Option<Box<dyn CompiledModel>>> {
        Ok(None)
    }

    /// Opens the device, builds the kernels there and reads the weights.
    fn load(self: Box<Self>, checkpoint: &Checkpoint, settings: LoadSettings<'_>) -> Result<Box<dyn Executor>>;
}

/// The generated source of one kernel.
#[derive(Debug, Clone)]
pub struct KernelSource {
    /// The name of the kernel's function, which no other kernel of the model has.
    pub name: String,
    /// The file extension of its language.
    pub extension: &'static str,
    /// A whole translation unit.
    pub text: String,
    /// The threads in a thread block.
    pub block_threads: usize,
    /// The shared memory of a thread block, in bytes.
    pub shared_bytes: usize,
}

/// What a backend needs to know when it loads a model.
#[derive(Clone, Copy)]
pub struct LoadSettings<'a> {
    /// The most slots that it may allocate before they are asked for.
    pub max_slots: usize,
    /// The most pages of KV cache that it may allocate before they are asked for.
    pub max_pages: usize,
    /// Hears how many kernels have been built.
    pub on_kernels: ProgressFn<'a>,
    /// Hears how many bytes of weights have been read.
    pub on_weights: ProgressFn<'a>,
    /// Present if the steps are one rank's part of a sharded model.
    pub rank: Option<RankSettings<'a>>,
}

impl LoadSettings<'static> {
    /// No limit on state, and no report of progress.
    pub const DEFAULT: Self = Self {
        max_slots: usize::MAX,
        max_pages: usize::MAX,
        on_kernels: NO_PROGRESS,
        on_weights: NO_PROGRESS,
        rank: None,
    };
}

/// Hears how much of a load is done, and the total, from any thread. It may break to cancel the load.
pub type ProgressFn<'a> = &'a (dyn Fn(u64, u64) -> ControlFlow<()> + Sync);

/// A [`ProgressFn`] that does nothing.
pub const NO_PROGRESS: ProgressFn<'static> = &|_, _| ControlFlow::Continue(());
