//! Sampling on the device, as `tensorweld_reference::Sampler` defines it: penalties, temperature, top-k, top-p and
//! min-p, and then the Gumbel-max trick.
//!
//! [`SummariseBlocks`] has a cube for each block of logits: it applies the penalties and summarises the block.
//! [`ChooseToken`] has one cube for each row: it reads only the blocks that the summaries cannot rule out, finds where
//! top-k and top-p cut off, and adds the noise. Floats are summed in a fixed order and atomics add only integers, so a
//! token depends on nothing but its own row.

mod choose;
mod noise;
mod params;
mod select;
mod summarise;
#[cfg(test)]
mod tests;

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_driver::{Binding, Dispatch, Driver, Grid, KernelId, RecordingId, Result};

use self::choose::{ChooseToken, NO_TOKEN};
use self::params::{MAX_ROWS, PackedParams};
use self::summarise::{BLOCK_LOGITS, SummariseBlocks};
use crate::definition::Kernel;

/// The sampler's buffers, or their sizes. Each has space for [`MAX_ROWS`] rows.
struct SamplerBuffers<T> {
    params: T,
    penalised_logits: T,
    summaries: T,
    candidates: T,
    tokens: T,
}

/// Samples on a device, from rows of logits of one width.
pub(crate) struct Sampler {
    vocabulary: usize,
    kernels: [KernelId; 2],
    buffers: SamplerBuffers<Binding>,
    packed_params: PackedParams,
}

impl Sampler {
    /// The sampler's kernels, in the order of their launches.
    pub fn kernels(vocabulary: usize) -> [Box<dyn Kernel>; 2] {
        [Box::new(SummariseBlocks { vocabulary }), Box::new(ChooseToken { vocabulary })]
    }

    /// The device memory that a sampler takes.
    pub fn bytes(vocabulary: usize) -> usize {
        let SamplerBuffers { params, penalised_logits, summaries, candidates, tokens } = Self::sizes(vocabulary);
        params + penalised_logits + summaries + candidates + tokens
    }

    /// The bytes of each buffer.
    fn sizes(vocabulary: usize) -> SamplerBuffers<usize> {
        let blocks = MAX_ROWS * vocabulary.div_ceil(BLOCK_LOGITS);
        SamplerBuffers {
            params: 4 * PackedParams::max_words(vocabulary),
            penalised_logits: 4 * blocks * BLOCK_LOGITS,
            summaries: 16 * blocks,
            candidates: 8 * blocks * BLOCK_LOGITS,
            tokens: 4 * MAX_ROWS,
        }
    }

    /// Allocates the sampler's buffers. `kernels` are [`Sampler::kernels`], compiled.
    pub fn new(driver: &mut dyn Driver, vocabulary: usize, kernels: [KernelId; 2]) -> Result<Self> {
        let sizes = Self::sizes(vocabulary);
        let mut allocate = |bytes| driver.allocate(bytes, "sampling").map(|buffer| Binding { buffer, bytes: 0..bytes });
        let buffers = SamplerBuffers {
            params: allocate(sizes.params)?,
            penalised_logits: allocate(sizes.penalised_logits)?,
            summaries: allocate(sizes.summaries)?,
            candidates: allocate(sizes.candidates)?,
            tokens: allocate(sizes.tokens)?,
        };
        Ok(Self { vocabulary, kernels, buffers, packed_params: PackedParams::new(vocabulary) })
    }

    /// Records the launches that sample from `logits`, which is `[rows, vocabulary]`.
    pub fn record(&self, driver: &mut dyn Driver, logits: Binding) -> Result<RecordingId> {
        let [summarise, choose] = self.kernels;
        let SamplerBuffers { params, penalised_logits, summaries, candidates, tokens } = &self.buffers;
        let dispatch = |kernel, bindings: &[&Binding], cubes: usize| Dispatch {
            kernel,
            bindings: bindings.iter().copied().cloned().collect(),
            grid: Grid { row_count_index: 0, rows_per_cube: 1, y: cubes as u32, z: 1 },
            work: Default::default(),
        };
        let dispatches = vec![
            dispatch(
                summarise,
                &[params, &logits, penalised_logits, summaries],
                self.vocabulary.div_ceil(BLOCK_LOGITS),
            ),
            dispatch(choose, &[params, penalised_logits, summaries, candidates, tokens], 1),
        ];
        driver.record(dispatches, None)
    }

    /// Waits for earlier work, and samples a token from each of the first `params.len()` rows of a recording's logits.
    /// A row whose logits are not numbers gives `None`.
    pub fn sample(
        &mut self,
        driver: &mut dyn Driver,
        recording: RecordingId,
        params: &[SamplingParams],
        tokens: &mut [Option<u32>],
    ) -> Result<()> {
        if params.is_empty() {
            return driver.finish();
        }
        let mut first = 0;
        let mut sampled = [0; MAX_ROWS];
        while first < params.len() {
            let rows = self.packed_params.pack(first, &params[first..]);
            driver.write(self.buffers.params.buffer, 0, self.packed_params.bytes())?;
            driver.run(recording, [rows as u32; 2])?;
            driver.read(&self.buffers.tokens, bytemuck::cast_slice_mut(&mut sampled))?;
            for (token, id) in tokens[first..first + rows].iter_mut().zip(sampled) {
                *token = (id != NO_TOKEN).then_some(id);
            }
            first += rows;
        }
        Ok(())
    }
}
