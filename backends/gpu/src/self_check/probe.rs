//! A *probe* is a small graph that is run on tensor cores and on the portable kernels, and whose results are compared.

use tensorweld_codegen::{Error, Executor, Fused, LoadSettings, Result};
use tensorweld_driver::Adapter;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, PAGE_TOKENS};

use crate::{Compiled, Gpu, Precision, Settings, device_error};

/// The error allowed, relative to the largest result. Weights that are rounded to halves account for a fifth of it.
const TOLERANCE: f32 = 4e-3;
/// A probe's last rows are run again in batches of these sizes, and must keep their bits.
const SMALL_BATCHES: [usize; 4] = [40, 9, 1, 1];

pub(super) struct Probe {
    /// What the probe tests, for the warning.
    pub name: String,
    /// The graph, whose only input is a vector for each token and whose only output has a row for each.
    pub fused: Fused,
    /// The settings to compile it with. Their batch size is the probe's number of rows.
    pub settings: Settings,
    /// Whether the results are meant to depend on where batches end, as those of bidirectional attention do.
    pub depends_on_batching: bool,
}

/// What came of running a probe.
enum Outcome {
    Passed,
    /// The tensor-core kernels are wrong, in the way that the text says.
    Failed(String),
    /// The portable kernels gave no finite results to compare, as with damaged weights.
    Unknown,
}

impl Probe {
    /// What is wrong with the tensor-core kernels, if anything. The outcome is cached under the source of the probe's
    /// kernels.
    pub fn fault(&self, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Option<String>> {
        let tensor_core = Compiled::new(self.fused.clone(), self.settings)?;
        let sources = tensor_core.sources(None)?;
        let entry = adapter.self_check_entry(&sources);
        if let Some(fault) = entry.load() {
            return Ok((!fault.is_empty()).then(|| String::from_utf8_lossy(&fault).into_owned()));
        }
        let fault = match self.compare(tensor_core, adapter, checkpoint)? {
            Outcome::Passed => None,
            Outcome::Failed(why) => Some(format!("{} {why}", self.name)),
            Outcome::Unknown => return Ok(None),
        };
        entry.store(fault.as_deref().unwrap_or_default().as_bytes());
        Ok(fault)
    }

    /// Runs the probe on both kinds of kernel and compares the results, and then their bits in small batches.
    fn compare(&self, tensor_core: Compiled, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Outcome> {
        let load = |compiled: Compiled| {
            compiled.load(adapter.open().map_err(device_error)?, checkpoint, LoadSettings::DEFAULT)
        };
        let rows = self.settings.batch;
        let portable = Compiled::new(self.fused.clone(), Settings { precision: Precision::Single, ..self.settings })?;
        let want = self.run(&mut load(portable)?, &[rows])?;
        let largest = want.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
        if largest == 0.0 || !want.iter().all(|x| x.is_finite()) {
            return Ok(Outcome::Unknown);
        }

        let mut gpu = match load(tensor_core) {
            Err(Error::Device(cause))
                if matches!(cause.downcast_ref(), Some(tensorweld_driver::Error::Compilation { .. })) =>
            {
                return Ok(Outcome::Failed(format!("does not compile: {cause}")));
            }
            outcome => outcome?,
        };
        let got = self.run(&mut gpu, &[rows])?;
        let is_close = |(got, want): &(&f32, &f32)| (*got - *want).abs() <= TOLERANCE * largest;
        if let Some((got, want)) = got.iter().zip(&want).find(|pair| !is_close(pair)) {
            return Ok(Outcome::Failed(format!("gives {got} where the portable kernel gives {want}")));
        }
        if !self.depends_on_batching {
            let first_batch = rows - SMALL_BATCHES.iter().sum::<usize>();
            let batch_sizes = [&[first_batch][..], &SMALL_BATCHES].concat();
            if self.run(&mut gpu, &batch_sizes)?.iter().zip(&got).any(|(a, b)| a.to_bits() != b.to_bits()) {
                return Ok(Outcome::Failed("gives other bits for a few rows than for many".to_owned()));
            }
        }
        Ok(Outcome::Passed)
    }

    /// Runs one sequence in batches of these sizes, and returns the results of all its tokens.
    fn run(&self, gpu: &mut Gpu, batch_sizes: &[usize]) -> Result<Vec<f32>> {
        let width = self.fused.graph.vector_width();
        let pages = Vec::from_iter(0..self.settings.batch.div_ceil(PAGE_TOKENS) as u32);
        gpu.reserve(1, pages.len())?;
        let mut results = Vec::new();
        let mut position = 0;
        for &tokens in batch_sizes {
            let mut batch = Batch::with_vectors(width);
            batch.push(0, position, &vec![0; tokens], &pages, tokens);
            for row in 0..tokens {
                fill(batch.vector_mut(row), position + row);
            }
            gpu.run(&batch)?;
            results.extend(gpu.output("result")?);
            position += tokens;
        }
        Ok(results)
    }
}

/// Fills a token's vector with random eighths, with ⅞ in every run of eight. Halves and scaled E4M3 floats both hold
/// them exactly.
fn fill(vector: &mut [f32], position: usize) {
    let mut random = fastrand::Rng::with_seed(position as u64);
    for (index, value) in vector.iter_mut().enumerate() {
        let eighths = if index % 8 == position % 8 { 7 } else { random.i8(-7..=7) };
        *value = f32::from(eighths) / 8.0;
    }
}
