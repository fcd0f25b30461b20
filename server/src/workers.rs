//! The worker threads that do all of a request's lengthy work, so that the one thread that serves the sockets never
//! waits.
//!
//! Each size class of request has a pool of its own, so heavy requests wait only for each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api_error::{ApiError, Result};
use crate::budget::SizeClass;

/// The threads that prepare light, ordinary and heavy requests. They bound the memory and the cores that parsing,
/// tokenising, compiling and decoding take from the model.
const PREPARING_THREADS: [usize; 3] = [4, 4, 2];
/// The number of threads that encode large replies.
const WRITING_THREADS: usize = 4;

/// The pools for preparing each size class of request, and for encoding large replies.
pub struct WorkerPools {
    preparing: [WorkerPool; 3],
    pub writing: WorkerPool,
}

impl Default for WorkerPools {
    fn default() -> Self {
        Self { preparing: PREPARING_THREADS.map(WorkerPool::new), writing: WorkerPool::new(WRITING_THREADS) }
    }
}

impl WorkerPools {
    pub fn preparing(&self, size_class: SizeClass) -> &WorkerPool {
        &self.preparing[size_class as usize]
    }
}

/// A number of threads, which are given out first come, first served.
pub struct WorkerPool {
    threads: Arc<Semaphore>,
    /// Counts the requests that wait for a thread, each of which holds a clone.
    waiters: Arc<()>,
    last_acquired: Mutex<Instant>,
}

impl WorkerPool {
    fn new(threads: usize) -> Self {
        Self { threads: Semaphore::new(threads).into(), waiters: Arc::default(), last_acquired: Instant::now().into() }
    }

    /// The number of requests that wait for a thread.
    pub fn waiting(&self) -> usize {
        Arc::strong_count(&self.waiters) - 1
    }

    /// How long all of its threads have been taken by the same requests.
    pub fn jammed_for(&self) -> Duration {
        if self.threads.available_permits() > 0 { Duration::ZERO } else { self.last_acquired.lock().elapsed() }
    }

    /// Waits for one of the pool's threads.
    pub async fn acquire(&self) -> WorkerPermit {
        let _waiting = self.waiters.clone();
        let permit = self.threads.clone().acquire_owned().await.expect("it is never closed");
        *self.last_acquired.lock() = Instant::now();
        WorkerPermit(permit.into())
    }
}

/// The right to use one of a pool's threads.
pub struct WorkerPermit(Arc<OwnedSemaphorePermit>);

impl WorkerPermit {
    /// Runs `work` on the thread. If the future is dropped, the work keeps its thread until it ends, and its result is
    /// dropped there.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let permit = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the work on the request has panicked"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_heavy_work_keeps_its_threads_and_holds_up_no_light_work() {
        let workers = WorkerPools::default();
        let heavy = workers.preparing(SizeClass::Heavy);
        let mut releases = Vec::new();
        while let Some(permit) = heavy.acquire().now_or_never() {
            let (release, released) = mpsc::channel::<()>();
            assert!(permit.run(move || released.recv()).now_or_never().is_none());
            releases.push(release);
        }
        assert_eq!((releases.len(), heavy.waiting()), (2, 0));
        assert_eq!(workers.preparing(SizeClass::Light).acquire().await.run(|| 7).await.unwrap(), 7);

        releases.pop();
        assert_eq!(heavy.acquire().await.run(|| 8).await.unwrap(), 8);
    }
}
