//! The float arithmetic of the affine formats, which the kernels and their traced program share.

use super::panel::Scale;
use crate::simd::Simd;

/// The integer sum under one weight scale times that scale, added to the same for the group's `first` half if it has one.
#[inline(always)]
pub(super) fn scaled<S: Simd>(s: S, first: Option<S::Floats>, sum: S::Ints, scale: S::Floats) -> S::Floats {
    match first {
        Some(first) => s.mul_add(s.convert(sum), scale, first),
        None => s.mul(s.convert(sum), scale),
    }
}

/// The weight of one byte of a quad of codes.
#[inline(always)]
pub(super) fn weight<S: Simd>(s: S, quad: S::Ints, byte: usize, [scale, offset]: Scale<S>) -> S::Floats {
    // A dot product with a one in this byte picks out its code, whatever the instruction set.
    let code = s.convert(s.dot_wide(s.splat_word(0), quad, s.splat_word(1 << (8 * byte))));
    s.sub(s.mul(code, scale), offset)
}
