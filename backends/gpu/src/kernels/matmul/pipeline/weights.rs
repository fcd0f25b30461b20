//! The hooks that turn a span in shared memory into a lane's A operands, for every format.
//!
//! `load` reads the lane's packed words and decodes its scales; `unpack` only computes. With halves, step `s` is slot
//! `s`, and its registers are both outputs' inputs 0 and 2, and then their inputs 1 and 3. Those are the even and the odd
//! bytes of a quad, so one mask gives two of them.

use cubecl::prelude::*;
use tensorweld_formats::Format;

use super::{Arithmetic, Matmul};
use crate::definition::{Definition, Quad};
use crate::intrinsics::halves::{add_halves, fma_halves, mask_and_flip, mul_halves, nearest_halves};
use crate::kernels::matmul::matrix::{Matrix, MatrixExpand, Spot};
use crate::kernels::matmul::trellis;
use crate::weights::layout::{Layout, QUARTER, SLOTS, SPAN};
use crate::weights::scheme::Packing;

/// Multiplies a halfword to put it in both halves of a word.
const BOTH: u32 = 0x0001_0001;

/// Defines `{name}_load` and `{name}_unpack`, and returns how many words pass from one to the other.
pub(super) fn define_hooks(definition: &mut Definition, name: &str, product: Matmul, matrix: MatrixExpand) -> usize {
    let mut count = 0;
    let parameters = "const unsigned char* spans, int which, unsigned magnitudes, unsigned* words";
    definition.hook(format!("{name}_load"), parameters, |hook| {
        let staged = MatrixExpand { quads: hook.pointer("spans"), words: hook.pointer("spans"), ..matrix.clone() };
        let span = hook.index("which");
        let magnitudes = hook.index("magnitudes");
        let loaded = load::expand(hook.scope(), staged, span, magnitudes, product.arithmetic);
        count = loaded.len();
        let words = hook.pointer("words");
        write_all::expand(hook.scope(), loaded, words);
    });
    definition.hook(format!("{name}_unpack"), "const unsigned* words, unsigned* operands", |hook| {
        let words = hook.pointer("words");
        let operands = hook.pointer("operands");
        let unpacked = unpack::expand(hook.scope(), matrix, words, count, product.arithmetic);
        write_all::expand(hook.scope(), unpacked, operands);
    });
    count
}

/// How many of the loaded words are scales and offsets. They come first.
fn term_words(layout: Layout, arithmetic: Arithmetic) -> usize {
    match (arithmetic, layout.scheme().packing) {
        (Arithmetic::Halves, Packing::Floats(_) | Packing::Runs(_)) => 0,
        (Arithmetic::Halves, _) => 4 * layout.scheme().scaling.parts(),
        _ => 4 * SPAN / arithmetic.group(),
    }
}

/// Codes of one plane that become halves where they lie: their bits, and whether they are signed.
fn plain_fields(layout: Layout) -> Option<(usize, bool)> {
    match layout.scheme().packing {
        Packing::Fields { high, low: 0, signed } if !layout.format.is_fp8() => Some((high, signed || high == 8)),
        _ => None,
    }
}

/// The unpacked bytes that one unit of [`levels`] stands for.
fn level_value(layout: Layout) -> f32 {
    match plain_fields(layout) {
        Some((bits, true)) => (1 << (8 - bits)) as f32,
        _ if layout.format.is_fp8() => 256.0,
        _ => 1.0,
    }
}

#[cube]
fn write_all(values: Sequence<u32>, to: &mut Array<u32>) {
    #[unroll]
    for at in 0..values.len() {
        to[at] = values[at];
    }
}

#[cube]
fn load(matrix: &Matrix, span: usize, magnitudes: usize, #[comptime] arithmetic: Arithmetic) -> Sequence<u32> {
    let layout = comptime![matrix.layout];
    let spot = Spot { tile: 0usize, pair: UNIT_POS_X as usize % 32 / 4, span };
    let quarter = UNIT_POS_X as usize % 4;
    let mut words = Sequence::<u32>::new();
    if comptime![arithmetic != Arithmetic::Halves] {
        push_float_terms(matrix, spot, &mut words, comptime![arithmetic.group()]);
    } else if comptime![term_words(layout, arithmetic) > 0] {
        push_half_terms(matrix, spot, quarter, magnitudes as u32, &mut words);
    }
    let codes = if comptime![layout.format == Format::F32] {
        rounded_floats(matrix, spot, quarter, magnitudes as u32)
    } else if comptime![matches!(layout.format, Format::Trellis(_))] {
        trellis::load_runs(matrix, spot, quarter, comptime![layout.unit_words()])
    } else {
        matrix.load(spot, quarter)
    };
    #[unroll]
    for at in 0..codes.len() {
        words.push(codes[at]);
    }
    words
}

