//! Takes a microbatch through a pipeline's devices, in turn with those before and after it.
//!
//! A *section* is a run of pipeline stages whose devices have no stage outside it. It is usually one device, but a GPU
//! and the CPU that holds its experts make one together. A section serves one microbatch at a time, in their order.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use tensorweld_graph::{Batch, Rows};

use super::{PipelineSchedule, PipelineStage, TransferBuffer};
use crate::sampling::{OwnedSamplingParams, Sample};
use crate::{Buffer, Error, Executor, PassResults, PassSampling, Result, StateItem};

/// The number of the first microbatch. A lower one stands for the caller, as a [holder](Turn::holder).
pub(super) const FIRST_MICROBATCH: usize = 1;

/// A forward pass on its way through the devices.
pub(super) struct Microbatch {
    pub number: usize,
    pub batch: Batch,
    pub transfers: Buffer,
    /// The copies of state that each device makes before the pass, each with the index of its target.
    pub copies: Vec<(StateItem, usize)>,
    /// What is to be done with its logits, if it was [queued](crate::PassQueue).
    pub sampling: Option<PassSampling>,
    pub samples: Vec<Sample>,
    /// The time that it has spent in sections.
    pub seconds: f64,
}

impl Microbatch {
    /// Takes out what it gave, if it was queued.
    pub fn take_results(&mut self) -> Option<PassResults> {
        let PassSampling { kept_logits, .. } = self.sampling.take()?;
        Some(PassResults { samples: std::mem::take(&mut self.samples), kept_logits, seconds: self.seconds })
    }
}

/// A pipeline's devices, which the caller's thread and all workers share.
pub(super) struct Sections {
    /// The way through the devices, or `None` for one executor that runs whole passes.
    schedule: Option<PipelineSchedule>,
    executors: Vec<Mutex<Box<dyn Executor>>>,
    /// The last of these has the head, and all stages of a built-in drafter, since those follow the model's.
    sections: Vec<Section>,
    /// Why the pipeline has stopped working, once it has.
    failure: OnceLock<String>,
}

struct Section {
    /// Its stages, as indices into the schedule's.
    stages: Range<usize>,
    devices: Vec<usize>,
    turn: Mutex<Turn>,
    turn_changed: Condvar,
    /// Whoever works on its devices has this lock, and meanwhile waits for no other section.
    occupied: Mutex<()>,
}

struct Turn {
    /// The number of the microbatch that is to enter next, or is inside.
    number: usize,
    /// The microbatch after which the section is kept free for a drafter.
    holder: Option<usize>,
    /// Microbatches below this number can no longer hold the section.
    min_holder: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Section {
    fn new(stages: Range<usize>, devices: Vec<usize>) -> Self {
        let turn = Turn { number: FIRST_MICROBATCH, holder: None, min_holder: FIRST_MICROBATCH };
        Self { stages, devices, turn: turn.into(), turn_changed: Condvar::new(), occupied: Mutex::new(()) }
    }

    /// Cuts stages into as many sections as possible. Devices without any stage join the first.
    fn cut(stages: &[PipelineStage], devices: usize) -> Vec<Self> {
        let last_stage = Vec::from_iter((0..devices).map(|it| stages.iter().rposition(|stage| stage.device == it)));
        let mut sections = Vec::new();
        let mut start = 0;
        let mut reach = 0;
        for (position, stage) in stages.iter().enumerate() {
            reach = reach.max(last_stage[stage.device].unwrap_or(position));
            if reach == position {
                let own = start..position + 1;
                let own_devices = (0..devices).filter(|&device| own.contains(&last_stage[device].unwrap_or(0)));
                sections.push(Self::new(own.clone(), own_devices.collect()));
                start = position + 1;
            }
        }
        sections
    }

    /// Waits for the turn of the microbatch of this number, and occupies the section.
    fn enter(&self, number: usize) -> MutexGuard<'_, ()> {
        let must_wait = |turn: &mut Turn| turn.number != number || turn.holder.is_some();
        // The turn stays locked until the section is occupied, so that no hold can come between.
        let _turn = self.turn_changed.wait_while(lock(&self.turn), must_wait).unwrap_or_else(PoisonError::into_inner);
        lock(&self.occupied)
    }

