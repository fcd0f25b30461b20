//! The passes over a whole vocabulary, as loops that the compiler vectorises. They give the same bits on every CPU.

use std::array::from_fn;
use std::f32::consts::{LN_2, LOG2_E};

use pulp::Arch;
use tensorweld_codegen::sampling::Noise;

/// The number of logits in a block. Most blocks are passed over by their maximum alone.
pub(super) const BLOCK: usize = 256;
const LANES: usize = 32;

/// Runs a loop with the best vector instructions that the CPU has.
///
/// The bound makes `pass` a closure that is called directly. Any other is called through a shim, which the compiler may
/// leave outside the function that has the vector instructions.
#[inline(always)]
fn vectorised<R>(cpu: Arch, pass: impl FnOnce() -> R) -> R {
    cpu.dispatch(pass)
}

/// The highest logit of a block, or `None` if one is NaN.
pub(super) fn block_max(cpu: Arch, logits: &[f32]) -> Option<f32> {
    vectorised(
        cpu,
        #[inline(always)]
        || {
            // Integers in the order of the floats, since only their maximum is vectorised. It is its own inverse.
            let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
            let mut row_max = i32::MIN;
            let mut largest = 0;
            for bits in logits.iter().map(|logit| logit.to_bits().cast_signed()) {
                row_max = row_max.max(ordered(bits));
                largest = largest.max(bits & i32::MAX);
            }
            let float = |bits: i32| f32::from_bits(bits.cast_unsigned());
            (!float(largest).is_nan()).then(|| float(ordered(row_max)))
        },
    )
}

/// An upper bound on the noise of the block of tokens that begins at `first`.
pub(super) fn max_noise(cpu: Arch, noise: Noise, first: u32) -> f32 {
    vectorised(
        cpu,
        #[inline(always)]
        || noise.bound(first..first + BLOCK as u32),
    )
}

/// The sum of `exp(score(logit))` over a block, and the part of it from scores above `threshold`. No score may be
/// positive.
pub(super) fn probability_sums(cpu: Arch, logits: &[f32], score: impl Fn(f32) -> f32, threshold: f32) -> [f32; 2] {
    vectorised(
        cpu,
        #[inline(always)]
        || {
            let mut all = [0.0; LANES];
            let mut above = [0.0; LANES];
            let (runs, rest) = logits.as_chunks::<LANES>();
            let mut padded = [f32::NEG_INFINITY; LANES];
            padded[..rest.len()].copy_from_slice(rest);
            for run in runs.iter().chain((!rest.is_empty()).then_some(&padded)) {
                for lane in 0..LANES {
                    let score = score(run[lane]);
                    let mass = exp(score);
                    all[lane] += mass;
                    above[lane] += if score > threshold { mass } else { 0.0 };
                }
            }
            [sum_lanes(all), sum_lanes(above)]
        },
    )
}

/// Adds up the lanes as a balanced tree.
#[inline(always)]
fn sum_lanes(sums: [f32; LANES]) -> f32 {
    let sums: [f32; 16] = from_fn(|lane| sums[lane] + sums[lane + 16]);
    let sums: [f32; 8] = from_fn(|lane| sums[lane] + sums[lane + 8]);
    let sums: [f32; 4] = from_fn(|lane| sums[lane] + sums[lane + 4]);
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}

/// `eˣ` for `x` up to zero. Below −60, where nothing counts beside the likeliest token's 1, it gives that of −60.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves the exponent field of that power of two in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = if x > -60.0 { x } else { -60.0 };
    let biased = x * LOG2_E + ROUNDER;
    let r = x - (biased - ROUNDER) * LN_2;
    let taylor =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    taylor * f32::from_bits(biased.to_bits() << 23)
}
