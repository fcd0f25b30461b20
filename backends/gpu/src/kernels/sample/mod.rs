//! Sampling on the device, as `tensorweld_reference::Sampler` defines it: penalties, temperature, top-k, top-p and
//! min-p, then the Gumbel-max trick, and log-probabilities.
//!
//! [`SummariseBlocks`] has a cube for each block of logits: it applies the penalties and summarises the block.
//! [`ChooseToken`] has one cube for each row: it reads only the blocks that the summaries cannot rule out, finds where
//! top-k and top-p cut off, and adds the noise. [`ScoreRow`] does the like for log-probabilities. Floats are summed in
//! a fixed order and atomics add only integers, so a result depends on nothing but its own row.
//!
//! The rows are launched in groups that share their scratch memory. The host waits for none of them, and reads all
//! their results back together.

mod choose;
mod feed;
mod noise;
mod params;
mod score;
mod select;
mod summarise;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use tensorweld_codegen::Bucket;
use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, Sample, SamplingParams};
use tensorweld_driver::{Binding, Dispatch, Driver, Error, Grid, KernelId, ReadId, RecordingId, Result};

use self::choose::ChooseToken;
use self::feed::{FeedTokens, IDS_PER_CUBE};
use self::params::{MAX_GROUP_ROWS, NO_TOKEN, PackedParams};
use self::score::{SCORE_WORDS, ScoreRow, unpack_scores};
use self::summarise::{BLOCK_LOGITS, SummariseBlocks};
use crate::definition::Kernel;

/// The number of the sampler's kernels.
pub(crate) const KERNELS: usize = 4;

/// What decides the sizes of a sampler's buffers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SamplerShape {
    /// The width of a row of logits.
    pub vocabulary: usize,
    /// The most rows of logits in a forward pass.
    pub rows: usize,
    /// The most sequences that decode together, each of which may have its row kept.
    pub sequences: usize,
}

/// The sampler's buffers, or their sizes.
struct SamplerBuffers<T> {
    // These four are the scratch of one group.
    params: T,
    penalised_logits: T,
    summaries: T,
    candidates: T,
    tokens: T,
    scores: T,
    kept_logits: T,
}

impl SamplerShape {
    /// The most rows in a group. Each takes three times its logits' bytes of scratch.
    fn group_rows(self) -> usize {
        (self.sequences / 4).clamp(Bucket::SMALL_BATCH, MAX_GROUP_ROWS).min(self.rows)
    }

    /// The bytes of each buffer.
    fn sizes(self) -> SamplerBuffers<usize> {
        let blocks = self.group_rows() * self.vocabulary.div_ceil(BLOCK_LOGITS);
        SamplerBuffers {
            params: 4 * PackedParams::max_words(self.vocabulary),
            penalised_logits: 4 * blocks * BLOCK_LOGITS,
            summaries: 16 * blocks,
            candidates: 8 * blocks * BLOCK_LOGITS,
            tokens: 4 * self.rows.next_multiple_of(4),
            scores: 4 * self.rows * SCORE_WORDS,
            kept_logits: 4 * self.sequences.min(self.rows) * self.vocabulary,
        }
    }

    /// The device memory that a sampler takes.
    pub fn bytes(self) -> usize {
        let SamplerBuffers { params, penalised_logits, summaries, candidates, tokens, scores, kept_logits } =
            self.sizes();
        params + penalised_logits + summaries + candidates + tokens + scores + kept_logits
    }

    /// The sampler's kernels.
    pub fn kernels(self) -> [Box<dyn Kernel>; KERNELS] {
        let vocabulary = self.vocabulary;
        [
            Box::new(SummariseBlocks { vocabulary }),
            Box::new(ChooseToken { vocabulary }),
            Box::new(ScoreRow { vocabulary }),
            Box::new(FeedTokens),
        ]
    }
}

/// The launches that take one buffer of logits.
pub(crate) struct SamplerRecordings {
    logits: Binding,
    choose: RecordingId,
    score: RecordingId,
}

