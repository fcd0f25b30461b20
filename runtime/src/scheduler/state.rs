//! The scheduler's queues, and how requests enter and leave them.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::pacing::Pacing;
use super::plan::{BatchPlan, InFlight};
use super::pooling::PoolingQueue;
use super::resampling::Resampler;
use super::task::Task;
use super::tuning::MicrobatchTuner;
use super::{Policy, Update, Work};
use crate::kv_cache::{CacheScope, PrefixCache};
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::speculative::Speculator;
use crate::{Finish, Result};

/// A loaded model with its waiting and running requests.
pub(crate) struct Scheduler {
    pub runner: ModelRunner,
    pub prefix_cache: PrefixCache,
    pub(super) speculator: Speculator,
    pub(super) policy: Policy,
    pub(super) pacing: Pacing,
    pub(super) waiting: VecDeque<Task>,
    /// The running requests, oldest first.
    pub(super) running: Vec<Task>,
    pub(super) pooling: PoolingQueue,
    /// Whether the last forward pass was one for pooling.
    pub(super) has_just_pooled: bool,
    /// The forward pass that the device is working on between two iterations, if it runs ahead.
    pub(super) in_flight: Option<InFlight>,
    /// The microbatches that are on their way through a pipeline, oldest first.
    pub(super) microbatches: VecDeque<BatchPlan>,
    pub(super) tuner: MicrobatchTuner,
    /// The buffer of the last microbatch's kept rows of logits, for the next to reuse.
    pub(super) spare_logits: Vec<f32>,
    /// The requests for which a row of logits is being read back, in the order of the reads.
    pub(super) logit_reads: Vec<RequestId>,
    pub(super) resampler: Resampler,
    pub(super) last_pass_ended: Instant,
    pub(super) last_pass_seconds: f64,
    /// What has happened to requests, in order, for the caller to take.
    pub updates: Vec<(RequestId, Update)>,
}

impl Scheduler {
    pub fn new(runner: ModelRunner, speculator: Speculator, prefix_cache: PrefixCache, policy: Policy) -> Self {
        // Every running request needs a slot, and a row of logits in each forward pass.
        let parallel = policy.parallel.min(runner.max_logit_rows()).min(runner.capacity.slots);
        let policy = Policy { parallel, ..policy };
        Self {
            runner,
            prefix_cache,
            speculator,
            policy,
            pacing: Pacing::new(policy),
            waiting: VecDeque::new(),
            running: Vec::new(),
            pooling: PoolingQueue::default(),
            has_just_pooled: false,
            in_flight: None,
            microbatches: VecDeque::new(),
            tuner: MicrobatchTuner::default(),
            spare_logits: Vec::new(),
            logit_reads: Vec::new(),
            resampler: Resampler::default(),
            last_pass_ended: Instant::now(),
            last_pass_seconds: 0.0,
            updates: Vec::new(),
        }
    }

    /// The most requests that run at once.
    pub fn parallel(&self) -> usize {
        self.policy.parallel
    }

    /// A message that tells the user why fewer requests run at once than were `wanted`.
    pub fn why_fewer_than(&self, wanted: usize) -> String {
        let parallel = self.parallel();
        let cause = if parallel == self.runner.capacity.slots {
            "the memory budget has room for no more sequences; lower --context or raise --memory-limit"
        } else {
            "a forward pass has no more rows of logits, which --batch and the device limit"
        };
        format!("--parallel is lowered from {wanted} to {parallel}, as {cause}")
    }

    /// The number of running requests.
    pub fn running(&self) -> usize {
        self.running.len() + self.pooling.len()
    }

    /// Queues a request. One that asks for nothing, not even a cached prefix, ends at once.
    pub fn submit(&mut self, id: RequestId, work: impl Into<Work>) {
        let task = match work.into() {
            Work::Generation(request) => Task::new(id, *request),
            Work::Pooling(request) => return self.updates.push((id, self.pooling.submit(id, request, &self.runner))),
        };
        if task.request.max_tokens == 0 && task.unscored() == 0 && task.request.scope == CacheScope::Uncached {
            self.end(task, Ok(Finish::Length));
        } else {
            self.waiting.push_back(task);
        }
    }

    /// Ends a request, if it has not ended. What was computed of it stays in the prefix cache.
    pub fn cancel(&mut self, id: RequestId) {
        self.pooling.end(id, Ok(Finish::Cancelled), &mut self.runner, &mut self.updates);
        let task = match self.running.iter().position(|task| task.id() == id) {
            Some(index) => Some(self.running.remove(index)),
            None => self.waiting.iter().position(|task| task.id() == id).and_then(|index| self.waiting.remove(index)),
        };
        if let Some(task) = task {
            self.end(task, Ok(Finish::Cancelled));
        }
        if self.running.is_empty() {
            self.settle();
        }
    }

    /// Moves the prefix cache to disk, with the state of running requests, if there is a folder for that.
    pub fn save_cache(&mut self) {
        if self.prefix_cache.spill.is_some() {
            self.settle();
            for index in (0..self.running.len()).rev() {
                self.preempt(index);
            }
            self.prefix_cache.clear(&mut self.runner);
        }
    }

    /// Whether a forward pass has been submitted, and is yet to be committed.
    pub(super) fn has_uncommitted_pass(&self) -> bool {
        self.in_flight.is_some() || !self.microbatches.is_empty()
    }

    /// The index among the running requests of each request of a plan, unless that has ended.
    pub(super) fn indices_of(&self, plan: &BatchPlan) -> Vec<Option<usize>> {
        let indices: HashMap<RequestId, usize> = self.running.iter().map(Task::id).zip(0..).collect();
        plan.requests.iter().map(|scheduled| indices.get(&scheduled.id).copied()).collect()
    }

    /// Puts a running request back at the head of the queue, and its state in the prefix cache. It must have no part in
    /// a forward pass that is in flight.
    pub(super) fn preempt(&mut self, index: usize) {
        let mut task = self.running.remove(index);
        self.prefix_cache.insert(&mut self.runner, std::mem::take(&mut task.sequence), Some(task.lineage));
        task.wait = None;
        task.last_sampled = None;
        task.snapshots.clear();
        self.waiting.push_front(task);
    }

    /// Sends a request its last update. Unless it failed, its state goes to the prefix cache.
    pub(super) fn end(&mut self, task: Task, outcome: Result<Finish>) {
        let id = task.id();
        self.speculator.forget(id);
        let update = match outcome {
            Ok(finish) => {
                self.prefix_cache.insert(&mut self.runner, task.sequence, Some(task.lineage));
                Update::Finished(finish, task.request.parser)
            }
            Err(error) => {
                self.runner.free(task.sequence);
                Update::Failed(error)
            }
        };
        self.updates.push((id, update));
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.save_cache();
        }
    }
}
