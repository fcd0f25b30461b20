//! The power of two by which an output's weights are divided, so that they fit half precision whatever their size.

use half::{bf16, f16};
use tensorweld_formats::Format;
use tensorweld_formats::unpack::Unpacked;

use super::scheme::{Coding, Scheme};

/// The divided weights stay below 2 to this power. Those down to 2⁻²⁸ of the bound keep all their precision.
const MAX_EXPONENT: i32 = 14;
/// No magnitude is below 2 to this power, so that its inverse can be multiplied further.
const MIN_EXPONENT: i32 = -100;
/// The largest E4M3 float.
const MAX_E4M3: f32 = 448.0;

/// The power of two by which to divide an output whose weights are at most `bound` in absolute value.
pub(super) fn magnitude(bound: f32) -> f32 {
    let exponent = (bound.abs().to_bits() >> 23) as i32 - 126;
    2f32.powi((exponent - MAX_EXPONENT).max(MIN_EXPONENT))
}

/// The largest absolute value in a row of F32 or BF16.
pub(super) fn largest_float(format: Format, row: &[u8]) -> f32 {
    let largest_bits = if format == Format::F32 {
        row.as_chunks::<4>().0.iter().map(|&bytes| u32::from_le_bytes(bytes) & 0x7fff_ffff).max()
    } else {
        let halfwords = row.as_chunks::<2>().0.iter().map(|&bytes| u16::from_le_bytes(bytes) & 0x7fff);
        halfwords.max().map(|bits| u32::from(bits) << 16)
    };
    f32::from_bits(largest_bits.unwrap_or(0))
}

/// An upper bound on the absolute values of 128 unpacked weights, from their scales alone.
pub(super) fn weight_bound(format: Format, scheme: Scheme, fields: &Unpacked) -> f32 {
    let scaling = scheme.scaling;
    let block_float = |halves: &[u16]| match scaling.floats {
        Format::F16 => f16::from_bits(halves[0]).to_f32(),
        Format::BF16 => bf16::from_bits(halves[0]).to_f32(),
        _ => f32::from_bits(u32::from(halves[0]) | u32::from(halves[1]) << 16),
    };
    let used = &fields.floats[..scaling.halves().iter().sum()];
    let floats = used.chunks(scaling.floats.block_bytes() / 2).map(block_float);
    let floats = floats.step_by(if scheme.has_zero_point { 2 } else { 1 });
    let largest_float = floats.map(f32::abs).reduce(f32::max).unwrap_or(1.0);
    let largest_field = match scaling.coding {
        Coding::Biased(_) => (1 << scaling.bits) as f32,
        Coding::Odd => (2 << scaling.bits) as f32,
        Coding::SmallFloat => MAX_E4M3,
        Coding::Exponent => f32::from_bits(u32::from(fields.scales.into_iter().fold(0, u8::max).min(254)) << 23),
    };
    let largest_code = if format.is_fp8() { MAX_E4M3 } else { 256.0 * scheme.byte_value.abs() };
    largest_float * largest_field * largest_code
}
