//! The threads that do all of a request's lengthy work, so that the one thread that serves the sockets never waits.
//!
//! Each weight of request has threads of its own, so heavy requests wait only for each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::Weight;
use crate::refusal::{Refusal, Result};

/// The threads that prepare light, ordinary and heavy requests. They bound the memory and the cores that parsing,
/// tokenising, compiling and decoding take from the model.
const PREPARING_THREADS: [usize; 3] = [4, 4, 2];
/// Those that write large replies.
const WRITING_THREADS: usize = 4;

pub struct Lanes {
    preparing: [Lane; 3],
    pub writing: Lane,
}

impl Default for Lanes {
    fn default() -> Self {
        Self { preparing: PREPARING_THREADS.map(Lane::new), writing: Lane::new(WRITING_THREADS) }
    }
}

impl Lanes {
    pub fn preparing(&self, weight: Weight) -> &Lane {
        &self.preparing[weight as usize]
    }
}

/// A number of threads, which are given out in the order of asking.
pub struct Lane {
    threads: Arc<Semaphore>,
    /// Each request that waits holds a clone.
    queue: Arc<()>,
    last_turn: Mutex<Instant>,
}

impl Lane {
    fn new(threads: usize) -> Self {
        Self { threads: Semaphore::new(threads).into(), queue: Arc::default(), last_turn: Instant::now().into() }
    }

    /// The requests that wait for a thread.
    pub fn waiting(&self) -> usize {
        Arc::strong_count(&self.queue) - 1
    }

    /// How long all of its threads have been taken by the same requests.
    pub fn jammed_for(&self) -> Duration {
        if self.threads.available_permits() > 0 { Duration::ZERO } else { self.last_turn.lock().elapsed() }
    }

    pub async fn turn(&self) -> Turn {
        let _waiting = self.queue.clone();
        let permit = self.threads.clone().acquire_owned().await.expect("it is never closed");
        *self.last_turn.lock() = Instant::now();
        Turn(permit.into())
    }
}

/// The right to one of a lane's threads.
pub struct Turn(Arc<OwnedSemaphorePermit>);

impl Turn {
    /// If the future is dropped, the work keeps its thread until it ends, and its result is dropped there.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "the work on the request has panicked"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_heavy_work_keeps_its_threads_and_holds_up_no_light_work() {
        let lanes = Lanes::default();
        let heavy = lanes.preparing(Weight::Heavy);
        let mut releases = Vec::new();
        while let Some(turn) = heavy.turn().now_or_never() {
            let (release, released) = mpsc::channel::<()>();
            assert!(turn.run(move || released.recv()).now_or_never().is_none());
            releases.push(release);
        }
        assert_eq!((releases.len(), heavy.waiting()), (2, 0));
        assert_eq!(lanes.preparing(Weight::Light).turn().await.run(|| 7).await.unwrap(), 7);

        releases.pop();
        assert_eq!(heavy.turn().await.run(|| 8).await.unwrap(), 8);
    }
}
