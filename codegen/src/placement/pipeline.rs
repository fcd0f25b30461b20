//! Runs forward passes through several devices as microbatches, so that each device can be at a different one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{Builder, JoinHandle};

use tensorweld_graph::{Batch, EntryId, Rows};

use super::PipelineSchedule;
use super::sections::{FIRST_MICROBATCH, Microbatch, Sections};
use crate::sampling::{Sample, SamplingParams};
use crate::{
    Bucket, Buffer, Ceilings, Error, Executor, Observation, PassQueue, PassResults, PassSampling, Result, StateItem,
};

/// Several devices as one executor. Microbatches get each device in their order.
///
/// | A forward pass that | Runs |
/// |---|---|
/// | Is [queued](PassQueue), or requests no output | In the background, so that the next can follow it through the devices |
/// | Is a drafter's, while others are queued | On the caller's thread, as soon as the head's device is between two of those |
/// | Is any other | On the caller's thread, so that one request's decoding wakes no thread and allocates nothing |
///
/// A copy of state travels with the next microbatch, so it waits for none. A forward pass or a copy that fails leaves
/// the devices' state at odds, so every later call fails too.
pub struct Pipeline {
    sections: Arc<Sections>,
    /// There is a worker for each microbatch that can be on its way, and microbatches take them in turn.
    workers: Vec<Worker>,
    /// The number of the next microbatch.
    next: usize,
    /// The number of the oldest microbatch that may still be with its worker's thread.
    oldest: usize,
    /// The numbers of the queued passes that have not been taken, oldest first.
    queued: VecDeque<usize>,
    /// The results of those that are back from their workers.
    results: VecDeque<PassResults>,
    /// The copies of state that the next microbatch takes along.
    copies: Vec<(StateItem, usize)>,
    /// The last microbatch that no drafter may overtake, since it was not queued or has copies.
    barrier: usize,
    /// Whether the last forward pass was a drafter's that overtook others.
    has_overtaken: bool,
    limit: Bucket,
    max_pages: usize,
    reserved_slots: usize,
    reserved_pages: usize,
    /// A copy of the output that was last asked for, which outlives its device's lock.
    output: Vec<f32>,
}

/// A thread with the storage for one microbatch, which is either with the thread or idle here.
struct Worker {
    idle: Option<Microbatch>,
    to_thread: SyncSender<Microbatch>,
    from_thread: Receiver<Microbatch>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn new(sections: Arc<Sections>, max_tokens: usize) -> Result<Self> {
        let idle = Microbatch {
            number: 0,
            batch: Batch::default(),
            transfers: Buffer::new(4 * sections.transfer_words() * max_tokens, "transfers between devices")?,
            copies: Vec::new(),
            sampling: None,
            samples: Vec::new(),
            seconds: 0.0,
        };
        let (to_thread, submitted) = sync_channel::<Microbatch>(1);
        let (finished, from_thread) = sync_channel(1);
        let work = move || {
            for mut microbatch in submitted {
                sections.run(&mut microbatch);
                _ = finished.send(microbatch);
            }
        };
        let thread = Builder::new().name("tensorweld-pipeline".to_owned()).spawn(work).map_err(Error::Thread)?;
        Ok(Self { idle: Some(idle), to_thread, from_thread, thread })
    }
}

impl Pipeline {
    /// Joins the executors of the parts that came with `schedule`, for batches of at most `batch` tokens.
    pub fn new(executors: Vec<Box<dyn Executor>>, schedule: PipelineSchedule, batch: usize) -> Result<Self> {
        Self::start(executors, Some(schedule), None, batch)
    }

    /// Queues up to `depth` forward passes in front of one executor, whose `run` may block. That keeps a pipeline full
    /// whose earlier stages run elsewhere. A drafter's pass must need none of those, unless `depth` is 1.
    pub fn around(executor: Box<dyn Executor>, depth: usize, batch: usize) -> Result<Self> {
        Self::start(vec![executor], None, Some(depth.max(1)), batch)
    }

    fn start(
        executors: Vec<Box<dyn Executor>>,
        schedule: Option<PipelineSchedule>,
        depth: Option<usize>,
        batch: usize,
    ) -> Result<Self> {
        let mut limit = Bucket { tokens: batch, outputs: batch };
        for own in executors.iter().filter_map(|executor| executor.limit()) {
            limit = Bucket { tokens: limit.tokens.min(own.tokens), outputs: limit.outputs.min(own.outputs) };
        }
        let max_pages = executors.iter().map(|executor| executor.max_pages()).fold(usize::MAX, usize::min);
        let sections = Arc::new(Sections::new(executors, schedule));
        let workers = (0..depth.unwrap_or(sections.count())).map(|_| Worker::new(sections.clone(), limit.tokens));
        Ok(Self {
            workers: workers.collect::<Result<_>>()?,
            sections,
            next: FIRST_MICROBATCH,
            oldest: FIRST_MICROBATCH,
            queued: VecDeque::new(),
            results: VecDeque::new(),
            copies: Vec::new(),
            barrier: 0,
            has_overtaken: false,
            limit,
            max_pages,
            reserved_slots: 0,
            reserved_pages: 0,
            output: Vec::new(),
        })
    }

    /// The worker of the microbatch of this number.
    fn worker(&mut self, number: usize) -> &mut Worker {
        let index = number % self.workers.len();
        &mut self.workers[index]
    }

    /// Waits until all microbatches below this number are back from their workers, and keeps their results.
    fn collect_before(&mut self, end: usize) {
        while self.oldest < end {
            let number = self.oldest;
            self.oldest += 1;
            if self.worker(number).idle.is_none() {
                self.sections.clear_way_for(number);
                let mut microbatch =
                    self.worker(number).from_thread.recv().expect("a worker outlives its microbatches");
                self.results.extend(microbatch.take_results());
                self.worker(number).idle = Some(microbatch);
            }
        }
    }

