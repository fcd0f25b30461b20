//! The passes over a whole vocabulary, as loops that the compiler vectorises. They give the same bits on every CPU.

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
            // Declared outside, these might overlap what `score` reads, and the loop would stay scalar.
            let mut padded = [f32::NEG_INFINITY; BLOCK];
            let mut above = [0.0; BLOCK];
            let mut sums = [[0.0; LANES]; 2];
            padded[..logits.len()].copy_from_slice(logits);
            for (value, above) in padded.iter_mut().zip(&mut above) {
                let score = score(*value);
                *value = exp(score);
                *above = if score > threshold { *value } else { 0.0 };
            }
            for (sums, probability_sums) in sums.iter_mut().zip([&padded, &above]) {
                for run in probability_sums.as_chunks::<LANES>().0 {
                    sums.iter_mut().zip(run).for_each(|(sum, mass)| *sum += mass);
                }
                for half in [16, 8, 4, 2, 1] {
                    (0..half).for_each(|lane| sums[lane] += sums[lane + half]);
                }
            }
            sums.map(|sums| sums[0])
        },
    )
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
