//! Chooses a token: the argmax of logit / T plus keyed Gumbel noise, over the tokens that the filters keep.

mod passes;

use std::cmp::Ordering;

use passes::BLOCK;
use pulp::Arch;
use tensorweld_codegen::sampling::{Noise, Penalty, SamplingParams};

/// A million tokens with scores below this hold less mass than a float resolves.
const NEGLIGIBLE: f32 = -30.0;

/// Samples on the host. It holds only scratch memory between calls.
#[derive(Default)]
pub struct Sampler {
    penalised: Vec<f32>,
    peaks: Vec<f32>,
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    /// (logit − highest logit) / T: the log of its probability over the likeliest token's.
    score: f32,
}

impl Sampler {
    /// Fills `tokens` from `logits`, which has a row for each draw.
    pub fn sample_rows(&mut self, logits: &[f32], draws: &[SamplingParams], tokens: &mut [Option<u32>]) {
        for (row, (draw, token)) in draws.iter().zip(tokens).enumerate() {
            let vocabulary = logits.len() / draws.len();
            *token = self.sample(&logits[row * vocabulary..][..vocabulary], draw);
        }
    }

    /// The drawn token, or `None` if a penalised logit is NaN or the highest is infinite. Ties go to the lower id.
    pub fn sample(&mut self, logits: &[f32], draw: &SamplingParams) -> Option<u32> {
        let SamplingParams { penalties, temperature, top_k, top_p, min_p, noise } = *draw;
        let logits = penalise(logits, penalties, &mut self.penalised);
        let cpu = Arch::new();
        self.peaks.clear();
        for block in logits.chunks(BLOCK) {
            self.peaks.push(passes::peak(cpu, block)?);
        }
        let highest = self.peaks.iter().copied().reduce(f32::max).filter(|highest| highest.is_finite())?;
        let start = BLOCK * self.peaks.iter().position(|&peak| peak == highest)?;
        let likeliest = (start + logits[start..].iter().position(|&logit| logit == highest)?) as u32;
        if temperature == 0.0 {
            return Some(likeliest);
        }

        let (row, floor) =
            (Row { cpu, logits, peaks: &self.peaks, likeliest, highest, temperature, noise }, min_p.ln());
        if (1..logits.len()).contains(&top_k) {
            row.gather_top_k(top_k, &mut self.candidates);
            if top_p < 1.0 {
                keep_top_p(&mut self.candidates, top_p);
            }
            let kept = self.candidates.iter().filter(|candidate| candidate.score >= floor);
            return Some(kept.fold(row.first_entrant(), |best, &candidate| row.noisier(best, candidate)).id);
        }

        // If top-p drops the winner, it drops every worse token too. So the better ones race again, and nothing is sorted.
        let mut bar = Candidate { id: u32::MAX, score: floor };
        loop {
            bar = row.candidate(row.race(bar));
            if top_p >= 1.0 || bar.id == likeliest || row.share_better_than(bar) < f64::from(top_p) {
                return Some(bar.id);
            }
        }
    }
}

/// A row of logits, with the highest of each block.
struct Row<'a> {
    cpu: Arch,
    logits: &'a [f32],
    peaks: &'a [f32],
    likeliest: u32,
    highest: f32,
    temperature: f32,
    noise: Noise,
}

