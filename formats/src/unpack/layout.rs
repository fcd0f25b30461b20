//! The description of a quantised block: where its fields lie, and how they combine into weights.

use super::field::Field;
use crate::Format;

/// What a format's codes stand for. A code's *level* is its weight before scaling.
#[derive(Clone, Copy, Debug)]
pub enum Levels {
    /// The level is the code minus `zero`.
    Unsigned {
        /// The code of a zero weight.
        zero: u8,
    },
    /// The level is the code, as a signed byte.
    Signed,
    /// The code is one bit, which is set for +1 and clear for −1.
    Binary,
    /// The level is a base-3 digit minus one. The elements of [`BlockLayout::codes`] are not codes but bytes of digits,
    /// each a base-3 fraction of 256 whose leading digit comes first.
    ///
    /// With `run` an eighth of the block's weights, the first `run` bytes hold five digits each, the next `run / 2`
    /// hold five, and the last `run / 8` hold four. Within each of those stretches, weights take the first digit of
    /// every byte, then the second, and so on.
    BaseThree,
    /// The code is an index into this table of levels.
    Table(&'static [i8; 16]),
    /// The code is an index into a codebook. Its entry, a *point*, has the magnitudes of several adjacent weights, and
    /// [`BlockLayout::signs`] has their signs.
    Codebook(&'static [i8]),
    /// The code's low bits are an index into a codebook of signed points. Its top bit is clear to add ⅛ to all of the
    /// point's levels, and set to subtract ⅛.
    ShiftedCodebook(&'static [i8]),
    /// The code is an E4M3 float.
    E4M3,
}

/// What a stored sub-block scale stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleCoding {
    /// The stored integer minus this bias.
    Biased(u8),
    /// The stored integer, as a signed byte.
    Signed,
    /// Twice the stored integer, plus one.
    Odd,
    /// A power of two, whose exponent has a bias of 127.
    E8M0,
    /// An E4M3 float whose sign is ignored. The byte `0x7F`, which is NaN, counts as zero.
    E4M3,
}

/// The one description of a quantised format's block, from which every backend repacks it.
///
/// A weight is `d · scale · unit · level + offset`, where a missing `d` or `scale` counts as one. The offset is `−m ·
/// min` if the format has `mins`, and otherwise `m`, or zero if it has no `m` either. Each field divides the block's
/// weights evenly among its elements, in order.
#[derive(Clone, Copy, Debug)]
pub struct BlockLayout {
    /// The block's scale, as the bits of a float.
    pub d: Field,
    /// The block's offset, or the scale of its `mins` (ggml's `dmin`), as the bits of a float.
    pub m: Field,
    /// Whether `m` is instead the code of a zero weight, so that the offset is `−m · d`.
    pub m_is_zero_point: bool,
    /// The format of `d` and `m`.
    pub floats: Format,
    /// The scale of each sub-block.
    pub scales: Field,
    /// What the elements of `scales` stand for.
    pub scale_coding: ScaleCoding,
    /// The minimum of each sub-block, as an unsigned integer.
    pub mins: Field,
    /// The code of each weight or, with a codebook, of each point.
    pub codes: Field,
    /// What the elements of `codes` stand for.
    pub levels: Levels,
    /// The signs of each eight weights, the first lowest and set for minus. If an element has only seven bits, the
    /// eighth sign makes the number of minus signs even.
    pub signs: Field,
    /// A constant factor of every weight, which is a power of two.
    pub unit: f32,
}

impl BlockLayout {
    /// A block with nothing but codes, to which a format adds its other fields.
    #[inline(always)]
    pub(super) const fn of_codes(codes: Field, levels: Levels) -> Self {
        Self {
            d: Field::ABSENT,
            m: Field::ABSENT,
            m_is_zero_point: false,
            floats: Format::F16,
            scales: Field::ABSENT,
            scale_coding: ScaleCoding::Biased(0),
            mins: Field::ABSENT,
            codes,
            levels,
            signs: Field::ABSENT,
            unit: 1.0,
        }
    }
}
