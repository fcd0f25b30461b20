//! Decides which decoding requests get draft tokens, and has them drafted.

use tensorweld_graph::PAGE_TOKENS;

use super::Scheduler;
use crate::Result;
use crate::speculative::{DraftChoice, DraftJob, Load};

/// The drafts that promise the most for one forward pass.
pub(super) struct DraftChoices {
    /// One for each running request.
    choices: Vec<Option<DraftChoice>>,
    /// The tokens a second that they promise, as a multiple of plain decoding's.
    pub speedup: f64,
}

impl Scheduler {
    /// Chooses a drafter and a length for each decoding request. Together they fit beside the prefill.
    pub(super) fn choose_drafts(
        &mut self,
        is_decoding: &[bool],
        decoding: usize,
        prefill_tokens: usize,
    ) -> DraftChoices {
        let prefill_token_seconds = if prefill_tokens > 0 { self.pacing.seconds_per_token() } else { 0.0 };
        let load = Load { sequences: decoding, min_row_seconds: prefill_token_seconds };
        let context = self.runner.context;
        let mut choices = Vec::new();
        for (task, &is_decoding) in self.running.iter().zip(is_decoding) {
            let max_drafts = task.remaining(context).saturating_sub(1);
            // A drafter overtakes microbatches, which may still be computing the prefix of a request that is new.
            let is_computed = self.microbatches.is_empty() || task.last_sampled.is_some();
            let is_wanted = task.request.wants_drafts && is_decoding && is_computed;
            choices
                .push(is_wanted.then(|| self.speculator.choose(task.id(), task.tokens(), load, max_drafts)).flatten());
        }

        // A prefill may need a row of logits for each of its tokens if it is scored, and otherwise one.
        let prefills = self.running.iter().zip(is_decoding).filter(|&(_, &is_decoding)| !is_decoding);
        let prefill_rows = prefills.map(|(task, _)| task.unscored() + 1).sum::<usize>().min(prefill_tokens);
        let spare_rows = self.runner.max_logit_rows().saturating_sub(decoding + prefill_rows);
        shorten_to(&mut choices, spare_rows.min(self.runner.max_batch_tokens() - decoding - prefill_tokens));

        let gain: f64 = choices.iter().flatten().map(|choice| choice.speedup - 1.0).sum();
        DraftChoices { choices, speedup: 1.0 + gain / decoding.max(1) as f64 }
    }

    /// Appends the chosen drafts to the tokens of their requests, and returns the drafter of each running request.
    pub(super) fn draft(
        &mut self,
        DraftChoices { choices, .. }: DraftChoices,
        decoding: usize,
    ) -> Result<Vec<Option<usize>>> {
        let context = self.runner.context;
        let mut jobs = Vec::new();
        for (task, &choice) in self.running.iter_mut().zip(&choices) {
            let Some(DraftChoice { drafter, length: drafts, .. }) = choice else { continue };
            let id = task.id();
            let length = task.tokens().len();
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
        Ok(choices.iter().map(|choice| choice.map(|choice| choice.drafter)).collect())
    }
}

/// Cuts drafts down to `rows` tokens in all. The longest lose their ends first, and of equal ones those that promise
/// least.
fn shorten_to(choices: &mut [Option<DraftChoice>], rows: usize) {
    let mut excess = choices.iter().flatten().map(|choice| choice.length).sum::<usize>().saturating_sub(rows);
    if excess == 0 {
        return;
    }
    let mut by_promise = Vec::from_iter(choices.iter_mut().flatten());
    by_promise.sort_by(|a, b| a.speedup.total_cmp(&b.speedup));
    while excess > 0 {
        let longest = by_promise.iter().map(|choice| choice.length).max().unwrap_or(0);
        for choice in by_promise.iter_mut().filter(|choice| choice.length == longest).take(excess) {
            choice.speedup -= (choice.speedup - 1.0) / longest as f64;
            choice.length -= 1;
            excess -= 1;
        }
    }
    for choice in choices {
        choice.take_if(|choice| choice.length == 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scarce_rows_go_to_the_starts_of_the_most_promising_drafts() {
        let lengths_within = |rows| {
            let choice = |(length, speedup)| Some(DraftChoice { drafter: 0, length, speedup });
            let mut choices = [choice((6, 3.0)), None, choice((2, 1.2)), choice((2, 1.9))];
            shorten_to(&mut choices, rows);
            choices.map(|choice| choice.map_or(0, |choice| choice.length))
        };
        assert_eq!(
            [10, 7, 5, 2, 0].map(lengths_within),
            [[6, 0, 2, 2], [3, 0, 2, 2], [2, 0, 1, 2], [1, 0, 0, 1], [0; 4]]
        );
    }
}
