//! The hooks that turn a K block in shared memory into a lane's A fragments, for every weight format.
//!
//! `load` reads the lane's packed words and decodes its scales; `unpack` only computes. With halves, K step `s` is K
//! quad `s`, and its registers are both members' inputs 0 and 2, and then their inputs 1 and 3. Those are the even and
//! the odd bytes of a quad, so one mask gives two of them.

use cubecl::prelude::*;
use tensorweld_formats::Format;

use super::arithmetic::Arithmetic;
use super::plan::MatmulPlan;
use crate::definition::{Definition, Quad};
use crate::intrinsics::halves::{add_halves, fma_halves, mask_and_flip, mul_halves, nearest_halves};
use crate::kernels::matmul::matrix::{Matrix, MatrixExpand, WeightCoord};
use crate::kernels::matmul::trellis;
use crate::weights::layout::{K_BLOCK, Layout, QUARTER, QUARTER_QUADS};
use crate::weights::scheme::Packing;

/// Multiplies a halfword to put it in both halves of a word.
const BOTH: u32 = 0x0001_0001;

/// Defines `{name}_load` and `{name}_unpack`, and returns how many words pass from one to the other.
pub(super) fn define_hooks(definition: &mut Definition, name: &str, matmul: MatmulPlan, matrix: MatrixExpand) -> usize {
    let mut count = 0;
    let parameters = "const unsigned char* k_blocks, int which, unsigned magnitudes, unsigned* words";
    definition.hook(format!("{name}_load"), parameters, |hook| {
        let staged =
            MatrixExpand { quads: hook.pointer("k_blocks"), words: hook.pointer("k_blocks"), ..matrix.clone() };
        let k_block = hook.index("which");
        let magnitudes = hook.index("magnitudes");
        let loaded = load::expand(hook.scope(), staged, k_block, magnitudes, matmul.arithmetic);
        count = loaded.len();
        let words = hook.pointer("words");
        write_all::expand(hook.scope(), loaded, words);
    });
    definition.hook(format!("{name}_unpack"), "const unsigned* words, unsigned* operands", |hook| {
        let words = hook.pointer("words");
        let operands = hook.pointer("operands");
        let unpacked = unpack::expand(hook.scope(), matrix, words, count, matmul.arithmetic);
        write_all::expand(hook.scope(), unpacked, operands);
    });
    count
}

/// How many of the loaded words are scales and offsets. They come first.
fn scale_words(layout: Layout, arithmetic: Arithmetic) -> usize {
    match (arithmetic, layout.scheme().packing) {
        (Arithmetic::Halves, Packing::Floats(_) | Packing::Runs(_)) => 0,
        (Arithmetic::Halves, _) => 4 * layout.scheme().scaling.parts(),
        _ => 4 * K_BLOCK / arithmetic.group(),
    }
}

/// For codes in a single bit plane, which become halves where they lie: their width in bits, and whether they are
/// signed.
fn plain_fields(layout: Layout) -> Option<(usize, bool)> {
    match layout.scheme().packing {
        Packing::Fields { high, low: 0, signed } if !layout.format.is_fp8() => Some((high, signed || high == 8)),
        _ => None,
    }
}

/// What one unit of the halves from [`levels`] is worth, in units of an unpacked byte.
fn level_value(layout: Layout) -> f32 {
    match plain_fields(layout) {
        Some((bits, true)) => (1 << (8 - bits)) as f32,
        _ if layout.format.is_fp8() => 256.0,
        _ => 1.0,
    }
}

#[cube]
fn write_all(values: Sequence<u32>, output: &mut Array<u32>) {
    #[unroll]
    for index in 0..values.len() {
        output[index] = values[index];
    }
}

