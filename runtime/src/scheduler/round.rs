//! One step of the model, for all running requests together.

use std::time::Instant;

use super::{Scheduler, Task, Update};
use crate::drafting::Job;
use crate::engine::{Feed, Logits};
use crate::sampling::{OwnedDraw, log_probability};
use crate::{Error, Finish, Result};

/// One running request's part in a step. It may be empty.
struct Part {
    /// Tokens of its text, and then any drafts.
    tokens: Vec<u32>,
    /// One for its last token if that ends the text, and one for each draft.
    draws: Vec<OwnedDraw>,
    drafter: Option<usize>,
}

impl Part {
    fn drafts(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.draws.len().saturating_sub(1)..]
    }
}

impl Scheduler {
    pub(super) fn round(&mut self, is_end: &dyn Fn(u32) -> bool) -> Result<()> {
        let replies = self.running.iter().filter(|task| task.unread() == 1).count();
        let lengths = self.lengths(replies);
        let read = lengths.iter().sum::<usize>() - replies;
        // Beside a prompt, a row costs as much as a prompt token, and is better spent on one.
        let drafters = if read == 0 { self.draft(replies)? } else { vec![None; lengths.len()] };
        let parts = self.running.iter_mut().zip(lengths).zip(drafters);
        let parts: Vec<Part> = parts.map(|((task, length), drafter)| part(task, length, drafter)).collect();

        let started = Instant::now();
        let mut feeds = Vec::new();
        for (task, Part { tokens, draws, .. }) in self.running.iter_mut().zip(&parts) {
            let logits = [Logits::None, Logits::Last].get(draws.len()).copied().unwrap_or(Logits::Drafts);
            feeds.push(Feed { sequence: &mut task.sequence, tokens, logits });
        }
        let draws: Vec<_> = parts.iter().flat_map(|part| &part.draws).map(OwnedDraw::draw).collect();
        let drawn = self.engine.step_and_draw(&mut feeds, &draws)?.to_vec();
        let seconds = started.elapsed().as_secs_f64();
        self.pace.record(read, replies > 0, seconds);
        if read == 0 {
            self.drafting.costs(replies).measure((draws.len() - replies) as f64 / replies as f64, seconds);
        }

        let mut scores = vec![None; drawn.len()];
        if !drawn.is_empty() && self.running.iter().any(|task| task.request.wants_log_probabilities) {
            let vocabulary = self.engine.vocabulary;
            let rows = self.engine.logits()?.chunks(vocabulary).zip(&drawn);
            scores = rows.map(|(logits, token)| token.map(|token| log_probability(logits, token))).collect();
        }
        let mut rows = drawn.into_iter().zip(scores);
        for (mut task, part) in std::mem::take(&mut self.running).into_iter().zip(&parts) {
            let own: Vec<_> = rows.by_ref().take(part.draws.len()).collect();
            match self.advance(&mut task, part, &own, is_end) {
                Some(outcome) => self.end(task, outcome),
                None => self.running.push(task),
            }
        }
        Ok(())
    }

    /// How many tokens of its text each running request reads. Every reply has its one. The oldest prompt has half of
    /// the chunk, so that it never starves, and the shortest have the rest, so that they are not held up.
    fn lengths(&self, replies: usize) -> Vec<usize> {
        let wanted =
            |task: &Task| task.snapshots.last().map_or(task.unread(), |(at, _)| at - task.sequence.tokens().len());
        let mut lengths: Vec<usize> = self.running.iter().map(|task| usize::from(task.unread() == 1)).collect();
        let mut prompts: Vec<usize> = (0..lengths.len()).filter(|&at| lengths[at] == 0).collect();
        let mut left = self.pace.chunk(replies > 0).min(self.engine.batch() - replies);
        let oldest = prompts.first().map(|&at| (at, left.div_ceil(2)));
        prompts.sort_by_key(|&at| self.running[at].unread());
        for (at, most) in oldest.into_iter().chain(prompts.into_iter().map(|at| (at, usize::MAX))) {
            let more = (wanted(&self.running[at]) - lengths[at]).min(most).min(left);
            (lengths[at], left) = (lengths[at] + more, left - more);
        }
        lengths
    }

