//! Turns a step's rows into each request's next tokens.
//!
//! A drawn token that a grammar forbids is drawn again from the masked logits. Rows are taken in order, each under the
//! state that the tokens before it left, so a draft meets the very rule that a plain step would.

use tensorweld_reference::Sampler;

use super::round::Part;
use super::{RequestId, Task, Update};
use crate::engine::Engine;
use crate::{Error, Finish, Result, Score};

/// What a step gave. Its logits leave the device only if somebody needs them.
pub(super) struct Rows<'e> {
    drawn: Vec<Option<u32>>,
    /// The first that no task has had.
    next: usize,
    vocabulary: usize,
    context: usize,
    /// Until it is asked for the logits.
    engine: Option<&'e mut Engine>,
    logits: Result<&'e [f32]>,
}

/// What became of one task's part.
pub(super) struct Verdict {
    /// Of its drafts.
    pub accepted: usize,
    /// If the request has ended.
    pub outcome: Option<Result<Finish>>,
}

impl<'e> Rows<'e> {
    pub fn new(engine: &'e mut Engine, drawn: Vec<Option<u32>>) -> Self {
        let (vocabulary, context) = (engine.vocabulary, engine.context);
        Self { drawn, next: 0, vocabulary, context, engine: Some(engine), logits: Ok(&[]) }
    }

    /// Takes the task's rows, for as long as each draft equals the token that the row before it gave.
    pub fn judge(&mut self, task: &mut Task, part: &Part, updates: &mut Vec<(RequestId, Update)>) -> Verdict {
        let (first, id, mut accepted) = (self.next, task.lineage.request, 0);
        self.next += part.scored + part.draws.len();
        let mut take_rows = || {
            let start = task.sequence.tokens().len() + part.drafts().len() - part.tokens.len();
            // A task that was preempted reads some of its prompt twice.
            for nth in task.scored.saturating_sub(start)..part.scored {
                let token = task.request.pictures.token(task.text()[start + nth + 1]);
                let alternatives = task.request.scores.unwrap_or(0);
                updates.push((id, Update::PromptScore(Score::new(self.logits(first + nth)?, token, alternatives))));
                task.scored += 1;
            }
            for row in first + part.scored..self.next {
                if task.request.max_tokens == 0 {
                    return Ok(Some(Finish::Length));
                }
                let token = self.choose(task, row)?;
                let request = &mut task.request;
                let score = request.scores.map(|count| self.logits(row).map(|logits| Score::new(logits, token, count)));
                let parts = request.reader.as_mut().map(|reader| reader.push(token)).transpose()?.unwrap_or_default();
                request.drawer.push(token);
                updates.push((id, Update::Token { token, score: score.transpose()?, parts }));
                let finish = request.finish(token, self.context);
                if finish.is_some() || part.drafts().get(accepted) != Some(&token) {
                    return Ok(finish);
                }
                accepted += 1;
            }
            Ok(None)
        };
        let outcome = take_rows().transpose();
        Verdict { accepted, outcome }
    }

    fn choose(&mut self, task: &mut Task, row: usize) -> Result<u32> {
        let (drawer, reader) = (&task.request.drawer, &mut task.request.reader);
        let no_token = || Error::BadLogits { position: drawer.text().len() };
        let drawn = self.drawn[row].ok_or_else(no_token)?;
        let Some(reader) = reader else { return Ok(drawn) };
        if let Some(forced) = reader.forced()? {
            return Ok(forced);
        } else if reader.allows(drawn)? {
            return Ok(drawn);
        }
        let mut logits = self.logits(row)?.to_vec();
        reader.steer(&mut logits)?;
        Sampler::default().sample(&logits, &drawer.draw()).ok_or_else(no_token)
    }

    fn logits(&mut self, row: usize) -> Result<&'e [f32]> {
        if let Some(engine) = self.engine.take() {
            self.logits = engine.logits();
        }
        let all = self.logits.as_ref().map_err(Error::repeated)?;
        Ok(&all[row * self.vocabulary..][..self.vocabulary])
    }
}
