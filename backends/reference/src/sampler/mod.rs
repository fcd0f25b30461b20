//! The definition of sampling, by the Gumbel-max trick:
//! the argmax of logit / T plus keyed Gumbel noise, over the tokens that the filters keep.

mod passes;
mod scores;

use std::cmp::Ordering;

use passes::BLOCK;
use pulp::Arch;
use tensorweld_codegen::sampling::{Noise, Penalty, Sample, SamplingParams};

/// A million tokens with scores below this hold less mass than a float resolves.
const NEGLIGIBLE: f32 = -30.0;

/// Samples on the host. It holds only scratch memory between calls.
#[derive(Default)]
pub struct Sampler {
    penalised: Vec<f32>,
    block_maxima: Vec<f32>,
    candidates: Vec<Candidate>,
}

/// A token that may yet be sampled.
#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    /// (logit − highest logit) / T: the log of its probability over the likeliest token's.
    score: f32,
}

impl Sampler {
    /// Fills `samples` from `logits`, which has a row for each set of parameters.
    pub fn sample_rows(&mut self, logits: &[f32], all_params: &[SamplingParams], samples: &mut [Sample]) {
        for (row, (params, sample)) in all_params.iter().zip(samples).enumerate() {
            let vocabulary = logits.len() / all_params.len();
            let logits = &logits[row * vocabulary..][..vocabulary];
            sample.token = self.sample(logits, params);
            sample.scores = sample.token.zip(params.scoring).and_then(|(sampled, scoring)| {
                self.score(logits, scoring.token.unwrap_or(sampled), scoring.alternatives)
            });
        }
    }

    /// Samples a token from one row of logits. It gives `None` if a penalised logit is NaN or the highest is infinite.
    /// Ties go to the lower id.
    pub fn sample(&mut self, logits: &[f32], params: &SamplingParams) -> Option<u32> {
        let SamplingParams { penalties, temperature, top_k, top_p, min_p, noise, .. } = *params;
        let logits = penalise(logits, penalties, &mut self.penalised);
        let cpu = Arch::new();
        let row_max = find_block_maxima(cpu, logits, &mut self.block_maxima)?;
        let start = BLOCK * self.block_maxima.iter().position(|&block_max| block_max == row_max)?;
        let likeliest = (start + logits[start..].iter().position(|&logit| logit == row_max)?) as u32;
        if temperature == 0.0 {
            return Some(likeliest);
        }

        let row = Row { cpu, logits, block_maxima: &self.block_maxima, likeliest, row_max, temperature, noise };
        let floor = min_p.ln();
        if (1..logits.len()).contains(&top_k) {
            row.gather_top_k(top_k, &mut self.candidates);
            if top_p < 1.0 {
                keep_top_p(&mut self.candidates, top_p);
            }
            let kept = self.candidates.iter().filter(|candidate| candidate.score >= floor);
            return Some(kept.fold(row.noisy_likeliest(), |best, &candidate| row.noisier(best, candidate)).id);
        }

        // If top-p drops the winner, it drops every worse token too. So the better ones compete again, and nothing
        // is sorted.
        let mut threshold = Candidate { id: u32::MAX, score: floor };
        loop {
            threshold = row.candidate(row.gumbel_argmax(threshold));
            if top_p >= 1.0 || threshold.id == likeliest || row.share_better_than(threshold) < f64::from(top_p) {
                return Some(threshold.id);
            }
        }
    }
}

/// A row of logits, with the highest of each block.
struct Row<'a> {
    cpu: Arch,
    logits: &'a [f32],
    block_maxima: &'a [f32],
    likeliest: u32,
    row_max: f32,
    temperature: f32,
    noise: Noise,
}