    /// Ends the turn of the microbatch that has left. If that `holds` the section, the next must still wait.
    fn pass_turn(&self, holds: bool) {
        let mut turn = lock(&self.turn);
        if holds && turn.number >= turn.min_holder {
            turn.holder = Some(turn.number);
        }
        turn.number += 1;
        self.turn_changed.notify_all();
    }
}

impl Sections {
    pub fn new(executors: Vec<Box<dyn Executor>>, schedule: Option<PipelineSchedule>) -> Self {
        let sections = match &schedule {
            Some(schedule) => Section::cut(&schedule.stages, executors.len()),
            None => vec![Section::new(0..1, vec![0])],
        };
        let executors = executors.into_iter().map(Mutex::new).collect();
        Self { schedule, executors, sections, failure: OnceLock::new() }
    }

    /// The number of sections.
    pub fn count(&self) -> usize {
        self.sections.len()
    }

    /// The size of a transfer buffer, in 32-bit words for each token of the batch.
    pub fn transfer_words(&self) -> usize {
        self.schedule.as_ref().map_or(0, |schedule| schedule.words_per_token)
    }

    /// Runs a microbatch to its end. After a failure it still takes its turns, so that no later one waits for ever.
    pub fn run(&self, microbatch: &mut Microbatch) {
        microbatch.seconds = 0.0;
        for (index, section) in self.sections.iter().enumerate() {
            let occupied = section.enter(microbatch.number);
            let started = Instant::now();
            self.attempt(|| {
                section.devices.iter().try_for_each(|&device| self.copy_on(device, &microbatch.copies))?;
                self.run_stages(section, microbatch)?;
                self.sample(section, microbatch)
            });
            microbatch.seconds += started.elapsed().as_secs_f64();
            drop(occupied);
            let expects_drafter = microbatch.sampling.as_ref().is_some_and(|sampling| sampling.expects_drafter);
            section.pass_turn(expects_drafter && index + 1 == self.sections.len());
        }
    }

    /// Runs a drafter's pass as soon as the last section is between two microbatches, and holds that section, so that
    /// the pass's outputs can be read.
    pub fn overtake(&self, microbatch: &mut Microbatch) {
        let head = self.head();
        lock(&head.turn).holder.get_or_insert(FIRST_MICROBATCH - 1);
        let _occupied = lock(&head.occupied);
        self.attempt(|| self.run_stages(head, microbatch));
    }

    /// Ends every hold, present or future, that would keep the microbatch of this number from its end.
    pub fn clear_way_for(&self, number: usize) {
        let head = self.head();
        let mut turn = lock(&head.turn);
        turn.min_holder = turn.min_holder.max(number);
        if turn.holder.take_if(|holder| *holder < number).is_some() {
            head.turn_changed.notify_all();
        }
    }

    /// Whether the microbatch of this number has left the last section.
    pub fn has_ended(&self, number: usize) -> bool {
        lock(&self.head().turn).number > number
    }

    /// Visits every device at a time when it is between two microbatches.
    pub fn between_passes(&self, mut visit: impl FnMut(&mut dyn Executor) -> Result<()>) -> Result<()> {
        self.sections.iter().try_for_each(|section| {
            let _occupied = lock(&section.occupied);
            section.devices.iter().try_for_each(|&device| visit(&mut **lock(&self.executors[device])))
        })
    }

    /// Visits the devices in their order. No microbatch may be on its way.
    pub fn in_order(&self, mut visit: impl FnMut(&mut dyn Executor) -> Result<()>) -> Result<()> {
        self.executors.iter().try_for_each(|executor| visit(&mut **lock(executor)))
    }

    /// Makes copies of state on every device. No microbatch may be on its way.
    pub fn copy(&self, copies: &[(StateItem, usize)]) {
        self.attempt(|| (0..self.executors.len()).try_for_each(|device| self.copy_on(device, copies)));
    }

