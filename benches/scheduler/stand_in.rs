//! An executor that computes nothing. It keeps the timeline of a device on which a forward pass takes a fixed time, and
//! a further one for each token.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensorweld_codegen::sampling::{LogSoftmax, Sample, SamplingParams, Scores};
use tensorweld_codegen::{Ceilings, Executor, Observation, Result, RunAhead, StateItem, TransferBuffer};
use tensorweld_graph::{Batch, Rows};

/// How the device behaves.
#[derive(Clone)]
pub struct StandIn {
    /// The time of a forward pass with its sampling.
    pub pass: Duration,
    /// What each token adds to that.
    pub per_token: Duration,
    pub runs_ahead: bool,
    pub vocabulary: usize,
    /// The tokens that it usually samples.
    pub words: Vec<u32>,
    /// The token that it samples instead, once in `stray_every` times.
    pub stray: u32,
    pub stray_every: u32,
}

struct Timeline {
    started: Instant,
    /// When the device will have done all the work that is queued.
    free_at: Instant,
    idle: Duration,
    rows_read: usize,
}

impl Timeline {
    fn new(free_at: Instant) -> Self {
        Self { started: free_at, free_at, idle: Duration::ZERO, rows_read: 0 }
    }
}

/// A handle on the device's timeline.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<Timeline>>);

impl Clock {
    /// Forgets all that came before the work that is queued now.
    pub fn restart(&self) {
        let mut timeline = self.0.lock();
        *timeline = Timeline::new(timeline.free_at.max(Instant::now()));
    }

    /// The share of the time in which the device had nothing queued.
    pub fn idle_share(&self) -> f64 {
        let timeline = self.0.lock();
        timeline.idle.div_duration_f64(timeline.free_at - timeline.started)
    }

    /// The number of rows of logits that the host has read.
    pub fn rows_read(&self) -> usize {
        self.0.lock().rows_read
    }

    /// Queues work that takes this long, and returns when it will end.
    fn queue(&self, work: Duration) -> Instant {
        let now = Instant::now();
        let timeline = &mut *self.0.lock();
        timeline.idle += now.saturating_duration_since(timeline.free_at);
        timeline.free_at = timeline.free_at.max(now) + work;
        timeline.free_at
    }
}

struct Device {
    settings: StandIn,
    clock: Clock,
    random: fastrand::Rng,
    /// The one row of logits that it ever gives.
    logits: Vec<f32>,
    samples: VecDeque<(Instant, Vec<Sample>)>,
    rows: VecDeque<Instant>,
}

impl StandIn {
    pub fn start(self) -> (Box<dyn Executor>, Clock) {
        let clock = Clock(Arc::new(Timeline::new(Instant::now()).into()));
        let mut random = fastrand::Rng::with_seed(0);
        let logits = (0..self.vocabulary).map(|_| 10.0 * random.f32()).collect();
        let device = Device {
            settings: self,
            clock: clock.clone(),
            random,
            logits,
            samples: VecDeque::new(),
            rows: VecDeque::new(),
        };
        (Box::new(device), clock)
    }
}

fn sleep_until(time: Instant) {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
}

impl RunAhead for Device {
    fn queue_sampling(&mut self, _: &str, params: &[SamplingParams], _: usize) -> Result<()> {
        let StandIn { words, stray, stray_every, .. } = &self.settings;
        let sample = |params: &SamplingParams| Sample {
            token: Some(if self.random.u32(..stray_every) == 0 {
                *stray
            } else {
                words[self.random.usize(..words.len())]
            }),
            scores: params.scoring.map(|scoring| Scores {
                softmax: LogSoftmax { row_max: 10.0, log_sum: 1.0 },
                logit: 9.0,
                likeliest: (0..).zip(self.logits.iter().copied()).take(scoring.alternatives).collect(),
            }),
        };
        let samples = params.iter().map(sample).collect();
        self.samples.push_back((self.clock.queue(Duration::ZERO), samples));
        Ok(())
    }

    fn take_samples(&mut self, samples: &mut [Sample]) -> Result<()> {
        let (ready, mut queued) = self.samples.pop_front().expect("a sampling was queued");
        sleep_until(ready);
        samples.swap_with_slice(&mut queued);
        Ok(())
    }

    fn queue_kept_row(&mut self, _: usize) -> Result<()> {
        self.clock.0.lock().rows_read += 1;
        self.rows.push_back(self.clock.queue(Duration::ZERO));
        Ok(())
    }

    fn take_kept_row(&mut self, logits: &mut [f32]) -> Result<()> {
        sleep_until(self.rows.pop_front().expect("a row was queued"));
        logits.copy_from_slice(&self.logits);
        Ok(())
    }

    fn abandon(&mut self) {
        self.samples.clear();
        self.rows.clear();
    }
}

impl Executor for Device {
    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.clock.queue(self.settings.pass + self.settings.per_token * batch.rows(Rows::Tokens) as u32);
        Ok(())
    }

    /// All of its work counts as its first stage's, and is waited for, as it would be in order to send its results on.
    fn run_stage(&mut self, batch: &Batch, stage: usize, _: &mut TransferBuffer<'_>) -> Result<()> {
        if stage == 0 {
            self.run(batch)?;
            let free_at = self.clock.0.lock().free_at;
            sleep_until(free_at);
        }
        Ok(())
    }

    fn run_ahead(&mut self) -> Option<&mut dyn RunAhead> {
        if self.settings.runs_ahead { Some(self) } else { None }
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        self.queue_sampling(output, params, 0)?;
        self.take_samples(samples)
    }

    fn output(&mut self, _: &str) -> Result<&[f32]> {
        Ok(&self.logits)
    }

    fn output_row(&mut self, _: &str, row: usize, out: &mut [f32]) -> Result<()> {
        self.queue_kept_row(row)?;
        self.take_kept_row(out)
    }

    // It has no state, and nothing to observe.

    fn reserve(&mut self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn copy_state(&mut self, _: StateItem, _: usize) -> Result<()> {
        Ok(())
    }

    fn read_state(&mut self, _: StateItem, _: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }

    fn write_state(&mut self, _: StateItem, _: &mut &[u8]) -> Result<()> {
        Ok(())
    }

    fn observe(&mut self, _: &Observation) -> Result<()> {
        Ok(())
    }

    fn take_observations(&mut self, _: &Batch) -> Result<Vec<Observation>> {
        Ok(Vec::new())
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        Ok(Vec::new())
    }
}
