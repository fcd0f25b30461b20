//! The definition of log-probabilities.

use pulp::Arch;
use tensorweld_codegen::sampling::{LogSoftmax, Scores};

use super::passes::{self, BLOCK};
use super::{NEGLIGIBLE, Sampler};

impl Sampler {
    /// Scores a token and this many of the likeliest ones. It gives `None` if a logit is NaN or the highest is
    /// infinite.
    pub fn score(&mut self, logits: &[f32], token: u32, alternatives: usize) -> Option<Scores> {
        let cpu = Arch::new();
        let row_max = super::find_block_maxima(cpu, logits, &mut self.block_maxima)?;
        let blocks = || logits.chunks(BLOCK).zip(&self.block_maxima);
        let mut row_sum = 0.0;
        for (block, _) in blocks().filter(|&(_, block_max)| block_max - row_max >= NEGLIGIBLE) {
            row_sum += f64::from(passes::probability_sums(cpu, block, |logit| logit - row_max, 0.0)[0]);
        }

        let mut likeliest = Vec::<(u32, f32)>::new();
        let enters = |likeliest: &[(u32, f32)], logit| {
            likeliest.len() < alternatives || likeliest.last().is_some_and(|&(_, worst)| logit > worst)
        };
        for (first, (block, &block_max)) in (0..).step_by(BLOCK).zip(blocks()) {
            for (id, &logit) in (first..).zip(if enters(&likeliest, block_max) { block } else { &[] }) {
                if enters(&likeliest, logit) {
                    likeliest.insert(likeliest.partition_point(|&(_, other)| other >= logit), (id, logit));
                    likeliest.truncate(alternatives);
                }
            }
        }
        let softmax = LogSoftmax { row_max, log_sum: row_sum.ln() as f32 };
        Some(Scores { softmax, logit: logits[token as usize], likeliest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_are_those_of_a_log_softmax_in_double_precision_and_of_a_full_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        for (vocabulary, spread, alternatives) in [(3, 1.0, 5), (1000, 4.0, 0), (50_000, 0.1, 20), (50_000, 60.0, 300)]
        {
            let logits: Vec<f32> = (0..vocabulary).map(|_| (random.f32() * spread * 100.0).round() / 100.0).collect();
            let scores = Sampler::default().score(&logits, 2, alternatives).unwrap();
            let want = f64::from(logits[2]) - logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            assert!((f64::from(scores.softmax.of(scores.logit)) - want).abs() < 1e-5, "{vocabulary} logits");

            let mut sorted: Vec<(u32, f32)> = (0..).zip(logits).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            assert_eq!(scores.likeliest, sorted[..alternatives.min(vocabulary)]);
        }
    }
}
