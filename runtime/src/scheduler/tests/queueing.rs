//! Lets any executor run ahead, so that the CPU can test what the scheduler does on a GPU.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Bucket, Ceilings, Error, Executor, Observation, Result, RunAhead, StateItem};
use tensorweld_graph::Batch;

use crate::runner::ModelRunner;

/// What a test can change in the executor while it runs.
#[derive(Default)]
pub(crate) struct Switches {
    /// Takes its means to run ahead away.
    pub is_synchronous: AtomicBool,
    /// Makes the next wait for samples fail.
    pub fails_once: AtomicBool,
}

/// Computes at once, and holds results back as a device's queue would.
struct Queueing {
    inner: Box<dyn Executor>,
    switches: Arc<Switches>,
    vocabulary: usize,
    last_tokens: Vec<u32>,
    samples: VecDeque<Vec<Sample>>,
    kept: Vec<f32>,
    rows: VecDeque<Vec<f32>>,
}

/// Returns the runner with the means to run ahead.
pub(crate) fn with_queue(mut runner: ModelRunner) -> (ModelRunner, Arc<Switches>) {
    let switches = Arc::<Switches>::default();
    runner.executor = Box::new(Queueing {
        inner: runner.executor,
        switches: switches.clone(),
        vocabulary: runner.vocabulary,
        last_tokens: Vec::new(),
        samples: VecDeque::new(),
        kept: Vec::new(),
        rows: VecDeque::new(),
    });
    (runner, switches)
}

impl RunAhead for Queueing {
    fn queue_sampling(&mut self, output: &str, params: &[SamplingParams], kept_rows: usize) -> Result<()> {
        let mut samples = vec![Sample::default(); params.len()];
        self.inner.sample(output, params, &mut samples)?;
        self.last_tokens = samples.iter().map(|sample| sample.token.unwrap_or(0)).collect();
        self.samples.push_back(samples);
        self.kept = self.inner.output(output)?[..kept_rows * self.vocabulary].to_vec();
        Ok(())
    }

    fn take_samples(&mut self, samples: &mut [Sample]) -> Result<()> {
        if self.switches.fails_once.swap(false, Ordering::Relaxed) {
            return Err(Error::Device("it failed on cue".into()));
        }
        samples.clone_from_slice(&self.samples.pop_front().unwrap());
        Ok(())
    }

    fn queue_kept_row(&mut self, row: usize) -> Result<()> {
        self.rows.push_back(self.kept[row * self.vocabulary..][..self.vocabulary].to_vec());
        Ok(())
    }

    fn take_kept_row(&mut self, logits: &mut [f32]) -> Result<()> {
        logits.copy_from_slice(&self.rows.pop_front().unwrap());
        Ok(())
    }

    fn abandon(&mut self) {
        self.samples.clear();
        self.rows.clear();
    }
}

impl Executor for Queueing {
    fn run(&mut self, batch: &Batch) -> Result<()> {
        let mut batch = batch.clone();
        batch.resolve_sampled_tokens(|row| self.last_tokens[row]);
        self.inner.run(&batch)
    }

    fn run_ahead(&mut self) -> Option<&mut dyn RunAhead> {
        if self.switches.is_synchronous.load(Ordering::Relaxed) { None } else { Some(self) }
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        assert!(self.samples.is_empty(), "a device would give the queued samples first");
        self.inner.sample(output, params, samples)
    }

    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        self.inner.reserve(slots, pages)
    }

    fn finish(&mut self) -> Result<()> {
        self.inner.finish()
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        self.inner.output(name)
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

    fn limit(&self) -> Option<Bucket> {
        self.inner.limit()
    }
}
