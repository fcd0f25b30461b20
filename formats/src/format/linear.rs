//! The scalar decoders of the formats that have evenly spaced levels and one scale `d` for each block. Each returns
//! weight `j` of a block.

use super::fields::{half_at, packed, striped};

/// A block has `d`, 32 signed bytes.
pub(super) fn q8_0(block: &[u8], j: usize) -> f32 {
    f32::from(block[2 + j] as i8) * half_at(block, 0)
}

/// A block has `d`, 32 nibbles.
pub(super) fn q4_0(block: &[u8], j: usize) -> f32 {
    (f32::from(striped(&block[2..], 4, 16, j)) - 8.0) * half_at(block, 0)
}

/// A block has `d`, an offset, 32 nibbles.
pub(super) fn q4_1(block: &[u8], j: usize) -> f32 {
    f32::from(striped(&block[4..], 4, 16, j)) * half_at(block, 0) + half_at(block, 2)
}

/// A block has `d`, 32 high bits, 32 nibbles.
pub(super) fn q5_0(block: &[u8], j: usize) -> f32 {
    (five_bits(&block[2..], j) - 16.0) * half_at(block, 0)
}

/// A block has `d`, an offset, 32 high bits, 32 nibbles.
pub(super) fn q5_1(block: &[u8], j: usize) -> f32 {
    five_bits(&block[4..], j) * half_at(block, 0) + half_at(block, 2)
}

fn five_bits(codes: &[u8], j: usize) -> f32 {
    f32::from(packed(codes, 1, j) << 4 | striped(&codes[4..], 4, 16, j))
}

/// A block has `d`, then two bits for each weight.
pub(super) fn q2_0(block: &[u8], j: usize) -> f32 {
    (f32::from(packed(&block[2..], 2, j)) - 1.0) * half_at(block, 0)
}

/// A block has `d`, 128 bits.
pub(super) fn q1_0(block: &[u8], j: usize) -> f32 {
    (2.0 * f32::from(packed(&block[2..], 1, j)) - 1.0) * half_at(block, 0)
}
