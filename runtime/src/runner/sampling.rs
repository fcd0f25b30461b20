//! Samples from a forward pass's logits, at once or behind the work that is queued on the device.

use tensorweld_codegen::RunAhead;
use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_graph::Rows;

use super::ModelRunner;
use crate::{Error, Result};

/// Sampling that has been started. Each must be [taken](ModelRunner::take_samples), in the order of their start.
#[must_use]
pub(crate) enum PendingSamples {
    /// The executor samples only at once, and has done so.
    Done(Vec<Sample>),
    /// This many rows are queued on the device.
    Queued(usize),
}

impl ModelRunner {
    /// Samples a token from each row of the last forward pass's logits, on the device, and waits for them.
    pub fn sample(&mut self, params: &[SamplingParams]) -> Result<&[Sample]> {
        assert_eq!(params.len(), self.batch.rows(Rows::Outputs), "each row of logits needs sampling parameters");
        self.samples.resize(params.len(), Sample::default());
        self.executor.sample(self.logits_name(), params, &mut self.samples).map_err(Error::from_backend)?;
        Ok(&self.samples)
    }

    /// Whether a forward pass can be queued whose tokens are [still being
    /// sampled](tensorweld_graph::Batch::sampled_token).
    pub fn can_run_ahead(&mut self) -> bool {
        self.executor.run_ahead().is_some()
    }

    /// Starts what [`sample`](Self::sample) does. If the runner can run ahead, it does not wait, and the first
    /// `kept_rows` rows of logits outlast the next forward pass.
    pub fn start_sampling(&mut self, params: &[SamplingParams], kept_rows: usize) -> Result<PendingSamples> {
        let output = self.logits_name();
        match self.executor.run_ahead() {
            Some(queue) => queue.queue_sampling(output, params, kept_rows).map_err(Error::from_backend)?,
            None => return Ok(PendingSamples::Done(self.sample(params)?.to_vec())),
        }
        Ok(PendingSamples::Queued(params.len()))
    }

    /// Waits for sampling that was started, but not for any work that was queued after it.
    pub fn take_samples(&mut self, pending: PendingSamples) -> Result<Vec<Sample>> {
        match pending {
            PendingSamples::Done(samples) => Ok(samples),
            PendingSamples::Queued(rows) => {
                let mut samples = vec![Sample::default(); rows];
                self.queue().take_samples(&mut samples).map_err(Error::from_backend)?;
                Ok(samples)
            }
        }
    }

    /// Reads one row of the last forward pass's logits back from the device.
    pub fn logits_row(&mut self, row: usize) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.vocabulary];
        self.executor.output_row(self.logits_name(), row, &mut logits).map_err(Error::from_backend)?;
        Ok(logits)
    }

    /// Queues the read of a row of logits that the last sampling kept.
    pub fn request_kept_logits(&mut self, row: usize) -> Result<()> {
        self.queue().queue_kept_row(row).map_err(Error::from_backend)
    }

    /// Waits for the oldest row that was [requested](Self::request_kept_logits).
    pub fn take_kept_logits(&mut self) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.vocabulary];
        self.queue().take_kept_row(&mut logits).map_err(Error::from_backend)?;
        Ok(logits)
    }

    /// Forgets all sampling, all rows and all microbatches that have not been taken.
    pub fn abandon_samples(&mut self) {
        if let Some(queue) = self.executor.run_ahead() {
            queue.abandon();
        }
        if let Some(queue) = self.executor.pass_queue() {
            queue.abandon_passes();
        }
    }

    fn queue(&mut self) -> &mut dyn RunAhead {
        self.executor.run_ahead().expect("only a runner that can run ahead queues")
    }
}
