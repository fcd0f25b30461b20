//! One iteration of the scheduler: admit, schedule, run the forward pass, and commit its results.

use std::time::Instant;

use tensorweld_codegen::sampling::SamplingParams;

use super::batching::{ScheduledBatch, ScheduledRequest};
use super::task::Task;
use super::verification::{Verification, Verifier};
use super::{Scheduler, Update};
use crate::Result;
use crate::runner::SequenceInput;
use crate::sampling::OwnedSamplingParams;

impl Scheduler {
    /// Admits requests, or else runs one forward pass. It returns as soon as there are [updates](Self::updates) to send.
    pub fn run_iteration(&mut self) {
        self.reserve_or_preempt();
        if self.admit() || self.prefetch_images() || self.running.is_empty() || self.waits_for_images() {
            return;
        }
        if let Err(error) = self.run_batch() {
            for task in std::mem::take(&mut self.running) {
                self.end(task, Err(error.duplicate()));
            }
        }
    }

    /// Has the images encoded that the next batch may need. Returns true if one has failed, which ends only its own request.
    fn prefetch_images(&mut self) -> bool {
        let upcoming = self.runner.max_batch_tokens();
        for index in 0..self.running.len() {
            if let Err(error) = self.runner.prefetch_images(&mut self.running[index].sequence, upcoming) {
                let task = self.running.remove(index);
                self.end(task, Err(error));
                return true;
            }
        }
        false
    }

    fn run_batch(&mut self) -> Result<()> {
        let batch = self.schedule()?;
        let sampled = self.forward(&batch)?;
        self.commit(&batch, sampled);
        Ok(())
    }

    /// Runs and times the forward pass, and returns the token that the device sampled from each row of logits.
    fn forward(&mut self, batch: &ScheduledBatch) -> Result<Vec<Option<u32>>> {
        let started = Instant::now();
        let mut inputs = Vec::new();
        let mut params = Vec::new();
        for (task, scheduled) in self.running.iter_mut().zip(&batch.requests) {
            inputs.push(SequenceInput {
                sequence: &mut task.sequence,
                tokens: &scheduled.tokens,
                logits: scheduled.logits(),
            });
            // Rows that only score a prompt are sampled too, and their tokens ignored.
            params.extend(std::iter::repeat_n(SamplingParams::GREEDY, scheduled.scored_rows));
            params.extend(scheduled.sampling.iter().map(OwnedSamplingParams::params));
        }
        let sampled = self.runner.forward_and_sample(&mut inputs, &params)?.to_vec();

        let seconds = started.elapsed().as_secs_f64();
        self.pacing.record(batch.prefill_tokens, batch.decoding > 0, seconds);
        if batch.prefill_tokens == 0 {
            let drafts_per_sequence = (params.len() - batch.decoding) as f64 / batch.decoding as f64;
            self.speculator.decode_costs(batch.decoding).measure(drafts_per_sequence, seconds);
        }
        Ok(sampled)
    }

    /// Gives each request its new tokens, and ends those that have finished.
    fn commit(&mut self, batch: &ScheduledBatch, sampled: Vec<Option<u32>>) {
        let mut verifier = Verifier::new(&mut self.runner, sampled);
        let mut verifications = Vec::new();
        for (task, scheduled) in self.running.iter_mut().zip(&batch.requests) {
            verifications.push(verifier.verify(task, scheduled, &mut self.updates));
        }

        let tasks = std::mem::take(&mut self.running).into_iter().zip(&batch.requests);
        for ((mut task, scheduled), Verification { accepted, outcome }) in tasks.zip(verifications) {
            self.advance(&mut task, scheduled, accepted);
            match outcome {
                Some(outcome) => self.end(task, outcome),
                None => self.running.push(task),
            }
        }
    }

    /// Keeps a task's accepted draft tokens, and caches its state if it has reached a position for that.
    fn advance(&mut self, task: &mut Task, scheduled: &ScheduledRequest, accepted: usize) {
        let drafts = scheduled.drafts();
        if let Some(drafter) = scheduled.drafter.filter(|_| !drafts.is_empty()) {
            task.sequence.accept(&drafts[..accepted]);
            self.speculator.record_verification(drafter, drafts.len(), accepted);
            self.updates.push((task.id(), Update::Drafted { drafted: drafts.len(), accepted }));
        }

        let has_sampled = !scheduled.sampling.is_empty();
        let new_tokens = if has_sampled { accepted + 1 } else { 0 };
        let was_in_prompt = task.request.sampler.reply_len() <= new_tokens;
        let computed = task.computed();
        if let Some(point) = task.snapshots.pop_if(|point| point.position == computed) {
            let lineage = (!point.is_shared_opening).then_some(task.lineage);
            self.prefix_cache.snapshot(&mut self.runner, &task.sequence, lineage);
        } else if was_in_prompt && has_sampled && self.runner.can_truncate {
            // Sharing pages costs nothing, and lets others use the prompt while this reply goes on.
            self.prefix_cache.snapshot(&mut self.runner, &task.sequence, Some(task.lineage));
        }
        if was_in_prompt && !has_sampled && !scheduled.tokens.is_empty() {
            self.updates.push((task.id(), Update::Prefilled { done: computed }));
        }
    }
}
