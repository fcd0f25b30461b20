//! The float arithmetic of the affine formats, which the kernels and their traced program share.

use super::panel::Scale;
use crate::simd::Simd;

/// Adds to `y` the product of the weights and activations under one scale, given the sum of their codes' products, the
/// activations' scale, and the negated sum of their dequantised values.
#[inline(always)]
pub(super) fn fold<S: Simd>(
    s: S,
    y: S::Floats,
    sum: S::Ints,
    [scale, offset]: Scale<S>,
    input_scale: S::Floats,
    negated_sum: S::Floats,
) -> S::Floats {
    let y = s.mul_add(negated_sum, offset, y);
    s.mul_add(s.mul(s.convert(sum), scale), input_scale, y)
}

/// The weight of one byte of a quad of codes.
#[inline(always)]
pub(super) fn weight<S: Simd>(s: S, quad: S::Ints, byte: usize, [scale, offset]: Scale<S>) -> S::Floats {
    // A dot product with a one in this byte picks out its code, whatever the instruction set.
    let code = s.convert(s.dot_wide(s.splat_word(0), quad, s.splat_word(1 << (8 * byte))));
    s.sub(s.mul(code, scale), offset)
}
