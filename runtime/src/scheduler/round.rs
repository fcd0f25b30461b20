//! One step of the model, for all running requests together.

use std::time::Instant;

use tensorweld_codegen::sampling::SamplingParams;

use super::verdict::{Rows, Verdict};
use super::{Scheduler, Task, Update};
use crate::Result;
use crate::drafting::Job;
use crate::engine::{Feed, Logits};
use crate::sampling::OwnedDraw;

/// The most rows in a step that only score a prompt. Each is as wide as the vocabulary.
const MAX_SCORED: usize = 64;

/// One running request's part in a step. It may be empty.
pub(super) struct Part {
    /// Tokens of its text, and then any drafts.
    pub tokens: Vec<u32>,
    /// How many of the first have a row, to score the prompt's token that follows.
    pub scored: usize,
    /// One for its last token if that ends the text, and one for each draft.
    pub draws: Vec<OwnedDraw>,
    drafter: Option<usize>,
}

impl Part {
    pub fn drafts(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.draws.len().saturating_sub(1)..]
    }

    fn logits(&self) -> Logits {
        match (self.scored, self.draws.len()) {
            (0, 0) => Logits::None,
            (0, 1) => Logits::Last,
            (0, _) => Logits::Drafts,
            _ => Logits::All,
        }
    }
}

impl Scheduler {
    pub(super) fn round(&mut self) -> Result<()> {
        let replies = self.running.iter().filter(|task| task.is_decoding()).count();
        let lengths = self.lengths(replies);
        let read = lengths.iter().sum::<usize>() - replies;
        // Beside a prompt, a row costs as much as a prompt token, and is better spent on one.
        let drafters = if read == 0 { self.draft(replies)? } else { vec![None; lengths.len()] };
        let parts = self.running.iter_mut().zip(lengths).zip(drafters);
        let parts: Vec<Part> = parts.map(|((task, length), drafter)| part(task, length, drafter)).collect();

        let started = Instant::now();
        let (mut feeds, mut draws) = (Vec::new(), Vec::new());
        for (task, part) in self.running.iter_mut().zip(&parts) {
            feeds.push(Feed { sequence: &mut task.sequence, tokens: &part.tokens, logits: part.logits() });
            draws.extend(
                std::iter::repeat_n(SamplingParams::GREEDY, part.scored).chain(part.draws.iter().map(OwnedDraw::draw)),
            );
        }
        let drawn = self.engine.step_and_draw(&mut feeds, &draws)?.to_vec();
        let seconds = started.elapsed().as_secs_f64();
        self.pace.record(read, replies > 0, seconds);
        if read == 0 {
            self.drafting.costs(replies).measure((draws.len() - replies) as f64 / replies as f64, seconds);
        }

        let mut rows = Rows::new(&mut self.engine, drawn);
        let tasks = self.running.iter_mut().zip(&parts);
        let verdicts: Vec<_> = tasks.map(|(task, part)| rows.judge(task, part, &mut self.updates)).collect();
        for ((mut task, part), Verdict { accepted, outcome }) in
            std::mem::take(&mut self.running).into_iter().zip(&parts).zip(verdicts)
        {
            self.advance(&mut task, part, accepted);
            match outcome {
                Some(outcome) => self.end(task, outcome),
                None => self.running.push(task),
            }
        }
        Ok(())
    }

