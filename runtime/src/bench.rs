//! Measures prefill and decode speed in the way of llama-bench, so that the figures can be compared.

use std::time::Instant;

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_graph::MAX_DRAFT_TOKENS;

use crate::engine::{Engine, Feed, Logits, Sequence};
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result};

/// Enough prompt to touch every weight and wake every thread, without doubling the time of a large model's run.
const WARM_UP_TOKENS: usize = 32;

/// What [`Model::bench`] measures.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// Tokens in the timed prompt; 0 skips that test.
    pub prompt_tokens: usize,
    /// Timed decode steps; 0 skips that test.
    pub new_tokens: usize,
    /// Runs of each test, of which the median counts.
    pub repeats: usize,
    /// Tokens that each sequence already holds when the clock starts.
    pub depth: usize,
    /// Sequences that decode together, in as few steps as the batch size and the device allow. The model must have been
    /// loaded for [as many](crate::LoadOptions::parallel).
    pub parallel: usize,
    /// Draft tokens that each decode step verifies besides its own token, at most 15. All are accepted, and count as
    /// decoded. Making them is not timed.
    pub draft_tokens: usize,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt_tokens: 512, new_tokens: 128, repeats: 3, depth: 0, parallel: 1, draft_tokens: 0 }
    }
}

/// Tokens per second; `None` for a test that was skipped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchReport {
    /// Reading one prompt.
    pub prefill_tok_s: Option<f64>,
    /// Decoding, summed over the parallel sequences.
    pub decode_tok_s: Option<f64>,
}

impl Model {
    /// Times the model on random tokens, after a warm-up and with no drafter. Each step ends, as in greedy decoding,
    /// when the likeliest token is known. It empties the prefix cache, and replies wait until it returns.
    pub fn bench(&self, options: &BenchOptions) -> Result<BenchReport> {
        let &BenchOptions { prompt_tokens, new_tokens, repeats, depth, parallel, draft_tokens } = options;
        if repeats == 0 {
            return Err(Error::InvalidOption("a benchmark needs at least one repeat".into()));
        }
        let Scheduler { engine, cache, .. } = &mut *self.worker.lock();
        if !(1..=engine.capacity.slots).contains(&parallel) {
            let reason =
                format!("parallel sequences must number from 1 to {} as loaded, not {parallel}", engine.capacity.slots);
            return Err(Error::InvalidOption(reason));
        }
        let max_drafts = MAX_DRAFT_TOKENS.min(engine.outputs() - 1);
        if draft_tokens > max_drafts {
            return Err(Error::InvalidOption(format!(
                "a step can verify {max_drafts} draft tokens, not {draft_tokens}"
            )));
        }
        let step_tokens = 1 + draft_tokens;
        let decoded = new_tokens.saturating_mul(step_tokens);
        cache.clear(engine);
        engine.check_fits(depth.saturating_add(prompt_tokens.max(decoded)))?;

        let sequences = (0..parallel).map(|_| Sequence::default()).collect();
        let mut bench = Bench { engine, sequences, random: fastrand::Rng::with_seed(0) };
        bench.prefill(0, prompt_tokens.min(WARM_UP_TOKENS))?;
        bench.decode(0, new_tokens.min(1), step_tokens)?;
        Ok(BenchReport {
            prefill_tok_s: median_rate(prompt_tokens, repeats, || bench.prefill(depth, prompt_tokens))?,
            decode_tok_s: median_rate(decoded * parallel, repeats, || bench.decode(depth, new_tokens, step_tokens))?,
        })
    }
}

fn median_rate(tokens: usize, repeats: usize, mut seconds: impl FnMut() -> Result<f64>) -> Result<Option<f64>> {
    if tokens == 0 {
        return Ok(None);
    }
    let mut rates = (0..repeats).map(|_| Ok(tokens as f64 / seconds()?)).collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    Ok(Some(rates[(repeats - 1) / 2].midpoint(rates[repeats / 2])))
}

/// The sequences of a run, which go back to the engine however the run ends.
struct Bench<'e> {
    engine: &'e mut Engine,
    sequences: Vec<Sequence>,
    random: fastrand::Rng,
}

impl Bench<'_> {
    /// Seconds for the first sequence to read `count` tokens.
    fn prefill(&mut self, depth: usize, count: usize) -> Result<f64> {
        self.prepare(0, depth, count)?;
        let started = Instant::now();
        self.extend(0, count, Some(SamplingParams::GREEDY))?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// Seconds for `steps` steps of `step_tokens` in every sequence. All but the first of a step's tokens are drafts.
    fn decode(&mut self, depth: usize, steps: usize, step_tokens: usize) -> Result<f64> {
        (0..self.sequences.len()).try_for_each(|index| self.prepare(index, depth, steps * step_tokens))?;
        let at_once = self.sequences.len().min(self.engine.outputs() / step_tokens);
        let draws = vec![SamplingParams::GREEDY; at_once * step_tokens];
        let logits = if step_tokens > 1 { Logits::Drafts } else { Logits::Last };
        let started = Instant::now();
        for _ in 0..steps {
            let tokens = self.random_tokens(self.sequences.len() * step_tokens);
            let feeds = self.sequences.iter_mut().zip(tokens.chunks(step_tokens));
            let mut feeds: Vec<_> = feeds.map(|(sequence, tokens)| Feed { sequence, tokens, logits }).collect();
            for together in feeds.chunks_mut(at_once) {
                self.engine.step_and_draw(together, &draws[..together.len() * step_tokens])?;
            }
            feeds.into_iter().for_each(|feed| feed.sequence.accept(&feed.tokens[1..]));
        }
        Ok(started.elapsed().as_secs_f64())
    }

    /// Gives a sequence `length` tokens and room for `more`, so that the clock sees no growth of the cache.
    fn prepare(&mut self, index: usize, length: usize, more: usize) -> Result<()> {
        let kept = self.engine.rewind(&mut self.sequences[index], length);
        self.engine.reserve(&mut self.sequences[index], length + more)?;
        self.extend(index, length - kept, None)?;
        self.engine.finish()
    }

    /// Feeds random tokens a batch at a time, and draws after the last.
    fn extend(&mut self, index: usize, count: usize, draw: Option<SamplingParams>) -> Result<()> {
        let tokens = self.random_tokens(count);
        let mut chunks = tokens.chunks(self.engine.batch());
        while let Some(chunk) = chunks.next() {
            self.engine.extend(&mut self.sequences[index], chunk, draw.filter(|_| chunks.len() == 0))?;
        }
        Ok(())
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.engine.vocabulary as u32;
        (0..count).map(|_| self.random.u32(..vocabulary)).collect()
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        self.sequences.drain(..).for_each(|sequence| self.engine.close(sequence));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_run_counts() {
        let rate = |seconds: &[f64]| {
            let mut runs = seconds.iter();
            median_rate(8, seconds.len(), || Ok(*runs.next().unwrap())).unwrap()
        };
        assert_eq!(rate(&[1.0, 8.0, 2.0]), Some(4.0));
        assert_eq!(rate(&[1.0, 8.0, 2.0, 4.0]), Some(3.0));
    }
}
