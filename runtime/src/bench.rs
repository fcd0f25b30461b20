//! Measures prefill and decode speed in the way of llama-bench, so that the figures can be compared.

use std::time::Instant;

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_graph::MAX_DRAFT_TOKENS;

use crate::kv_cache::Sequence;
use crate::runner::{LogitsFor, ModelRunner, SequenceInput};
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result};

/// Enough prompt to touch every weight and wake every thread, without doubling the time of a large model's run.
const WARM_UP_TOKENS: usize = 32;
/// The number of decode passes with which each number of microbatches is tried.
const TRIAL_PASSES: usize = 8;

/// What [`Model::bench`] measures.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The number of tokens in the timed prefill; 0 skips that test.
    pub prompt_tokens: usize,
    /// The number of timed decode passes; 0 skips that test.
    pub new_tokens: usize,
    /// The number of runs of each test, of which the median counts.
    pub repeats: usize,
    /// The number of tokens that each sequence already holds when the clock starts.
    pub depth: usize,
    /// The number of sequences that decode together, in as few forward passes as the batch size and the device allow.
    /// With the layers split over devices, they decode in the quickest number of microbatches, as replies do.
    /// The model must have been loaded for [as many](crate::LoadOptions::parallel).
    pub parallel: usize,
    /// The number of draft tokens that each decode pass verifies besides its own token, at most 15. All are accepted,
    /// and count as decoded. Making them is not timed.
    pub draft_tokens: usize,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt_tokens: 512, new_tokens: 128, repeats: 3, depth: 0, parallel: 1, draft_tokens: 0 }
    }
}

/// The measured speeds. Each is `None` for a test that was skipped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchReport {
    /// The tokens per second in prefilling one prompt.
    pub prefill_tok_s: Option<f64>,
    /// The tokens per second in decoding, summed over the parallel sequences.
    pub decode_tok_s: Option<f64>,
}

impl Model {
    /// Times the model on random tokens, after a warm-up and with no drafter. Each forward pass ends, as in greedy
    /// decoding, when the likeliest token is known. It empties the prefix cache, and replies wait until it returns.
    pub fn bench(&self, options: &BenchOptions) -> Result<BenchReport> {
        let &BenchOptions { prompt_tokens, new_tokens, repeats, depth, parallel, draft_tokens } = options;
        if repeats == 0 {
            return Err(Error::InvalidOption("a benchmark needs at least one repeat".into()));
        }
        let Scheduler { runner, prefix_cache, .. } = &mut *self.worker.lock();
        if !(1..=runner.capacity.slots).contains(&parallel) {
            let reason =
                format!("parallel sequences must number from 1 to {} as loaded, not {parallel}", runner.capacity.slots);
            return Err(Error::InvalidOption(reason));
        }
        let max_drafts = MAX_DRAFT_TOKENS.min(runner.max_logit_rows() - 1);
        if draft_tokens > max_drafts {
            return Err(Error::InvalidOption(format!(
                "a forward pass can verify {max_drafts} draft tokens, not {draft_tokens}"
            )));
        }
        let tokens_per_pass = 1 + draft_tokens;
        let decoded = new_tokens.saturating_mul(tokens_per_pass);
        prefix_cache.clear(runner);
        runner.check_fits(depth.saturating_add(prompt_tokens.max(decoded)))?;

        let sequences = (0..parallel).map(|_| Sequence::default()).collect();
        let mut bench = Bench { runner, sequences, random: fastrand::Rng::with_seed(0) };
        bench.prefill(0, prompt_tokens.min(WARM_UP_TOKENS))?;
        bench.decode(0, new_tokens.min(1), tokens_per_pass, 1)?;
        let microbatches = bench.quickest_microbatches(depth, new_tokens.min(TRIAL_PASSES), tokens_per_pass)?;
        Ok(BenchReport {
            prefill_tok_s: median_rate(prompt_tokens, repeats, || bench.prefill(depth, prompt_tokens))?,
            decode_tok_s: median_rate(decoded * parallel, repeats, || {
                bench.decode(depth, new_tokens, tokens_per_pass, microbatches)
            })?,
        })
    }
}

/// The median of `repeats` rates, each from the time that one run of `tokens` tokens takes.
fn median_rate(tokens: usize, repeats: usize, mut seconds: impl FnMut() -> Result<f64>) -> Result<Option<f64>> {
    if tokens == 0 {
        return Ok(None);
    }
    let mut rates = (0..repeats).map(|_| Ok(tokens as f64 / seconds()?)).collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    Ok(Some(rates[(repeats - 1) / 2].midpoint(rates[repeats / 2])))
}

