//! Runs forward passes through several devices as microbatches, so that each device can be at a different one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{Builder, JoinHandle};

use smallvec::SmallVec;
use tensorweld_graph::{Batch, Rows};

use super::{PipelineSchedule, PipelineStage, TransferBuffer};
use crate::sampling::{Sample, SamplingParams};
use crate::{Bucket, Buffer, Ceilings, Error, Executor, Observation, Result, StateItem};

/// Several devices as one executor. A forward pass allocates nothing.
///
/// A microbatch holds a device from its first stage there to its last, and microbatches get each device in their order.
/// One that requests no output goes on in the background, so the chunks of a prefill follow each other through the
/// devices. Any other runs on the caller's thread, so decoding wakes no thread.
///
/// A forward pass that fails leaves the devices' state at odds, so every later call fails too.
pub struct Pipeline {
    shared: Arc<Shared>,
    /// There are as many workers as devices, and microbatches take them in turn.
    workers: Vec<Worker>,
    /// The number of microbatches so far.
    submitted: usize,
    limit: Bucket,
    max_pages: usize,
    reserved_slots: usize,
    reserved_pages: usize,
    /// A copy of the output that was last asked for, which outlives its device's lock.
    output: Vec<f32>,
}

/// What the caller's thread and all workers share.
struct Shared {
    schedule: PipelineSchedule,
    devices: Vec<Device>,
    /// Why the pipeline has stopped working, once it has.
    failure: OnceLock<String>,
}

/// One device, which serves microbatches strictly in their order.
struct Device {
    state: Mutex<DeviceState>,
    /// Is notified when a microbatch has run its last stage here.
    freed: Condvar,
    /// The number of its pipeline stages.
    stages: usize,
}

struct DeviceState {
    executor: Box<dyn Executor>,
    /// The number of the microbatch whose turn it is.
    turn: usize,
}

/// A forward pass on its way through the devices.
struct Microbatch {
    number: usize,
    batch: Batch,
    transfers: Buffer,
}

/// A thread with the storage for one microbatch, which is either with the thread or idle here.
struct Worker {
    idle: Option<Microbatch>,
    to_thread: SyncSender<Microbatch>,
    from_thread: Receiver<Microbatch>,
    thread: JoinHandle<()>,
}

impl Pipeline {
    /// Joins the executors of the parts that came with `schedule`, for batches of at most `batch` tokens.
    pub fn new(executors: Vec<Box<dyn Executor>>, schedule: PipelineSchedule, batch: usize) -> Result<Self> {
        let mut limit = Bucket { tokens: batch, outputs: batch };
        for own in executors.iter().filter_map(|executor| executor.limit()) {
            limit = Bucket { tokens: limit.tokens.min(own.tokens), outputs: limit.outputs.min(own.outputs) };
        }
        let max_pages = executors.iter().map(|executor| executor.max_pages()).fold(usize::MAX, usize::min);
        let device = |(index, executor)| Device {
            state: Mutex::new(DeviceState { executor, turn: 0 }),
            freed: Condvar::new(),
            stages: schedule.stages.iter().filter(|stage| stage.device == index).count(),
        };
        let devices = executors.into_iter().enumerate().map(device).collect();
        let shared = Arc::new(Shared { schedule, devices, failure: OnceLock::new() });
        let workers =
            shared.devices.iter().map(|_| Worker::new(shared.clone(), limit.tokens)).collect::<Result<_>>()?;
        Ok(Self {
            shared,
            workers,
            submitted: 0,
            limit,
            max_pages,
            reserved_slots: 0,
            reserved_pages: 0,
            output: Vec::new(),
        })
    }

    /// Waits for every microbatch, and then visits the devices in order.
    fn for_each_device(&mut self, mut visit: impl FnMut(&mut dyn Executor) -> Result<()>) -> Result<()> {
        self.finish()?;
        self.shared.devices.iter().try_for_each(|device| visit(&mut *device.lock().executor))
    }

    /// Joins what each device answers, in the order of the devices.
    fn gather<T>(&mut self, mut ask: impl FnMut(&mut dyn Executor) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        self.for_each_device(|executor| ask(executor).map(|own| answers.extend(own)))?;
        Ok(answers)
    }
}

impl Worker {
    fn new(shared: Arc<Shared>, max_tokens: usize) -> Result<Self> {
        let transfers = Buffer::new(4 * shared.schedule.words_per_token * max_tokens, "transfers between devices")?;
        let (to_thread, submitted) = sync_channel::<Microbatch>(1);
        let (finished, from_thread) = sync_channel(1);
        let work = move || {
            for mut microbatch in submitted {
                shared.run(&mut microbatch);
                _ = finished.send(microbatch);
            }
        };
        let thread = Builder::new().name("tensorweld-pipeline".to_owned()).spawn(work).map_err(Error::Thread)?;
        let idle = Some(Microbatch { number: 0, batch: Batch::default(), transfers });
        Ok(Self { idle, to_thread, from_thread, thread })
    }