/// A sampling whose results are on their way to the host.
struct QueuedSampling {
    tokens: ReadId,
    /// The read of every row's scores, if any row has them.
    scores: Option<ReadId>,
    /// Each row that has scores, with its number of alternatives.
    scored_rows: Vec<(usize, usize)>,
}

/// Samples on a device, from rows of logits of one width.
pub(crate) struct Sampler {
    shape: SamplerShape,
    kernels: [KernelId; KERNELS],
    buffers: SamplerBuffers<Binding>,
    packed_params: PackedParams,
    queued: VecDeque<QueuedSampling>,
    queued_rows: VecDeque<ReadId>,
    /// The host's copy of the results that were last read.
    words: Vec<u32>,
}

impl Sampler {
    /// Allocates the sampler's buffers. `kernels` are [`SamplerShape::kernels`], compiled.
    pub fn new(driver: &mut dyn Driver, shape: SamplerShape, kernels: [KernelId; KERNELS]) -> Result<Self> {
        let sizes = shape.sizes();
        let mut allocate = |bytes| driver.allocate(bytes, "sampling").map(|buffer| Binding { buffer, bytes: 0..bytes });
        let buffers = SamplerBuffers {
            params: allocate(sizes.params)?,
            penalised_logits: allocate(sizes.penalised_logits)?,
            summaries: allocate(sizes.summaries)?,
            candidates: allocate(sizes.candidates)?,
            tokens: allocate(sizes.tokens)?,
            scores: allocate(sizes.scores)?,
            kept_logits: allocate(sizes.kept_logits)?,
        };
        let packed_params = PackedParams::new(shape.vocabulary, shape.group_rows());
        Ok(Self {
            shape,
            kernels,
            buffers,
            packed_params,
            queued: VecDeque::new(),
            queued_rows: VecDeque::new(),
            words: Vec::new(),
        })
    }

    /// Records the launches that sample from `logits`, which is `[rows, vocabulary]`.
    pub fn record(&self, driver: &mut dyn Driver, logits: Binding) -> Result<SamplerRecordings> {
        let [summarise, choose, score, _] = self.kernels;
        let SamplerBuffers { params, penalised_logits, summaries, candidates, tokens, scores, .. } = &self.buffers;
        let blocks = self.shape.vocabulary.div_ceil(BLOCK_LOGITS);
        let summarise = dispatch(summarise, &[params, &logits, penalised_logits, summaries], 1, blocks);
        let choose = dispatch(choose, &[params, penalised_logits, summaries, candidates, tokens], 1, 1);
        let score = dispatch(score, &[params, penalised_logits, summaries, candidates, tokens, scores], 1, 1);
        let choose = driver.record(vec![summarise.clone(), choose], None)?;
        let score = driver.record(vec![summarise, score], None)?;
        Ok(SamplerRecordings { logits, choose, score })
    }

    /// Records the launch that puts the last sampled tokens in place of the stand-ins among a batch's token ids.
    pub fn record_feed(&self, driver: &mut dyn Driver, ids: &Binding) -> Result<RecordingId> {
        let [.., feed] = self.kernels;
        driver.record(vec![dispatch(feed, &[&self.buffers.tokens, ids], IDS_PER_CUBE, 1)], None)
    }

    /// Queues the sampling of the first `params.len()` rows of some logits, and a copy of the first `kept_rows`.
    pub fn queue(
        &mut self,
        driver: &mut dyn Driver,
        recordings: &SamplerRecordings,
        params: &[SamplingParams],
        kept_rows: usize,
    ) -> Result<()> {
        let mut rows = params.iter().enumerate().peekable();
        while rows.peek().is_some() {
            self.packed_params.pack_sampling(&mut rows);
            self.launch_group(driver, recordings.choose)?;
        }
        let scorings = || params.iter().enumerate().filter_map(|(row, params)| Some((row, params.scoring?)));
        let mut rows = scorings().peekable();
        while rows.peek().is_some() {
            self.packed_params.pack_scoring(&mut rows);
            self.launch_group(driver, recordings.score)?;
        }

        let max_alternatives = MAX_ALTERNATIVES.min(self.shape.vocabulary);
        let scored_rows =
            Vec::from_iter(scorings().map(|(row, scoring)| (row, scoring.alternatives.min(max_alternatives))));
        // A read of one word marks the end of a forward pass that gives no logits.
        let tokens = driver.start_read(&front(&self.buffers.tokens, params.len().max(1)))?;
        let scores = front(&self.buffers.scores, params.len() * SCORE_WORDS);
        let scores = (!scored_rows.is_empty()).then(|| driver.start_read(&scores)).transpose()?;
        self.queued.push_back(QueuedSampling { tokens, scores, scored_rows });
        if kept_rows > 0 {
            driver.copy(
                &front(&recordings.logits, kept_rows * self.shape.vocabulary),
                self.buffers.kept_logits.buffer,
                0,
            )?;
        }
        Ok(())
    }

