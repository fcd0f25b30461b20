//! Queues a planned forward pass on the device, and then its sampling. Neither waits for a result, if the device can
//! queue.

use std::time::Instant;

use tensorweld_codegen::PassSampling;
use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, OwnedSamplingParams, SamplingParams, Scoring};

use super::Scheduler;
use super::plan::{BatchPlan, InFlight, ScheduledRequest};
use super::task::Task;
use crate::Result;
use crate::runner::{LogitsFor, SequenceInput};

impl Scheduler {
    /// Starts the forward pass, and caches the state of each request that has reached a position for that. A
    /// microbatch comes with its `sampling`.
    pub(super) fn submit_forward(&mut self, plan: &BatchPlan, sampling: Option<PassSampling>) -> Result<()> {
        let indices = self.indices_of(plan);
        let mut tasks = Vec::from_iter(self.running.iter_mut().map(Some));
        let mut inputs = Vec::new();
        for (scheduled, index) in plan.requests.iter().zip(&indices) {
            let task = index.and_then(|index| tasks[index].take()).expect("a planned request is running");
            task.is_ahead = task.pending_row.is_some() && !plan.is_microbatch;
            inputs.push(SequenceInput {
                sequence: &mut task.sequence,
                tokens: &scheduled.tokens,
                logits: scheduled.logits,
            });
        }
        match sampling {
            Some(sampling) => self.runner.queue_microbatch(&mut inputs, sampling)?,
            None => self.runner.submit(&mut inputs)?,
        }

        for (scheduled, index) in plan.requests.iter().zip(indices.into_iter().flatten()) {
            let task = &mut self.running[index];
            let computed = task.computed();
            let ends_prompt =
                !scheduled.sampled_rows.is_empty() && task.request.sampler.reply_len() == 0 && !task.is_ahead;
            if let Some(point) = task.snapshots.pop_if(|point| point.position == computed) {
                let lineage = (!point.is_shared_opening).then_some(task.lineage);
                self.prefix_cache.snapshot(&mut self.runner, &task.sequence, lineage);
            } else if ends_prompt && self.runner.can_truncate {
                // Sharing pages costs nothing, and lets others use the prompt while this reply goes on.
                self.prefix_cache.snapshot(&mut self.runner, &task.sequence, Some(task.lineage));
            }
        }
        Ok(())
    }

    /// Starts the sampling of the last forward pass. Its parameters depend on the tokens of the pass before, so that
    /// one must have been committed.
    pub(super) fn submit_sampling(&mut self, plan: BatchPlan, submitted: Instant) -> Result<InFlight> {
        let owned = self.sampling_params(&plan);
        let params = Vec::from_iter(owned.iter().map(OwnedSamplingParams::params));
        Ok(InFlight { samples: self.runner.start_sampling(&params, plan.kept_rows)?, plan, submitted })
    }

    /// The parameters of each row of a forward pass's logits. It also tells each request which row is its next token's.
    pub(super) fn sampling_params(&mut self, plan: &BatchPlan) -> Vec<OwnedSamplingParams> {
        let mut owned = Vec::new();
        for (scheduled, index) in plan.requests.iter().zip(self.indices_of(plan)) {
            if let Some(task) = index.map(|index| &mut self.running[index]).filter(|task| task.is_as_planned(scheduled))
            {
                task.pending_row = scheduled.sampled_rows.clone().next();
                task.push_sampling_params(scheduled, &mut owned);
            }
            // The rows of a request that has ended or gone another way are sampled too, and their tokens ignored.
            owned.resize_with(scheduled.sampled_rows.end, || SamplingParams::GREEDY.into());
        }
        owned
    }
}

impl Task {
    /// Whether its sequence holds the tokens that were scheduled. It does not if they ran ahead on a token that was
    /// then overridden.
    fn is_as_planned(&self, scheduled: &ScheduledRequest) -> bool {
        scheduled.logits != LogitsFor::Tentative || self.computed() > scheduled.position
    }

    /// Appends the parameters of each of its rows of logits. A row after a draft token has those that plain decoding
    /// would have had there.
    fn push_sampling_params(&mut self, scheduled: &ScheduledRequest, params: &mut Vec<OwnedSamplingParams>) {
        let request = &mut self.request;
        let scoring = |token| Scoring { token, alternatives: request.top_logprobs.unwrap_or(0).min(MAX_ALTERNATIVES) };
        for position in (scheduled.position + 1..).take(scheduled.scored_rows.len()) {
            let token = request.images.model_token(request.sampler.tokens()[position]);
            params.push(SamplingParams { scoring: Some(scoring(Some(token))), ..SamplingParams::GREEDY }.into());
        }
        if scheduled.sampled_rows.is_empty() {
            return;
        }
        let scoring = request.top_logprobs.map(|_| scoring(None));
        params.push(SamplingParams { scoring, ..request.sampler.params() }.into());
        for &token in scheduled.draft_tokens() {
            request.sampler.push(token);
            params.push(SamplingParams { scoring, ..request.sampler.params() }.into());
        }
        for _ in 0..scheduled.drafts {
            request.sampler.pop();
        }
    }
}
