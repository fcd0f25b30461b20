//! The thread that runs a model's scheduler for all of its callers. It sleeps while there are none.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedSender;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use tensorweld_graph::PAGE_TOKENS;

use crate::request::RequestId;
use crate::scheduler::{GRAMMAR_STACK_BYTES, Scheduler, Update, Work};
use crate::{Canceller, Error, Group, Result};

/// While every running request waits for an image, the thread looks this often for its embeddings and for
/// cancellations.
const IMAGE_POLL: Duration = Duration::from_millis(2);

/// What a model is doing, and what it has done since it was loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The number of requests in the running batch.
    pub running: usize,
    /// The number of requests in the queue.
    pub waiting: usize,
    /// The most requests that can run at once.
    pub parallel: usize,
    /// The most requests that can wait besides.
    pub queue: usize,
    /// How long the scheduler's present iteration, which is one forward pass, has taken so far. It is zero between
    /// them.
    pub step_milliseconds: u64,
    /// The size of the KV cache that running requests and cached prefixes hold, in tokens.
    pub cache_tokens: usize,
    /// The size of the KV cache that the memory budget allows, in tokens.
    pub cache_capacity: usize,
    /// The number of tokens in the prompts of requests that have started.
    pub prompt_tokens: u64,
    /// The number of prompt tokens that were in the prefix cache.
    pub cached_tokens: u64,
    /// The number of tokens in replies.
    pub generated_tokens: u64,
    /// The number of draft tokens that speculative decoding proposed.
    pub drafted_tokens: u64,
    /// The number of draft tokens that were accepted.
    pub accepted_tokens: u64,
}

/// The model's link to the caller of one request.
pub(crate) struct Caller {
    /// Takes each update with the time at which it was sent.
    pub updates: UnboundedSender<(Update, Instant)>,
    pub canceller: Canceller,
    pub group: Group,
}

type Submission = (Work, Caller);

/// What the model's thread shares with its callers.
struct Shared {
    /// The thread holds this lock for one iteration at a time.
    scheduler: Mutex<Scheduler>,
    /// Nobody holds this lock for long, so the status never waits for a forward pass.
    status: Mutex<Status>,
    iteration_started: Mutex<Option<Instant>>,
}

/// The handle on a model's thread. Dropping it ends the thread.
pub(crate) struct Worker {
    shared: Arc<Shared>,
    /// `None` only while it is dropped.
    thread: Option<(mpsc::Sender<Submission>, JoinHandle<()>)>,
}

impl Worker {
    /// Starts the thread. At most `queue` requests may wait besides those that run.
    pub fn start(scheduler: Scheduler, queue: usize) -> Result<Self> {
        let cache_capacity = scheduler.runner.capacity.pages.saturating_mul(PAGE_TOKENS);
        let status = Status { parallel: scheduler.parallel(), queue, cache_capacity, ..Status::default() };
        let shared =
            Arc::new(Shared { scheduler: scheduler.into(), status: status.into(), iteration_started: None.into() });
        let (sender, inbox) = mpsc::channel();
        let own = shared.clone();

        let thread = thread::Builder::new()
            .name("tensorweld".into())
            .stack_size(GRAMMAR_STACK_BYTES)
            .spawn(move || own.work(&inbox));
        let thread = thread.map_err(|why| Error::Resources(format!("cannot start the model's thread: {why}")))?;
        Ok(Self { shared, thread: Some((sender, thread)) })
    }

    /// Queues a request, unless the queue is full.
    pub fn submit(&self, request: impl Into<Work>, caller: Caller) -> Result<()> {
        let mut status = self.shared.status.lock();
        if status.running + status.waiting >= status.parallel.saturating_add(status.queue) {
            return Err(Error::QueueFull { limit: status.queue });
        }
        let (sender, _) = self.thread.as_ref().expect("it is not being dropped");
        sender.send((request.into(), caller)).map_err(|_| Error::thread_failed())?;
        status.waiting += 1;
        Ok(())
    }

    pub fn status(&self) -> Status {
        let iteration = self.shared.iteration_started.lock().map_or(Duration::ZERO, |started| started.elapsed());
        Status { step_milliseconds: iteration.as_millis() as u64, ..self.shared.status.lock().clone() }
    }

    /// Takes the model for other work than generating, which waits meanwhile.
    pub fn lock(&self) -> MutexGuard<'_, Scheduler> {
        let mut scheduler = self.shared.scheduler.lock();
        scheduler.settle();
        scheduler
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            // If it panicked, its requests have been told.
            let _ = thread.join();
        }
    }
}

impl Shared {
    /// The thread's loop. It ends once the worker has been dropped and no request is left.
    fn work(&self, inbox: &mpsc::Receiver<Submission>) {
        let mut callers = BTreeMap::<RequestId, Caller>::new();
        let mut ids = (0..).map(RequestId);
        let mut waits_for_images = false;
        loop {
            let first = if callers.is_empty() {
                let Ok(submission) = inbox.recv() else { return };
                Some(submission)
            } else if waits_for_images {
                inbox.recv_timeout(IMAGE_POLL).ok()
            } else {
                None
            };
            let mut scheduler = self.scheduler.lock();
            *self.iteration_started.lock() = Some(Instant::now());
            for ((request, caller), id) in first.into_iter().chain(inbox.try_iter()).zip(&mut ids) {
                scheduler.submit(id, request);
                callers.insert(id, caller);
            }
            for (&id, caller) in &callers {
                if caller.canceller.is_cancelled() || caller.group.is_cancelled() {
                    scheduler.cancel(id);
                }
            }
            if scheduler.updates.is_empty() {
                scheduler.run_iteration();
            }
            waits_for_images = scheduler.waits_for_images();
            *self.iteration_started.lock() = None;
            // Whoever hears that a request has ended finds its place free.
            self.status.lock().record(&scheduler);
            let now = Instant::now();
            for (id, update) in scheduler.updates.drain(..) {
                let is_last = update.is_last();
                // A caller that has left has also cancelled.
                _ = callers[&id].updates.unbounded_send((update, now));
                if is_last {
                    callers.remove(&id);
                }
            }
            MutexGuard::unlock_fair(scheduler);
        }
    }
}

impl Status {
    /// Takes in the scheduler's updates, before they are sent.
    fn record(&mut self, scheduler: &Scheduler) {
        let mut pending = self.running + self.waiting;
        for (_, update) in &scheduler.updates {
            match *update {
                Update::Started { cached, length } => {
                    self.prompt_tokens += length as u64;
                    self.cached_tokens += cached as u64;
                }
                Update::Token { .. } => self.generated_tokens += 1,
                Update::Drafted { drafted, accepted } => {
                    self.drafted_tokens += drafted as u64;
                    self.accepted_tokens += accepted as u64;
                }
                _ => pending -= usize::from(update.is_last()),
            }
        }
        self.running = scheduler.running();
        self.waiting = pending - self.running;
        self.cache_tokens = scheduler.runner.in_use().pages * PAGE_TOKENS;
    }
}
