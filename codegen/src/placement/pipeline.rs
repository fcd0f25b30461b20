//! Runs steps through several devices, so that each device can be at a different step.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{Builder, JoinHandle};

use crate::sampling::SamplingParams;
use smallvec::SmallVec;
use tensorweld_graph::{Batch, Rows};

use super::{PipelineSchedule, PipelineStage, TransferBuffer};
use crate::Buffer;
use crate::{Bucket, Ceilings, Error, Executor, Observation, Result, StateItem};

/// Several devices as one executor. A step allocates nothing.
///
/// A step has a device from its first stage there to its last, and steps get each device in their order. One that
/// requests no output goes on in the background, so the chunks of a prompt follow each other through the devices. Any
/// other runs on the caller's thread, so decoding wakes no thread.
///
/// A step that fails leaves the devices' state at odds, so every later call fails too.
pub struct Pipeline {
    line: Arc<Line>,
    /// One for each device. Steps take them in turn.
    lanes: Vec<Lane>,
    steps: usize,
    limit: Bucket,
    reserved: (usize, usize),
    output: Vec<f32>,
}

/// What all lanes share.
struct Line {
    route: PipelineSchedule,
    stations: Vec<Station>,
    failure: OnceLock<String>,
}

struct Station {
    device: Mutex<Device>,
    freed: Condvar,
    stages: usize,
}

struct Device {
    member: Box<dyn Executor>,
    /// The number of the step whose turn it is.
    turn: usize,
}

/// A step on its way.
struct Trip {
    number: usize,
    batch: Batch,
    transfers: Buffer,
}

/// A thread, and the one trip that is either with it or at rest here.
struct Lane {
    resting: Option<Trip>,
    out: SyncSender<Trip>,
    back: Receiver<Trip>,
    thread: JoinHandle<()>,
}

impl Pipeline {
    /// `members` run the parts that `route` was made with, in steps of at most `batch` tokens.
    pub fn new(members: Vec<Box<dyn Executor>>, route: PipelineSchedule, batch: usize) -> Result<Self> {
        let limits = members.iter().filter_map(|member| member.limit());
        let limit = limits.fold(Bucket { tokens: batch, outputs: batch }, |all, own| Bucket {
            tokens: all.tokens.min(own.tokens),
            outputs: all.outputs.min(own.outputs),
        });
        let station = |(index, member)| Station {
            device: Mutex::new(Device { member, turn: 0 }),
            freed: Condvar::new(),
            stages: route.stages.iter().filter(|stage| stage.device == index).count(),
        };
        let stations = members.into_iter().enumerate().map(station).collect();
        let line = Arc::new(Line { route, stations, failure: OnceLock::new() });
        let lanes = line.stations.iter().map(|_| Lane::new(line.clone(), limit.tokens)).collect::<Result<_>>()?;
        Ok(Self { line, lanes, steps: 0, limit, reserved: (0, 0), output: Vec::new() })
    }

    /// Waits for every step, and then visits the devices in order.
    fn with_each(&mut self, mut visit: impl FnMut(&mut dyn Executor) -> Result<()>) -> Result<()> {
        self.finish()?;
        self.line.stations.iter().try_for_each(|station| visit(&mut *station.lock().member))
    }
}

impl Lane {
    fn new(line: Arc<Line>, tokens: usize) -> Result<Self> {
        let transfers = Buffer::new(4 * line.route.token_words * tokens, "transfers between devices")?;
        let ((out, trips), (finished, back)) = (sync_channel::<Trip>(1), sync_channel(1));
        let work = move || {
            for mut trip in trips {
                line.travel(&mut trip);
                _ = finished.send(trip);
            }
        };
        let thread = Builder::new().name("tensorweld-lane".to_owned()).spawn(work).map_err(Error::Thread)?;
        Ok(Self { resting: Some(Trip { number: 0, batch: Batch::default(), transfers }), out, back, thread })
    }

    /// Waits for its trip to end.
    fn take(&mut self) -> Trip {
        self.resting.take().unwrap_or_else(|| self.back.recv().expect("a lane outlives its trips"))
    }
}

