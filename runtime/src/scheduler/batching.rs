//! Decides what each running request contributes to the next forward pass: a chunk of prefill, a token, or a draft.

use tensorweld_graph::Batch;

use super::Scheduler;
use super::microbatches::Dealt;
use super::plan::{BatchPlan, ScheduledRequest};
use super::task::Task;
use crate::Result;
use crate::runner::LogitsFor;

/// The most rows of logits in a forward pass that only score prompts. Each is as wide as the vocabulary.
const MAX_SCORED_ROWS: usize = 64;
/// Running ahead rules drafts out, so they are made instead if they promise this many times the tokens a second.
const DRAFT_GAIN_OVER_RUNNING_AHEAD: f64 = 1.1;

impl ScheduledRequest {
    /// Schedules `length` tokens of a task, whose rows of logits begin at `first_row`. If a drafter has appended to the
    /// task's tokens, its draft is taken off them again.
    fn new(task: &mut Task, length: usize, drafter: Option<usize>, first_row: usize) -> Self {
        let position = task.computed();
        let is_tentative = task.may_override_sampling();
        let sampler = &mut task.request.sampler;
        let end = if drafter.is_some() { sampler.tokens().len() } else { position + length };
        let is_at_end = end >= sampler.tokens().len();
        let drafts = end - position - length;
        let tokens = match task.pending_row {
            Some(row) => vec![Batch::sampled_token(row)],
            None => sampler.tokens()[position..end].to_vec(),
        };
        for _ in 0..drafts {
            sampler.pop();
        }

        let sampled = if is_at_end { 1 + drafts } else { 0 };
        let scored = if task.unscored() > 0 { length - sampled } else { 0 };
        let logits = match (scored, sampled) {
            (0, 0) => LogitsFor::None,
            (0, 1) if task.pending_row.is_some() && is_tentative => LogitsFor::Tentative,
            (0, 1) => LogitsFor::Last,
            (0, _) => LogitsFor::Drafts,
            _ => LogitsFor::All,
        };
        let scored_rows = first_row..first_row + scored;
        let sampled_rows = scored_rows.end..scored_rows.end + sampled;
        Self { id: task.id(), position, tokens, drafts, drafter, logits, scored_rows, sampled_rows }
    }
}

impl Scheduler {
    /// Plans the next forward pass, and runs the drafters for it.
    pub(super) fn schedule(&mut self) -> Result<BatchPlan> {
        let Dealt { is_decoding, all_decoding, microbatches } = self.deal_decoding();
        let decoding = is_decoding.iter().filter(|&&is_decoding| is_decoding).count();
        let token_counts = self.share_token_budget(&is_decoding, decoding, all_decoding > 0);
        let prefill_tokens = token_counts.iter().sum::<usize>() - decoding;

        // A lone request is quickest on this thread, and so are those that all decode together.
        let may_overlap = self.running.len() > 1 && (microbatches > 1 || prefill_tokens > 0);
        let is_microbatch = !self.microbatches.is_empty() || (may_overlap && self.runner.pipeline_depth() > 1);

        let choices = self.choose_drafts(&is_decoding, decoding, prefill_tokens);
        let runs_ahead =
            !is_microbatch && choices.speedup < DRAFT_GAIN_OVER_RUNNING_AHEAD && self.may_run_ahead(decoding);
        let drafters = match runs_ahead || self.in_flight.is_some() {
            true => vec![None; token_counts.len()],
            false => self.draft(choices, decoding)?,
        };

        let mut plan = BatchPlan {
            requests: Vec::new(),
            decoding,
            all_decoding,
            prefill_tokens,
            draft_tokens: 0,
            runs_ahead,
            is_microbatch,
            kept_rows: 0,
        };
        let mut order = Vec::from_iter((0..self.running.len()).filter(|&index| token_counts[index] > 0));
        order.sort_by_key(|&index| !self.running[index].may_read_logits());
        for index in order {
            let task = &mut self.running[index];
            let first_row = plan.requests.last().map_or(0, |last| last.sampled_rows.end);
            let scheduled = ScheduledRequest::new(task, token_counts[index], drafters[index], first_row);
            plan.draft_tokens += scheduled.drafts;
            if (runs_ahead || is_microbatch) && task.may_read_logits() {
                plan.kept_rows = scheduled.sampled_rows.end;
            }
            plan.requests.push(scheduled);
        }
        Ok(plan)
    }

    /// Whether the device and the running requests allow the next forward pass to be overtaken by the one after it.
    fn may_run_ahead(&mut self, decoding: usize) -> bool {
        decoding >= self.policy.min_to_run_ahead
            && self.runner.can_run_ahead()
            && !self.running.iter().any(Task::needs_whole_rows)
    }

    /// How many uncomputed tokens each running request gets.
    ///
    /// Every request that decodes in this pass has its one. Of the budget for prefill, the oldest prompt has half, so that it never
    /// starves, and the shortest have the rest, so that they are not held up.
    ///
    /// A chunk never ends inside an image whose tokens see each other both ways. It stops in front of the image, which
    /// then is the only prefill of a forward pass, however small the budget for that is.
    fn share_token_budget(&self, is_decoding: &[bool], decoding: usize, is_any_decoding: bool) -> Vec<usize> {
        let max_scored_rows = (self.runner.max_logit_rows().min(MAX_SCORED_ROWS) / self.running.len().max(1)).max(1);
        let max_chunk = |task: &Task| {
            let until_snapshot =
                task.snapshots.last().map_or(task.uncomputed(), |point| point.position - task.computed());
            let tokens = until_snapshot.min(task.schedulable());
            if task.unscored() > 0 { tokens.min(max_scored_rows) } else { tokens }
        };
        let mut token_counts = Vec::from_iter(is_decoding.iter().map(|&is_decoding| usize::from(is_decoding)));
        let is_prefilling = |&index: &usize| {
            let task = &self.running[index];
            !task.is_decoding(self.runner.context) && task.schedulable() > 0
        };
        let mut prefills: Vec<usize> = (0..self.running.len()).filter(is_prefilling).collect();

        let mut budget = self.pacing.prefill_budget(is_any_decoding).min(self.runner.max_batch_tokens() - decoding);
        let at_image = |&index: &usize| Some((index, self.running[index].rest_of_bidirectional_image()?));
        if let Some((index, tokens)) = prefills.iter().find_map(at_image) {
            let is_scored = self.running[index].unscored() > 0;
            let room = if is_scored { self.runner.max_logit_rows() } else { self.runner.max_batch_tokens() };
            // While it does not fit, no other prompt goes on to decode, so room is bound to come.
            if budget > 0 && decoding + tokens <= room {
                token_counts[index] = tokens;
            }
            return token_counts;
        }

        // A short prompt gets its first token only when the forward pass ends, so a long one must not fill that pass.
        let shared_budget = self.pacing.shared_prefill_budget();
        let is_short = |&index: &usize| self.running[index].uncomputed() <= shared_budget / 2;
        if prefills.iter().any(is_short) && !prefills.iter().all(is_short) {
            budget = budget.min(shared_budget);
        }

        let half = budget.div_ceil(2);
        let mut grant = |index: usize, limit: usize| {
            let task = &self.running[index];
            let start = task.computed() + token_counts[index];
            let wanted = (max_chunk(task) - token_counts[index]).min(limit).min(budget);
            let granted = task.request.images.last_break(start + wanted) - start;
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
}
