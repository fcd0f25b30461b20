//! The interface of a loaded model.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_graph::Batch;

use crate::sampling::{OwnedSamplingParams, Sample, SamplingParams};
use crate::{Bucket, Ceilings, Observation, Result, TransferBuffer};

/// A model that is loaded on one or several devices, with its KV cache and the other state of its sequences.
///
/// A row of an output depends only on the tokens of its own sequence: not on the rest of the batch, on how the sequence
/// was cut into forward passes, or on the number of threads.
pub trait Executor: Send {
    /// Makes sure that state exists for every slot and page below these counts.
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()>;

    /// Starts a forward pass, which may still be running when this returns. The batch's state must be reserved, its
    /// size within the [limit](Self::limit), and its token ids within the vocabulary.
    fn run(&mut self, batch: &Batch) -> Result<()>;

    /// Runs some fused steps of a forward pass, and waits for them. The model must have one pipeline stage. Chunks come
    /// in order from step 0, and a pass may be left unfinished. An executor without steps runs it all as the first.
    fn run_chunk(&mut self, batch: &Batch, steps: Range<usize>) -> Result<()> {
        if steps.start == 0 { self.run(batch) } else { Ok(()) }
    }

    /// Runs one pipeline stage of a model that is split over devices, with the transfers at both ends, unless the batch
    /// is for another entry point. A forward pass's stages come in order, with no other forward pass between them.
    fn run_stage(&mut self, _batch: &Batch, _stage: usize, _transfers: &mut TransferBuffer<'_>) -> Result<()> {
        Err(tensorweld_graph::Error("this backend cannot share a model with other devices".to_owned()).into())
    }

    /// Waits until every forward pass has ended.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for the last forward pass, and returns the rows that it gave for the graph's output of this name.
    fn output(&mut self, name: &str) -> Result<&[f32]>;

    /// Waits for the last forward pass, and fills `out` with one row of the named output.
    fn output_row(&mut self, name: &str, row: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.output(name)?[row * out.len()..][..out.len()]);
        Ok(())
    }

    /// Waits for the last forward pass, and samples a token from each row of the named output, on the device.
    ///
    /// `params` and `samples` have an element for every row. If there are no rows, it need not wait.
    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()>;

    /// Its means to queue a forward pass before the last one's tokens have reached the host, if it has them.
    fn run_ahead(&mut self) -> Option<&mut dyn RunAhead> {
        None
    }

    /// Its means to work on several forward passes at once, each on another device, if it has them.
    fn pass_queue(&mut self) -> Option<&mut dyn PassQueue> {
        None
    }

    /// Copies a slot to another slot, or a page to another page. Both must be reserved.
    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()>;

    /// Appends the bytes of a slot or a page to `out`, in this executor's own layout.
    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()>;

    /// Fills a slot or a page from the front of `bytes`, which [`read_state`](Self::read_state) of an equal executor
    /// gave.
    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()>;

    /// Asks for the values and timings that `request` names to be recorded during the next forward pass.
    fn observe(&mut self, request: &Observation) -> Result<()>;

    /// Waits for the observed forward pass, which ran `batch`, and returns what each device recorded.
    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>>;

    /// Measures what each device can do at best. The reference has no kernels to measure with, and gives nothing.
    fn ceilings(&mut self) -> Result<Vec<Ceilings>>;

    /// The most pages of KV cache that its kernels can address, whatever the memory.
    fn max_pages(&self) -> usize {
        usize::MAX
    }

    /// The largest batch that it runs, if its device allows less than the batch that it was compiled for.
    fn limit(&self) -> Option<Bucket> {
        None
    }
}

/// Sampling that the host need not wait for. A forward pass that is queued after it may name its tokens by
/// [`Batch::sampled_token`], and takes token 0 for a row that has none.
pub trait RunAhead {
    /// Queues what [`Executor::sample`] does, and keeps a copy of the first `kept_rows` rows until the next sampling.
    fn queue_sampling(&mut self, output: &str, params: &[SamplingParams], kept_rows: usize) -> Result<()>;

    /// Waits for the oldest sampling that has not been taken, but for no work that was queued after it.
    fn take_samples(&mut self, samples: &mut [Sample]) -> Result<()>;

    /// Queues the read of one of the kept rows.
    fn queue_kept_row(&mut self, row: usize) -> Result<()>;

    /// Waits for the oldest such read that has not been taken, but for no work that was queued after it.
    fn take_kept_row(&mut self, logits: &mut [f32]) -> Result<()>;

    /// Drops all results that have not been taken.
    fn abandon(&mut self);
}

/// Forward passes that follow each other through a pipeline's devices, each with its own sampling.
///
/// A queued pass takes effect in its order among the calls of the [`Executor`], with one exception: a drafter's pass may
/// overtake it, and so must be for other sequences.
pub trait PassQueue {
    /// The number of passes that it can work on at once, which is at least two.
    fn depth(&self) -> usize;

    /// Queues what [`Executor::run`] and [`Executor::sample`] do. It waits only if the pipeline is full.
    fn queue_pass(&mut self, batch: &Batch, sampling: PassSampling) -> Result<()>;

    /// Waits for the oldest pass that has not been taken, but for none that was queued after it.
    fn take_pass(&mut self) -> Result<PassResults>;

    /// Waits for all passes, and drops the results that have not been taken.
    fn abandon_passes(&mut self);
}

/// What is to be done with a queued pass's logits, before the next pass overwrites them.
pub struct PassSampling {
    /// The name of the graph's output that holds the logits.
    pub output: &'static str,
    /// The number of logits in a row.
    pub vocabulary: usize,
    /// The parameters of each row.
    pub params: Vec<OwnedSamplingParams>,
    /// A buffer that is filled with as many leading rows as it has room for.
    pub kept_logits: Vec<f32>,
    /// Whether a drafter is likely to run once this pass has been taken. The head's device then starts no later pass
    /// until the caller queues or waits for one, so that the drafter need not wait.
    pub expects_drafter: bool,
}

/// What a queued pass gave.
pub struct PassResults {
    /// What each row of logits gave.
    pub samples: Vec<Sample>,
    /// The buffer of [`PassSampling::kept_logits`], filled.
    pub kept_logits: Vec<f32>,
    /// The time that the pass had its devices, without its waits for other passes.
    pub seconds: f64,
}

/// One piece of the sequences' state, over all layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StateItem {
    /// The slot of this index, which holds one sequence's recurrent state and sliding windows.
    Slot(usize),
    /// The page of the KV cache of this index.
    Page(usize),
}

/// Takes `count` bytes off the front of saved state, or fails if there are fewer.
pub fn take_state<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    Ok(bytes.split_off(..count).ok_or_else(|| tensorweld_graph::Error("the saved state is too short".to_owned()))?)
}
