//! Tests the sampling kernels against the host's sampler, on every adapter at hand.

use fastrand::Rng;
use tensorweld_codegen::sampling::{Noise, Penalty, Scoring};
use tensorweld_driver::{Target, testing};

use super::*;
use crate::emit::emit;

const PLAIN: SamplingParams = SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
const LARGE: usize = 248_320;

struct Device {
    driver: Box<dyn Driver>,
    sampler: Sampler,
}

impl Device {
    /// A sampler on each adapter, whose kernels assume planes no wider than `plane`.
    fn all(vocabulary: usize, plane: usize) -> Vec<Self> {
        let open = |mut driver: Box<dyn Driver>| {
            let target = Target { plane: plane.min(driver.target().plane), ..driver.target() };
            let shape = SamplerShape { vocabulary, rows: 300, sequences: 1 };
            let sources = shape.kernels().map(|kernel| emit(&*kernel, target, kernel.name()).unwrap());
            let kernels = driver.compile(&sources.each_ref(), &|_| {}).unwrap().try_into().unwrap();
            Self { sampler: Sampler::new(&mut *driver, shape, kernels).unwrap(), driver }
        };
        testing::adapters().iter().map(|adapter| open(adapter.open().unwrap())).collect()
    }

    /// Samples from `[rows, vocabulary]` logits, asserts that the results are the host's, and returns the tokens.
    #[track_caller]
    fn check(&mut self, logits: &[f32], params: &[SamplingParams]) -> Vec<Option<u32>> {
        let driver = &mut *self.driver;
        let bytes = size_of_val(logits).max(16);
        let buffer = driver.allocate(bytes, "logits").unwrap();
        driver.write(buffer, 0, bytemuck::cast_slice(logits)).unwrap();
        let recordings = self.sampler.record(driver, Binding { buffer, bytes: 0..bytes }).unwrap();
        let mut got = vec![Sample::default(); params.len()];
        let mut want = got.clone();
        self.sampler.queue(driver, &recordings, params, 0).unwrap();
        self.sampler.take(driver, &mut got).unwrap();
        driver.forget(recordings.choose);
        driver.forget(recordings.score);
        driver.free(buffer);

        tensorweld_reference::Sampler::default().sample_rows(logits, params, &mut want);
        for (row, row_params) in params.iter().enumerate() {
            let vocabulary = self.sampler.shape.vocabulary;
            let settings = SamplingParams { penalties: &[], ..*row_params };
            // Only the sum of the probabilities is rounded otherwise.
            if let Some((got, want)) = got[row].scores.as_ref().zip(want[row].scores.as_mut()) {
                assert!((got.softmax.log_sum - want.softmax.log_sum).abs() < 1e-5, "{got:?} for {want:?}");
                want.softmax.log_sum = got.softmax.log_sum;
            }
            assert_eq!(got[row], want[row], "row {row} of {vocabulary} logits, with {settings:?}");
        }
        got.iter().map(|sample| sample.token).collect()
    }
}

/// Random logits, from flat to peaked. Some rows have many ties, and some are mostly masked.
fn random_row(random: &mut Rng, vocabulary: usize) -> Vec<f32> {
    let spread = random.choice([0.1, 2.0, 6.0]).unwrap();
    let tied = random.bool();
    let masked = random.u8(..4) == 0;
    let mut logit = |id| {
        let logit = spread * (-(1.0 - random.f32()).ln() - 2.0);
        match (masked && id != vocabulary / 2 && random.u8(..8) > 0, tied) {
            (true, _) => f32::NEG_INFINITY,
            (false, true) => (2.0 * logit).round() / 2.0,
            (false, false) => logit,
        }
    };
    (0..vocabulary).map(&mut logit).collect()
}

fn random_penalties(random: &mut Rng, vocabulary: usize) -> Vec<Penalty> {
    let share = random.choice([0.0, 0.0, 0.02, 0.6]).unwrap();
    let penalty = |id| {
        (random.f32() < share).then(|| Penalty { id, factor: 0.8 + random.f32(), offset: 2.0 * random.f32() - 0.5 })
    };
    (0..vocabulary as u32).filter_map(penalty).collect()
}

fn random_params<'a>(random: &mut Rng, vocabulary: usize, penalties: &'a [Penalty]) -> SamplingParams<'a> {
    let small_k = random.usize(1..8);
    let any = random.usize(1..=vocabulary + 1);
    let fraction = random.f32();
    SamplingParams {
        penalties,
        temperature: random.choice([0.0, 0.3, 0.7, 1.0, 1.0, 2.5, 9.0]).unwrap(),
        top_k: random.choice([0, 0, 0, small_k, 40, any]).unwrap(),
        top_p: random.choice([1.0, 1.0, 0.949, fraction, fraction]).unwrap(),
        min_p: random.choice([0.0, 0.0, 0.05, 0.6]).unwrap(),
        noise: Noise::new(random.u64(..), random.usize(..1 << 18)),
        scoring: random.bool().then(|| Scoring {
            token: random.bool().then(|| random.u32(..vocabulary as u32)),
            alternatives: random.usize(..=MAX_ALTERNATIVES),
        }),
    }
}