/// Loads a lane's share of a staged K block: its scales and offsets, and then its packed codes.
#[cube]
fn load(matrix: &Matrix, k_block: usize, magnitudes: usize, #[comptime] arithmetic: Arithmetic) -> Sequence<u32> {
    let layout = comptime![matrix.layout];
    let coord = WeightCoord { tile: 0usize, pair: UNIT_POS_X as usize % 32 / 4, k_block };
    let quarter = UNIT_POS_X as usize % 4;
    let mut words = Sequence::<u32>::new();
    if comptime![arithmetic != Arithmetic::Halves] {
        push_float_scales(matrix, coord, &mut words, comptime![arithmetic.group()]);
    } else if comptime![scale_words(layout, arithmetic) > 0] {
        push_half_scales(matrix, coord, quarter, magnitudes as u32, &mut words);
    }
    let codes = if comptime![layout.format == Format::F32] {
        rounded_floats(matrix, coord, quarter, magnitudes as u32)
    } else if comptime![matches!(layout.format, Format::Trellis(_))] {
        trellis::load_runs(matrix, coord, quarter, comptime![layout.unit_words()])
    } else {
        matrix.load(coord, quarter)
    };
    #[unroll]
    for index in 0..codes.len() {
        words.push(codes[index]);
    }
    words
}

/// Pushes the scale and the offset of each member, as floats, for each group of the K block.
#[cube]
fn push_float_scales(matrix: &Matrix, coord: WeightCoord, words: &mut Sequence<u32>, #[comptime] group: usize) {
    #[unroll]
    for group_index in 0..comptime![K_BLOCK / group] {
        let first = comptime![group_index * group / QUARTER];
        let scales = matrix.load_group_scales(coord, first);
        #[unroll]
        for member in 0..2usize {
            let scale_offset = matrix.scale_offset(&scales, first, 0usize, member);
            words.push(u32::reinterpret(scale_offset.scale));
            words.push(u32::reinterpret(scale_offset.offset));
        }
    }
}

/// Pushes the scale and the offset of each member, for each part of the lane's quarter. They are divided by the
/// member's magnitude, and each fills both halves of a word.
#[cube]
fn push_half_scales(matrix: &Matrix, coord: WeightCoord, quarter: usize, magnitudes: u32, words: &mut Sequence<u32>) {
    let layout = comptime![matrix.layout];
    let scales = matrix.load_group_scales(coord, quarter);
    #[unroll]
    for part in 0..comptime![layout.scheme().scaling.parts()] {
        #[unroll]
        for member in 0..2usize {
            let scale_offset = matrix.scale_offset(&scales, quarter, part, member);
            let inverse = inverse_magnitude(magnitudes, member);
            let scale = scale_offset.scale * (inverse * comptime![level_value(layout)]);
            let offset = scale_offset.offset * inverse;
            words.push(nearest_halves(scale, scale));
            words.push(nearest_halves(offset, offset));
        }
    }
}

/// The reciprocal of one member's magnitude, which is a power of two.
#[cube]
fn inverse_magnitude(magnitudes: u32, #[comptime] member: usize) -> f32 {
    f32::reinterpret(0x7f00_0000u32 - (magnitudes >> comptime![16 * member as u32] << 16))
}

/// Rounds F32 weights to halves, which are then the A fragments themselves.
#[cube]
fn rounded_floats(matrix: &Matrix, coord: WeightCoord, quarter: usize, magnitudes: u32) -> Sequence<u32> {
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for k_quad in 0..QUARTER_QUADS {
        let (first, second) = matrix.floats(coord, quarter, k_quad);
        let first = first * Quad::new(inverse_magnitude(magnitudes, 0usize));
        let second = second * Quad::new(inverse_magnitude(magnitudes, 1usize));
        #[unroll]
        for odd in 0..2usize {
            operands.push(nearest_halves(first[odd], first[comptime![odd + 2]]));
            operands.push(nearest_halves(second[odd], second[comptime![odd + 2]]));
        }
    }
    operands
}