    /// Takes the worker's microbatch, after waiting for it to end if it is running.
    fn take(&mut self) -> Microbatch {
        self.idle.take().unwrap_or_else(|| self.from_thread.recv().expect("a worker outlives its microbatches"))
    }
}

impl Device {
    fn lock(&self) -> MutexGuard<'_, DeviceState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the device once it is the turn of the microbatch of this number.
    fn wait_for_turn(&self, number: usize) -> MutexGuard<'_, DeviceState> {
        self.freed.wait_while(self.lock(), |state| state.turn != number).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    /// Runs every stage of a microbatch. After a failure it still takes its turns, so that no later one waits for ever.
    fn run(&self, microbatch: &mut Microbatch) {
        let Microbatch { number, batch, transfers } = microbatch;
        let mut transfers = TransferBuffer { schedule: &self.schedule, batch, words: transfers.view_mut() };
        let mut locks: SmallVec<[_; 16]> = self.devices.iter().map(|_| None).collect();
        for (position, &PipelineStage { device: device_index, index }) in self.schedule.stages.iter().enumerate() {
            let device = &self.devices[device_index];
            let state = locks[device_index].get_or_insert_with(|| device.wait_for_turn(*number));
            // Without outputs, nothing else waits for the last device, and its queue must not grow without bound.
            let must_wait = position + 1 == self.schedule.stages.len() && batch.rows(Rows::Outputs) == 0;
            let run_stage = || {
                state.executor.run_stage(batch, index, &mut transfers)?;
                if must_wait { state.executor.finish() } else { Ok(()) }
            };
            if self.failure.get().is_none() {
                match catch_unwind(AssertUnwindSafe(run_stage)) {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => _ = self.failure.set(error.to_string()),
                    Err(_) => _ = self.failure.set("a device's pipeline stage panicked".to_owned()),
                }
            }
            if index + 1 == device.stages {
                state.turn += 1;
                locks[device_index] = None;
                device.freed.notify_all();
            }
        }
    }

    fn check_alive(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Lost(failure.clone())))
    }

    /// Locks the device that has the output of this name.
    fn lock_output(&self, name: &str) -> Result<MutexGuard<'_, DeviceState>> {
        Ok(self.devices[self.schedule.device_of(name)?].lock())
    }
}

impl Executor for Pipeline {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        if slots > self.reserved_slots || pages > self.reserved_pages {
            for device in &self.shared.devices {
                device.lock().executor.reserve(slots, pages)?;
            }
            self.reserved_slots = self.reserved_slots.max(slots);
            self.reserved_pages = self.reserved_pages.max(pages);
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        if !self.limit.admits(batch) {
            return Err(tensorweld_graph::Error(format!("no plan takes {} tokens", batch.rows(Rows::Tokens))).into());
        }
        let next = self.submitted % self.workers.len();
        let worker = &mut self.workers[next];
        let mut microbatch = worker.take();
        microbatch.batch.copy_from(batch);
        microbatch.number = self.submitted;
        self.submitted += 1;
        if batch.rows(Rows::Outputs) == 0 {
            worker.to_thread.send(microbatch).expect("a worker outlives its microbatches");
        } else {
            self.shared.run(&mut microbatch);
            worker.idle = Some(microbatch);
        }
        self.shared.check_alive()
    }

    fn finish(&mut self) -> Result<()> {
        for worker in &mut self.workers {
            worker.idle = Some(worker.take());
        }
        self.shared.check_alive()
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        self.finish()?;
        self.output.clear();
        self.output.extend(self.shared.lock_output(name)?.executor.output(name)?);
        Ok(&self.output)
    }

    fn output_row(&mut self, name: &str, row: usize, out: &mut [f32]) -> Result<()> {
        self.finish()?;
        self.shared.lock_output(name)?.executor.output_row(name, row, out)
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        self.shared.check_alive()?;
        if params.is_empty() {
            return Ok(());
        }
        self.shared.lock_output(output)?.executor.sample(output, params, samples)
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.for_each_device(|executor| executor.copy_state(from, to))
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
        _ = self.shared.failure.set("the model was dropped".to_owned());
        for Worker { to_thread, thread, .. } in self.workers.drain(..) {
            drop(to_thread);
            _ = thread.join();
        }
    }
}
