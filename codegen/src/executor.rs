//! The interface of a loaded model.

use tensorweld_graph::Batch;

use crate::sampling::SamplingParams;
use crate::{Bucket, Ceilings, Observation, Result, TransferBuffer};

/// One piece of the sequences' state, over all layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateItem {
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

    /// Runs one pipeline stage of a model that is split over devices, with the transfers at both ends, unless the batch
    /// is for another entry point. A forward pass's stages come in order, with no other forward pass between them.
    fn run_stage(&mut self, _batch: &Batch, _stage: usize, _transfers: &mut TransferBuffer<'_>) -> Result<()> {
        Err(tensorweld_graph::Error("this backend cannot share a model with other devices".to_owned()).into())
    }

    /// Waits until every step has ended.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// The rows that the last step gave for the graph's output of this name.
    fn output(&mut self, name: &str) -> Result<&[f32]>;

    /// Waits for the last step, and draws a token from each row of an output, as the host's sampler defines. There is a
    /// draw and a place in `tokens` for every row, of which there may be none; it then need not wait.
    fn sample(&mut self, output: &str, draws: &[SamplingParams], tokens: &mut [Option<u32>]) -> Result<()>;

    /// Copies a slot to another slot, or a page to another page. Both are reserved.
    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()>;

    /// Appends a slot or a page to `out`, in this executor's own layout.
    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()>;

    /// Fills a slot or a page from the front of `bytes`, which an equal executor's `read_state` gave.
    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()>;

    /// Looks into the next step.
    fn observe(&mut self, watch: &Observation) -> Result<()>;

    /// Waits for that step, which was `batch`, and returns what each device saw of it.
    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>>;

    /// Measures what each device can do at best. The reference has no kernels to measure with, and gives nothing.
    fn ceilings(&mut self) -> Result<Vec<Ceilings>>;

    /// The largest step that it runs, if its memory allows less than the batch that it was compiled for.
    fn limit(&self) -> Option<Bucket> {
        None
    }
}
