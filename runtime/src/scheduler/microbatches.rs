//! Keeps a pipeline's devices busy in decode, with several forward passes in flight over disjoint requests.
//!
//! Microbatches are not fixed groups. Each takes its share of the requests that are ready, so requests may come and go.

use tensorweld_codegen::{PassResults, PassSampling};

use super::Scheduler;
use super::commit::Logits;
use super::plan::BatchPlan;
use super::task::Wait;
use crate::Result;

/// The decoding requests of the next forward pass.
pub(super) struct Dealt {
    /// For each running request, whether it decodes in that pass.
    pub is_decoding: Vec<bool>,
    /// The number of running requests that decode, in that pass or in others.
    pub all_decoding: usize,
    /// The number of microbatches that those are spread over.
    pub microbatches: usize,
}

impl Scheduler {
    /// Chooses the requests that decode in the next forward pass. Outside a pipeline, those are all that are ready. In
    /// one, they are an equal share, of those that have waited longest.
    pub(super) fn deal_decoding(&mut self) -> Dealt {
        let mut is_decoding = Vec::from_iter(self.running.iter().map(|task| task.is_decoding(self.runner.context)));
        let mut ready = Vec::from_iter((0..is_decoding.len()).filter(|&index| is_decoding[index]));
        if self.runner.pipeline_depth() == 1 {
            return Dealt { is_decoding, all_decoding: ready.len(), microbatches: 1 };
        }
        let all_decoding = ready.len() + self.running.iter().filter(|task| task.is_in_microbatch()).count();
        let counts = self.runner.microbatch_counts(all_decoding);
        // A request that waits for a token mask is back in a moment, so the load is the same.
        let masked = self.running.iter().filter(|task| matches!(task.wait, Some(Wait::Mask(_)))).count();
        let microbatches =
            if self.policy.tunes_microbatches { self.tuner.choose(all_decoding + masked, &counts) } else { counts[0] };

        let in_flight = self.microbatches.iter().filter(|plan| plan.decoding > 0).count();
        let share = match microbatches.saturating_sub(in_flight) {
            0 => 0,
            free => all_decoding.div_ceil(microbatches).min(ready.len().div_ceil(free)),
        };
        ready.sort_by_key(|&index| self.running[index].last_sampled);
        for &index in &ready[share..] {
            is_decoding[index] = false;
        }
        Dealt { is_decoding, all_decoding, microbatches }
    }

    /// Submits a microbatch, unless it is empty. If no other can follow it yet, the oldest is committed.
    pub(super) fn advance_pipeline(&mut self, plan: BatchPlan) -> Result<()> {
        let is_empty = plan.requests.is_empty();
        if !is_empty {
            self.submit_microbatch(plan)?;
        }
        if is_empty || self.microbatches.len() == self.runner.pipeline_depth() {
            self.commit_microbatch()?;
        }
        if self.running.is_empty() {
            self.settle();
        }
        Ok(())
    }

    /// Waits for the oldest microbatch, if there is one, and gives its requests their tokens.
    pub(super) fn commit_microbatch(&mut self) -> Result<()> {
        let Some(plan) = self.microbatches.pop_front() else { return Ok(()) };
        let PassResults { samples, kept_logits, seconds } = self.runner.take_microbatch()?;
        self.hand_out(&plan, samples, Logits::KeptOnHost(&kept_logits), seconds);
        self.spare_logits = kept_logits;
        Ok(())
    }

    fn submit_microbatch(&mut self, plan: BatchPlan) -> Result<()> {
        let params = self.sampling_params(&plan);
        let mut kept_logits = std::mem::take(&mut self.spare_logits);
        kept_logits.resize(plan.kept_rows * self.runner.vocabulary, 0.0);
        let expects_drafter = plan.draft_tokens > 0 && self.runner.has_builtin_drafter();
        let sampling = PassSampling { kept_logits, expects_drafter, ..self.runner.pass_sampling(params) };
        self.submit_forward(&plan, Some(sampling))?;

        // A prompt's next chunk need not wait for this one, so only a request that is being sampled does.
        for task in self.running.iter_mut().filter(|task| task.pending_row.is_some()) {
            task.wait = Some(Wait::Microbatch);
        }
        self.microbatches.push_back(plan);
        Ok(())
    }
}
