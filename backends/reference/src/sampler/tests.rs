use proptest::prelude::*;

use super::*;

const PLAIN: SamplingParams = SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
const PROBABILITIES: [f64; 6] = [0.1, 0.4, 0.03, 0.25, 0.15, 0.07];
const DRAWS: usize = 20_000;

fn sample(settings: &SamplingParams, seed: u64, logits: &[f32], position: usize) -> Option<u32> {
    Sampler::default().sample(logits, &SamplingParams { noise: Noise::new(seed, position), ..*settings })
}

/// Pearson's test of `draws` against `weights`. With five degrees of freedom or fewer, chance exceeds 26 once in
/// ten thousand times, and the draws are the same in every run.
fn assert_distributed(all_params: impl Iterator<Item = u32>, weights: &[f64]) {
    let mut counts = vec![0.0; weights.len()];
    for id in all_params {
        counts[id as usize] += 1.0;
    }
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
        (SamplingParams { temperature: 0.5, ..PLAIN }, PROBABILITIES.map(|p| p * p)),
        (SamplingParams { temperature: 2.0, ..PLAIN }, PROBABILITIES.map(f64::sqrt)),
        (SamplingParams { top_k: 2, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]),
        (SamplingParams { top_p: 0.7, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.15, 0.0]),
        (SamplingParams { min_p: 0.2, ..PLAIN }, [0.1, 0.4, 0.0, 0.25, 0.15, 0.0]),
        // Top-p measures against what top-k left: 0.65 of 0.8.
        (SamplingParams { top_k: 3, top_p: 0.7, ..PLAIN }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]),
    ] {
        let params = |seed: u64, position: usize| sample(&settings, seed, &logits, position).unwrap();
        assert_distributed((0..DRAWS as u64).map(|seed| params(seed, 5)), &weights);
        assert_distributed((0..DRAWS as u64).map(|seed| params(seed << 32, 5)), &weights);
        assert_distributed((0..DRAWS).map(|position| params(1, position)), &weights);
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
    for settings in
        [SamplingParams::GREEDY, SamplingParams { top_k: 1, ..PLAIN }, SamplingParams { top_p: 0.0, ..PLAIN }]
    {
        assert!((0..50).all(|seed| sample(&settings, seed, &[1.0, 2.0, 2.0, 2.0], 0).unwrap() == 1));
    }
}

#[test]
fn each_row_has_its_own_penalties() {
    let penalties = [Penalty { id: 0, factor: 2.0, offset: 0.0 }, Penalty { id: 2, factor: 1.0, offset: 1.5 }];
    let all_params = [SamplingParams { penalties: &penalties, ..SamplingParams::GREEDY }; 2];
    let mut samples: [Sample; 3] = Default::default();
    let logits = [[5.0, 3.0, 4.0], [-2.0, -5.0, -1.0], [5.0, 3.0, 4.0]];
    Sampler::default().sample_rows(
        logits.as_flattened(),
        &[all_params[0], all_params[1], SamplingParams::GREEDY],
        &mut samples,
    );
    assert_eq!(samples.map(|sample| sample.token), [Some(1), Some(2), Some(0)]);
}

#[test]
fn logits_that_are_not_numbers_give_no_token() {
    for logits in [[1.0, f32::NAN], [f32::NAN, 1.0], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
        for settings in [SamplingParams::GREEDY, PLAIN] {
            assert_eq!(sample(&settings, 0, &logits, 1), None);
        }
    }
}

/// The definition: sort everything, cut the list three times, add the noise.
fn by_sorting(settings: &SamplingParams, seed: u64, logits: &[f32]) -> u32 {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let row_max = logits[order[0]];
    let score = |id: usize| (logits[id] - row_max) / settings.temperature;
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
        logits in prop::collection::vec((-40i8..40).prop_map(|quarters| f32::from(quarters) / 4.0), 1..1500),
        temperature in 0.2f32..8.0,
        top_k in prop_oneof![Just(0), 1usize..6, 1usize..60],
        top_p in prop_oneof![Just(1.0), 0.01f32..1.0],
        min_p in prop_oneof![Just(0.0), 0.0f32..0.5],
    ) {
        let settings = SamplingParams { temperature, top_k, top_p, min_p, ..PLAIN };
        for seed in 0..6 {
            prop_assert_eq!(sample(&settings, seed, &logits, 0).unwrap(), by_sorting(&settings, seed, &logits));
        }
    }
}
