//! Waits for the engine without the GIL, and without missing Ctrl-C.
//!
//! Python handles a signal only when its main thread asks. So no work is done on the caller's thread, which wakes at
//! short intervals to ask.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use pyo3::prelude::*;
use tensorweld::Error;

use crate::errors::{exception, failure};
use crate::log;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// Templates and schemas recurse, so their thread gets as much stack as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Waits for a future, unless a signal's handler raises an exception first.
pub fn wait<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    wait_reporting(py, future, || Ok(()))
}

/// Waits as [`wait`] does, and calls `report` at each interval and at the end.
fn wait_reporting<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = T> + Send,
    mut report: impl FnMut() -> PyResult<()>,
) -> PyResult<T> {
    let mut future = pin!(future);
    loop {
        let outcome = py.detach(|| poll_for_an_interval(future.as_mut()));
        log::forward(py)?;
        report()?;
        match outcome {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => py.check_signals()?,
        }
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn poll_for_an_interval<F: Future>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    let deadline = Instant::now() + SIGNAL_INTERVAL;
    let waker = Waker::from(Arc::new(Unparker(thread::current())));
    loop {
        let outcome = future.as_mut().poll(&mut Context::from_waker(&waker));
        match deadline.checked_duration_since(Instant::now()) {
            Some(left) if outcome.is_pending() => thread::park_timeout(left),
            _ => return outcome,
        }
    }
}

/// Tells work in the background whether anybody still waits for it.
#[derive(Clone, Default)]
pub struct Caller {
    has_left: Arc<AtomicBool>,
}

impl Caller {
    /// Fails with [`Error::Cancelled`] once the caller has been interrupted.
    pub fn check(&self) -> tensorweld::Result<()> {
        if self.has_left.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Runs blocking work on a thread of its own, and waits for it. An interrupted call returns at once, and leaves the work
/// to notice that.
pub fn in_background<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&Caller) -> tensorweld::Result<T> + Send + 'static,
) -> PyResult<T> {
    in_background_reporting(py, work, || Ok(()))
}

/// Runs work as [`in_background`] does, and calls `report` at each interval and at the end.
pub fn in_background_reporting<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&Caller) -> tensorweld::Result<T> + Send + 'static,
    report: impl FnMut() -> PyResult<()>,
) -> PyResult<T> {
    let caller = Caller::default();
    let (sender, receiver) = oneshot::channel();
    let watched = caller.clone();
    let run = move || drop(sender.send(work(&watched)));
    let started = thread::Builder::new().name("tensorweld-call".into()).stack_size(STACK_BYTES).spawn(run);
    started.map_err(|why| exception(Error::Resources(format!("cannot start a thread: {why}"))))?;

    let outcome = wait_reporting(py, receiver, report);
    caller.has_left.store(true, Ordering::Relaxed);
    outcome?.map_err(|_| failure("the engine has panicked; this is a bug, so please report it"))?.map_err(exception)
}
