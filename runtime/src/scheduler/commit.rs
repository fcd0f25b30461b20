//! Turns the rows of a forward pass into each request's next tokens: verifies drafts, and applies guided decoding.
//!
//! Rows are taken in order, each under the grammar's state after the tokens before it, so a draft token meets the very
//! rule that plain decoding would.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, Sample, Scores};
use tensorweld_reference::Sampler;

use super::plan::{BatchPlan, InFlight, ScheduledRequest};
use super::resampling::{Override, Resampled, Resampler};
use super::task::{Task, Wait};
use super::{Scheduler, Update};
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::{Error, Finish, Result, Score};

impl Scheduler {
    /// Waits for a forward pass, gives each request its new tokens, and ends those that have finished. If the pass
    /// `is_overtaken`, the next one has been submitted, and has overwritten all of its logits but the kept rows.
    pub(super) fn commit(&mut self, InFlight { plan, samples, submitted }: InFlight, is_overtaken: bool) -> Result<()> {
        let samples = self.runner.take_samples(samples)?;
        let seconds = submitted.max(self.last_pass_ended).elapsed().as_secs_f64();
        self.take_logit_reads()?;
        self.hand_out(&plan, samples, if is_overtaken { Logits::KeptOnDevice } else { Logits::OnDevice }, seconds);
        Ok(())
    }

    /// Gives each request of a forward pass that had the devices for `seconds` its new tokens, and ends those that have
    /// finished.
    pub(super) fn hand_out(&mut self, plan: &BatchPlan, samples: Vec<Sample>, logits: Logits<'_>, seconds: f64) {
        let now = Instant::now();
        let interval = now - std::mem::replace(&mut self.last_pass_ended, now);
        self.record_time(plan, seconds);

        let indices = self.indices_of(plan);
        let mut tokens = plan.decoding;
        let Self { runner, updates, resampler, logit_reads, running, speculator, .. } = self;
        let mut verifier = Verifier { runner, updates, resampler, logit_reads, samples, logits };
        let mut ended = Vec::new();
        for (scheduled, index) in plan.requests.iter().zip(indices) {
            let Some(index) = index else { continue };
            let task = &mut running[index];
            if !scheduled.sampled_rows.is_empty() {
                task.wait.take_if(|wait| matches!(wait, Wait::Microbatch));
                task.last_sampled = Some(now);
            }
            let mut accepted = 0;
            let outcome = verifier.verify(task, scheduled, &mut accepted).transpose();
            if let Some(drafter) = scheduled.drafter.filter(|_| scheduled.drafts > 0) {
                task.sequence.accept(&scheduled.draft_tokens()[..accepted]);
                speculator.record_verification(drafter, scheduled.drafts, accepted);
                verifier.updates.push((task.id(), Update::Drafted { drafted: scheduled.drafts, accepted }));
            }
            tokens += accepted;
            ended.extend(outcome.map(|outcome| (index, outcome)));
        }
        match plan.prefill_tokens {
            0 => self.tuner.record(tokens, interval.as_secs_f64()),
            _ => self.tuner.interrupt(),
        }

        ended.sort_by_key(|&(index, _)| index);
        for (removed, (index, outcome)) in ended.into_iter().enumerate() {
            let task = self.running.remove(index - removed);
            self.end(task, outcome);
        }
    }

    /// Gives the running request of this index its resampled token, if that comes within `patience`.
    pub(super) fn take_resampled(&mut self, index: usize, patience: Duration) {
        let task = &mut self.running[index];
        let Some(Wait::Mask(receiver)) = &task.wait else { return };
        let resampled = match receiver.recv_timeout(patience) {
            Ok(resampled) => resampled,
            Err(RecvTimeoutError::Timeout) => return,
            Err(RecvTimeoutError::Disconnected) => Err(Error::thread_failed()),
        };
        task.wait = None;
        let outcome = resampled.and_then(|Resampled { token, scores, parser }| {
            task.request.parser = Some(parser);
            task.append_token(token, scores, self.runner.context, &mut self.updates)
        });
        if let Some(outcome) = outcome.transpose() {
            let task = self.running.remove(index);
            self.end(task, outcome);
        }
    }

    /// Tells the pacing and the speculator how long a forward pass that has just ended had the device.
    fn record_time(&mut self, plan: &BatchPlan, seconds: f64) {
        self.last_pass_seconds = seconds;
        if plan.prefill_tokens == 0 {
            self.speculator.measure_decode(plan.decoding, plan.draft_tokens, seconds);
        }
        // A chunk also holds up the requests that decode in other microbatches.
        let decode_tokens = (plan.decoding + plan.draft_tokens).max(plan.all_decoding.min(1));
        self.pacing.record(plan.prefill_tokens, decode_tokens, seconds);
    }

