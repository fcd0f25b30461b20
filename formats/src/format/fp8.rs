//! Weight `j` of the formats whose weights are E4M3 floats.

use super::fields::u32_at;

/// A scale in single precision, and the weights.
pub(super) fn fp8(block: &[u8], j: usize) -> f32 {
    e4m3(block[4 + j]) * f32::from_bits(u32_at(block, 0))
}

/// An exponent, and the weights.
pub(super) fn mxfp8(block: &[u8], j: usize) -> f32 {
    e4m3(block[1 + j]) * e8m0(block[0])
}

/// The two codes for NaN, which no quantiser writes, count as ±480.
pub(super) fn e4m3(code: u8) -> f32 {
    let units = match (code >> 3 & 15, u32::from(code & 7)) {
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
    };
    units as f32 / if code < 0x80 { 512.0 } else { -512.0 }
}

/// A power of two with a bias of 127.
pub(crate) fn e8m0(exponent: u8) -> f32 {
    f32::from_bits(if exponent == 0 { 1 << 22 } else { u32::from(exponent) << 23 })
}