    /// How many tokens of its text each running request reads. Every reply has its one. The oldest prompt has half of
    /// the chunk, so that it never starves, and the shortest have the rest, so that they are not held up.
    fn lengths(&self, replies: usize) -> Vec<usize> {
        let rows = (self.engine.outputs().min(MAX_SCORED) / self.running.len()).max(1);
        let wanted = |task: &Task| {
            let tokens = task.snapshots.last().map_or(task.unread(), |(at, _)| at - task.sequence.tokens().len());
            let tokens = tokens.min(task.readable());
            if task.unscored() > 0 { tokens.min(rows) } else { tokens }
        };
        let mut lengths: Vec<usize> = self.running.iter().map(|task| usize::from(task.is_decoding())).collect();
        let is_prefilling = |&at: &usize| lengths[at] == 0 && self.running[at].readable() > 0;
        let mut prompts: Vec<usize> = (0..lengths.len()).filter(is_prefilling).collect();
        let mut left = self.pace.chunk(replies > 0).min(self.engine.batch() - replies);
        // A short prompt gets its first token only when the step ends, so a long one must not fill that step.
        let shared = self.pace.shared_chunk();
        let is_short = |&at: &usize| self.running[at].unread() <= shared / 2;
        if prompts.iter().any(is_short) && !prompts.iter().all(is_short) {
            left = left.min(shared);
        }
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
            let left = (request.max_tokens - request.drawer.reply_length()).min(self.engine.context - length);
            let (id, most) = (task.lineage.request, rows.min(left.saturating_sub(1)));
            let is_wanted = request.wants_drafts && task.is_decoding();
            let choice = is_wanted.then(|| self.drafting.choose(id, task.text(), replies, most)).flatten();
            drafters.push(choice.map(|(drafter, _)| drafter));
            let Some((drafter, count)) = choice else { continue };
            // A guess is not worth evicting for.
            let room = (length + count.max(self.drafting.block(drafter).unwrap_or(0))).min(self.engine.context);
            let end = match self.engine.reserve(&mut task.sequence, room) {
                Ok(()) => length + count,
                Err(_) => length.next_multiple_of(tensorweld_graph::PAGE_TOKENS).min(length + count),
            };
            let (sequence, drawer) = (&task.sequence, &mut task.request.drawer);
            jobs.extend((end > length).then_some((drafter, Job { id, sequence, drawer, end })));
        }
        self.drafting.draft(&mut self.engine, jobs, replies)?;
        Ok(drafters)
    }

    /// Keeps a task's accepted drafts, and caches its state if it has reached a place for that.
    fn advance(&mut self, task: &mut Task, part: &Part, accepted: usize) {
        let (id, drafts, has_drawn) = (task.lineage.request, part.drafts(), !part.draws.is_empty());
        let replied = task.request.drawer.reply_length();
        let is_prompt = replied <= if has_drawn { accepted + 1 } else { 0 };
        if let Some(drafter) = part.drafter.filter(|_| !drafts.is_empty()) {
            task.sequence.accept(&drafts[..accepted]);
            self.drafting.observe(drafter, drafts.len(), accepted);
            self.updates.push((id, Update::Drafted { drafted: drafts.len(), accepted }));
        }

        let done = task.sequence.tokens().len();
        if let Some((_, is_opening)) = task.snapshots.pop_if(|(at, _)| *at == done) {
            self.cache.snapshot(&mut self.engine, &task.sequence, (!is_opening).then_some(task.lineage));
        } else if is_prompt && has_drawn && self.engine.can_truncate {
            // It costs nothing, and lets others share the prompt while this reply goes on.
            self.cache.snapshot(&mut self.engine, &task.sequence, Some(task.lineage));
        }
        if is_prompt && !has_drawn && !part.tokens.is_empty() {
            self.updates.push((id, Update::Read { done }));
        }
    }
}

/// Takes a task's drafts off its text again, with the draw that each would meet.
fn part(task: &mut Task, length: usize, drafter: Option<usize>) -> Part {
    let (drawer, start) = (&mut task.request.drawer, task.sequence.tokens().len());
    let end = if drafter.is_some() { drawer.text().len() } else { start + length };
    let mut part = Part { tokens: drawer.text()[start..end].to_vec(), scored: 0, draws: Vec::new(), drafter };
    if end == drawer.text().len() {
        part.draws.push(drawer.draw().into());
        while drawer.text().len() > start + length {
            drawer.pop();
            part.draws.push(drawer.draw().into());
        }
        part.draws.reverse();
    }
    if task.unscored() > 0 {
        part.scored = length - part.draws.len();
    }
    part
}