/// The sequences of a run, which are freed however the run ends.
struct Bench<'e> {
    runner: &'e mut ModelRunner,
    sequences: Vec<Sequence>,
    random: fastrand::Rng,
}

impl Bench<'_> {
    /// The seconds that the first sequence takes to prefill `count` tokens.
    fn prefill(&mut self, depth: usize, count: usize) -> Result<f64> {
        self.prepare(0, depth, count)?;
        let started = Instant::now();
        self.extend(0, count, Some(SamplingParams::GREEDY))?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// The number of microbatches with which these decode passes take the least time.
    fn quickest_microbatches(&mut self, depth: usize, passes: usize, tokens_per_pass: usize) -> Result<usize> {
        let counts = self.runner.microbatch_counts(self.sequences.len());
        if counts.len() == 1 || passes == 0 {
            return Ok(1);
        }
        let mut quickest = (f64::INFINITY, 1);
        for count in counts {
            let seconds = self.decode(depth, passes, tokens_per_pass, count)?;
            if seconds < quickest.0 {
                quickest = (seconds, count);
            }
        }
        tracing::info!("microbatches in decode: {}", quickest.1);
        Ok(quickest.1)
    }

    /// The seconds that decoding takes in every sequence. In each pass, all but a sequence's first token are drafts.
    fn decode(&mut self, depth: usize, passes: usize, tokens_per_pass: usize, microbatches: usize) -> Result<f64> {
        for index in 0..self.sequences.len() {
            self.prepare(index, depth, passes * tokens_per_pass)?;
        }
        let count = self.sequences.len();
        let groups = microbatches.max(count.div_ceil(self.runner.max_logit_rows() / tokens_per_pass));
        let params = vec![SamplingParams::GREEDY; count.div_ceil(groups) * tokens_per_pass];
        let logits = if tokens_per_pass > 1 { LogitsFor::Drafts } else { LogitsFor::Last };
        let mut in_flight = 0;
        let started = Instant::now();
        for group in (0..passes).flat_map(|_| 0..groups) {
            let members = group * count / groups..(group + 1) * count / groups;
            let tokens = self.random_tokens(members.len() * tokens_per_pass);
            let params = &params[..tokens.len()];
            let inputs = self.sequences[members].iter_mut().zip(tokens.chunks(tokens_per_pass));
            let mut inputs: Vec<_> =
                inputs.map(|(sequence, tokens)| SequenceInput { sequence, tokens, logits }).collect();
            if microbatches == 1 {
                self.runner.forward_and_sample(&mut inputs, params)?;
            } else {
                // A group's next pass follows only when its tokens are known.
                if in_flight == microbatches {
                    self.runner.take_microbatch()?;
                    in_flight -= 1;
                }
                let sampling = self.runner.pass_sampling(params.iter().map(|&params| params.into()).collect());
                self.runner.queue_microbatch(&mut inputs, sampling)?;
                in_flight += 1;
            }
            for input in inputs {
                input.sequence.accept(&input.tokens[1..]);
            }
        }
        (0..in_flight).try_for_each(|_| self.runner.take_microbatch().map(drop))?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// Gives a sequence `length` tokens and room for `more`, so that the clock sees no growth of the KV cache.
    fn prepare(&mut self, index: usize, length: usize, more: usize) -> Result<()> {
        let kept = self.runner.truncate(&mut self.sequences[index], length);
        self.runner.reserve(&mut self.sequences[index], length + more)?;
        self.extend(index, length - kept, None)?;
        self.runner.finish()
    }

    /// Prefills random tokens a batch at a time, and samples after the last if there are parameters.
    fn extend(&mut self, index: usize, count: usize, params: Option<SamplingParams>) -> Result<()> {
        let tokens = self.random_tokens(count);
        let mut chunks = tokens.chunks(self.runner.max_batch_tokens());
        while let Some(chunk) = chunks.next() {
            self.runner.extend(&mut self.sequences[index], chunk, params.filter(|_| chunks.len() == 0))?;
        }
        Ok(())
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.runner.vocabulary as u32;
        (0..count).map(|_| self.random.u32(..vocabulary)).collect()
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        self.runner.abandon_samples();
        for sequence in self.sequences.drain(..) {
            self.runner.free(sequence);
        }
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
