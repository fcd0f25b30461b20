//! Drafts a token at a time with what is built into the model's graph: a multi-token prediction (MTP) head, EAGLE-3 or
//! an assistant. Its state is part of each sequence's.

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_graph::{Batch, MAX_DRAFT_TOKENS};

use super::estimates::Acceptance;
use super::{AcceptanceRates, DraftJob, Drafter};
use crate::Result;
use crate::request::RequestId;
use crate::runner::{DraftInput, ModelRunner, PendingSamples};

pub(crate) struct MtpDrafter {
    acceptance: Acceptance,
}

impl Default for MtpDrafter {
    fn default() -> Self {
        Self { acceptance: Acceptance::new(0.7) }
    }
}

impl Drafter for MtpDrafter {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        [self.acceptance.next_rate(); MAX_DRAFT_TOKENS]
    }

    /// Each pass of the head adds one token to every draft that is still too short.
    ///
    /// On a GPU all the passes are queued at once, and each takes its tokens from the device's sampler. Their penalties
    /// then leave out the draft's own tokens, which can only cost some acceptance.
    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        let max_queued = if runner.can_run_ahead() { MAX_DRAFT_TOKENS } else { 1 };
        // With the longest drafts first, a job has the same row in every pass.
        jobs.sort_by_key(|job| std::cmp::Reverse(missing_tokens(job)));
        while jobs.first().is_some_and(|job| missing_tokens(job) > 0) {
            let passes = 0..missing_tokens(&jobs[0]).min(max_queued);
            let queued = passes.map(|ahead| queue_pass(runner, jobs, ahead)).collect::<Result<Vec<_>>>()?;
            for samples in queued {
                for (job, sample) in jobs.iter_mut().zip(runner.take_samples(samples)?) {
                    // Whatever follows logits that are not numbers is as good a draft as any.
                    job.sampler.push(sample.token.unwrap_or(0));
                }
            }
        }
        Ok(())
    }

    fn record_verification(&mut self, drafted: usize, accepted: usize) {
        self.acceptance.record_draft(drafted, accepted);
    }
}

fn missing_tokens(job: &DraftJob<'_>) -> usize {
    job.max_len.saturating_sub(job.sampler.tokens().len())
}

/// Starts the pass of the head that follows `ahead` others whose tokens the host does not have yet.
fn queue_pass(runner: &mut ModelRunner, jobs: &[DraftJob<'_>], ahead: usize) -> Result<PendingSamples> {
    let jobs = &jobs[..jobs.partition_point(|job| missing_tokens(job) > ahead)];
    let last_position = |job: &DraftJob| job.sampler.tokens().len() - 1;
    let token = |(row, job): (usize, &DraftJob)| {
        [if ahead == 0 { job.sampler.tokens()[last_position(job)] } else { Batch::sampled_token(row) }]
    };
    let tokens = Vec::from_iter(jobs.iter().enumerate().map(token));
    runner.forward_drafter(jobs.iter().zip(&tokens).map(|(job, tokens)| DraftInput {
        sequence: job.sequence,
        position: last_position(job) + ahead,
        tokens,
    }))?;
    let params = jobs.iter().map(|job| SamplingParams { noise: job.sampler.noise(ahead), ..job.sampler.params() });
    runner.start_sampling(&Vec::from_iter(params), 0)
}