#[test]
fn random_parameters_give_the_tokens_of_the_host() {
    for (vocabulary, rows, plane) in [(13, 300, 4), (1_027, 300, 32), (LARGE, 20, 32)] {
        let mut random = Rng::with_seed(vocabulary as u64);
        for mut device in Device::all(vocabulary, plane) {
            let logits: Vec<f32> = (0..rows).flat_map(|_| random_row(&mut random, vocabulary)).collect();
            let penalties: Vec<_> = (0..rows).map(|_| random_penalties(&mut random, vocabulary)).collect();
            let params: Vec<_> = penalties.iter().map(|list| random_params(&mut random, vocabulary, list)).collect();
            device.check(&logits, &params);
        }
    }
}

/// Random noise almost never picks the token at a distant cut, so this finds noise that does.
#[test]
fn cuts_are_exact_among_ties_in_a_large_vocabulary() {
    // The even ids tie, and the odd ones tie a little lower.
    let row: Vec<f32> = (0..LARGE).map(|id| if id % 2 == 0 { 1.0 } else { 0.5 }).collect();
    let mass = (LARGE / 2) as f32 * (1.0 + (-0.5f32).exp());
    for mut device in Device::all(LARGE, 32) {
        for (id, rank) in [(40, 21), (140_000, 70_001)] {
            let noise = (0..).map(|seed| Noise::new(seed, 0)).find(|noise| noise.of(id) > 14.5).unwrap();
            let keeping = |count: usize| {
                [
                    SamplingParams { top_k: count, noise, ..PLAIN },
                    SamplingParams { top_p: (count as f32 - 0.5) / mass, noise, ..PLAIN },
                    SamplingParams { top_k: 100_000, top_p: (count as f32 - 0.5) / 100_000.0, noise, ..PLAIN },
                ]
            };
            let tokens = device.check(&row.repeat(6), [keeping(rank), keeping(rank - 1)].as_flattened());
            assert!(tokens[..3] == [Some(id); 3] && !tokens[3..].contains(&Some(id)), "{tokens:?}");
        }
    }
}

/// The logits undo the noise to within a margin, for noise from the far tail, where a plain logarithm would fail.
#[test]
fn the_highest_noise_is_accurate() {
    let extreme = (0..).map(|seed| Noise::new(seed, 0)).filter(|noise| noise.of(1) > 11.0).take(8);
    let ordinary = (0..40).map(|seed| Noise::new(seed, 1));
    let params: Vec<SamplingParams> = extreme.chain(ordinary).map(|noise| SamplingParams { noise, ..PLAIN }).collect();
    for mut device in Device::all(2, 32) {
        for (margin, winner) in [(5e-5, 0), (-5e-5, 1)] {
            let row = |row_params: &SamplingParams| [row_params.noise.of(1) - row_params.noise.of(0) + margin, 0.0];
            let tokens = device.check(&params.iter().flat_map(row).collect::<Vec<_>>(), &params);
            assert!(tokens.iter().all(|&token| token == Some(winner)));
        }
    }
}

#[test]
fn extreme_settings_and_logits_that_are_not_numbers_act_as_on_the_host() {
    let overflow = [Penalty { id: 299, factor: 1e-30, offset: 0.0 }];
    let settings = [
        SamplingParams::GREEDY,
        PLAIN,
        SamplingParams { temperature: 1e-42, ..PLAIN },
        SamplingParams { temperature: 1e25, top_k: 3, ..PLAIN },
        SamplingParams { top_p: 0.0, ..PLAIN },
        SamplingParams { top_p: 0.5, ..PLAIN },
        SamplingParams { top_p: 0.999_999_94, ..PLAIN },
        SamplingParams { top_k: usize::MAX, min_p: 1.0, ..PLAIN },
        SamplingParams { penalties: &overflow, ..PLAIN },
    ];
    for mut device in Device::all(300, 32) {
        for (rest, last, valid) in [
            (0.0, -0.0, true),
            (f32::NEG_INFINITY, -1e30, true),
            (f32::MIN, f32::MIN, true),
            (1.0, 1e20, true),
            (1.0, f32::NAN, false),
            (1.0, -f32::NAN, false),
            (1.0, f32::INFINITY, false),
            (f32::NEG_INFINITY, f32::NEG_INFINITY, false),
        ] {
            let row = [[rest; 299].as_slice(), &[last]].concat();
            assert_eq!(device.check(&row.repeat(settings.len()), &settings)[0].is_some(), valid);
        }
    }
}