/// The scale and the offset of each output, for each group of the span.
#[cube]
fn push_float_terms(matrix: &Matrix, spot: Spot, words: &mut Sequence<u32>, #[comptime] group: usize) {
    #[unroll]
    for nth in 0..comptime![SPAN / group] {
        let first = comptime![nth * group / QUARTER];
        let scales = matrix.load_group_scales(spot, first);
        #[unroll]
        for half in 0..2usize {
            let terms = matrix.terms(&scales, first, 0usize, half);
            words.push(u32::reinterpret(terms.scale));
            words.push(u32::reinterpret(terms.offset));
        }
    }
}

/// The same for each part of the lane's quarter, divided by the outputs' magnitudes, and each in both halves of a word.
#[cube]
fn push_half_terms(matrix: &Matrix, spot: Spot, quarter: usize, magnitudes: u32, words: &mut Sequence<u32>) {
    let layout = comptime![matrix.layout];
    let scales = matrix.load_group_scales(spot, quarter);
    #[unroll]
    for part in 0..comptime![layout.scheme().scaling.parts()] {
        #[unroll]
        for half in 0..2usize {
            let terms = matrix.terms(&scales, quarter, part, half);
            let inverse = inverse_magnitude(magnitudes, half);
            let scale = terms.scale * (inverse * comptime![level_value(layout)]);
            let offset = terms.offset * inverse;
            words.push(nearest_halves(scale, scale));
            words.push(nearest_halves(offset, offset));
        }
    }
}

#[cube]
fn inverse_magnitude(magnitudes: u32, #[comptime] half: usize) -> f32 {
    f32::reinterpret(0x7f00_0000u32 - (magnitudes >> comptime![16 * half as u32] << 16))
}

/// F32 weights as the operands themselves.
#[cube]
fn rounded_floats(matrix: &Matrix, spot: Spot, quarter: usize, magnitudes: u32) -> Sequence<u32> {
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for slot in 0..SLOTS {
        let (first, second) = matrix.floats(spot, quarter, slot);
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
    for at in comptime![term_words(layout, arithmetic)]..count {
        packed.push(words[at]);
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

/// Each weight is its level times the scale, plus any offset, rounded once.
#[cube]
fn scaled_halves(levels: &Sequence<u32>, terms: &Array<u32>, #[comptime] layout: Layout) -> Sequence<u32> {
    let scaling = comptime![layout.scheme().scaling];
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for at in 0..comptime![4 * SLOTS] {
        let slot = comptime![at / 4];
        let odd = comptime![at / 2 % 2];
        let half = comptime![at % 2];
        let level = levels[comptime![2 * (2 * slot + half) + odd]];
        let scale_at = comptime![4 * (slot * scaling.parts() / SLOTS) + 2 * half];
        operands.push(if comptime![scaling.has_offset] {
            fma_halves(level, terms[scale_at], terms[comptime![scale_at + 1]])
        } else {
            mul_halves(level, terms[scale_at])
        });
    }
    operands
}

/// The codes as exact halves: for each quad, its even and then its odd bytes.
#[cube]
fn levels(matrix: &Matrix, packed: &Sequence<u32>) -> Sequence<u32> {
    let layout = comptime![matrix.layout];
    let fields = comptime![plain_fields(layout)];
    let quads = if comptime![fields.is_some()] { Sequence::<u32>::new() } else { matrix.unpack(packed) };
    let mut levels = Sequence::<u32>::new();
    #[unroll]
    for at in 0..comptime![4 * SLOTS] {
        let nth = comptime![at / 2];
        let shift = comptime![8 * (at % 2) as u32];
        levels.push(if comptime![fields.is_some()] {
            let (bits, is_signed) = (comptime![fields.unwrap().0], comptime![fields.unwrap().1]);
            let bias = comptime![if is_signed { 1u32 << (bits - 1) } else { 0 }];
            let word = packed[comptime![nth * bits / 8]] >> shift;
            field_as_halves(word, comptime![8 - bits - nth * bits % 8], bits, bias, bias)
        } else if comptime![layout.scheme().packing == Packing::BaseThree && nth < 15] {
            // The digits before this one are the whole part of the fraction times their power of three.
            let fractions = packed[comptime![nth / 5]] >> shift & 0x00ff_00ff;
            let rest = (fractions * comptime![3u32.pow(nth as u32 % 5)]) & 0x00ff_00ff;
            field_as_halves(rest * 3, 8usize, 2usize, 0u32, 1u32)
        } else if comptime![layout.format.is_fp8()] {
            // With its exponent in the low four bits of a half's, a code stands for a 256th of its value.
            let raised = quads[nth] << comptime![8 - shift];
            raised & 0x8000_8000u32 | raised >> 1 & 0x3f80_3f80
        } else {
            field_as_halves(quads[nth] >> shift, 0usize, 8usize, 128u32, 128u32)
        });
    }
    levels
}

/// The field of `bits` from bit `low` of each halfword, with the bits of `flipped` inverted, less `bias`.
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
