//! Routed experts that live in system memory while a GPU runs the rest of their layers.
//!
//! The GPU backend runs an *offloaded* step of matmuls itself, and asks the CPU backend, through [`HostExperts`], for
//! the products with the experts that it does not hold. An expert gives the same bits on both:
//!
//! - There is one copy of its weights, in the CPU's layout. The GPU multiplies those same bytes by a [`TileProgram`],
//!   which is the CPU kernel's own unpack and order of sums, as data.
//! - All else is always the GPU's work: quantising the activations, and the epilogue, which has become a row program.

mod steps;
mod tile_program;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tensorweld_graph::NodeId;
pub use tile_program::{InputLayout, LaneCode, LaneInstruction, LaneOp, TileProgram};

use crate::{Buffer, ProgressFn, Result};

/// A GPU's offloaded experts, and what it may do to multiply them itself.
#[derive(Clone)]
pub struct Offload {
    /// The CPU's side.
    pub host: Arc<dyn HostExpertPlan>,
    /// The bytes of GPU memory for the expert cache.
    pub cache_bytes: usize,
    /// The bytes of GPU memory through which experts are streamed in a long forward pass. With none, they never are.
    pub stream_bytes: usize,
    /// Whether every forward pass beyond a small batch streams, whatever that costs.
    pub always_streams: bool,
    /// Counts what the loaded model does.
    pub counters: Arc<ExpertCounters>,
}

/// Where the work of offloaded experts has been done. A *product* is that of one token with one expert's matrices in
/// one step.
#[derive(Debug, Default)]
pub struct ExpertCounters {
    /// The products with experts that were in the expert cache, in forward passes that did not stream.
    pub hits: AtomicU64,
    /// The products that the CPU computed.
    pub misses: AtomicU64,
    /// The bytes that were copied into the expert cache after the load.
    pub admitted_bytes: AtomicU64,
    /// The bytes that were streamed.
    pub streamed_bytes: AtomicU64,
    /// Whether the GPU's bits differed from the CPU's at load, so that the CPU computes every product.
    pub is_cpu_only: AtomicBool,
}

/// A fused step whose matmuls are offloaded. Each has a group to itself, with no epilogue.
#[derive(Debug, Clone)]
pub struct OffloadedStep {
    /// The step's index among its device's fused steps.
    pub index: usize,
    /// The number of experts in each stack.
    pub experts: usize,
    /// The number of experts that each token chooses.
    pub top_k: usize,
    /// The distinct activations that the matmuls read.
    pub inputs: Vec<ExpertInput>,
    /// The weight of each matmul.
    pub stacks: Vec<ExpertStack>,
}

impl OffloadedStep {
    /// The bytes of one expert, over all stacks.
    pub fn expert_bytes(&self) -> usize {
        self.stacks.iter().map(|stack| stack.expert_bytes).sum()
    }

    /// The bytes of all experts.
    pub fn bytes(&self) -> usize {
        self.experts * self.expert_bytes()
    }

    /// The bytes of the experts that do not stay in the file.
    pub fn resident_bytes(&self) -> usize {
        self.stacks.iter().map(|stack| stack.resident * stack.expert_bytes).sum()
    }
}

/// Activations as the GPU packs them for offloaded matmuls: for each row and vector, the entry of each group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertInput {
    /// The floats from which they are packed.
    pub floats: NodeId,
    /// The form of an entry.
    pub layout: InputLayout,
    /// The vectors in a row: one for each chosen expert, or 1 if those share it.
    pub vectors: usize,
    /// The groups in a vector.
    pub groups: usize,
}

impl ExpertInput {
    /// The 32-bit words of one row.
    pub fn row_words(self) -> usize {
        self.vectors * self.groups * self.layout.entry_words()
    }
}

/// The matrices of all experts for one matmul, in the CPU's layout.
#[derive(Debug, Clone)]
pub struct ExpertStack {
    /// An index into the step's inputs.
    pub input: usize,
    /// The outputs of a matrix.
    pub outputs: usize,
    /// The bytes of one expert's matrix, which is a run of tiles.
    pub expert_bytes: usize,
    /// The number of experts, from the first on, that are [in memory](HostExperts::memory). The others stay in the file.
    pub resident: usize,
    /// Where the first of them lies there.
    pub start: usize,
    /// How a tile is multiplied.
    pub program: Arc<TileProgram>,
}

impl ExpertStack {
    /// Where an expert lies in the host's memory, unless it stays in the file.
    pub fn place(&self, expert: usize) -> Option<Range<usize>> {
        let start = self.start + expert * self.expert_bytes;
        (expert < self.resident).then_some(start..start + self.expert_bytes)
    }
}

/// The CPU's side of one GPU's offloaded steps, before any weight is read.
pub trait HostExpertPlan: Send + Sync {
    /// The offloaded steps, in order.
    fn steps(&self) -> &[OffloadedStep];

    /// The bytes of system memory that it takes besides the weights, for batches of up to `tokens`.
    fn working_bytes(&self, tokens: usize) -> usize;

    /// Reads and repacks the weights.
    fn load(&self, progress: ProgressFn<'_>) -> Result<Box<dyn HostExperts>>;
}

/// Offloaded experts in system memory, with the CPU's threads. A `step` is an index into [`HostExpertPlan::steps`].
pub trait HostExperts: Send {
    /// The memory that has every resident expert.
    fn memory(&self) -> Arc<Buffer>;

    /// Reads one expert of a stack from the file, and returns it in the layout that it would have in memory.
    fn repack(&mut self, step: usize, stack: usize, expert: usize) -> Result<&[u8]>;

    /// Multiplies each row by those of its `chosen` experts that are not `skipped`, which has an entry for each expert.
    /// `inputs` has the packed rows of each of the step's inputs.
    ///
    /// It returns each stack's results as `[row, choice, output]`. Those of skipped experts are arbitrary.
    fn multiply(&mut self, step: usize, chosen: &[u32], skipped: &[bool], inputs: &[Vec<u32>]) -> &[Vec<f32>];
}
