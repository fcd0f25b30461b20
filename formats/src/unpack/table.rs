//! The block layout of every quantised format. This is the only place, apart from the scalar decoders that check it,
//! that knows where a file keeps a block's bits.

use super::field::{BitPlane, Field};
use super::layout::{BlockLayout, Levels, ScaleCoding};
use super::unpacked::Unpacked;
use crate::{Affine, Format, Offset, codebooks};

/// Defines [`Format::block_layout`] and [`Format::unpack`] from one list of layouts.
macro_rules! block_layouts {
    ($($format:ident => $layout:expr,)*) => {
        impl Format {
            /// Where this format's fields lie in a block, and what they mean.
            ///
            /// It is `None` for the formats that need no unpack, because backends move their contents whole: floats and
            /// integers by the element, and EXL3 by the [halfword](crate::Trellis::halfword).
            pub const fn block_layout(self) -> Option<BlockLayout> {
                match self {
                    $(Self::$format => Some(const { $layout }),)*
                    Self::Affine(affine) => Some(affine_layout(affine)),
                    Self::F32 | Self::F16 | Self::BF16 | Self::I32 | Self::Trellis(_) => None,
                }
            }

            /// Unpacks the weights `128 · chunk..128 · (chunk + 1)` of a row, losslessly.
            ///
            /// # Panics
            ///
            /// If the row is too short, or if the format has no [block layout](Self::block_layout).
            pub fn unpack(self, row: &[u8], chunk: usize) -> Unpacked {
                match self {
                    $(Self::$format => {
                        fn read(row: &[u8], chunk: usize) -> Unpacked {
                            const WEIGHTS: usize = Format::$format.block_weights();
                            const BYTES: usize = Format::$format.block_bytes();
                            Unpacked::read(const { &$layout }, WEIGHTS, BYTES, row, chunk)
                        }
                        read(row, chunk)
                    })*
                    Self::Affine(affine) => Unpacked::read(&affine_layout(affine), affine.group(), self.block_bytes(), row, chunk),
                    _ => panic!("{self} has no blocks to unpack"),
                }
            }
        }
    };
}

block_layouts! {
    Q8_0 => scale_first(Field::packed(32, 2, 8), Levels::Signed),
    Q4_0 => scale_first(nibbles(32, 2), Levels::Unsigned { zero: 8 }),
    Q4_1 => with_offset(nibbles(32, 4)),
    Q5_0 => scale_first(five_bits(2), Levels::Unsigned { zero: 16 }),
    Q5_1 => with_offset(five_bits(4)),
    Q2_0 => scale_first(Field::packed(64, 2, 2), Levels::Unsigned { zero: 1 }),
    PQ2_0 => PQ2_0,
    Q2_0Legacy => PQ2_0,
    Q1_0 => scale_first(Field::packed(128, 2, 1), Levels::Binary),
    PTQ1_0 => base_three(26),
    TQ1_0 => base_three(52),
    TQ2_0 => TQ2_0,
    Q2_K => Q2_K,
    Q3_K => Q3_K,
    Q4_K => with_six_bit_scales(&[BitPlane::striped(16, 4, 32)]),
    Q5_K => with_six_bit_scales(&[BitPlane::striped(48, 4, 32), BitPlane::striped(16, 1, 32)]),
    Q6_K => Q6_K,
    MXFP4 => MXFP4,
    NVFP4 => NVFP4,
    IQ1_S => IQ1_S,
    IQ1_M => IQ1_M,
    IQ2_XXS => IQ2_XXS,
    IQ2_XS => IQ2_XS,
    IQ2_S => IQ2_S,
    IQ3_XXS => IQ3_XXS,
    IQ3_S => IQ3_S,
    IQ4_NL => scale_first(nibbles(32, 2), Levels::Table(&codebooks::IQ4)),
    IQ4_XS => IQ4_XS,
    FP8 => fp8(128),
    FP8_32 => fp8(32),
    MXFP8 => MXFP8,
}

/// A block that begins with `d`.
const fn scale_first(codes: Field, levels: Levels) -> BlockLayout {
    BlockLayout { d: Field::half(0), ..BlockLayout::of_codes(codes, levels) }
}

/// A block that begins with `d` and `m`, and has unsigned codes.
const fn with_offset(codes: Field) -> BlockLayout {
    BlockLayout { m: Field::half(2), ..scale_first(codes, Levels::Unsigned { zero: 0 }) }
}

/// Four-bit codes, in which each 16 bytes hold 16 codes in their low nibbles and the next 16 in their high ones.
const fn nibbles(count: usize, first_byte: usize) -> Field {
    Field::new(count, &[BitPlane::striped(first_byte, 4, 16)])
}

