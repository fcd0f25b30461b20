//! A small graph that is run through a pipeline and through the portable kernels.

use tensorweld_codegen::{Error, Executor, Fused, NO_PROGRESS, Result};
use tensorweld_driver::Adapter;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, PAGE_TOKENS};

use crate::{Compiled, Gpu, Precision, Settings, failed};

/// The error allowed, relative to the largest result. Weights that are rounded to halves account for a fifth of it.
const TOLERANCE: f32 = 4e-3;
/// A probe's last rows are run again in steps of these sizes.
const SHORT_STEPS: [usize; 4] = [40, 9, 1, 1];

pub(super) struct Probe {
    /// What it is about, for the warning.
    pub name: String,
    /// Its only input is a vector for each token, and its only output has a row for each.
    pub fused: Fused,
    /// Its batch is the number of rows.
    pub settings: Settings,
    /// Whether its results are meant to depend on where steps end.
    pub sees_steps: bool,
}

/// What came of running a probe.
enum Verdict {
    Sound,
    Faulty(String),
    /// The portable kernels gave no finite results to compare, as with damaged weights.
    Unknown,
}

impl Probe {
    /// What is wrong with the pipeline, if anything. The cache knows a probe by the source of its kernels.
    pub fn fault(&self, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Option<String>> {
        let tuned = Compiled::new(self.fused.clone(), self.settings)?;
        let sources = tuned.sources(None)?;
        let entry = adapter.verdict(&sources);
        if let Some(fault) = entry.load() {
            return Ok((!fault.is_empty()).then(|| String::from_utf8_lossy(&fault).into_owned()));
        }
        let fault = match self.judge(tuned, adapter, checkpoint)? {
            Verdict::Sound => None,
            Verdict::Faulty(why) => Some(format!("{} {why}", self.name)),
            Verdict::Unknown => return Ok(None),
        };
        entry.store(fault.as_deref().unwrap_or_default().as_bytes());
        Ok(fault)
    }

    fn judge(&self, tuned: Compiled, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Verdict> {
        let load = |compiled: Compiled| compiled.load(adapter.open().map_err(failed)?, checkpoint, [NO_PROGRESS; 2]);
        let rows = self.settings.batch;
        let portable = Compiled::new(self.fused.clone(), Settings { precision: Precision::Single, ..self.settings })?;
        let want = self.run(&mut load(portable)?, &[rows])?;
        let largest = want.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
        if largest == 0.0 || !want.iter().all(|x| x.is_finite()) {
            return Ok(Verdict::Unknown);
        }

        let mut gpu = match load(tuned) {
            Err(Error::Device(cause))
                if matches!(cause.downcast_ref(), Some(tensorweld_driver::Error::Compilation { .. })) =>
            {
                return Ok(Verdict::Faulty(format!("does not compile: {cause}")));
            }
            outcome => outcome?,
        };
        let got = self.run(&mut gpu, &[rows])?;
        let is_close = |(got, want): &(&f32, &f32)| (*got - *want).abs() <= TOLERANCE * largest;
        if let Some((got, want)) = got.iter().zip(&want).find(|pair| !is_close(pair)) {
            return Ok(Verdict::Faulty(format!("gives {got} where the portable kernel gives {want}")));
        }
        if !self.sees_steps {
            let steps = [&[rows - SHORT_STEPS.iter().sum::<usize>()][..], &SHORT_STEPS].concat();
            if self.run(&mut gpu, &steps)?.iter().zip(&got).any(|(a, b)| a.to_bits() != b.to_bits()) {
                return Ok(Verdict::Faulty("gives other bits for a few rows than for many".to_owned()));
            }
        }
        Ok(Verdict::Sound)
    }

    /// The results of one sequence, in steps of these sizes.
    fn run(&self, gpu: &mut Gpu, steps: &[usize]) -> Result<Vec<f32>> {
        let width = self.fused.graph.vector_width();
        let pages = Vec::from_iter(0..self.settings.batch.div_ceil(PAGE_TOKENS) as u32);
        gpu.reserve(1, pages.len())?;
        let mut results = Vec::new();
        let mut position = 0;
        for &tokens in steps {
            let mut batch = Batch::with_vectors(width);
            batch.push(0, position, &vec![0; tokens], &pages, tokens);
            (0..tokens).for_each(|nth| fill(batch.vector_mut(nth), position + nth));
            gpu.run(&batch)?;
            results.extend(gpu.output("result")?);
            position += tokens;
        }
        Ok(results)
    }
}

/// Random eighths, with ⅞ in every run of eight. Halves and scaled E4M3 floats both hold them exactly.
fn fill(vector: &mut [f32], position: usize) {
    let mut random = fastrand::Rng::with_seed(position as u64);
    for (at, value) in vector.iter_mut().enumerate() {
        let eighths = if at % 8 == position % 8 { 7 } else { random.i8(-7..=7) };
        *value = f32::from(eighths) / 8.0;
    }
}
