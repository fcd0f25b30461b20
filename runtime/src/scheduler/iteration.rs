//! One iteration of the scheduler: admit, schedule, submit and commit.

use std::time::{Duration, Instant};

use super::Scheduler;
use super::task::{Task, Wait};
use crate::{Error, Result};

/// How long the scheduler waits at a time for the disk or a token mask, when no request can go on without one.
const STALL_PATIENCE: Duration = Duration::from_millis(20);
/// While other requests can go on, they wait for a token mask for this share of a forward pass. A request that misses
/// the pass has its token in a later one.
const SHARE_OF_PASS_FOR_MASKS: f64 = 0.1;

impl Scheduler {
    /// Admits requests, or else submits one forward pass. It returns as soon as there are [updates](Self::updates) to
    /// send.
    pub fn run_iteration(&mut self) {
        if self.take_pooling_turn() {
            return;
        }
        let earlier_updates = self.updates.len();
        self.end_waits();
        self.reserve_or_preempt();
        self.admit();
        self.prefetch_images();
        if self.updates.len() == earlier_updates
            && let Err(error) = self.run_batch()
        {
            self.fail_running(&error);
        }
    }

    /// Commits every forward pass that is in flight. The devices are then idle, and every request's state is
    /// known.
    pub fn settle(&mut self) {
        while self.has_uncommitted_pass() {
            let outcome = match self.in_flight.take() {
                Some(pass) => self.commit(pass, false),
                None => self.commit_microbatch(),
            };
            if let Err(error) = outcome {
                self.fail_running(&error);
            }
        }
        if self.running.is_empty() {
            self.tuner.interrupt();
        }
    }

    /// Whether every running request waits for an image, so that an iteration would do nothing.
    pub fn waits_for_images(&self) -> bool {
        let waits_for_image = |task: &Task| task.wait.is_none() && task.schedulable() == 0;
        !self.has_uncommitted_pass()
            && self.pooling.len() == 0
            && !self.running.is_empty()
            && self.running.iter().all(waits_for_image)
    }

    /// Runs a forward pass for embeddings or relevance scores, if any are wanted and it is not the replies' turn. Returns
    /// whether it did.
    fn take_pooling_turn(&mut self) -> bool {
        let has_replies = !self.running.is_empty() || !self.waiting.is_empty();
        if self.pooling.len() == 0 || (std::mem::take(&mut self.has_just_pooled) && has_replies) {
            return false;
        }
        self.settle();
        let started = Instant::now();
        let budget = self.pacing.prefill_budget(false);
        match self.pooling.schedule(budget, &mut self.runner, &mut self.prefix_cache) {
            Ok(tokens) => {
                self.pooling.run(&mut self.runner, &mut self.updates);
                self.pacing.record(tokens, 0, started.elapsed().as_secs_f64());
            }
            // The replies will give their memory back.
            Err(_) if !self.running.is_empty() => return false,
            Err((id, error)) => self.pooling.end(id, Err(error), &mut self.runner, &mut self.updates),
        }
        self.has_just_pooled = true;
        true
    }

    /// The device works on one forward pass while the host commits the one before, and schedules the one after.
    fn run_batch(&mut self) -> Result<()> {
        let plan = self.schedule()?;
        if plan.is_microbatch {
            return self.advance_pipeline(plan);
        } else if plan.requests.is_empty() {
            self.settle();
            return Ok(());
        }
        let submitted = Instant::now();
        self.submit_forward(&plan, None)?;
        if let Some(previous) = self.in_flight.take() {
            self.commit(previous, true)?;
        }
        let runs_ahead = plan.runs_ahead;
        self.in_flight = Some(self.submit_sampling(plan, submitted)?);
        if !runs_ahead || self.running.is_empty() {
            self.settle();
        }
        Ok(())
    }

    /// Lets requests go on whose spilled prefix or token mask has come.
    fn end_waits(&mut self) {
        if self.running.iter().all(|task| task.wait.is_none()) {
            return;
        }
        let is_stalled = !self.has_uncommitted_pass() && self.running.iter().all(|task| task.schedulable() == 0);
        let mask_patience = match self.has_uncommitted_pass() {
            true => Duration::ZERO,
            false if is_stalled => STALL_PATIENCE,
            false => Duration::from_secs_f64(SHARE_OF_PASS_FOR_MASKS * self.last_pass_seconds),
        };
        let started = Instant::now();
        let mut disk_patience = if is_stalled { STALL_PATIENCE } else { Duration::ZERO };
        for index in (0..self.running.len()).rev() {
            match self.running[index].wait {
                Some(Wait::Mask(_)) => self.take_resampled(index, mask_patience.saturating_sub(started.elapsed())),
                Some(Wait::Disk(_)) => self.continue_spill_load(index, std::mem::take(&mut disk_patience)),
                Some(Wait::Logits(_) | Wait::Microbatch) | None => {}
            }
        }
    }

    /// Has the images encoded that the next batch may need. One that fails ends only its own request.
    fn prefetch_images(&mut self) {
        let Some(encoder) = &self.runner.vision else { return };
        let is_any_decoding = self.running.iter().any(|task| task.is_decoding(self.runner.context));
        encoder.set_decode_share(if is_any_decoding { self.policy.decode_share } else { 0.0 });
        let upcoming = self.runner.max_batch_tokens();
        for index in (0..self.running.len()).rev() {
            let task = &mut self.running[index];
            if task.wait.is_none()
                && let Err(error) = self.runner.prefetch_images(&mut task.sequence, upcoming)
            {
                let task = self.running.remove(index);
                self.end(task, Err(error));
            }
        }
    }

    /// Ends every running request after a forward pass has failed.
    fn fail_running(&mut self, error: &Error) {
        self.in_flight = None;
        self.microbatches.clear();
        self.logit_reads.clear();
        self.runner.abandon_samples();
        for task in std::mem::take(&mut self.running) {
            self.end(task, Err(error.duplicate()));
        }
        // Snapshots are cached before the pass that computes them is known to have worked.
        self.prefix_cache.discard(&mut self.runner);
    }
}
