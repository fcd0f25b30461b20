//! Drafts with a separate, smaller model that has the same tokenizer.

use std::collections::HashMap;

use super::estimates::Acceptance;
use super::{AcceptanceRates, DraftJob, Drafter};
use crate::kv_cache::{Sequence, common_prefix_len};
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::{Error, Result};

pub(super) struct DraftModel {
    runner: ModelRunner,
    /// The draft model's own state for each request.
    sequences: HashMap<RequestId, Sequence>,
    /// The sequence of the last request to end. The next may well continue its tokens, if it has the same cache scope.
    spare: Sequence,
    acceptance: Acceptance,
}

impl DraftModel {
    pub fn new(runner: ModelRunner) -> Self {
        Self { runner, sequences: HashMap::new(), spare: Sequence::default(), acceptance: Acceptance::new(0.7) }
    }

    /// Catches up with a job's tokens, and then drafts. It prefills at most one batch in a call, and drafts nothing
    /// until it has caught up, so a long prompt holds no reply up for long.
    fn draft_one(&mut self, job: &mut DraftJob<'_>, target_vocabulary: usize) -> Result<()> {
        let runner = &mut self.runner;
        let sequence = self.sequences.entry(job.id).or_insert_with(|| {
            let mut spare = std::mem::take(&mut self.spare);
            if !job.sequence.scope.shares_with(spare.scope) {
                runner.truncate(&mut spare, 0);
            }
            spare.scope = job.sequence.scope;
            spare
        });
        let tokens = job.sampler.tokens();
        let reusable = common_prefix_len(sequence.tokens(), &tokens[..tokens.len() - 1]);
        let uncomputed = &tokens[runner.truncate(sequence, reusable)..];
        if uncomputed.len() > runner.max_batch_tokens() {
            runner.extend(sequence, &uncomputed[..runner.max_batch_tokens()], None)?;
            return Ok(());
        }
        let mut sampled = runner.extend(sequence, uncomputed, Some(job.sampler.params()))?;

        // Recurrent state cannot go back over several forward passes, so a fork takes the draft tokens.
        let needs_fork = !runner.can_truncate && tokens.len() + 1 < job.max_len;
        let mut fork = needs_fork.then(|| runner.fork(sequence, tokens.len(), job.max_len)).transpose()?;
        let mut decode = || {
            while let Some(token) = sampled.filter(|&token| (token as usize) < target_vocabulary) {
                job.sampler.push(token);
                if job.sampler.tokens().len() == job.max_len {
                    break;
                }
                sampled = runner.extend(fork.as_mut().unwrap_or(sequence), &[token], Some(job.sampler.params()))?;
            }
            Ok(())
        };
        let outcome = decode();
        runner.free(fork.unwrap_or_default());
        outcome
    }
}

impl Drafter for DraftModel {
    fn predict_acceptance(&mut self, _: RequestId, tokens: &[u32]) -> AcceptanceRates {
        let rate = self.acceptance.next_rate();
        std::array::from_fn(|offset| if tokens.len() + offset < self.runner.context { rate } else { 0.0 })
    }

    fn draft(&mut self, target: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        for job in jobs {
            match self.draft_one(job, target.vocabulary) {
                // The reply can do without drafts.
                Err(Error::Resources(_) | Error::UnknownToken { .. }) => self.acceptance.record(false),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn record_verification(&mut self, drafted: usize, accepted: usize) {
        self.acceptance.record_draft(drafted, accepted);
    }

    fn forget(&mut self, id: RequestId) {
        if let Some(sequence) = self.sequences.remove(&id) {
            self.runner.free(std::mem::replace(&mut self.spare, sequence));
        }
    }
}
