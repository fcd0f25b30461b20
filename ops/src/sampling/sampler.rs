//! Chooses a token: the argmax of logit / T plus keyed Gumbel noise, over the tokens that the filters keep.

use std::cmp::Ordering;

use super::{Draw, Penalty, noise};

/// Samples on the host. It holds only scratch memory between calls.
#[derive(Default)]
pub struct Sampler {
    penalised: Vec<f32>,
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
    pub fn sample_rows(&mut self, logits: &[f32], draws: &[Draw], tokens: &mut [Option<u32>]) {
        for (row, (draw, token)) in draws.iter().zip(tokens).enumerate() {
            let vocabulary = logits.len() / draws.len();
            *token = self.sample(&logits[row * vocabulary..][..vocabulary], draw);
        }
    }

    /// The drawn token, or `None` if a penalised logit is NaN or the highest is infinite. Ties go to the lower id.
    pub fn sample(&mut self, logits: &[f32], draw: &Draw) -> Option<u32> {
        let Draw { penalties, temperature, top_k, top_p, min_p, noise } = *draw;
        let logits = penalise(logits, penalties, &mut self.penalised);
        let (likeliest, highest) = argmax(logits)?;
        if temperature == 0.0 {
            return Some(likeliest);
        }

        // Top-p needs the mass of the tokens that min-p will drop. Otherwise they need not even be gathered.
        let floor = min_p.ln();
        let early_floor = if top_p < 1.0 { f32::NEG_INFINITY } else { floor };
        let all = (0..).zip(logits).map(|(id, logit)| Candidate { id, score: (logit - highest) / temperature });
        keep_top_k(all.filter(|candidate| candidate.score >= early_floor), top_k, &mut self.candidates);
        if top_p < 1.0 {
            keep_top_p(&mut self.candidates, top_p);
        }

        let mut best = Candidate { id: likeliest, score: noise.of(likeliest) };
        for &Candidate { id, score } in &self.candidates {
            if score >= floor && score + noise::LARGEST >= best.score {
                best = std::cmp::min_by(best, Candidate { id, score: score + noise.of(id) }, best_first);
            }
        }
        Some(best.id)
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

/// The first highest logit, or `None` if one is NaN or the highest is infinite.
fn argmax(logits: &[f32]) -> Option<(u32, f32)> {
    let mut best = (0, f32::NEG_INFINITY);
    for (id, &logit) in (0..).zip(logits) {
        if logit.is_nan() {
            return None;
        } else if logit > best.1 {
            best = (id, logit);
        }
    }
    best.1.is_finite().then_some(best)
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.partial_cmp(&a.score).unwrap_or(Ordering::Equal).then(a.id.cmp(&b.id))
}

/// Gathers the best `k` of candidates that come in order of id, or all of them if `k` is 0. Whenever 2k have piled up
/// they are halved, and the worst survivor becomes a bar that most of the vocabulary fails with one comparison.
fn keep_top_k(candidates: impl Iterator<Item = Candidate>, k: usize, kept: &mut Vec<Candidate>) {
    kept.clear();
    if k == 0 {
        return kept.extend(candidates);
    }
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
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sampling::Noise;

    const PLAIN: Draw = Draw { temperature: 1.0, ..Draw::GREEDY };
    const PROBABILITIES: [f64; 6] = [0.1, 0.4, 0.03, 0.25, 0.15, 0.07];
    const DRAWS: usize = 20_000;

    fn sample(settings: &Draw, seed: u64, logits: &[f32], position: usize) -> Option<u32> {
        Sampler::default().sample(logits, &Draw { noise: Noise::new(seed, position), ..*settings })
    }

    /// Pearson's test of `draws` against `weights`. With five degrees of freedom or fewer, chance exceeds 26 once in
    /// ten thousand times, and the draws are the same in every run.
    fn assert_distributed(draws: impl Iterator<Item = u32>, weights: &[f64]) {
        let mut counts = vec![0.0; weights.len()];
        draws.for_each(|id| counts[id as usize] += 1.0);
        let scale = counts.iter().sum::<f64>() / weights.iter().sum::<f64>();
        let term = |(count, weight): (&f64, &f64)| (count - weight * scale).powi(2) / (weight * scale).max(1e-9);
        let chi_square: f64 = counts.iter().zip(weights).map(term).sum();
        assert!(chi_square < 26.0, "drew {counts:?} for weights {weights:?}");
    }

    #[test]
    fn draws_follow_the_filtered_softmax_across_seeds_and_across_positions() {
        let logits = PROBABILITIES.map(|p| p.ln() as f32 + 3.0);
        for (settings, weights) in [
            (PLAIN, PROBABILITIES),
            (Draw { temperature: 0.5, ..PLAIN }, PROBABILITIES.map(|p| p * p)),
            (Draw { temperature: 2.0, ..PLAIN }, PROBABILITIES.map(f64::sqrt)),
            (Draw { top_k: 2, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]),
            (Draw { top_p: 0.7, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.15, 0.0]),
            (Draw { min_p: 0.2, ..PLAIN }, [0.1, 0.4, 0.0, 0.25, 0.15, 0.0]),
            // Top-p measures against what top-k left: 0.65 of 0.8.
            (Draw { top_k: 3, top_p: 0.7, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]),
        ] {
            let draw = |seed: u64, position: usize| sample(&settings, seed, &logits, position).unwrap();
            assert_distributed((0..DRAWS as u64).map(|seed| draw(seed, 5)), &weights);
            assert_distributed((0..DRAWS as u64).map(|seed| draw(seed << 32, 5)), &weights);
            assert_distributed((0..DRAWS).map(|position| draw(1, position)), &weights);
        }
    }

    #[test]
    fn neighbouring_seeds_and_positions_are_independent() {
        let coin = |seed, position| sample(&PLAIN, seed, &[0.0; 2], position).unwrap();
        let seeds = || (0..DRAWS as u64).map(|half| 2 * half);
        assert_distributed(seeds().map(|seed| 2 * coin(seed, 0) + coin(seed, 1)), &[1.0; 4]);
        assert_distributed(seeds().map(|seed| 2 * coin(seed, 0) + coin(seed + 1, 0)), &[1.0; 4]);
        assert_distributed(seeds().map(|seed| 2 * coin(seed, 1) + coin(seed + 1, 0)), &[1.0; 4]);
    }

    #[test]
    fn ties_go_to_the_lower_id() {
        for settings in [Draw::GREEDY, Draw { top_k: 1, ..PLAIN }, Draw { top_p: 0.0, ..PLAIN }] {
            assert!((0..50).all(|seed| sample(&settings, seed, &[1.0, 2.0, 2.0, 2.0], 0).unwrap() == 1));
        }
    }

    #[test]
    fn each_row_has_its_own_penalties() {
        let penalties = [Penalty { id: 0, factor: 2.0, offset: 0.0 }, Penalty { id: 2, factor: 1.0, offset: 1.5 }];
        let (draws, mut tokens) = ([Draw { penalties: &penalties, ..Draw::GREEDY }; 2], [None; 3]);
        let logits = [[5.0, 3.0, 4.0], [-2.0, -5.0, -1.0], [5.0, 3.0, 4.0]];
        Sampler::default().sample_rows(logits.as_flattened(), &[draws[0], draws[1], Draw::GREEDY], &mut tokens);
        assert_eq!(tokens, [Some(1), Some(2), Some(0)]);
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        for logits in [[1.0, f32::NAN], [f32::NAN, 1.0], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            for settings in [Draw::GREEDY, PLAIN] {
                assert_eq!(sample(&settings, 0, &logits, 1), None);
            }
        }
    }

    /// The definition: sort everything, cut the list three times, add the noise.
    fn by_sorting(settings: &Draw, seed: u64, logits: &[f32]) -> u32 {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let highest = logits[order[0]];
        let score = |id: usize| (logits[id] - highest) / settings.temperature;
        order.truncate(if settings.top_k == 0 { usize::MAX } else { settings.top_k });
        let mut missing = f64::from(settings.top_p) * order.iter().map(|&id| f64::from(score(id).exp())).sum::<f64>();
        order.retain(|&id| {
            let keep = missing > 0.0 && score(id).exp() >= settings.min_p;
            missing -= f64::from(score(id).exp());
            keep
        });
        let noisy = |id: usize| score(id) + Noise::new(seed, 0).of(id as u32);
        order.into_iter().max_by(|&a, &b| noisy(a).total_cmp(&noisy(b)).then(b.cmp(&a))).unwrap() as u32
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn the_shortcuts_agree_with_a_full_sort(
            // Quarters, so that many logits tie.
            logits in prop::collection::vec((-40i8..40).prop_map(|quarters| f32::from(quarters) / 4.0), 1..400),
            temperature in 0.2f32..8.0,
            top_k in prop_oneof![Just(0), 1usize..60],
            top_p in prop_oneof![Just(1.0), 0.01f32..1.0],
            min_p in prop_oneof![Just(0.0), 0.0f32..0.5],
        ) {
            let settings = Draw { temperature, top_k, top_p, min_p, ..PLAIN };
            for seed in 0..20 {
                prop_assert_eq!(sample(&settings, seed, &logits, 0).unwrap(), by_sorting(&settings, seed, &logits));
            }
        }
    }
}
