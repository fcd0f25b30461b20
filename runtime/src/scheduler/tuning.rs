//! Finds the number of microbatches with which a pipeline decodes quickest, by trying each.
//!
//! Every microbatch reads the weights again. That is free on a device that would otherwise be idle, but not on one that
//! takes most of a forward pass, such as a CPU behind a GPU, nor on devices that share their memory.

use std::collections::HashMap;

use crate::speculative::size_class;

/// A measurement lasts this many rounds, in each of which every decoding request has one forward pass.
const ROUNDS: usize = 8;
/// After this many measurements, the counts that were slower are tried again.
const MEASUREMENTS_BETWEEN_TRIALS: usize = 64;

/// The speeds of decoding that have been measured, and the measurement that is under way.
#[derive(Default)]
pub(super) struct MicrobatchTuner {
    /// The speeds for each [class](size_class) of the number of decoding requests.
    classes: HashMap<usize, Speeds>,
    /// The class of the last choice, unless there was only one count to choose from.
    class: Option<usize>,
    /// The passes that are still to be left out, because they began under other conditions.
    unsettled_passes: usize,
}

#[derive(Default)]
struct Speeds {
    /// The number of microbatches that was last chosen.
    count: usize,
    /// The tokens a second with each number of microbatches that has been tried.
    tokens_per_second: HashMap<usize, f64>,
    /// The measurement of `count` so far.
    sums: Sums,
    measurements: usize,
}

#[derive(Default)]
struct Sums {
    passes: usize,
    tokens: usize,
    seconds: f64,
}

impl MicrobatchTuner {
    /// The number of microbatches for this many decoding requests: the first of `counts` that is still to be tried, or
    /// else the quickest.
    pub fn choose(&mut self, decoding: usize, counts: &[usize]) -> usize {
        if let [only] = counts {
            self.class = None;
            return *only;
        }
        let class = size_class(decoding);
        let speeds = self.classes.entry(class).or_default();
        let speed = |count: &usize| speeds.tokens_per_second.get(count).copied().unwrap_or(f64::INFINITY);
        let count = counts.iter().copied().rev().max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap_or(1);
        let is_new_count = std::mem::replace(&mut speeds.count, count) != count;
        if is_new_count {
            speeds.sums = Sums::default();
        }
        if self.class.replace(class) != Some(class) || is_new_count {
            self.unsettled_passes = counts[0] + count;
        }
        count
    }

    /// Takes in a forward pass that only decoded, and ended `seconds` after the one before it.
    pub fn record(&mut self, tokens: usize, seconds: f64) {
        let Some(speeds) = self.class.and_then(|class| self.classes.get_mut(&class)) else { return };
        if self.unsettled_passes > 0 {
            self.unsettled_passes -= 1;
            return;
        }
        speeds.sums.passes += 1;
        speeds.sums.tokens += tokens;
        speeds.sums.seconds += seconds;
        if speeds.sums.passes == ROUNDS * speeds.count {
            let Sums { tokens, seconds, .. } = std::mem::take(&mut speeds.sums);
            speeds.measurements += 1;
            if speeds.measurements.is_multiple_of(MEASUREMENTS_BETWEEN_TRIALS) {
                speeds.tokens_per_second.clear();
            }
            speeds.tokens_per_second.insert(speeds.count, tokens as f64 / seconds);
        }
    }

    /// Hears that the devices have done something else than decoding, or nothing.
    pub fn interrupt(&mut self) {
        self.class = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DECODING: usize = 12;

    /// The share of the tokens that come from `best` microbatches, if a round with each count takes `round_seconds`.
    fn share_of(best: usize, tuner: &mut MicrobatchTuner, round_seconds: impl Fn(usize) -> f64) -> f64 {
        let mut tokens = [0; 5];
        for _ in 0..20_000 {
            let count = tuner.choose(DECODING, &[4, 2, 1]);
            tuner.record(DECODING / count, round_seconds(count) / count as f64);
            tokens[count] += DECODING / count;
        }
        tokens[best] as f64 / tokens.iter().sum::<usize>() as f64
    }

    #[test]
    fn the_quickest_count_is_used_and_a_change_is_noticed() {
        let mut tuner = MicrobatchTuner::default();
        let equal_devices = |count| 1.0 + 1.0 / count as f64;
        let one_slow_device = |count| count as f64;
        let two_slow_devices = |count| if count == 2 { 1.0 } else { 1.5 };
        assert!(share_of(4, &mut tuner, equal_devices) > 0.9);
        assert!(share_of(1, &mut tuner, one_slow_device) > 0.9);
        assert!(share_of(2, &mut tuner, two_slow_devices) > 0.9);
    }
}
