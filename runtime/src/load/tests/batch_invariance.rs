//! The check that batches of every size give the same bits, and what is done if they do not.

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Bucket, Ceilings, Executor, Observation, StateItem};
use tensorweld_driver::{Adapter, AdapterKind, Api, Language, MatrixUnit, Target, testing};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, Rows};

use crate::device::Machine;
use crate::load::batch_invariance::Mismatch;
use crate::load::{Loaded, ModelSpec, Placement};
use crate::runner::tests::{DENSE, OTHERS, RECURRENT, SPARSE, load, path};
use crate::{Device, LoadOptions};

type Outcome<T> = tensorweld_codegen::Result<T>;

/// The CPU, with one logit wrong in its last bit in batches of some sizes.
struct Skewed {
    cpu: Box<dyn Executor>,
    is_skewed: fn(usize) -> bool,
    rows: usize,
    logits: Vec<f32>,
}

impl Executor for Skewed {
    fn reserve(&mut self, slots: usize, pages: usize) -> Outcome<()> {
        self.cpu.reserve(slots, pages)
    }

    fn run(&mut self, batch: &Batch) -> Outcome<()> {
        self.rows = batch.rows(Rows::Tokens);
        self.cpu.run(batch)
    }

    fn output(&mut self, name: &str) -> Outcome<&[f32]> {
        self.logits = self.cpu.output(name)?.to_vec();
        if (self.is_skewed)(self.rows) {
            self.logits[0] = self.logits[0].next_up();
        }
        Ok(&self.logits)
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Outcome<()> {
        self.cpu.sample(output, params, samples)
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Outcome<()> {
        self.cpu.copy_state(from, to)
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Outcome<()> {
        self.cpu.read_state(item, out)
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Outcome<()> {
        self.cpu.write_state(item, bytes)
    }

    fn observe(&mut self, watch: &Observation) -> Outcome<()> {
        self.cpu.observe(watch)
    }

    fn take_observations(&mut self, batch: &Batch) -> Outcome<Vec<Observation>> {
        self.cpu.take_observations(batch)
    }

    fn ceilings(&mut self) -> Outcome<Vec<Ceilings>> {
        self.cpu.ceilings()
    }
}

#[test]
fn one_wrong_bit_is_found_and_exact_arithmetic_passes_in_every_family() {
    let found = |is_skewed| {
        let mut runner = load(RECURRENT);
        runner.executor = Box::new(Skewed { cpu: load(RECURRENT).executor, is_skewed, rows: 0, logits: Vec::new() });
        runner.find_mismatch().unwrap()
    };
    assert_eq!(found(|rows| rows == 1), Some(Mismatch::OneToken));
    assert_eq!(found(|rows| rows > Bucket::SMALL_BATCH), Some(Mismatch::LargeBatch));
    for name in [DENSE, RECURRENT, SPARSE].into_iter().chain(OTHERS) {
        let mut runner = load(name);
        assert_eq!((runner.find_mismatch().unwrap(), runner.in_use().pages), (None, 0), "{name}");
    }
}

#[test]
fn kernels_are_given_up_one_kind_at_a_time() {
    let mut target = Target::typical(Language::Msl);
    let mut after = |mismatch: Mismatch| {
        let has_remedy = mismatch.narrow(&mut target).is_some();
        has_remedy.then_some((target.matrix, target.has_one_row_kernels, target.max_batch_tokens))
    };
    assert_eq!(after(Mismatch::OneToken), Some((Some(MatrixUnit::Simdgroup), false, usize::MAX)));
    assert_eq!(after(Mismatch::LargeBatch), Some((None, false, usize::MAX)));
    assert_eq!(after(Mismatch::LargeBatch), Some((None, false, 16)));
    assert_eq!(after(Mismatch::LargeBatch), Some((None, false, 1)));
    assert_eq!(after(Mismatch::OneToken), None);
}

#[test]
fn a_gpu_that_has_given_up_kernels_runs_batches_of_every_size_on_one_plan() {
    for adapter in testing::adapters().into_iter().filter(|adapter| adapter.api == Api::Wgpu) {
        let mut narrowed: Adapter = adapter.clone();
        narrowed.target.has_one_row_kernels = false;
        narrowed.target.max_batch_tokens = Bucket::SMALL_BATCH;
        // As hardware, it is checked while it loads.
        narrowed.kind = AdapterKind::Discrete;
        let options = LoadOptions { devices: vec![Device::Wgpu(0)], context: Some(64), ..LoadOptions::default() };
        let checkpoint = Checkpoint::open(&path(DENSE)).unwrap();
        let spec = ModelSpec::new(&checkpoint, &options).unwrap();
        let machine = Machine::with(Err("none"), Ok(vec![narrowed]));

        let placement = Placement::for_loading(&spec, &options, &machine).unwrap();
        let compiled = placement.assignments[0].compiled.as_ref().unwrap();
        let kernels = |bucket| {
            Vec::from_iter(compiled.kernel_sources(Some(bucket)).unwrap().into_iter().map(|source| source.name))
        };
        assert_eq!(kernels(Bucket::DECODE), kernels(Bucket::prefill(512)));
        let loaded = Loaded::new(&checkpoint, &options, &machine, &|_| std::ops::ControlFlow::Continue(())).unwrap();
        assert_eq!(loaded.runner.max_batch_tokens(), Bucket::SMALL_BATCH);
    }
}
