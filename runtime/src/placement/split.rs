//! Cuts a model's stages, which are its layers and then its head, into a run for each device.

use std::ops::Range;

use crate::{Error, Result};

/// How full weights may make a GPU when the CPU can take the rest. The remainder is for activations and the cache.
const MAX_FILL: f64 = 0.85;

/// A device's memory.
#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    pub bytes: f64,
    /// Whether it can take more than that, by leaving experts in the file.
    pub stretches: bool,
}

/// The runs that leave the fullest device as empty as can be. There are no more devices than stages, and each gets one.
pub(super) fn by_memory(stages: &[f64], rooms: &[Room]) -> Vec<Range<usize>> {
    let most = if rooms.iter().any(|room| room.stretches) { MAX_FILL } else { f64::INFINITY };
    let deal = |fill: f64| {
        let mut next = 0;
        let runs = rooms.iter().zip((0..rooms.len()).rev()).map(|(room, later)| {
            let start = next;
            let mut left = room.bytes * if room.stretches { fill } else { fill.min(most) } - stages[start];
            next += 1;
            while next + later < stages.len() && stages[next] <= left {
                (left, next) = (left - stages[next], next + 1);
            }
            start..next
        });
        runs.collect::<Vec<_>>()
    };
    let (mut low, mut high) =
        (0.0, 2.0 * stages.iter().sum::<f64>() / rooms.iter().fold(f64::MAX, |a, b| a.min(b.bytes)));
    for _ in 0..100 {
        let fill = f64::midpoint(low, high);
        *if deal(fill)[rooms.len() - 1].end == stages.len() { &mut high } else { &mut low } = fill;
    }
    let mut runs = deal(high);
    runs[rooms.len() - 1].end = stages.len();
    runs
}

/// The layers in proportion to `shares`, and the head on the last device.
pub(super) fn as_told(layers: usize, shares: &[f64], devices: usize) -> Result<Vec<Range<usize>>> {
    let refuse = |what: String| Err(Error::InvalidOption(format!("--split {what}")));
    let total: f64 = shares.iter().sum();
    if shares.len() != devices {
        return refuse(format!("has {} shares, but --device names {devices}; give one for each", shares.len()));
    } else if !(total.is_finite() && total > 0.0) || shares.iter().any(|&share| share < 0.0) {
        return refuse("needs finite numbers that are not negative, and not all zero".to_owned());
    }
    let cut = |before: usize| (shares[..before].iter().sum::<f64>() / total * layers as f64).round() as usize;
    let runs: Vec<_> =
        (0..devices).map(|at| cut(at)..if at + 1 == devices { layers + 1 } else { cut(at + 1) }).collect();
    match runs.iter().position(Range::is_empty) {
        Some(at) => refuse(format!("gives device {} of {devices} none of the {layers} layers; leave it out", at + 1)),
        None => Ok(runs),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(sizes: &[f64]) -> Vec<Room> {
        sizes.iter().map(|&bytes| Room { bytes, stretches: false }).collect()
    }

    #[test]
    fn stages_go_in_proportion_to_memory_and_every_device_gets_one() {
        assert_eq!(by_memory(&[1.0; 12], &gpus(&[10.0, 20.0, 10.0])), [0..3, 3..9, 9..12]);
        assert_eq!(by_memory(&[5.0, 1.0, 1.0, 1.0, 1.0, 1.0], &gpus(&[8.0, 8.0])), [0..1, 1..6]);
        assert_eq!(by_memory(&[1.0; 3], &gpus(&[1e9, 1.0, 1.0])), [0..1, 1..2, 2..3]);
    }

    #[test]
    fn the_cpu_takes_what_would_overfill_a_gpu() {
        let (gpu, cpu) = (gpus(&[10.0])[0], Room { bytes: 10.0, stretches: true });
        assert_eq!(by_memory(&[1.0; 100], &[gpu, cpu]), [0..8, 8..100]);
        assert_eq!(by_memory(&[1.0; 100], &[cpu, gpu]), [0..92, 92..100]);
    }

    #[test]
    fn shares_are_counts_or_proportions() {
        assert_eq!(as_told(78, &[30.0, 30.0, 18.0], 3).unwrap(), [0..30, 30..60, 60..79]);
        assert_eq!(as_told(8, &[0.75, 0.25], 2).unwrap(), [0..6, 6..9]);
        assert_eq!(as_told(8, &[1.0, 0.0], 2).unwrap(), [0..8, 8..9]);
        for (shares, cause) in [
            (&[1.0][..], "one for each"),
            (&[0.0, 1.0], "device 1 of 2 none"),
            (&[0.0, 0.0], "not all zero"),
            (&[2.0, -1.0], "not negative"),
            (&[1.0, f64::NAN], "finite"),
        ] {
            assert!(as_told(8, shares, 2).unwrap_err().to_string().contains(cause), "{shares:?}");
        }
    }
}