    /// Waits for the storage of the next microbatch, and puts a batch in it.
    fn prepare(&mut self, batch: &Batch) -> Result<Microbatch> {
        if !self.limit.admits(batch) {
            return Err(tensorweld_graph::Error(format!("no plan takes {} tokens", batch.rows(Rows::Tokens))).into());
        }
        self.collect_before((self.next + 1).saturating_sub(self.workers.len()));
        let mut microbatch = self.worker(self.next).idle.take().expect("its last microbatch has been collected");
        microbatch.batch.copy_from(batch);
        Ok(microbatch)
    }

    /// Gives a prepared microbatch its place in the order, and the copies that come before it.
    fn line_up(&mut self, microbatch: &mut Microbatch) {
        microbatch.number = self.next;
        microbatch.copies.clear();
        microbatch.copies.append(&mut self.copies);
        if microbatch.sampling.is_none() || !microbatch.copies.is_empty() {
            self.barrier = self.next;
        }
        self.has_overtaken = false;
        self.next += 1;
    }

    fn run_in_background(&mut self, microbatch: Microbatch) {
        self.worker(microbatch.number).to_thread.send(microbatch).expect("a worker outlives its microbatches");
    }

    /// Waits for the last forward pass, but not for those that it overtook.
    fn finish_last(&mut self) -> Result<()> {
        if self.has_overtaken { self.sections.check_alive() } else { self.finish() }
    }

    /// Waits for every microbatch, and then visits the devices in order.
    fn for_each_device(&mut self, visit: impl FnMut(&mut dyn Executor) -> Result<()>) -> Result<()> {
        self.finish()?;
        self.sections.in_order(visit)
    }

    /// Joins what each device answers, in the order of the devices.
    fn gather<T>(&mut self, mut ask: impl FnMut(&mut dyn Executor) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        self.for_each_device(|executor| ask(executor).map(|own| answers.extend(own)))?;
        Ok(answers)
    }
}

impl PassQueue for Pipeline {
    fn depth(&self) -> usize {
        self.workers.len()
    }

    fn queue_pass(&mut self, batch: &Batch, sampling: PassSampling) -> Result<()> {
        let mut microbatch = self.prepare(batch)?;
        microbatch.sampling = Some(sampling);
        self.line_up(&mut microbatch);
        self.queued.push_back(microbatch.number);
        self.sections.clear_way_for(self.queued[0]);
        self.run_in_background(microbatch);
        self.sections.check_alive()
    }

    fn take_pass(&mut self) -> Result<PassResults> {
        let number = self.queued.pop_front().ok_or_else(|| tensorweld_graph::Error("no pass is queued".to_owned()))?;
        self.collect_before(number + 1);
        let results = self.results.pop_front().expect("a queued pass has results");
        self.sections.check_alive().map(|()| results)
    }

    fn abandon_passes(&mut self) {
        self.collect_before(self.next);
        self.queued.clear();
        self.results.clear();
    }
}

impl Executor for Pipeline {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        if slots > self.reserved_slots || pages > self.reserved_pages {
            self.sections.between_passes(|executor| executor.reserve(slots, pages))?;
            self.reserved_slots = self.reserved_slots.max(slots);
            self.reserved_pages = self.reserved_pages.max(pages);
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        let mut microbatch = self.prepare(batch)?;
        let number = self.next;
        let may_overtake = batch.entry != EntryId::MAIN && !self.queued.is_empty() && self.copies.is_empty();
        if may_overtake && self.sections.has_ended(self.barrier) {
            self.sections.overtake(&mut microbatch);
            self.has_overtaken = true;
        } else {
            self.line_up(&mut microbatch);
            self.sections.clear_way_for(number);
            if batch.rows(Rows::Outputs) == 0 {
                self.run_in_background(microbatch);
                return self.sections.check_alive();
            }
            self.sections.run(&mut microbatch);
        }
        self.worker(number).idle = Some(microbatch);
        self.sections.check_alive()
    }

    fn finish(&mut self) -> Result<()> {
        self.collect_before(self.next);
        self.sections.copy(&self.copies);
        self.copies.clear();
        self.sections.check_alive()
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        self.finish_last()?;
        self.output.clear();
        self.output.extend(self.sections.lock_output(name)?.output(name)?);
        Ok(&self.output)
    }

    fn output_row(&mut self, name: &str, row: usize, out: &mut [f32]) -> Result<()> {
        self.finish_last()?;
        self.sections.lock_output(name)?.output_row(name, row, out)
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        self.sections.check_alive()?;
        if params.is_empty() {
            return Ok(());
        }
        self.sections.lock_output(output)?.sample(output, params, samples)
    }

    fn pass_queue(&mut self) -> Option<&mut dyn PassQueue> {
        if self.depth() > 1 { Some(self) } else { None }
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.copies.push((from, to));
        self.sections.check_alive()
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.for_each_device(|executor| executor.read_state(item, out))
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        self.for_each_device(|executor| executor.write_state(item, bytes))
    }

    fn observe(&mut self, request: &Observation) -> Result<()> {
        self.for_each_device(|executor| executor.observe(request))
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        self.gather(|executor| executor.take_observations(batch))
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        self.gather(|executor| executor.ceilings())
    }

    fn max_pages(&self) -> usize {
        self.max_pages
    }

    fn limit(&self) -> Option<Bucket> {
        Some(self.limit)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.sections.stop("the model was dropped");
        self.sections.clear_way_for(self.next);
        for Worker { to_thread, thread, .. } in self.workers.drain(..) {
            drop(to_thread);
            _ = thread.join();
        }
    }
}