/// Turns the `count` words that [`load`] gave into A fragments.
#[cube]
fn unpack(
    matrix: &Matrix,
    words: &Array<u32>,
    #[comptime] count: usize,
    #[comptime] arithmetic: Arithmetic,
) -> Sequence<u32> {
    let layout = comptime![matrix.layout];
    let trellis = comptime![if let Format::Trellis(trellis) = layout.format { Some(trellis) } else { None }];
    let mut packed = Sequence::<u32>::new();
    #[unroll]
    for index in comptime![scale_words(layout, arithmetic)]..count {
        packed.push(words[index]);
    }
    if comptime![arithmetic != Arithmetic::Halves] {
        matrix.unpack(&packed)
    } else if comptime![layout.format.is_float()] {
        packed
    } else if comptime![trellis.is_some()] {
        trellis::as_halves(&packed, comptime![trellis.unwrap()])
    } else {
        scaled_halves(&levels(matrix, &packed), words, layout)
    }
}

/// Dequantises in half precision: each weight is its level times the scale, plus any offset, rounded once.
#[cube]
fn scaled_halves(levels: &Sequence<u32>, scales: &Array<u32>, #[comptime] layout: Layout) -> Sequence<u32> {
    let scaling = comptime![layout.scheme().scaling];
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![4 * QUARTER_QUADS] {
        let k_quad = comptime![index / 4];
        let odd = comptime![index / 2 % 2];
        let member = comptime![index % 2];
        let level = levels[comptime![2 * (2 * k_quad + member) + odd]];
        let scale_at = comptime![4 * (k_quad * scaling.parts() / QUARTER_QUADS) + 2 * member];
        operands.push(if comptime![scaling.has_offset] {
            fma_halves(level, scales[scale_at], scales[comptime![scale_at + 1]])
        } else {
            mul_halves(level, scales[scale_at])
        });
    }
    operands
}

/// Converts the codes to exact halves: for each quad, its even and then its odd bytes.
#[cube]
fn levels(matrix: &Matrix, packed: &Sequence<u32>) -> Sequence<u32> {
    let layout = comptime![matrix.layout];
    let fields = comptime![plain_fields(layout)];
    let quads = if comptime![fields.is_some()] { Sequence::<u32>::new() } else { matrix.unpack(packed) };
    let mut levels = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![4 * QUARTER_QUADS] {
        let quad = comptime![index / 2];
        let shift = comptime![8 * (index % 2) as u32];
        levels.push(if comptime![fields.is_some()] {
            let bits = comptime![fields.unwrap().0];
            let is_signed = comptime![fields.unwrap().1];
            let bias = comptime![if is_signed { 1u32 << (bits - 1) } else { 0 }];
            let word = packed[comptime![quad * bits / 8]] >> shift;
            field_as_halves(word, comptime![8 - bits - quad * bits % 8], bits, bias, bias)
        } else if comptime![layout.scheme().packing == Packing::BaseThree && quad < 15] {
            // The digits before this one are the whole part of the fraction times their power of three.
            let fractions = packed[comptime![quad / 5]] >> shift & 0x00ff_00ff;
            let rest = (fractions * comptime![3u32.pow(quad as u32 % 5)]) & 0x00ff_00ff;
            field_as_halves(rest * 3, 8usize, 2usize, 0u32, 1u32)
        } else if comptime![layout.format.is_fp8()] {
            // With its exponent in the low four bits of a half's, a code stands for a 256th of its value.
            let raised = quads[quad] << comptime![8 - shift];
            raised & 0x8000_8000u32 | raised >> 1 & 0x3f80_3f80
        } else {
            field_as_halves(quads[quad] >> shift, 0usize, 8usize, 128u32, 128u32)
        });
    }
    levels
}

/// Converts a field of each halfword to a half: the `bits` bits from bit `low`, with those of `flipped` inverted, less
/// `bias`.
///
/// The field becomes the mantissa of a half whose bit `low` is worth 1.
#[cube]
fn field_as_halves(
    word: u32,
    #[comptime] low: usize,
    #[comptime] bits: usize,
    #[comptime] flipped: u32,
    #[comptime] bias: u32,
) -> u32 {
    let exponent = comptime![(25 - low as u32) << 10];
    let mask = comptime![(((1u32 << bits) - 1) << low) * BOTH];
    let raised = mask_and_flip(word, mask, comptime![(exponent | flipped << low) * BOTH]);
    add_halves(raised, comptime![(0x8000 | exponent | bias << low) * BOTH])
}
