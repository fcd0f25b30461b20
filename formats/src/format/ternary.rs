//! The scalar decoders of the ternary formats whose scale `d` comes last. Each returns weight `j` of a block.

use super::fields::{half_at, striped};

/// A block has 128 digits that run across 16 bytes, then 8, then 2; `d`.
pub(super) fn ptq1_0(block: &[u8], j: usize) -> f32 {
    base_three(block, 16, j) * half_at(block, 26)
}

/// A block has 256 digits that run across 32 bytes, then 16, then 4; `d`.
pub(super) fn tq1_0(block: &[u8], j: usize) -> f32 {
    base_three(block, 32, j) * half_at(block, 52)
}

/// A block has 256 two-bit codes, `d`.
pub(super) fn tq2_0(block: &[u8], j: usize) -> f32 {
    (f32::from(striped(block, 2, 32, j)) - 1.0) * half_at(block, 64)
}

/// Returns digit `j` minus one. Digits run five times across `run` bytes, five times across half as many, and four
/// times across an eighth as many.
///
/// A byte is a base-3 fraction of 256. Multiplying by 3ⁿ, with wrap-around, drops its first n digits; one more
/// multiplication carries the next digit out of the byte.
fn base_three(block: &[u8], run: usize, j: usize) -> f32 {
    let (start, run) = match j {
        _ if j < 5 * run => (0, run),
        _ if j < 5 * (run + run / 2) => (run, run / 2),
        _ => (run + run / 2, run / 8),
    };
    let j = j - 5 * start;
    let fraction = block[start + j % run].wrapping_mul([1, 3, 9, 27, 81][j / run]);
    f32::from((u16::from(fraction) * 3) >> 8) - 1.0
}
