//! Drafts with a model's own multi-token prediction (MTP) head, whose KV cache is part of each sequence's.

use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::estimates::Acceptance;
use super::{AcceptanceRates, DraftJob, Drafter};
use crate::Result;
use crate::request::RequestId;
use crate::runner::{DraftInput, ModelRunner};

pub(super) struct MtpDrafter {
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
    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        loop {
            let mut unfinished: Vec<&mut DraftJob> =
                jobs.iter_mut().filter(|job| job.sampler.tokens().len() < job.max_len).collect();
            if unfinished.is_empty() {
                return Ok(());
            }
            runner.forward_drafter(unfinished.iter().map(|job| {
                let position = job.sampler.tokens().len() - 1;
                DraftInput { sequence: job.sequence, position, tokens: &job.sampler.tokens()[position..] }
            }))?;
            let sampled = runner.sample(&Vec::from_iter(unfinished.iter().map(|job| job.sampler.params())))?;
            for (job, token) in unfinished.iter_mut().zip(sampled) {
                match token {
                    Some(token) => job.sampler.push(*token),
                    // The logits are not numbers, so this draft ends here.
                    None => job.max_len = 0,
                }
            }
        }
    }

    fn record_verification(&mut self, drafted: usize, accepted: usize) {
        self.acceptance.record_draft(drafted, accepted);
    }
}
