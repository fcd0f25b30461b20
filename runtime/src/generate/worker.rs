//! The thread that runs a model's steps for all of its callers. It sleeps while there are none.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use tensorweld_graph::PAGE_TOKENS;

use super::stream::Stream;
use crate::scheduler::{Request, RequestId, Scheduler, Update};
use crate::{Error, Result};

/// While every running request waits for an image, the thread looks this often for its vectors and for cancellations.
const IMAGE_POLL: Duration = Duration::from_millis(2);

/// What a model is doing, and what it has done since it was loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Requests that take part in steps.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// The most that can run at once.
    pub parallel: usize,
    /// The most that can wait besides.
    pub queue: usize,
    /// How long the present step has taken so far. It is zero between steps.
    pub step_milliseconds: u64,
    /// Places for tokens that running requests and cached prefixes hold.
    pub cache_tokens: usize,
    /// The places that the memory budget has.
    pub cache_capacity: usize,
    /// Tokens in the prompts of requests that have started.
    pub prompt_tokens: u64,
    /// Those of them that were in the cache.
    pub cached_tokens: u64,
    /// Tokens in replies.
    pub generated_tokens: u64,
    /// Tokens that were guessed ahead.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
}

type Submission = (Request, Stream);

struct Shared {
    /// The thread holds it for a step at a time.
    scheduler: Mutex<Scheduler>,
    /// Nobody holds it for long.
    status: Mutex<Status>,
    step_started: Mutex<Option<Instant>>,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    /// `None` only while it is dropped.
    thread: Option<(mpsc::Sender<Submission>, JoinHandle<()>)>,
}

impl Worker {
    pub fn start(scheduler: Scheduler, queue: usize) -> Result<Self> {
        let cache_capacity = scheduler.engine.capacity.pages.saturating_mul(PAGE_TOKENS);
        let status = Status { parallel: scheduler.parallel(), queue, cache_capacity, ..Status::default() };
        let shared = Arc::new(Shared { scheduler: scheduler.into(), status: status.into(), step_started: None.into() });
        let ((sender, inbox), own) = (mpsc::channel(), shared.clone());
        // Grammars recurse as deeply as a schema nests.
        let thread =
            thread::Builder::new().name("tensorweld".into()).stack_size(16 << 20).spawn(move || own.work(&inbox));
        let thread = thread.map_err(|why| Error::Resources(format!("cannot start the model's thread: {why}")))?;
        Ok(Self { shared, thread: Some((sender, thread)) })
    }

    pub fn submit(&self, request: Request, stream: Stream) -> Result<()> {
        let mut status = self.shared.status.lock();
        if status.running + status.waiting >= status.parallel.saturating_add(status.queue) {
            return Err(Error::QueueFull { limit: status.queue });
        }
        let (sender, _) = self.thread.as_ref().expect("it is not being dropped");
        sender.send((request, stream)).map_err(|_| Error::thread_failed())?;
        status.waiting += 1;
        Ok(())
    }

    pub fn status(&self) -> Status {
        let step = self.shared.step_started.lock().map_or(Duration::ZERO, |started| started.elapsed());
        Status { step_milliseconds: step.as_millis() as u64, ..self.shared.status.lock().clone() }
    }

    /// Takes the model for other work than generating, which waits meanwhile.
    pub fn lock(&self) -> MutexGuard<'_, Scheduler> {
        self.shared.scheduler.lock()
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
    fn work(&self, inbox: &mpsc::Receiver<Submission>) {
        let (mut streams, mut ids) = (BTreeMap::<RequestId, Stream>::new(), (0..).map(RequestId));
        let mut is_blocked = false;
        while let Ok(first) = streams.is_empty().then(|| inbox.recv()).transpose() {
            let first = first.or_else(|| is_blocked.then(|| inbox.recv_timeout(IMAGE_POLL).ok())?);
            let mut scheduler = self.scheduler.lock();
            *self.step_started.lock() = Some(Instant::now());
            for ((request, stream), id) in first.into_iter().chain(inbox.try_iter()).zip(&mut ids) {
                scheduler.submit(id, request);
                streams.insert(id, stream);
            }
            streams.iter().filter(|(_, stream)| stream.is_cancelled()).for_each(|(&id, _)| scheduler.cancel(id));
            if scheduler.updates.is_empty() {
                scheduler.step();
            }
            is_blocked = scheduler.waits_for_images();
            *self.step_started.lock() = None;
            // Whoever hears that a request has ended finds its place free.
            self.status.lock().record(&scheduler);
            for (id, update) in scheduler.updates.drain(..) {
                let is_last = update.is_last();
                streams.get_mut(&id).expect("a request has no news after its end").take(update);
                if is_last {
                    streams.remove(&id);
                }
            }
            MutexGuard::unlock_fair(scheduler);
        }
    }
}

impl Status {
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
        (self.running, self.waiting) = (scheduler.running(), pending - scheduler.running());
        self.cache_tokens = scheduler.engine.in_use().pages * PAGE_TOKENS;
    }
}
