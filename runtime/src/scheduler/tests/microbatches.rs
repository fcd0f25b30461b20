//! A pipeline's devices work on different forward passes at the same time. Gates prove it: a device stays inside a stage
//! until the others are inside theirs, which they could never be if passes ran one at a time.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, Sample, SamplingParams};
use tensorweld_codegen::{
    Ceilings, Error, Executor, LoadSettings, Observation, Pipeline, Result, StateItem, TransferBuffer,
};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, EntryId};

use super::*;
use crate::device::Machine;
use crate::load::{ModelSpec, Placement};
use crate::speculative::{AcceptanceRates, DraftJob, Drafter, MtpDrafter};
use crate::{Device, LoadOptions};

/// A gate that has not opened by then never will, and fails its pass.
const PATIENCE: Duration = Duration::from_secs(60);

/// The start of one device's work on a forward pass.
#[derive(Clone, Copy)]
struct Entry {
    device: usize,
    is_drafter: bool,
    sequences: usize,
    is_on_worker: bool,
}

/// Says whether a device may go on, given all entries so far and the index of its own.
type Gate = Box<dyn Fn(&[Entry], usize) -> bool + Send>;

#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    gate: Option<Gate>,
}

#[derive(Default)]
struct Gates {
    log: Mutex<Log>,
    changed: Condvar,
}

impl Gates {
    /// Starts a fresh log, under this gate.
    fn set(&self, gate: impl Fn(&[Entry], usize) -> bool + Send + 'static) {
        *self.log.lock().unwrap() = Log { entries: Vec::new(), gate: Some(Box::new(gate)) };
    }

    fn entries(&self) -> Vec<Entry> {
        self.log.lock().unwrap().entries.clone()
    }

    fn pass(&self, entry: Entry) -> Result<()> {
        let mut log = self.log.lock().unwrap();
        let own = log.entries.len();
        log.entries.push(entry);
        self.changed.notify_all();
        let is_shut = |log: &mut Log| log.gate.as_ref().is_some_and(|gate| !gate(&log.entries, own));
        let waited = self.changed.wait_timeout_while(log, PATIENCE, is_shut).unwrap().1;
        if waited.timed_out() { Err(Error::Device("the passes did not overlap".into())) } else { Ok(()) }
    }
}

/// The number of the model's own passes that a device has begun.
fn passes_on(device: usize, entries: &[Entry]) -> usize {
    entries.iter().filter(|entry| entry.device == device && !entry.is_drafter).count()
}

struct Gated {
    inner: Box<dyn Executor>,
    device: usize,
    gates: Arc<Gates>,
}

impl Executor for Gated {
    fn run_stage(&mut self, batch: &Batch, stage: usize, transfers: &mut TransferBuffer<'_>) -> Result<()> {
        if stage == 0 {
            self.gates.pass(Entry {
                device: self.device,
                is_drafter: batch.entry != EntryId::MAIN,
                sequences: batch.segments().len(),
                is_on_worker: std::thread::current().name() == Some("tensorweld-pipeline"),
            })?;
        }
        self.inner.run_stage(batch, stage, transfers)
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.inner.run(batch)
    }

    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        self.inner.reserve(slots, pages)
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        self.inner.output(name)
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        self.inner.sample(output, params, samples)
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.inner.copy_state(from, to)
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.inner.read_state(item, out)
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        self.inner.write_state(item, bytes)
    }

    fn observe(&mut self, request: &Observation) -> Result<()> {
        self.inner.observe(request)
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        self.inner.take_observations(batch)
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        self.inner.ceilings()
    }
}

/// A scheduler for a model with an MTP head, on this many gated devices.
fn gated(devices: usize) -> (Scheduler, Arc<Gates>) {
    let options = LoadOptions { devices: vec![Device::Cpu; devices], context: Some(256), ..on_cpu() };
    let checkpoint = Checkpoint::open(&path(SPARSE)).unwrap();
    let spec = ModelSpec::new(&checkpoint, &options).unwrap();
    let placement = Placement::for_loading(&spec, &options, &Machine::this()).unwrap();
    let settings = placement.settings;
    let gates = Arc::<Gates>::default();
    let executors = placement.assignments.iter().enumerate().map(|(device, own)| {
        let compiled = settings.compile(&own.resolved, own.fused.clone(), &checkpoint).unwrap();
        let inner = compiled.load(&checkpoint, LoadSettings::DEFAULT).unwrap();
        Box::new(Gated { inner, device, gates: gates.clone() }) as Box<dyn Executor>
    });
    let pipeline = Pipeline::new(executors.collect(), placement.schedule.clone(), settings.batch).unwrap();
    let runner = ModelRunner::new(&spec.model, Box::new(pipeline), settings.compile_options(), placement.capacity);
    (Scheduler::plain(runner, Policy { parallel: 8, ..POLICY }), gates)
}

