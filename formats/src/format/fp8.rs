//! The scalar decoders of the formats whose weights are E4M3 floats. Each returns weight `j` of a block.

use super::fields::u32_at;

/// An FP8 block is a scale in single precision, and then the weights.
pub(super) fn fp8(block: &[u8], j: usize) -> f32 {
    e4m3(block[4 + j]) * f32::from_bits(u32_at(block, 0))
}

/// An MXFP8 block is an E8M0 scale, and then the weights.
pub(super) fn mxfp8(block: &[u8], j: usize) -> f32 {
    e4m3(block[1 + j]) * e8m0(block[0])
}

/// The value of an E4M3 float. The two codes for NaN, which no quantiser writes, count as ±480.
pub(super) fn e4m3(code: u8) -> f32 {
    let units = match (code >> 3 & 15, u32::from(code & 7)) {
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
    };
    units as f32 / if code < 0x80 { 512.0 } else { -512.0 }
}

/// The value of an E8M0 scale, which is a power of two whose exponent has a bias of 127.
pub(crate) fn e8m0(exponent: u8) -> f32 {
    f32::from_bits(if exponent == 0 { 1 << 22 } else { u32::from(exponent) << 23 })
}
