//! The scalar decoders of the K-quants. Each returns weight `j` of a block.
//!
//! A block is 256 weights, in sub-blocks of 16 or 32 that each have a small integer scale, in units of `d`. Where
//! sub-blocks also have a minimum, it is in units of `m` and is subtracted.

use super::fields::{half_at, striped};

/// A block has 16 bytes with a scale in the low nibble and a minimum in the high one, 256 two-bit codes, `d`, `m`.
pub(super) fn q2_k(block: &[u8], j: usize) -> f32 {
    let scale = block[j / 16] & 15;
    let minimum = block[j / 16] >> 4;
    let code = striped(&block[16..], 2, 32, j);
    half_at(block, 80) * f32::from(scale) * f32::from(code) - half_at(block, 82) * f32::from(minimum)
}

/// A block has 256 high bits, 256 two-bit codes, the low nibbles of 16 scales, their two high bits, `d`.
pub(super) fn q3_k(block: &[u8], j: usize) -> f32 {
    let scale = striped(&block[104..], 2, 4, j / 16) << 4 | striped(&block[96..], 4, 8, j / 16);
    let code = striped(block, 1, 32, j) << 2 | striped(&block[32..], 2, 32, j);
    half_at(block, 108) * (f32::from(scale) - 32.0) * (f32::from(code) - 4.0)
}

/// A block has `d`, `m`, 12 bytes of scales and minima, 256 nibbles.
pub(super) fn q4_k(block: &[u8], j: usize) -> f32 {
    with_minimum(block, j / 32, striped(&block[16..], 4, 32, j))
}

/// A block has `d`, `m`, 12 bytes of scales and minima, 256 high bits, 256 nibbles.
pub(super) fn q5_k(block: &[u8], j: usize) -> f32 {
    with_minimum(block, j / 32, striped(&block[16..], 1, 32, j) << 4 | striped(&block[48..], 4, 32, j))
}

/// A block has 256 nibbles, 256 pairs of high bits, 16 signed scales, `d`.
pub(super) fn q6_k(block: &[u8], j: usize) -> f32 {
    let code = striped(&block[128..], 2, 32, j) << 4 | striped(block, 4, 64, j);
    half_at(block, 208) * f32::from(block[192 + j / 16] as i8) * (f32::from(code) - 32.0)
}

/// Scales and minima have six bits. Those of the first four groups are the low bits of bytes 4 to 7 and 8 to 11. The
/// others have the top bits of those bytes above a nibble of bytes 12 to 15.
fn with_minimum(block: &[u8], group: usize, code: u8) -> f32 {
    let [scale, minimum, nibbles] = [4, 8, 12].map(|at| block[at + group % 4]);
    let (scale, minimum) = match group {
        0..4 => (scale & 63, minimum & 63),
        _ => (scale >> 6 << 4 | nibbles & 15, minimum >> 6 << 4 | nibbles >> 4),
    };
    half_at(block, 0) * f32::from(scale) * f32::from(code) - half_at(block, 2) * f32::from(minimum)
}