    /// Leaves drafts at the end of the replies' texts, and returns who made each.
    fn draft(&mut self, replies: usize) -> Result<Vec<Option<usize>>> {
        let (mut drafters, mut jobs, rows) = (Vec::new(), Vec::new(), self.engine.outputs() / replies - 1);
        for task in &mut self.running {
            let (request, length) = (&task.request, task.text().len());
            // The step draws one token more than it has drafts.
            let most =
                rows.min(request.max_tokens - request.drawer.reply_length() - 1).min(self.engine.context - length - 1);
            let is_wanted = request.wants_drafts && task.unread() == 1;
            let choice = is_wanted.then(|| self.drafting.choose(request.id, task.text(), replies, most)).flatten();
            drafters.push(choice.map(|(drafter, _)| drafter));
            let Some((drafter, count)) = choice else { continue };
            // A guess is not worth evicting for.
            let end = match self.engine.reserve(&mut task.sequence, length + count) {
                Ok(()) => length + count,
                Err(_) => length.next_multiple_of(tensorweld_graph::PAGE_TOKENS),
            };
            let (id, sequence, drawer) = (task.request.id, &task.sequence, &mut task.request.drawer);
            jobs.extend((end > length).then_some((drafter, Job { id, sequence, drawer, end })));
        }
        self.drafting.draft(&mut self.engine, jobs, replies)?;
        Ok(drafters)
    }

    /// Takes the tokens that a step drew for a task, for as long as each draft equals the token before it in `rows`.
    /// Returns how the request ended, if it did.
    fn advance(
        &mut self,
        task: &mut Task,
        part: &Part,
        rows: &[(Option<u32>, Option<f32>)],
        is_end: &dyn Fn(u32) -> bool,
    ) -> Option<Result<Finish>> {
        let (request, drafts) = (&mut task.request, part.drafts());
        let (id, is_prompt, mut accepted, mut outcome) = (request.id, request.drawer.reply_length() == 0, 0, None);
        for &(token, log_probability) in rows {
            let Some(token) = token else {
                return Some(Err(Error::BadLogits { position: request.drawer.text().len() }));
            };
            request.drawer.push(token);
            let log_probability = log_probability.filter(|_| request.wants_log_probabilities);
            self.updates.push((id, Update::Token { token, log_probability }));
            outcome = if !request.ignore_eos && is_end(token) {
                Some(Finish::Stop)
            } else if request.drawer.reply_length() == request.max_tokens {
                Some(Finish::Length)
            } else {
                (request.drawer.text().len() == self.engine.context).then_some(Finish::Context)
            };
            if outcome.is_some() || drafts.get(accepted) != Some(&token) {
                break;
            }
            accepted += 1;
        }
        if let Some(drafter) = part.drafter.filter(|_| !drafts.is_empty()) {
            task.sequence.accept(&drafts[..accepted]);
            self.drafting.observe(drafter, drafts.len(), accepted);
            self.updates.push((id, Update::Drafted { drafted: drafts.len(), accepted }));
        }

        let done = task.sequence.tokens().len();
        if let Some((_, is_opening)) = task.snapshots.pop_if(|(at, _)| *at == done) {
            self.cache.snapshot(&mut self.engine, &task.sequence, (!is_opening).then_some(task.lineage));
        } else if is_prompt && !rows.is_empty() && self.engine.can_truncate {
            // It costs nothing, and lets others share the prompt while this reply goes on.
            self.cache.snapshot(&mut self.engine, &task.sequence, Some(task.lineage));
        }
        if is_prompt && rows.is_empty() && !part.tokens.is_empty() {
            self.updates.push((id, Update::Read { done }));
        }
        outcome.map(Ok)
    }
}

/// Takes a task's drafts off its text again, with the draw that each would meet.
fn part(task: &mut Task, length: usize, drafter: Option<usize>) -> Part {
    let (drawer, start) = (&mut task.request.drawer, task.sequence.tokens().len());
    let end = if drafter.is_some() { drawer.text().len() } else { start + length };
    let mut part = Part { tokens: drawer.text()[start..end].to_vec(), draws: Vec::new(), drafter };
    if end == drawer.text().len() {
        part.draws.push(drawer.draw().into());
        while drawer.text().len() > start + length {
            drawer.pop();
            part.draws.push(drawer.draw().into());
        }
        part.draws.reverse();
    }
    part
}
