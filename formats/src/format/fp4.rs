//! The scalar decoders of the formats whose weights are E2M1 floats. Each returns weight `j` of a block. The table of
//! levels has those floats doubled, so scales are halved.

use super::codebooks::FP4;
use super::fields::striped;
use super::fp8::e4m3;

/// An MXFP4 block is an exponent with a bias of 127, and 32 nibbles.
pub(super) fn mxfp4(block: &[u8], j: usize) -> f32 {
    let half_scale = match block[0] {
        subnormal @ 0..2 => 1 << (21 + subnormal),
        exponent => u32::from(exponent - 1) << 23,
    };
    f32::from_bits(half_scale) * f32::from(FP4[usize::from(striped(&block[1..], 4, 16, j))])
}

/// An NVFP4 block is an unsigned E4M3 scale for each 16 weights, and 64 nibbles. A scale that is NaN counts as zero.
pub(super) fn nvfp4(block: &[u8], j: usize) -> f32 {
    let scale = if block[j / 16] == 0x7F { 0.0 } else { e4m3(block[j / 16] & 0x7F) };
    scale / 2.0 * f32::from(FP4[usize::from(striped(&block[4..], 4, 8, j))])
}