/// 32 five-bit codes, as four bytes of high bits and then the nibbles.
const fn five_bits(first_byte: usize) -> Field {
    Field::new(32, &[BitPlane::striped(first_byte + 4, 4, 16), BitPlane::packed(first_byte, 1)])
}

/// This many bytes of base-3 digits, and then `d`.
const fn base_three(bytes: usize) -> BlockLayout {
    BlockLayout { d: Field::half(bytes), ..BlockLayout::of_codes(Field::packed(bytes, 0, 8), Levels::BaseThree) }
}

/// A single-precision `d`, and then this many E4M3 floats.
const fn fp8(weights: usize) -> BlockLayout {
    let codes = Field::packed(weights, 4, 8);
    BlockLayout { d: Field::packed(1, 0, 32), floats: Format::F32, ..BlockLayout::of_codes(codes, Levels::E4M3) }
}

/// The scale, any bias or zero point, and then the codes as one stream of bits.
#[inline(always)]
const fn affine_layout(affine: Affine) -> BlockLayout {
    let float_bytes = affine.floats().block_bytes();
    let codes = Field::packed(affine.group(), affine.header_bytes(), affine.bits());
    let is_symmetric = matches!(affine.offset(), Offset::Symmetric);
    BlockLayout {
        d: Field::packed(1, 0, 8 * float_bytes),
        m: if is_symmetric { Field::ABSENT } else { Field::packed(1, float_bytes, 8 * float_bytes) },
        m_is_zero_point: matches!(affine.offset(), Offset::ZeroPoint),
        floats: affine.floats(),
        ..BlockLayout::of_codes(codes, Levels::Unsigned { zero: if is_symmetric { affine.midpoint() } else { 0 } })
    }
}

/// The super-block of Q4_K and Q5_K, with codes in these planes.
///
/// The first four scales are the low six bits of bytes 4 to 7, and the first four minima those of bytes 8 to 11. The
/// others have their top two bits at the top of the same bytes, and their low four in a nibble of bytes 12 to 15.
const fn with_six_bit_scales(codes: &[BitPlane]) -> BlockLayout {
    BlockLayout {
        scales: Field::new(8, &[BitPlane::in_fours(8 * 4, 4, 8, 64), BitPlane::in_fours(8 * 4 + 4, 2, 8, 2)]),
        mins: Field::new(8, &[BitPlane::in_fours(8 * 8, 4, 8, 36), BitPlane::in_fours(8 * 8 + 4, 2, 8, 2)]),
        ..with_offset(Field::new(256, codes))
    }
}

/// A super-block that begins with `d`, and has codes that index a codebook and scales of the form `2s + 1`.
const fn i_quant(codes: &[BitPlane], points: usize, levels: Levels) -> BlockLayout {
    BlockLayout { scale_coding: ScaleCoding::Odd, ..scale_first(Field::new(points, codes), levels) }
}

const PQ2_0: BlockLayout = scale_first(Field::packed(128, 2, 2), Levels::Unsigned { zero: 1 });

const TQ2_0: BlockLayout = BlockLayout {
    d: Field::half(64),
    ..BlockLayout::of_codes(Field::new(256, &[BitPlane::striped(0, 2, 32)]), Levels::Unsigned { zero: 1 })
};

const Q2_K: BlockLayout = BlockLayout {
    d: Field::half(80),
    m: Field::half(82),
    scales: Field::new(16, &[BitPlane::strided(0, 4, 8)]),
    mins: Field::new(16, &[BitPlane::strided(4, 4, 8)]),
    ..BlockLayout::of_codes(Field::new(256, &[BitPlane::striped(16, 2, 32)]), Levels::Unsigned { zero: 0 })
};

const Q3_K: BlockLayout = BlockLayout {
    d: Field::half(108),
    scales: Field::new(16, &[BitPlane::striped(96, 4, 8), BitPlane::striped(104, 2, 4)]),
    scale_coding: ScaleCoding::Biased(32),
    ..BlockLayout::of_codes(
        Field::new(256, &[BitPlane::striped(32, 2, 32), BitPlane::striped(0, 1, 32)]),
        Levels::Unsigned { zero: 4 },
    )
};

const Q6_K: BlockLayout = BlockLayout {
    d: Field::half(208),
    scales: Field::packed(16, 192, 8),
    scale_coding: ScaleCoding::Signed,
    ..BlockLayout::of_codes(
        Field::new(256, &[BitPlane::striped(0, 4, 64), BitPlane::striped(128, 2, 32)]),
        Levels::Unsigned { zero: 32 },
    )
};

