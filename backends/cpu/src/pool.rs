//! A persistent thread pool. Threads claim tasks one at a time, spin briefly between jobs, and sleep after a
//! millisecond without work.
//!
//! A job ends when its tasks have, not when every thread has reported, so a descheduled thread delays nobody unless it
//! has a task.

#![allow(unsafe_code)]

use std::iter::successors;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tensorweld_codegen::{Buffer, Error, Result, ThreadUsage};
use tensorweld_graph::Threads;

use crate::shared::Grid;

/// How many times a waiting thread spins before it starts to yield its core.
const SPINS: usize = 256;
/// How long a worker waits for a job before it sleeps. It covers the sampling between two forward passes.
const IDLE_BEFORE_SLEEP: Duration = Duration::from_millis(1);

/// One parallel loop: `run(task, scratch)` is called once for each task.
struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize, &mut [f32]) + Sync),
}

/// The atomics through which the calling thread hands jobs to the workers.
#[derive(Default)]
struct SharedState {
    /// The current `Job`. It is valid for a thread that has claimed a task and not yet finished it.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl SharedState {
    /// Runs tasks until none is left to claim.
    fn work(&self, scratch: &mut [f32]) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: the claim synchronises with the store that published this job, and `Pool::run` keeps the job
            // alive until `unfinished` is zero, which needs the decrement below.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job<'_>>() };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }

    /// A worker's main loop.
    fn serve(&self, mut scratch: Buffer) {
        let has_work = || self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            self.work(scratch.view_mut());
            if !wait_for(has_work, Some(IDLE_BEFORE_SLEEP)) {
                self.sleepers.fetch_add(1, SeqCst);
                while !has_work() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Spins, and then yields, until the condition holds. Returns false if the limit passes first.
fn wait_for(condition: impl Fn() -> bool, limit: Option<Duration>) -> bool {
    for _ in 0..SPINS {
        if condition() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !condition() {
        if limit.is_some_and(|limit| start.elapsed() > limit) {
            return false;
        }
        thread::yield_now();
    }
    true
}

/// The calling thread and its workers, each with scratch memory of its own.
pub(crate) struct Pool {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer,
    /// While profiling, the statistics to which each parallel job is added.
    pub usage: Option<ThreadUsage>,
}

impl Pool {
    pub fn new(threads: usize, scratch_words: usize) -> Result<Self> {
        let scratch = || Buffer::new(4 * scratch_words, "a thread's scratch space");
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), scratch: scratch()?, usage: None };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let scratch = scratch()?;
            let worker =
                thread::Builder::new().name(format!("tensorweld-{index}")).spawn(move || shared.serve(scratch));
            pool.workers.push(worker.map_err(Error::Thread)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `run(task, scratch)` exactly once for each task below `tasks`, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, run: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        self.run_divisible(tasks, tasks, run);
    }

    /// Does what [`Pool::run`] does, and tells the profiler that with enough threads the work could have been
    /// `max_tasks` tasks.
    pub fn run_divisible(&mut self, tasks: usize, max_tasks: usize, run: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| run(task, self.scratch.view_mut()));
        }
        let shared = &self.shared;
        let job = Job { tasks, run };
        let started = self.usage.map(|_| Instant::now());
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            for worker in self.workers.iter().take(tasks - 1) {
                worker.thread().unpark();
            }
        }
        shared.work(self.scratch.view_mut());
        wait_for(|| shared.unfinished.load(Acquire) == 0, None);
        if let (Some(usage), Some(started)) = (&mut self.usage, started) {
            usage.barriers += 1;
            usage.pieces = usage.pieces.max(max_tasks);
            usage.seconds += started.elapsed().as_secs_f64();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `run(range, scratch)` on ranges that cover `0..items` once. None but the last has fewer than `min_items`
    /// items.
    ///
    /// Ranges shrink round by round: the first are long streams, and the last even out the threads' finishing times.
    pub fn for_ranges(&mut self, items: usize, min_items: usize, run: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        let threads = self.threads();
        // A round is a range for each thread, and takes a third of what is left. This gives its start and range length.
        let round = |start: usize| (start < items).then(|| (start, ((items - start) / (3 * threads)).max(min_items)));
        let rounds = || successors(round(0), |&(start, length)| round(start + threads * length));
        let shrinking = || rounds().take_while(|&(_, length)| length > min_items);
        let (long_tasks, rest_start) =
            shrinking().fold((0, 0), |(tasks, _), (start, length)| (tasks + threads, start + threads * length));
        self.run_divisible(
            long_tasks + (items - rest_start).div_ceil(min_items),
            items.div_ceil(min_items),
            &|task, scratch| {
                let (start, length) = match shrinking().nth(task / threads) {
                    Some((start, length)) => (start + task % threads * length, length),
                    None => (rest_start + (task - long_tasks) * min_items, min_items),
                };
                run(start..items.min(start + length), scratch);
            },
        );
    }

    /// Calls `run(index, chunk, scratch)` for each chunk of `size` items. The last may be shorter.
    pub fn for_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        size: usize,
        run: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
    ) {
        let length = items.len();
        let items = Grid::new(items, length);
        self.run(length.div_ceil(size), &|task, scratch| {
            // SAFETY: each task runs once, and has a chunk of its own.
            run(task, unsafe { items.cells(0, task * size..length.min((task + 1) * size)) }, scratch);
        });
    }
}

impl Threads for Pool {
    fn for_chunks(&mut self, values: &mut [f32], size: usize, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        Pool::for_chunks(self, values, size.max(1), |index, chunk, _| work(index, chunk));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is no error to report.
            worker.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_after_the_workers_slept() {
        let mut pool = Pool::new(5, 0).unwrap();
        let mut counts = vec![0usize; 103];
        for round in 1..=2000 {
            pool.for_chunks(&mut counts, 1 + round % 7, |_, chunk, _| chunk.iter_mut().for_each(|count| *count += 1));
            assert!(counts.iter().all(|&count| count == round));
            if round % 500 == 0 {
                thread::sleep(5 * IDLE_BEFORE_SLEEP);
            }
        }
    }

    #[test]
    fn ranges_cover_every_item_once() {
        for threads in [1, 2, 7] {
            let mut pool = Pool::new(threads, 0).unwrap();
            for (items, min_items) in [(0, 1), (1, 4), (15, 1), (272, 1), (3880, 1), (1000, 17)] {
                let visits: Vec<AtomicUsize> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.for_ranges(items, min_items, |range, _| {
                    assert!(range.len() >= min_items || range.end == items);
                    for count in visits[range].iter() {
                        _ = count.fetch_add(1, Relaxed);
                    }
                });
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1), "{items} items on {threads} threads");
            }
        }
    }

    #[test]
    fn a_panicking_task_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = Pool::new(3, 0).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 5)))).is_err());
        let mut items = [0; 8];
        pool.for_chunks(&mut items, 1, |index, item, _| item[0] = index);
        assert_eq!(items, [0, 1, 2, 3, 4, 5, 6, 7]);
    }
}
