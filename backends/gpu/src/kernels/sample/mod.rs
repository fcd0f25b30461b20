//! Sampling on the device, as `tensorweld_reference::Sampler` defines it.
//!
//! [`Survey`] is wide: it applies the penalties and summarises each block of logits. [`Choose`] has one cube for each
//! row: it reads only the blocks that the summaries cannot rule out, finds where top-k and top-p cut, and adds the noise.
//! Floats are summed in a fixed order and atomics add only integers, so a token depends on nothing but its own row.

mod choose;
mod noise;
mod request;
mod select;
mod survey;
#[cfg(test)]
mod tests;

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_driver::{Binding, Dispatch, Driver, Grid, KernelId, RecordingId, Result};

use self::choose::Choose;
use self::request::Requests;
use self::survey::Survey;
use crate::definition::{Kernel, UNITS};

/// The logits in a block.
const BLOCK: usize = UNITS;
/// The most rows in one pass.
const ROWS: usize = 16;
/// What a row gives whose logits are not numbers.
const NO_TOKEN: u32 = u32::MAX;

/// The buffers in which a device samples from rows of one width.
pub(crate) struct Sampler {
    vocabulary: usize,
    kernels: [KernelId; 2],
    /// In the order of [`Sampler::sizes`].
    buffers: [Binding; 5],
    requests: Requests,
}

impl Sampler {
    /// Its kernels, in the order of their launches.
    pub fn kernels(vocabulary: usize) -> [Box<dyn Kernel>; 2] {
        [Box::new(Survey { vocabulary }), Box::new(Choose { vocabulary })]
    }

    /// The device memory that it takes.
    pub fn bytes(vocabulary: usize) -> usize {
        Self::sizes(vocabulary).iter().sum()
    }

    /// The bytes of the requests, penalised logits, summaries, candidates and tokens of a pass.
    fn sizes(vocabulary: usize) -> [usize; 5] {
        let blocks = ROWS * vocabulary.div_ceil(BLOCK);
        [Requests::most_words(vocabulary), blocks * BLOCK, blocks * 4, blocks * BLOCK * 2, ROWS].map(|words| 4 * words)
    }

    /// `kernels` are [`Sampler::kernels`], compiled.
    pub fn new(driver: &mut dyn Driver, vocabulary: usize, kernels: [KernelId; 2]) -> Result<Self> {
        let mut buffers = Vec::new();
        for bytes in Self::sizes(vocabulary) {
            let buffer = driver.allocate(bytes, "sampling")?;
            buffers.push(Binding { buffer, bytes: 0..bytes });
        }
        let buffers = buffers.try_into().expect("there is one for each size");
        Ok(Self { vocabulary, kernels, buffers, requests: Requests::new(vocabulary) })
    }

    /// Prepares to sample from `logits`, which is `[rows, vocabulary]`.
    pub fn record(&self, driver: &mut dyn Driver, logits: Binding) -> Result<RecordingId> {
        let ([survey, choose], [requests, penalised, summaries, candidates, tokens]) = (self.kernels, &self.buffers);
        let dispatch = |kernel, bindings: &[&Binding], cubes: usize| Dispatch {
            kernel,
            bindings: bindings.iter().copied().cloned().collect(),
            grid: Grid { count: 0, rows_per_cube: 1, fixed: [cubes as u32, 1] },
            work: Default::default(),
        };
        let dispatches = vec![
            dispatch(survey, &[requests, &logits, penalised, summaries], self.vocabulary.div_ceil(BLOCK)),
            dispatch(choose, &[requests, penalised, summaries, candidates, tokens], 1),
        ];
        driver.record(dispatches, None)
    }

    /// Waits for earlier work, and fills `tokens` from as many rows of a recording's logits as there are draws.
    pub fn sample(
        &mut self,
        driver: &mut dyn Driver,
        recording: RecordingId,
        draws: &[SamplingParams],
        tokens: &mut [Option<u32>],
    ) -> Result<()> {
        if draws.is_empty() {
            return driver.finish();
        }
        let [requests, .., results] = &self.buffers;
        let (mut first, mut drawn) = (0, [0; ROWS]);
        while first < draws.len() {
            let rows = self.requests.pack(first, &draws[first..]);
            driver.write(requests.buffer, 0, self.requests.bytes())?;
            driver.run(recording, [rows as u32; 2])?;
            driver.read(results, bytemuck::cast_slice_mut(&mut drawn))?;
            for (token, id) in tokens[first..first + rows].iter_mut().zip(drawn) {
                *token = (id != NO_TOKEN).then_some(id);
            }
            first += rows;
        }
        Ok(())
    }
}