const MXFP4: BlockLayout = BlockLayout {
    scales: Field::packed(1, 0, 8),
    scale_coding: ScaleCoding::E8M0,
    unit: 0.5,
    ..BlockLayout::of_codes(nibbles(32, 1), Levels::Table(&codebooks::FP4))
};

const NVFP4: BlockLayout = BlockLayout {
    scales: Field::packed(4, 0, 8),
    scale_coding: ScaleCoding::E4M3,
    unit: 0.5,
    ..BlockLayout::of_codes(Field::new(64, &[BitPlane::striped(4, 4, 8)]), Levels::Table(&codebooks::FP4))
};

const MXFP8: BlockLayout = BlockLayout {
    scales: Field::packed(1, 0, 8),
    scale_coding: ScaleCoding::E8M0,
    ..BlockLayout::of_codes(Field::packed(32, 1, 8), Levels::E4M3)
};

/// Each sub-block has a halfword with the high bits of its four indices, its scale, and one shift for all four points.
const IQ1_S: BlockLayout = BlockLayout {
    scales: Field::new(8, &[BitPlane::strided(8 * 34 + 12, 3, 16)]),
    ..i_quant(
        &[BitPlane::packed(2, 8), BitPlane::in_fours(8 * 34, 3, 3, 16), BitPlane::in_fours(8 * 34 + 15, 1, 0, 16)],
        32,
        Levels::ShiftedCodebook(codebooks::IQ1_S.as_flattened()),
    )
};

/// The block ends in four halfwords, each with four scales and then a nibble of `d`.
const IQ1_M: BlockLayout = BlockLayout {
    d: Field::new(
        1,
        &[
            BitPlane::strided(8 * 49 + 4, 4, 0),
            BitPlane::strided(8 * 51 + 4, 4, 0),
            BitPlane::strided(8 * 53 + 4, 4, 0),
            BitPlane::strided(8 * 55 + 4, 4, 0),
        ],
    ),
    scales: Field::new(16, &[BitPlane::in_fours(8 * 48, 3, 3, 16)]),
    ..i_quant(
        &[BitPlane::packed(0, 8), BitPlane::packed(32, 4)],
        32,
        Levels::ShiftedCodebook(codebooks::IQ1_S.as_flattened()),
    )
};

/// Each sub-block is four indices, and then a word of four times seven signs and its scale.
const IQ2_XXS: BlockLayout = BlockLayout {
    signs: Field::new(32, &[BitPlane::in_fours(8 * 6, 7, 7, 64)]),
    scales: Field::new(8, &[BitPlane::strided(8 * 6 + 28, 4, 64)]),
    unit: 0.125,
    ..i_quant(&[BitPlane::in_fours(8 * 2, 8, 8, 64)], 32, Levels::Codebook(codebooks::IQ2_XXS.as_flattened()))
};

/// Each point has a halfword, with a nine-bit index and then seven signs.
const IQ2_XS: BlockLayout = BlockLayout {
    signs: Field::new(32, &[BitPlane::strided(8 * 2 + 9, 7, 16)]),
    scales: Field::packed(16, 66, 4),
    unit: 0.125,
    ..i_quant(&[BitPlane::strided(8 * 2, 9, 16)], 32, Levels::Codebook(codebooks::IQ2_XS.as_flattened()))
};

const IQ2_S: BlockLayout = BlockLayout {
    signs: Field::packed(32, 34, 8),
    scales: Field::packed(16, 74, 4),
    unit: 0.125,
    ..i_quant(&[BitPlane::packed(2, 8), BitPlane::packed(66, 2)], 32, Levels::Codebook(codebooks::IQ2_S.as_flattened()))
};

/// After the indices, each sub-block has a word of four times seven signs and its scale.
const IQ3_XXS: BlockLayout = BlockLayout {
    signs: Field::new(32, &[BitPlane::in_fours(8 * 66, 7, 7, 32)]),
    scales: Field::new(8, &[BitPlane::strided(8 * 66 + 28, 4, 32)]),
    unit: 0.25,
    ..i_quant(&[BitPlane::packed(2, 8)], 64, Levels::Codebook(codebooks::IQ3_XXS.as_flattened()))
};

const IQ3_S: BlockLayout = BlockLayout {
    signs: Field::packed(32, 74, 8),
    scales: Field::packed(8, 106, 4),
    ..i_quant(&[BitPlane::packed(2, 8), BitPlane::packed(66, 1)], 64, Levels::Codebook(codebooks::IQ3_S.as_flattened()))
};

const IQ4_XS: BlockLayout = BlockLayout {
    scales: Field::new(8, &[BitPlane::packed(4, 4), BitPlane::packed(2, 2)]),
    scale_coding: ScaleCoding::Biased(32),
    ..scale_first(nibbles(256, 8), Levels::Table(&codebooks::IQ4))
};