fn ask(id: u64) -> Request {
    Request { top_logprobs: Some(MAX_ALTERNATIVES + 1), ..request(id, &random_tokens(id, 3), Sampling::default(), 40) }
}

/// Starts this many requests, and runs them until all decode and no pass is in flight.
fn start(scheduler: &mut Scheduler, requests: u64) -> Outcomes {
    let mut outcomes = Outcomes::new();
    for id in 0..requests {
        scheduler.submit(RequestId(id), ask(id));
    }
    while outcomes.values().filter(|outcome| outcome.tokens.len() > 5).count() < requests as usize {
        scheduler.iterate_into(&mut outcomes);
    }
    scheduler.settle();
    outcomes
}

/// Runs the requests to their ends, which must be those of one device.
fn finish(mut scheduler: Scheduler, mut outcomes: Outcomes) {
    while !scheduler.is_idle() {
        scheduler.iterate_into(&mut outcomes);
    }
    let mut alone = Scheduler::plain(load(SPARSE), POLICY);
    for (id, got) in outcomes {
        let want = alone.complete(ask(id.0));
        assert_eq!((got.tokens, got.log_probabilities), (want.tokens, want.log_probabilities), "{id:?}");
    }
}

#[test]
fn every_device_decodes_a_different_microbatch_at_the_same_time() {
    const PASSES: usize = 20;
    for devices in [2, 3] {
        let (mut scheduler, gates) = gated(devices);
        let outcomes = start(&mut scheduler, 6);
        // In lockstep: a device may leave its pass N only when the one in front of it has begun pass N + 1.
        gates.set(|entries, own| {
            let device = entries[own].device;
            let pass = passes_on(device, &entries[..=own]);
            pass > PASSES || (0..device).all(|earlier| passes_on(earlier, entries) >= pass + device - earlier)
        });
        finish(scheduler, outcomes);
        let entries = gates.entries();
        assert!(entries[..devices * PASSES].iter().all(|entry| entry.sequences == 6 / devices));
    }
}

/// Has the MTP head draft two tokens in every pass.
struct TwoTokens(MtpDrafter);

impl Drafter for TwoTokens {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        std::array::from_fn(|nth| if nth < 2 { 100.0 } else { 0.0 })
    }

    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> crate::Result<()> {
        self.0.draft(runner, jobs)
    }
}

#[test]
fn drafting_for_one_microbatch_does_not_wait_for_the_next() {
    const PASSES: usize = 10;
    let (mut scheduler, gates) = gated(2);
    scheduler.speculator.add(TwoTokens(MtpDrafter::default()), 0.0);
    let outcomes = start(&mut scheduler, 4);
    // The head leaves each pass only once the first device has begun the next, with its drafts made.
    gates.set(|entries, own| {
        let pass = passes_on(1, &entries[..=own]);
        let is_gated = entries[own].device == 1 && !entries[own].is_drafter && (3..=PASSES).contains(&pass);
        !is_gated || passes_on(0, entries) > pass
    });
    finish(scheduler, outcomes);
    let on_head = Vec::from_iter(gates.entries().into_iter().filter(|entry| entry.device == 1));
    let from_third_pass = on_head.split_inclusive(|entry| !entry.is_drafter).skip(3).take(PASSES - 3);
    assert!(from_third_pass.map(<[_]>::len).all(|passes| passes == 3), "two of the drafter, then one of the model");
}

#[test]
fn a_lone_request_decodes_on_the_schedulers_thread() {
    let (mut scheduler, gates) = gated(2);
    let outcomes = start(&mut scheduler, 1);
    finish(scheduler, outcomes);
    let entries = gates.entries();
    assert!(entries.len() >= 2 * 40 && entries.iter().all(|entry| !entry.is_on_worker));
}

#[test]
fn a_device_that_fails_ends_the_requests_of_every_microbatch() {
    let (mut scheduler, gates) = gated(3);
    start(&mut scheduler, 6);
    gates.set(|entries, own| {
        assert!(entries[own].device != 1, "it fails on cue");
        true
    });
    while scheduler.running() > 0 {
        scheduler.run_iteration();
    }
    let failures = scheduler.updates.iter().filter(|(_, update)| matches!(update, Update::Failed(_))).count();
    assert_eq!((failures, scheduler.runner.in_use().pages), (6, 0));
}