    /// Locks the device that has the output of this name.
    pub fn lock_output(&self, name: &str) -> Result<MutexGuard<'_, Box<dyn Executor>>> {
        Ok(lock(&self.executors[self.device_of(name)?]))
    }

    pub fn check_alive(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Lost(failure.clone())))
    }

    /// Makes every microbatch skip the rest of its work.
    pub fn stop(&self, reason: &str) {
        _ = self.failure.set(reason.to_owned());
    }

    fn head(&self) -> &Section {
        self.sections.last().expect("a model has a stage")
    }

    fn device_of(&self, output: &str) -> Result<usize> {
        Ok(self.schedule.as_ref().map_or(Ok(0), |schedule| schedule.device_of(output))?)
    }

    /// Does some work unless the pipeline has stopped, and stops it if the work fails.
    fn attempt(&self, work: impl FnOnce() -> Result<()>) {
        if self.failure.get().is_none() {
            match catch_unwind(AssertUnwindSafe(work)) {
                Ok(Ok(())) => {}
                Ok(Err(Error::Lost(reason))) => self.stop(&reason),
                Ok(Err(error)) => self.stop(&error.to_string()),
                Err(_) => self.stop("a device's pipeline stage panicked"),
            }
        }
    }

    fn copy_on(&self, device: usize, copies: &[(StateItem, usize)]) -> Result<()> {
        copies.iter().try_for_each(|&(from, to)| lock(&self.executors[device]).copy_state(from, to))
    }

    fn run_stages(&self, section: &Section, Microbatch { batch, transfers, .. }: &mut Microbatch) -> Result<()> {
        let last_device = match &self.schedule {
            Some(schedule) => {
                let mut transfers = TransferBuffer { schedule, batch, words: transfers.view_mut() };
                for &PipelineStage { device, index } in &schedule.stages[section.stages.clone()] {
                    lock(&self.executors[device]).run_stage(batch, index, &mut transfers)?;
                }
                schedule.stages.last().map(|stage| stage.device).filter(|device| section.devices.contains(device))
            }
            None => {
                lock(&self.executors[0]).run(batch)?;
                Some(0)
            }
        };
        // Without outputs, nothing else waits for the last device, and its queue must not grow without bound.
        let must_wait = last_device.filter(|_| batch.rows(Rows::Outputs) == 0);
        must_wait.map_or(Ok(()), |device| lock(&self.executors[device]).finish())
    }

    /// Samples a queued pass and copies its kept rows, if this section has its logits.
    fn sample(&self, section: &Section, Microbatch { sampling, samples, .. }: &mut Microbatch) -> Result<()> {
        let Some(PassSampling { output, vocabulary, params, kept_logits, .. }) = sampling else { return Ok(()) };
        if params.is_empty() || !section.devices.contains(&self.device_of(output)?) {
            return Ok(());
        }
        let mut executor = self.lock_output(output)?;
        samples.resize(params.len(), Sample::default());
        executor.sample(output, &Vec::from_iter(params.iter().map(OwnedSamplingParams::params)), samples)?;
        let mut kept_rows = kept_logits.chunks_mut(*vocabulary).enumerate();
        kept_rows.try_for_each(|(row, logits)| executor.output_row(output, row, logits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_whose_stages_interleave_share_a_section() {
        let cut = |stage_devices: &[usize], devices| {
            let stages = Vec::from_iter(stage_devices.iter().map(|&device| PipelineStage { device, index: 0 }));
            Vec::from_iter(Section::cut(&stages, devices).into_iter().map(|section| (section.stages, section.devices)))
        };
        assert_eq!(cut(&[0, 1, 2, 2], 3), [(0..1, vec![0]), (1..2, vec![1]), (2..4, vec![2])]);
        assert_eq!(cut(&[0, 2, 0, 2, 0, 1], 3), [(0..5, vec![0, 2]), (5..6, vec![1])]);
        assert_eq!(cut(&[0, 1, 0, 2, 1, 2], 3), [(0..6, vec![0, 1, 2])]);
        assert_eq!(cut(&[0, 2], 3), [(0..1, vec![0, 1]), (1..2, vec![2])]);
    }
}