impl Station {
    fn lock(&self) -> MutexGuard<'_, Device> {
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    /// After a failure it still takes its turns, so that no later step waits for ever.
    fn travel(&self, Trip { number, batch, transfers }: &mut Trip) {
        let mut transfers = TransferBuffer { route: &self.route, batch, words: transfers.view_mut() };
        let mut held: SmallVec<[_; 16]> = self.stations.iter().map(|_| None).collect();
        for (at, &PipelineStage { device, index }) in self.route.stages.iter().enumerate() {
            let station = &self.stations[device];
            let guard = held[device].get_or_insert_with(|| {
                station
                    .freed
                    .wait_while(station.lock(), |it| it.turn != *number)
                    .unwrap_or_else(PoisonError::into_inner)
            });
            // Nothing else waits for the last device in such a step, and its queue must not grow without bound.
            let must_wait = at + 1 == self.route.stages.len() && batch.rows(Rows::Outputs) == 0;
            let run = || {
                guard.member.run_stage(batch, index, &mut transfers)?;
                if must_wait { guard.member.finish() } else { Ok(()) }
            };
            if self.failure.get().is_none() {
                match catch_unwind(AssertUnwindSafe(run)) {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => _ = self.failure.set(error.to_string()),
                    Err(_) => _ = self.failure.set("a device's step panicked".to_owned()),
                }
            }
            if index + 1 == station.stages {
                guard.turn += 1;
                held[device] = None;
                station.freed.notify_all();
            }
        }
    }

    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Lost(failure.clone())))
    }
}

impl Executor for Pipeline {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        if slots > self.reserved.0 || pages > self.reserved.1 {
            self.line.stations.iter().try_for_each(|station| station.lock().member.reserve(slots, pages))?;
            self.reserved = (slots.max(self.reserved.0), pages.max(self.reserved.1));
        }
        Ok(())
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        if !self.limit.admits(batch) {
            return Err(tensorweld_graph::Error(format!("no plan takes {} tokens", batch.rows(Rows::Tokens))).into());
        }
        let count = self.lanes.len();
        let lane = &mut self.lanes[self.steps % count];
        let mut trip = lane.take();
        trip.batch.copy_from(batch);
        (trip.number, self.steps) = (self.steps, self.steps + 1);
        if batch.rows(Rows::Outputs) == 0 {
            lane.out.send(trip).expect("a lane outlives its trips");
        } else {
            self.line.travel(&mut trip);
            lane.resting = Some(trip);
        }
        self.line.check()
    }

    fn finish(&mut self) -> Result<()> {
        self.lanes.iter_mut().for_each(|lane| lane.resting = Some(lane.take()));
        self.line.check()
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        self.finish()?;
        self.output.clear();
        self.output.extend(self.line.stations[self.line.route.device_of(name)?].lock().member.output(name)?);
        Ok(&self.output)
    }

    fn sample(&mut self, output: &str, draws: &[SamplingParams], tokens: &mut [Option<u32>]) -> Result<()> {
        self.line.check()?;
        if draws.is_empty() {
            return Ok(());
        }
        self.line.stations[self.line.route.device_of(output)?].lock().member.sample(output, draws, tokens)
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.with_each(|member| member.copy_state(from, to))
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.with_each(|member| member.read_state(item, out))
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        self.with_each(|member| member.write_state(item, bytes))
    }

    fn observe(&mut self, watch: &Observation) -> Result<()> {
        self.with_each(|member| member.observe(watch))
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        let mut all = Vec::new();
        self.with_each(|member| member.take_observations(batch).map(|own| all.extend(own))).map(|()| all)
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        let mut all = Vec::new();
        self.with_each(|member| member.ceilings().map(|own| all.extend(own))).map(|()| all)
    }

    fn limit(&self) -> Option<Bucket> {
        Some(self.limit)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        _ = self.line.failure.set("the model was dropped".to_owned());
        for Lane { out, thread, .. } in self.lanes.drain(..) {
            drop(out);
            _ = thread.join();
        }
    }
}
