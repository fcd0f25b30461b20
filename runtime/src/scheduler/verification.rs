//! Turns the rows of a forward pass into each request's next tokens: verifies drafts, and applies guided decoding.
//!
//! A sampled token that a grammar forbids is sampled again from the masked logits. Rows are taken in order, each under the
//! grammar's state after the tokens before it, so a draft token meets the very rule that plain decoding would.

use tensorweld_reference::Sampler;

use super::Update;
use super::batching::ScheduledRequest;
use super::task::Task;
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::{Error, Finish, Result, Score};

/// Hands out the results of one forward pass, to its requests in their order.
pub(super) struct Verifier<'r> {
    /// The token that the device sampled from each row of logits.
    sampled: Vec<Option<u32>>,
    /// The first row of the next request.
    next_row: usize,
    vocabulary: usize,
    context: usize,
    /// The runner, until some request needs the logits. Only then do they leave the device.
    runner: Option<&'r mut ModelRunner>,
    logits: Result<&'r [f32]>,
}

/// What became of one request in a forward pass.
pub(super) struct Verification {
    /// The number of its draft tokens that were accepted.
    pub accepted: usize,
    /// How the request ended, if it has.
    pub outcome: Option<Result<Finish>>,
}

impl<'r> Verifier<'r> {
    pub fn new(runner: &'r mut ModelRunner, sampled: Vec<Option<u32>>) -> Self {
        Self {
            sampled,
            next_row: 0,
            vocabulary: runner.vocabulary,
            context: runner.context,
            runner: Some(runner),
            logits: Ok(&[]),
        }
    }

    /// Takes the next request's rows. It appends a token for each, for as long as each draft token equals the token that the
    /// row before it gave.
    pub fn verify(
        &mut self,
        task: &mut Task,
        scheduled: &ScheduledRequest,
        updates: &mut Vec<(RequestId, Update)>,
    ) -> Verification {
        let first_row = self.next_row;
        let first_sampled_row = first_row + scheduled.scored_rows;
        self.next_row = first_sampled_row + scheduled.sampling.len();

        let mut accepted = 0;
        let mut take_rows = || {
            self.score_prompt(task, scheduled, first_row, updates)?;
            for row in first_sampled_row..self.next_row {
                if task.request.max_tokens == 0 {
                    return Ok(Some(Finish::Length));
                }
                let token = self.append_token(task, row, updates)?;
                let finish = task.request.finish_reason(token, self.context);
                if finish.is_some() || scheduled.drafts().get(accepted) != Some(&token) {
                    return Ok(finish);
                }
                accepted += 1;
            }
            Ok(None)
        };
        let outcome = take_rows().transpose();
        Verification { accepted, outcome }
    }

    /// Sends the log-probabilities of the prompt tokens that follow the scheduled ones.
    fn score_prompt(
        &mut self,
        task: &mut Task,
        scheduled: &ScheduledRequest,
        first_row: usize,
        updates: &mut Vec<(RequestId, Update)>,
    ) -> Result<()> {
        let start = task.computed() + scheduled.drafts().len() - scheduled.tokens.len();
        // A request that was preempted computes some of its prompt twice, but scores it once.
        for offset in task.scored.saturating_sub(start)..scheduled.scored_rows {
            let token = task.request.images.model_token(task.tokens()[start + offset + 1]);
            let score = Score::new(self.logits(first_row + offset)?, token, task.request.top_logprobs.unwrap_or(0));
            updates.push((task.id(), Update::PromptScore(score)));
            task.scored += 1;
        }
        Ok(())
    }

    /// Appends the token of one row to a request's reply, and returns it.
    fn append_token(&mut self, task: &mut Task, row: usize, updates: &mut Vec<(RequestId, Update)>) -> Result<u32> {
        let token = self.allowed_token(task, row)?;
        let request = &mut task.request;
        let score = match request.top_logprobs {
            Some(alternatives) => Some(Score::new(self.logits(row)?, token, alternatives)),
            None => None,
        };
        let parts = match &mut request.parser {
            Some(parser) => parser.push(token)?,
            None => Vec::new(),
        };
        request.sampler.push(token);
        updates.push((task.id(), Update::Token { token, score, parts }));
        Ok(token)
    }

    /// The device's token for a row, unless the request's grammar forces another or forbids that one.
    fn allowed_token(&mut self, task: &mut Task, row: usize) -> Result<u32> {
        let sampler = &task.request.sampler;
        let bad_logits = || Error::BadLogits { position: sampler.tokens().len() };
        let sampled = self.sampled[row].ok_or_else(bad_logits)?;
        let Some(parser) = &mut task.request.parser else { return Ok(sampled) };
        if let Some(forced) = parser.forced_token()? {
            return Ok(forced);
        }
        if parser.allows(sampled)? {
            return Ok(sampled);
        }
        let mut masked = self.logits(row)?.to_vec();
        parser.mask_logits(&mut masked)?;
        Sampler::default().sample(&masked, &sampler.params()).ok_or_else(bad_logits)
    }

    /// One row of logits. The first call reads them all back from the device.
    fn logits(&mut self, row: usize) -> Result<&'r [f32]> {
        if let Some(runner) = self.runner.take() {
            self.logits = runner.logits();
        }
        let all = self.logits.as_ref().map_err(Error::duplicate)?;
        Ok(&all[row * self.vocabulary..][..self.vocabulary])
    }
}