impl Row<'_> {
    #[inline(always)]
    fn score(&self, logit: f32) -> f32 {
        (logit - self.row_max) / self.temperature
    }

    fn candidate(&self, id: u32) -> Candidate {
        Candidate { id, score: self.score(self.logits[id as usize]) }
    }

    /// The first id, the best score and the logits of each block that reaches this score.
    fn blocks(&self, min_score: f32) -> impl Iterator<Item = (u32, f32, &[f32])> {
        let all = (0..).step_by(BLOCK).zip(self.block_maxima).zip(self.logits.chunks(BLOCK));
        all.map(|((first, &block_max), logits)| (first, self.score(block_max), logits))
            .filter(move |block| block.1 >= min_score)
    }

    fn candidates(&self, first: u32, logits: &[f32]) -> impl Iterator<Item = Candidate> {
        (first..).zip(logits).map(|(id, &logit)| Candidate { id, score: self.score(logit) })
    }

    /// The likeliest token, which no filter drops, with its noise.
    fn noisy_likeliest(&self) -> Candidate {
        Candidate { id: self.likeliest, score: self.noise.of(self.likeliest) }
    }

    /// The better of `best`, whose score has its noise already, and a candidate once its noise is added.
    fn noisier(&self, best: Candidate, Candidate { id, score }: Candidate) -> Candidate {
        std::cmp::min_by(best, Candidate { id, score: score + self.noise.of(id) }, best_first)
    }

    /// The token with the highest noisy score, among those that are better than `threshold`.
    fn gumbel_argmax(&self, threshold: Candidate) -> u32 {
        let mut best = self.noisy_likeliest();
        for (first, block_max, logits) in self.blocks(threshold.score) {
            if block_max + Noise::MAX < best.score {
                continue;
            }
            let max_noise = passes::max_noise(self.cpu, self.noise, first);
            for candidate in self.candidates(first, if block_max + max_noise < best.score { &[] } else { logits }) {
                if candidate.score + max_noise >= best.score && best_first(&candidate, &threshold).is_lt() {
                    best = self.noisier(best, candidate);
                }
            }
        }
        best.id
    }

    /// The share of all the mass that better tokens hold.
    fn share_better_than(&self, threshold: Candidate) -> f64 {
        let mut total = 0.0;
        let mut better = 0.0;
        for (first, _, logits) in self.blocks(NEGLIGIBLE) {
            // A tie is better if its id is lower.
            let (earlier, later) = logits.split_at(logits.len().min(threshold.id.saturating_sub(first) as usize));
            for (part, threshold) in [(earlier, threshold.score.next_down()), (later, threshold.score)] {
                if !part.is_empty() {
                    let [all, above] =
                        passes::probability_sums(self.cpu, part, |logit| self.score(logit), threshold).map(f64::from);
                    total += all;
                    better += above;
                }
            }
        }
        better / total
    }

    /// Gathers the `k` likeliest tokens. The maxima of `k` blocks are `k` tokens, so a block with a lower one has none
    /// of them.
    fn gather_top_k(&self, k: usize, kept: &mut Vec<Candidate>) {
        keep_top_k(self.candidates(0, self.block_maxima), k, kept);
        let min_score = kept.iter().map(|block_max| block_max.score).reduce(f32::min).filter(|_| kept.len() == k);
        let min_score = min_score.unwrap_or(f32::NEG_INFINITY);
        let candidates = self.blocks(min_score).flat_map(|(first, _, logits)| self.candidates(first, logits));
        keep_top_k(candidates.filter(|candidate| candidate.score >= min_score), k, kept);
    }
}

/// Finds each block's highest logit, and returns the row's. That is `None` if it is infinite, or any logit is NaN.
fn find_block_maxima(cpu: Arch, logits: &[f32], block_maxima: &mut Vec<f32>) -> Option<f32> {
    block_maxima.clear();
    for block in logits.chunks(BLOCK) {
        block_maxima.push(passes::block_max(cpu, block)?);
    }
    block_maxima.iter().copied().reduce(f32::max).filter(|row_max| row_max.is_finite())
}

/// The logits with the penalties applied, in `scratch` if there are any.
fn penalise<'a>(logits: &'a [f32], penalties: &[Penalty], scratch: &'a mut Vec<f32>) -> &'a [f32] {
    if penalties.is_empty() {
        return logits;
    }
    logits.clone_into(scratch);
    for penalty in penalties {
        scratch[penalty.id as usize] = penalty.apply(logits[penalty.id as usize]);
    }
    scratch
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.partial_cmp(&a.score).unwrap_or(Ordering::Equal).then(a.id.cmp(&b.id))
}

/// Gathers the best `k` of candidates that come in order of id. Whenever 2k have piled up they are halved, and the
/// worst survivor becomes a threshold that most of the others fail with one comparison.
fn keep_top_k(candidates: impl Iterator<Item = Candidate>, k: usize, kept: &mut Vec<Candidate>) {
    kept.clear();
    let halve = |kept: &mut Vec<Candidate>| {
        let worst = kept.select_nth_unstable_by(k - 1, best_first).1.score;
        kept.truncate(k);
        worst
    };
    let mut threshold = f32::NEG_INFINITY;
    for candidate in candidates {
        if candidate.score > threshold {
            kept.push(candidate);
            if kept.len() / 2 >= k {
                threshold = halve(kept);
            }
        }
    }
    if kept.len() > k {
        halve(kept);
    }
}

/// Keeps the fewest best candidates that hold `p` of the mass, by bisecting on the mass in linear time.
fn keep_top_p(candidates: &mut Vec<Candidate>, p: f32) {
    let mass = |part: &[Candidate]| part.iter().map(|candidate| f64::from(candidate.score.exp())).sum::<f64>();
    let total = mass(candidates);
    // Candidates below this score hold less than 1 − p between them, however many they are.
    let negligible = (total * f64::from(1.0 - p) / candidates.len() as f64).ln().min(0.0) as f32;
    candidates.retain(|candidate| candidate.score >= negligible);

    // The last candidate to keep is among `start..end`, and those before `start` lack `missing`.
    let mut start = 0;
    let mut end = candidates.len();
    let mut missing = total * f64::from(p);
    while end - start > 1 {
        let middle = start.midpoint(end);
        candidates[start..end].select_nth_unstable_by(middle - start, best_first);
        let better_half = mass(&candidates[start..middle]);
        if better_half >= missing {
            end = middle;
        } else {
            start = middle;
            missing -= better_half;
        }
    }
    candidates.truncate(end);
}

#[cfg(test)]
mod tests;