    /// Hands the rows of logits that the last commit asked for to the resampler. They were queued before the sampling
    /// that has just ended, so they have come.
    fn take_logit_reads(&mut self) -> Result<()> {
        for id in std::mem::take(&mut self.logit_reads) {
            let logits = self.runner.take_kept_logits()?;
            if let Some(task) = self.running.iter_mut().find(|task| task.id() == id)
                && let Some(Wait::Logits(change)) = task.wait.take()
            {
                task.wait = Some(Wait::Mask(self.resampler.start(&task.request, change, logits)?));
            }
        }
        Ok(())
    }
}

/// Where the logits of a forward pass are while it is committed.
#[derive(Clone, Copy)]
pub(super) enum Logits<'a> {
    /// All rows are on the device.
    OnDevice,
    /// The next pass has been submitted, and the device has kept some rows.
    KeptOnDevice,
    /// It was a microbatch, and these are its kept rows.
    KeptOnHost(&'a [f32]),
}

/// Hands out the results of one forward pass.
struct Verifier<'s> {
    runner: &'s mut ModelRunner,
    updates: &'s mut Vec<(RequestId, Update)>,
    resampler: &'s mut Resampler,
    logit_reads: &'s mut Vec<RequestId>,
    /// What the device gave for each row of logits.
    samples: Vec<Sample>,
    logits: Logits<'s>,
}

impl Verifier<'_> {
    /// Takes one request's rows. It appends a token for each, for as long as each draft token equals the token that the
    /// row before it gave, and counts those as `accepted`. Returns why the reply has ended, if it has.
    fn verify(
        &mut self,
        task: &mut Task,
        scheduled: &ScheduledRequest,
        accepted: &mut usize,
    ) -> Result<Option<Finish>> {
        // A request that was preempted computes some of its prompt twice, but scores it once.
        for row in scheduled.scored_rows.clone().skip(task.scored.saturating_sub(scheduled.position)) {
            let token = task.request.images.model_token(task.tokens()[task.scored + 1]);
            let scores = self.scores(task, row)?.ok_or(Error::BadLogits { position: task.scored + 1 })?;
            self.updates.push((task.id(), Update::PromptScore(Score::new(token, scores))));
            task.scored += 1;
        }
        if scheduled.sampled_rows.is_empty() {
            if task.request.sampler.reply_len() == 0 {
                self.updates.push((task.id(), Update::Prefilled { done: scheduled.position + scheduled.tokens.len() }));
            }
            return Ok(None);
        } else if task.pending_row.take().is_none() {
            return Ok(None);
        } else if task.request.max_tokens == 0 {
            return Ok(Some(Finish::Length));
        }

        for row in scheduled.sampled_rows.clone() {
            let Some((token, scores)) = self.choose_token(task, row)? else { break };
            let finish = task.append_token(token, scores, self.runner.context, self.updates)?;
            if finish.is_some() || scheduled.draft_tokens().get(*accepted) != Some(&token) {
                return Ok(finish);
            }
            *accepted += 1;
        }
        Ok(None)
    }

    /// The token of a row with its scores. That is the device's token, unless the request's grammar forces another or
    /// forbids that one. If the row's logits are then needed, it gives `None`, and the request waits for the resampler.
    fn choose_token(&mut self, task: &mut Task, row: usize) -> Result<Option<(u32, Option<Scores>)>> {
        let position = task.tokens().len();
        let sampled = self.samples[row].token.ok_or(Error::BadLogits { position })?;
        let scores = self.scores(task, row)?;
        let token = match &mut task.request.parser {
            Some(parser) => match parser.forced_token()? {
                None => parser.allows(sampled)?.then_some(sampled),
                forced => forced,
            },
            None => Some(sampled),
        };
        if std::mem::take(&mut task.is_ahead) {
            task.resolve_token_ahead(sampled, token == Some(sampled));
        }
        if let Some(token) = token.filter(|&token| token == sampled || scores.is_none()) {
            return Ok(Some((token, scores)));
        }

        let change = Override { forced: token, scores };
        task.wait = Some(if let Logits::KeptOnDevice = self.logits {
            self.runner.request_kept_logits(row)?;
            self.logit_reads.push(task.id());
            Wait::Logits(change)
        } else {
            let logits = self.logits_row(row)?;
            Wait::Mask(self.resampler.start(&task.request, change, logits)?)
        });
        Ok(None)
    }

    fn logits_row(&mut self, row: usize) -> Result<Vec<f32>> {
        match self.logits {
            Logits::KeptOnHost(rows) => Ok(rows[row * self.runner.vocabulary..][..self.runner.vocabulary].to_vec()),
            Logits::OnDevice | Logits::KeptOnDevice => self.runner.logits_row(row),
        }
    }

    /// A row's scores, if its request wants them. Alternatives beyond the device's are found on the host.
    fn scores(&mut self, task: &Task, row: usize) -> Result<Option<Scores>> {
        let mut scores = self.samples[row].scores.take();
        if let Some((scores, alternatives)) = scores.as_mut().zip(task.request.top_logprobs)
            && alternatives > MAX_ALTERNATIVES
            && let Some(on_host) = Sampler::default().score(&self.logits_row(row)?, 0, alternatives)
        {
            scores.likeliest = on_host.likeliest;
        }
        Ok(scores)
    }
}
