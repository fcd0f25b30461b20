//! The scalar decoders of the I-quants, which index a [codebook](super::codebooks). Each returns weight `j` of a block.
//!
//! A block is 256 weights, except in IQ4_NL. Its sub-blocks of 16 or 32 each have a small scale `s`, which in the
//! formats below four bits stands for `2s + 1`. A set sign bit means minus.

use half::f16;

use super::codebooks::{IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4, even_signs};
use super::fields::{half_at, packed, striped, u16_at, u32_at};

/// A block has `d`, 32 low bytes of indices, and a halfword for each group: four times three high bits, `s`, the
/// shift's sign.
pub(super) fn iq1_s(block: &[u8], j: usize) -> f32 {
    let group = u16_at(block, 34 + j / 32 * 2);
    let point = index(block[2 + j / 8], (group >> (j / 8 % 4 * 3)) as u8 & 7);
    half_at(block, 0) * odd_scale((group >> 12) as u8 & 7) * shifted(IQ1_S[point][j % 8], group >> 15 == 1)
}

/// A block has 32 low bytes of indices; a nibble for each, of three high bits and the shift's sign; and four halfwords,
/// each with four three-bit `s` and then a nibble of `d`.
pub(super) fn iq1_m(block: &[u8], j: usize) -> f32 {
    let halfword = |at: usize| u16_at(block, 48 + 2 * at);
    let d = f16::from_bits((0..4).fold(0, |bits, at| bits | halfword(at) >> 12 << (4 * at))).to_f32_const();
    let scale = (halfword(j / 64) >> (j / 16 % 4 * 3)) as u8 & 7;
    let high = packed(&block[32..], 4, j / 8);
    d * odd_scale(scale) * shifted(IQ1_S[index(block[j / 8], high & 7)][j % 8], high >= 8)
}

/// A block has `d`, and for each group four indices and a word of four times seven signs and `s`.
pub(super) fn iq2_xxs(block: &[u8], j: usize) -> f32 {
    let group = &block[2 + j / 32 * 8..];
    let (scale, signs) = scale_and_signs(u32_at(group, 4), j);
    half_at(block, 0) * scale / 8.0 * signed(IQ2_XXS[usize::from(group[j / 8 % 4])][j % 8], signs, j)
}

/// A block has `d`, 32 halfwords of a nine-bit index and seven signs, 16 nibbles `s`.
pub(super) fn iq2_xs(block: &[u8], j: usize) -> f32 {
    let entry = u16_at(block, 2 + j / 8 * 2);
    let level = signed(IQ2_XS[usize::from(entry & 511)][j % 8], even_signs((entry >> 9) as u8), j);
    half_at(block, 0) * odd_scale(packed(&block[66..], 4, j / 16)) / 8.0 * level
}

/// A block has `d`, 32 low bytes of indices, 256 signs, two high bits for each index, 16 nibbles `s`.
pub(super) fn iq2_s(block: &[u8], j: usize) -> f32 {
    let point = index(block[2 + j / 8], packed(&block[66..], 2, j / 8));
    half_at(block, 0) * odd_scale(packed(&block[74..], 4, j / 16)) / 8.0
        * signed(IQ2_S[point][j % 8], block[34 + j / 8], j)
}

/// A block has `d`, 64 indices, and for each group a word of four times seven signs and `s`.
pub(super) fn iq3_xxs(block: &[u8], j: usize) -> f32 {
    let (scale, signs) = scale_and_signs(u32_at(block, 66 + j / 32 * 4), j);
    half_at(block, 0) * scale / 4.0 * signed(IQ3_XXS[usize::from(block[2 + j / 4])][j % 4], signs, j)
}

/// A block has `d`, 64 low bytes of indices, their high bits, 256 signs, 8 nibbles `s`.
pub(super) fn iq3_s(block: &[u8], j: usize) -> f32 {
    let point = index(block[2 + j / 4], packed(&block[66..], 1, j / 4));
    half_at(block, 0) * odd_scale(packed(&block[106..], 4, j / 32)) * signed(IQ3_S[point][j % 4], block[74 + j / 8], j)
}

/// A block has `d`, 32 nibbles.
pub(super) fn iq4_nl(block: &[u8], j: usize) -> f32 {
    half_at(block, 0) * f32::from(IQ4[usize::from(striped(&block[2..], 4, 16, j))])
}

/// A block has `d`, the two high bits of eight scales, their low nibbles, 256 nibbles.
pub(super) fn iq4_xs(block: &[u8], j: usize) -> f32 {
    let scale = packed(&block[2..], 2, j / 32) << 4 | packed(&block[4..], 4, j / 32);
    half_at(block, 0) * (f32::from(scale) - 32.0) * f32::from(IQ4[usize::from(striped(&block[8..], 4, 16, j))])
}

fn index(low: u8, high: u8) -> usize {
    usize::from(u16::from_le_bytes([low, high]))
}

fn odd_scale(scale: u8) -> f32 {
    f32::from(2 * scale + 1)
}

fn scale_and_signs(word: u32, j: usize) -> (f32, u8) {
    (odd_scale((word >> 28) as u8), even_signs((word >> (j / 8 % 4 * 7)) as u8))
}

fn signed(magnitude: i8, signs: u8, j: usize) -> f32 {
    f32::from(if (signs >> (j % 8)) & 1 == 1 { -magnitude } else { magnitude })
}

fn shifted(level: i8, down: bool) -> f32 {
    f32::from(level) + if down { -0.125 } else { 0.125 }
}
