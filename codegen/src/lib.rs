//! Fusion passes, the memory plan and the lowering to CPU kernels.
//!
//! [`lower`] rewrites a model's graph so that weights are plain stored matrices. [`fuse`] groups its nodes into steps,
//! which are data that any backend can compile. [`Plan`] places their results in one arena. A backend turns all that
//! into an [`Executor`]. For several devices, [`place`] deals the steps out, and a [`Pipeline`] joins their executors.

pub mod cpu;
pub mod dump;
mod fusion;
mod host;
mod memory;
mod passes;
mod placement;
mod reference;
#[cfg(feature = "testing")]
pub mod testing;
mod watch;

use std::ops::ControlFlow;

pub use fusion::{Fused, Instruction, Matrices, Product, Program, Step, Unit, Work, fuse};
pub use host::{CacheType, Constants, StateLayout};
pub use memory::{ArenaLayout, Bounds, Memory, Plan};
pub use passes::{Rounding, lower, lower_weights, rotate_cache};
pub use placement::{Leg, Member, Parcels, Pipeline, Placed, Role, Route, StageBytes, place};
pub use reference::Reference;
use tensorweld_graph::Batch;
use tensorweld_ops::sampling::Draw;
pub use watch::{Ceilings, Multiplier, Sharing, Watch};

/// Why a graph cannot be compiled or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The graph breaks a rule.
    #[error(transparent)]
    Graph(#[from] tensorweld_graph::Error),
    /// The system refused memory.
    #[error("cannot allocate {bytes} bytes for {purpose}: {cause}")]
    Memory {
        /// How much was asked for.
        bytes: usize,
        /// What it was for.
        purpose: &'static str,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The system refused a thread.
    #[error("cannot start a worker thread: {0}")]
    Thread(std::io::Error),
    /// A GPU cannot be used, or has refused something.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
    /// Every later call to the executor will fail too.
    #[error("{0}")]
    Lost(String),
    /// The caller broke off the load.
    #[error("loading was cancelled")]
    Cancelled,
}

/// The result of compiling or running.
pub type Result<T> = std::result::Result<T, Error>;

/// Hears how much of a load is done, and the total, from any thread. It may break to cancel.
pub type Report<'a> = &'a (dyn Fn(u64, u64) -> ControlFlow<()> + Sync);

/// A [`Report`] that does nothing.
pub const UNREPORTED: Report<'static> = &|_, _| ControlFlow::Continue(());

/// One piece of the sequences' state, over all layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Item {
    /// A sequence's recent and recurrent state.
    Slot(usize),
    /// A page of the cache.
    Page(usize),
}

/// Takes `count` bytes off the front of saved state.
pub fn take_state<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    Ok(bytes.split_off(..count).ok_or_else(|| tensorweld_graph::Error("the saved state is too short".to_owned()))?)
}

/// A loaded model.
///
/// A row of an output depends only on the tokens of its own sequence: not on its batch mates, on how the sequence was
/// cut into steps, or on the number of threads.
pub trait Executor: Send {
    /// Makes sure that state exists for every slot and page below these counts.
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()>;

    /// Runs one step. Its state must be reserved, its tokens within the row bound, and its ids within the vocabulary.
    fn run(&mut self, batch: &Batch) -> Result<()>;

    /// Waits until every step has ended.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// The rows that the last step gave for the graph's output of this index.
    fn output(&mut self, index: usize) -> Result<&[f32]>;

    /// Waits for the last step, and draws a token from each row of an output, as the host's sampler defines. There is a
    /// draw and a place in `tokens` for every row, of which there may be none; it then need not wait.
    fn sample(&mut self, output: usize, draws: &[Draw], tokens: &mut [Option<u32>]) -> Result<()>;

    /// Copies a slot to another slot, or a page to another page. Both are reserved.
    fn copy_state(&mut self, from: Item, to: usize) -> Result<()>;

    /// Appends a slot or a page to `out`, in this executor's own layout.
    fn read_state(&mut self, item: Item, out: &mut Vec<u8>) -> Result<()>;

    /// Fills a slot or a page from the front of `bytes`, which an equal executor's `read_state` gave.
    fn write_state(&mut self, item: Item, bytes: &mut &[u8]) -> Result<()>;

    /// Looks into the next step.
    fn watch(&mut self, watch: &Watch) -> Result<()>;

    /// Waits for that step, which was `batch`, and returns what each device saw of it.
    fn seen(&mut self, batch: &Batch) -> Result<Vec<Watch>>;

    /// Measures each device.
    fn ceilings(&mut self) -> Result<Vec<Ceilings>>;

    /// The largest step that it runs, if its memory allows less than the batch that it was compiled for.
    fn limit(&self) -> Option<Bounds> {
        None
    }
}
