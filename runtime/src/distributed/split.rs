//! Cuts a model's layers into a consecutive range for each device. The head counts as one more layer, after the last.

use std::ops::Range;

use crate::{Error, Result};

/// How full weights may make a GPU when the CPU can take the rest. The remainder is for activations and the KV cache.
const MAX_FILL: f64 = 0.85;

/// A device's memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DeviceMemory {
    pub bytes: f64,
    /// Whether it can take more than that, by leaving experts in the file.
    pub can_overflow: bool,
}

/// Splits layers of these sizes so as to leave the fullest device as empty as can be. There are no more devices than
/// layers, and each gets at least one.
pub(crate) fn split_by_memory(layers: &[f64], devices: &[DeviceMemory]) -> Vec<Range<usize>> {
    let max_gpu_fill = if devices.iter().any(|device| device.can_overflow) { MAX_FILL } else { f64::INFINITY };
    // Fills each device in turn to this share of its memory, and leaves a layer for each later one.
    let deal = |fill: f64| {
        let mut ranges = Vec::new();
        let mut next = 0;
        for (index, device) in devices.iter().enumerate() {
            let later_devices = devices.len() - 1 - index;
            let own_fill = if device.can_overflow { fill } else { fill.min(max_gpu_fill) };
            let start = next;
            let mut free = device.bytes * own_fill - layers[start];
            next += 1;
            while next + later_devices < layers.len() && layers[next] <= free {
                free -= layers[next];
                next += 1;
            }
            ranges.push(start..next);
        }
        ranges
    };

    // Bisection finds the lowest fill at which every layer has a place.
    let smallest_device = devices.iter().map(|device| device.bytes).fold(f64::MAX, f64::min);
    let mut too_low = 0.0;
    let mut enough = 2.0 * layers.iter().sum::<f64>() / smallest_device;
    for _ in 0..100 {
        let fill = f64::midpoint(too_low, enough);
        if deal(fill)[devices.len() - 1].end == layers.len() {
            enough = fill;
        } else {
            too_low = fill;
        }
    }
    let mut ranges = deal(enough);
    ranges[devices.len() - 1].end = layers.len();
    ranges
}

/// Splits the layers in proportion to `shares`, as `--split` gives them, and puts the head on the last device.
pub(crate) fn split_by_shares(layers: usize, shares: &[f64], devices: usize) -> Result<Vec<Range<usize>>> {
    let refuse = |what: String| Err(Error::InvalidOption(format!("--split {what}")));
    let total: f64 = shares.iter().sum();
    if shares.len() != devices {
        return refuse(format!("has {} shares, but --device names {devices}; give one for each", shares.len()));
    } else if !(total.is_finite() && total > 0.0) || shares.iter().any(|&share| share < 0.0) {
        return refuse("needs finite numbers that are not negative, and not all zero".to_owned());
    }
    let cut = |before: usize| (shares[..before].iter().sum::<f64>() / total * layers as f64).round() as usize;
    let ranges: Vec<_> =
        (0..devices).map(|index| cut(index)..if index + 1 == devices { layers + 1 } else { cut(index + 1) }).collect();
    match ranges.iter().position(Range::is_empty) {
        Some(index) => {
            refuse(format!("gives device {} of {devices} none of the {layers} layers; leave it out", index + 1))
        }
        None => Ok(ranges),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(sizes: &[f64]) -> Vec<DeviceMemory> {
        sizes.iter().map(|&bytes| DeviceMemory { bytes, can_overflow: false }).collect()
    }

    #[test]
    fn layers_go_in_proportion_to_memory_and_every_device_gets_one() {
        assert_eq!(split_by_memory(&[1.0; 12], &gpus(&[10.0, 20.0, 10.0])), [0..3, 3..9, 9..12]);
        assert_eq!(split_by_memory(&[5.0, 1.0, 1.0, 1.0, 1.0, 1.0], &gpus(&[8.0, 8.0])), [0..1, 1..6]);
        assert_eq!(split_by_memory(&[1.0; 3], &gpus(&[1e9, 1.0, 1.0])), [0..1, 1..2, 2..3]);
    }

    #[test]
    fn the_cpu_takes_what_would_overfill_a_gpu() {
        let gpu = gpus(&[10.0])[0];
        let cpu = DeviceMemory { bytes: 10.0, can_overflow: true };
        assert_eq!(split_by_memory(&[1.0; 100], &[gpu, cpu]), [0..8, 8..100]);
        assert_eq!(split_by_memory(&[1.0; 100], &[cpu, gpu]), [0..92, 92..100]);
    }

    #[test]
    fn shares_are_counts_or_proportions() {
        assert_eq!(split_by_shares(78, &[30.0, 30.0, 18.0], 3).unwrap(), [0..30, 30..60, 60..79]);
        assert_eq!(split_by_shares(8, &[0.75, 0.25], 2).unwrap(), [0..6, 6..9]);
        assert_eq!(split_by_shares(8, &[1.0, 0.0], 2).unwrap(), [0..8, 8..9]);
        for (shares, cause) in [
            (&[1.0][..], "one for each"),
            (&[0.0, 1.0], "device 1 of 2 none"),
            (&[0.0, 0.0], "not all zero"),
            (&[2.0, -1.0], "not negative"),
            (&[1.0, f64::NAN], "finite"),
        ] {
            assert!(split_by_shares(8, shares, 2).unwrap_err().to_string().contains(cause), "{shares:?}");
        }
    }
}
