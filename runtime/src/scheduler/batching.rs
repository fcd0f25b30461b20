//! Decides what each running request contributes to the next forward pass: a chunk of prefill, a token, or a draft.

use tensorweld_graph::PAGE_TOKENS;

use super::Scheduler;
use super::task::Task;
use crate::Result;
use crate::runner::LogitsFor;
use crate::sampling::OwnedSamplingParams;
use crate::speculative::{DraftChoice, DraftJob};

/// The most rows of logits in a forward pass that only score prompts. Each is as wide as the vocabulary.
const MAX_SCORED_ROWS: usize = 64;

/// The work of one forward pass.
pub(super) struct ScheduledBatch {
    /// One for each running request, in their order.
    pub requests: Vec<ScheduledRequest>,
    /// The number of requests that decode.
    pub decoding: usize,
    /// The number of tokens in the other requests' chunks.
    pub prefill_tokens: usize,
}

/// One running request's part in a forward pass. It may be empty.
pub(super) struct ScheduledRequest {
    /// The request's next uncomputed tokens, and then any draft tokens.
    pub tokens: Vec<u32>,
    /// How many of the first tokens get a row of logits only to score the prompt token that follows.
    pub scored_rows: usize,
    /// The parameters for sampling after the request's last token, if that is here, and then after each draft token.
    pub sampling: Vec<OwnedSamplingParams>,
    /// The index of the drafter that was asked for a draft.
    pub drafter: Option<usize>,
}

impl ScheduledRequest {
    /// Schedules `length` uncomputed tokens of a task. Any draft is taken off the task's tokens again, and each of its
    /// positions gives the sampling parameters that plain decoding would have had there.
    fn new(task: &mut Task, length: usize, drafter: Option<usize>) -> Self {
        let start = task.computed();
        let sampler = &mut task.request.sampler;
        let end = if drafter.is_some() { sampler.tokens().len() } else { start + length };
        let tokens = sampler.tokens()[start..end].to_vec();
        let mut sampling = Vec::new();
        if end == sampler.tokens().len() {
            sampling.push(sampler.params().into());
            while sampler.tokens().len() > start + length {
                sampler.pop();
                sampling.push(sampler.params().into());
            }
            sampling.reverse();
        }
        let scored_rows = if task.unscored() > 0 { length - sampling.len() } else { 0 };
        Self { tokens, scored_rows, sampling, drafter }
    }

    /// The draft tokens at the end of its tokens.
    pub fn drafts(&self) -> &[u32] {
        let count = self.sampling.len().saturating_sub(1);
        &self.tokens[self.tokens.len() - count..]
    }

    pub fn logits(&self) -> LogitsFor {
        match (self.scored_rows, self.sampling.len()) {
            (0, 0) => LogitsFor::None,
            (0, 1) => LogitsFor::Last,
            (0, _) => LogitsFor::Drafts,
            _ => LogitsFor::All,
        }
    }
}

impl Scheduler {
    /// Plans the next forward pass. If it has no prefill, this runs the drafters.
    pub(super) fn schedule(&mut self) -> Result<ScheduledBatch> {
        let decoding = self.running.iter().filter(|task| task.is_decoding()).count();
        let token_counts = self.share_token_budget(decoding);
        let prefill_tokens = token_counts.iter().sum::<usize>() - decoding;
        // Beside a prefill, a draft token costs as much as a prompt token, and the time is better spent on that.
        let drafters = if prefill_tokens == 0 { self.draft(decoding)? } else { vec![None; token_counts.len()] };

        let mut requests = Vec::new();
        for ((task, length), drafter) in self.running.iter_mut().zip(token_counts).zip(drafters) {
            requests.push(ScheduledRequest::new(task, length, drafter));
        }
        Ok(ScheduledBatch { requests, decoding, prefill_tokens })
    }

    /// How many uncomputed tokens each running request gets.
    ///
    /// Every decoding request has its one. Of the budget for prefill, the oldest prompt has half, so that it never starves,
    /// and the shortest have the rest, so that they are not held up.
    fn share_token_budget(&self, decoding: usize) -> Vec<usize> {
        let max_scored_rows = (self.runner.max_logit_rows().min(MAX_SCORED_ROWS) / self.running.len()).max(1);
        let max_chunk = |task: &Task| {
            let until_snapshot =
                task.snapshots.last().map_or(task.uncomputed(), |point| point.position - task.computed());
            let tokens = until_snapshot.min(task.schedulable());
            if task.unscored() > 0 { tokens.min(max_scored_rows) } else { tokens }
        };
        let mut token_counts: Vec<usize> = self.running.iter().map(|task| usize::from(task.is_decoding())).collect();
        let is_prefilling = |&index: &usize| token_counts[index] == 0 && self.running[index].schedulable() > 0;
        let mut prefills: Vec<usize> = (0..self.running.len()).filter(is_prefilling).collect();

        let mut budget = self.pacing.prefill_budget(decoding > 0).min(self.runner.max_batch_tokens() - decoding);
        // A short prompt gets its first token only when the forward pass ends, so a long one must not fill that pass.
        let shared_budget = self.pacing.shared_prefill_budget();
        let is_short = |&index: &usize| self.running[index].uncomputed() <= shared_budget / 2;
        if prefills.iter().any(is_short) && !prefills.iter().all(is_short) {
            budget = budget.min(shared_budget);
        }

        let half = budget.div_ceil(2);
        let mut grant = |index: usize, limit: usize| {
            let granted = (max_chunk(&self.running[index]) - token_counts[index]).min(limit).min(budget);
            token_counts[index] += granted;
            budget -= granted;
        };
        if let Some(&oldest) = prefills.first() {
            grant(oldest, half);
        }
        prefills.sort_by_key(|&index| self.running[index].uncomputed());
        for index in prefills {
            grant(index, usize::MAX);
        }
        token_counts
    }

    /// Appends draft tokens to the tokens of decoding requests, and returns the drafter of each running request.
    fn draft(&mut self, decoding: usize) -> Result<Vec<Option<usize>>> {
        // Verification samples one token more than there are drafts.
        let max_rows = self.runner.max_logit_rows() / decoding - 1;
        let context = self.runner.context;
        let mut drafters = Vec::new();
        let mut jobs = Vec::new();
        for task in &mut self.running {
            let id = task.id();
            let length = task.tokens().len();
            let remaining = (task.request.max_tokens - task.request.sampler.reply_len()).min(context - length);
            let max_drafts = max_rows.min(remaining.saturating_sub(1));
            let is_wanted = task.request.wants_drafts && task.is_decoding();
            let choice = is_wanted.then(|| self.speculator.choose(id, task.tokens(), decoding, max_drafts)).flatten();
            drafters.push(choice.map(|choice| choice.drafter));
            let Some(DraftChoice { drafter, length: drafts }) = choice else { continue };

            // A draft is not worth evicting for. Without a free page, it stops at the end of the last one.
            let capacity = (length + drafts.max(self.speculator.block_len(drafter).unwrap_or(0))).min(context);
            let max_len = match self.runner.reserve(&mut task.sequence, capacity) {
                Ok(()) => length + drafts,
                Err(_) => length.next_multiple_of(PAGE_TOKENS).min(length + drafts),
            };
            if max_len > length {
                jobs.push((
                    drafter,
                    DraftJob { id, sequence: &task.sequence, sampler: &mut task.request.sampler, max_len },
                ));
            }
        }
        self.speculator.draft(&mut self.runner, jobs, decoding)?;
        Ok(drafters)
    }
}