    fn launch_group(&self, driver: &mut dyn Driver, recording: RecordingId) -> Result<()> {
        driver.write(self.buffers.params.buffer, 0, self.packed_params.bytes())?;
        driver.run(recording, [self.packed_params.rows() as u32; 2])
    }

    /// Waits for the oldest sampling that was queued, which had a row for each of `samples`.
    pub fn take(&mut self, driver: &mut dyn Driver, samples: &mut [Sample]) -> Result<()> {
        let QueuedSampling { tokens, scores, scored_rows } = self.queued.pop_front().ok_or_else(nothing_queued)?;
        self.words.resize(samples.len().max(1), 0);
        driver.finish_read(tokens, bytemuck::cast_slice_mut(&mut self.words))?;
        for (sample, &id) in samples.iter_mut().zip(&self.words) {
            *sample = Sample { token: (id != NO_TOKEN).then_some(id), scores: None };
        }
        let Some(scores) = scores else { return Ok(()) };
        self.words.resize(samples.len() * SCORE_WORDS, 0);
        driver.finish_read(scores, bytemuck::cast_slice_mut(&mut self.words))?;
        for (row, alternatives) in scored_rows {
            let words = &self.words[row * SCORE_WORDS..][..SCORE_WORDS];
            samples[row].scores = samples[row].token.and(unpack_scores(words, alternatives));
        }
        Ok(())
    }

    /// Queues the read of a row that the last sampling kept.
    pub fn queue_kept_row(&mut self, driver: &mut dyn Driver, row: usize) -> Result<()> {
        let row_bytes = 4 * self.shape.vocabulary;
        let binding =
            Binding { buffer: self.buffers.kept_logits.buffer, bytes: row * row_bytes..(row + 1) * row_bytes };
        self.queued_rows.push_back(driver.start_read(&binding)?);
        Ok(())
    }

    /// Waits for the oldest such read.
    pub fn take_kept_row(&mut self, driver: &mut dyn Driver, logits: &mut [f32]) -> Result<()> {
        driver.finish_read(self.queued_rows.pop_front().ok_or_else(nothing_queued)?, bytemuck::cast_slice_mut(logits))
    }

    /// Drops all results that have not been taken.
    pub fn abandon(&mut self, driver: &mut dyn Driver) {
        let samplings = self.queued.drain(..).flat_map(|queued| [Some(queued.tokens), queued.scores]).flatten();
        for read in samplings.chain(self.queued_rows.drain(..)) {
            // The failure that led here has been reported.
            _ = driver.finish_read(read, &mut []);
        }
    }
}

fn dispatch(kernel: KernelId, bindings: &[&Binding], rows_per_cube: usize, cubes_per_row: usize) -> Dispatch {
    Dispatch {
        kernel,
        bindings: bindings.iter().copied().cloned().collect(),
        grid: Grid { row_count_index: 0, rows_per_cube: rows_per_cube as u32, y: cubes_per_row as u32, z: 1 },
        work: Default::default(),
    }
}

/// The first words of a binding.
fn front(binding: &Binding, words: usize) -> Binding {
    Binding { buffer: binding.buffer, bytes: binding.bytes.start..binding.bytes.start + 4 * words }
}

fn nothing_queued() -> Error {
    Error::Refused("no result of sampling is queued".into())
}