impl Row<'_> {
    #[inline(always)]
    fn score(&self, logit: f32) -> f32 {
        (logit - self.highest) / self.temperature
    }

    fn candidate(&self, id: u32) -> Candidate {
        Candidate { id, score: self.score(self.logits[id as usize]) }
    }

    /// The first id, the best score and the logits of each block that reaches this score.
    fn blocks(&self, least: f32) -> impl Iterator<Item = (u32, f32, &[f32])> {
        let all = (0..).step_by(BLOCK).zip(self.peaks).zip(self.logits.chunks(BLOCK));
        all.map(|((first, &peak), logits)| (first, self.score(peak), logits)).filter(move |block| block.1 >= least)
    }

    fn candidates(&self, first: u32, logits: &[f32]) -> impl Iterator<Item = Candidate> {
        (first..).zip(logits).map(|(id, &logit)| Candidate { id, score: self.score(logit) })
    }

    /// The likeliest token, which no filter drops, with its noise.
    fn first_entrant(&self) -> Candidate {
        Candidate { id: self.likeliest, score: self.noise.of(self.likeliest) }
    }

    /// `best` has its noise already.
    fn noisier(&self, best: Candidate, Candidate { id, score }: Candidate) -> Candidate {
        std::cmp::min_by(best, Candidate { id, score: score + self.noise.of(id) }, best_first)
    }

    /// The token with the highest noisy score, among those that are better than `bar`.
    fn race(&self, bar: Candidate) -> u32 {
        let mut best = self.first_entrant();
        for (first, peak, logits) in self.blocks(bar.score) {
            if peak + Noise::MAX < best.score {
                continue;
            }
            let most = passes::most_noise(self.cpu, self.noise, first);
            for candidate in self.candidates(first, if peak + most < best.score { &[] } else { logits }) {
                if candidate.score + most >= best.score && best_first(&candidate, &bar).is_lt() {
                    best = self.noisier(best, candidate);
                }
            }
        }
        best.id
    }

    /// The share of all the mass that better tokens hold.
    fn share_better_than(&self, bar: Candidate) -> f64 {
        let (mut total, mut better) = (0.0, 0.0);
        for (first, _, logits) in self.blocks(NEGLIGIBLE) {
            // A tie is better if its id is lower.
            let (earlier, later) = logits.split_at(logits.len().min(bar.id.saturating_sub(first) as usize));
            for (part, bar) in [(earlier, bar.score.next_down()), (later, bar.score)] {
                if !part.is_empty() {
                    let [all, above] = passes::masses(self.cpu, part, |logit| self.score(logit), bar).map(f64::from);
                    (total, better) = (total + all, better + above);
                }
            }
        }
        better / total
    }

    /// The peaks of `k` blocks are `k` tokens, so a block with a lower one has none of the best.
    fn gather_top_k(&self, k: usize, kept: &mut Vec<Candidate>) {
        keep_top_k(self.candidates(0, self.peaks), k, kept);
        let least = kept.iter().map(|peak| peak.score).reduce(f32::min).filter(|_| kept.len() == k);
        let least = least.unwrap_or(f32::NEG_INFINITY);
        let candidates = self.blocks(least).flat_map(|(first, _, logits)| self.candidates(first, logits));
        keep_top_k(candidates.filter(|candidate| candidate.score >= least), k, kept);
    }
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

/// Gathers the best `k` of candidates that come in order of id. Whenever 2k have piled up they are halved, and the worst
/// survivor becomes a bar that most of the others fail with one comparison.
fn keep_top_k(candidates: impl Iterator<Item = Candidate>, k: usize, kept: &mut Vec<Candidate>) {
    kept.clear();
    let halve = |kept: &mut Vec<Candidate>| {
        let worst = kept.select_nth_unstable_by(k - 1, best_first).1.score;
        kept.truncate(k);
        worst
    };
    let mut bar = f32::NEG_INFINITY;
    for candidate in candidates {
        if candidate.score > bar {
            kept.push(candidate);
            if kept.len() / 2 >= k {
                bar = halve(kept);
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
    let (mut start, mut end, mut missing) = (0, candidates.len(), total * f64::from(p));
    while end - start > 1 {
        let middle = start.midpoint(end);
        candidates[start..end].select_nth_unstable_by(middle - start, best_first);
        let better_half = mass(&candidates[start..middle]);
        if better_half >= missing {
            end = middle;
        } else {
            (start, missing) = (middle, missing - better_half);
        }
    }
    candidates.truncate(end);
}

#[cfg(test)]
mod tests;
