//! Queues forward passes with their sampling, on an executor whose devices can each work on a different one.

use tensorweld_codegen::sampling::OwnedSamplingParams;
use tensorweld_codegen::{Executor, PassQueue, PassResults, PassSampling};
use tensorweld_models::LOGITS;

use super::{ModelRunner, SequenceInput};
use crate::{Error, Result};

fn pass_queue(executor: &mut dyn Executor) -> &mut dyn PassQueue {
    executor.pass_queue().expect("only a pipeline has microbatches")
}

impl ModelRunner {
    /// The number of forward passes that its devices can work on at once.
    pub fn pipeline_depth(&mut self) -> usize {
        self.executor.pass_queue().map_or(1, |queue| queue.depth())
    }

    /// The numbers of microbatches that are worth trying for this many decoding sequences, highest first: all that the
    /// pipeline can take, and the powers of two below that.
    pub fn microbatch_counts(&mut self, sequences: usize) -> Vec<usize> {
        let lower = |&count: &usize| (count > 1).then(|| count.next_power_of_two() / 2);
        std::iter::successors(Some(self.pipeline_depth().min(sequences).max(1)), lower).collect()
    }

    /// Sampling with these parameters that keeps no rows of logits.
    pub fn pass_sampling(&self, params: Vec<OwnedSamplingParams>) -> PassSampling {
        let vocabulary = self.vocabulary;
        PassSampling { output: LOGITS, vocabulary, params, kept_logits: Vec::new(), expects_drafter: false }
    }

    /// Builds the batch, and queues the forward pass with its sampling. The [depth](Self::pipeline_depth) must be above 1.
    pub fn queue_microbatch(&mut self, inputs: &mut [SequenceInput<'_>], sampling: PassSampling) -> Result<()> {
        self.submit_with(inputs, |executor, batch| pass_queue(executor).queue_pass(batch, sampling))
    }

    /// Waits for the oldest microbatch that has not been taken.
    pub fn take_microbatch(&mut self) -> Result<PassResults> {
        pass_queue(&mut *self.executor).take_pass().map_err(Error::from_backend)
    }
}
