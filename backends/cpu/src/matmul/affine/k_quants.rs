//! The tile layouts of the K-quants. The codes of each group of 32 inputs are brought together in planes.

use tensorweld_formats::Format;

use super::codec::Codec;
use super::panel::{Panel, Scale, biased, bits, join};
use super::repack::{Bits, RepackPlan, map};
use crate::matmul::unroll::{halves, unrolled};
use crate::simd::Simd;

/// Q2_K. A tile has `d` and `m`. For each group it then has two bytes, each with a scale and a minimum, and a plane of
/// two bits.
pub(crate) struct Q2K;

impl Codec for Q2K {
    const FORMAT: Format = Format::Q2_K;
    const MAX_CODE: u8 = 3;
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            for half in [2 * group, 2 * group + 1] {
                plan.push(Bits::join([plan.scale(half), plan.min(half)]));
            }
            plan.push_code_plane(group, 0..2);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(4, 10, group);
        unrolled!(quad in quads => sink(quad, fields.plane(2, 2, quad, 0)));
        halves!(half => with_minimum(panel, bits(s, fields.byte(half), 0, 4), s.shift_right(fields.byte(half), 4)))
    }
}

/// Q3_K. A tile has `d`, two words with the low nibbles of 16 scales, and one with their top two bits. For each group
/// it then has planes of one and of two bits.
pub(crate) struct Q3K;

impl Codec for Q3K {
    const FORMAT: Format = Format::Q3_K;
    const MAX_CODE: u8 = 7;
    const ZERO: Option<u8> = Some(4);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for first in [0, 4] {
            plan.push(Bits::per_byte(2, |byte, nth| plan.scale(8 * nth + first + byte).slice(0..4)));
        }
        plan.push(Bits::per_byte(4, |byte, nth| plan.scale(4 * nth + byte).slice(4..6)));
        for group in 0..8 {
            plan.push_code_plane(group, 2..3);
            plan.push_code_plane(group, 0..2);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(14, 12, group);
        unrolled!(quad in quads => sink(quad, fields.planes(0, [1, 2], quad)));
        halves!(half => {
            let byte = group % 2 * 2 + half;
            let run = group / 2;
            let low = bits(s, panel.word(2 + run % 2 * 4), 8 * byte + run / 2 * 4, 4);
            let scale = join(s, bits(s, panel.word(10), 8 * byte + 2 * run, 2), low, 4);
            Self::centred(s, biased(s, panel.f16(0), scale, 32.0))
        })
    }
}

/// Q4_K. A tile has the [header](push_six_bit_header), and a plane of four bits for each group.
pub(crate) struct Q4K;

impl Codec for Q4K {
    const FORMAT: Format = Format::Q4_K;
    const MAX_CODE: u8 = 15;

    fn plan_repack(plan: &mut RepackPlan) {
        push_six_bit_header(plan);
        for group in 0..8 {
            plan.push_code_plane(group, 0..4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let fields = panel.group(16, 16, group);
        unrolled!(quad in quads => sink(quad, fields.plane(0, 4, quad, 0)));
        [six_bit_scale(panel, group); 2]
    }
}

/// Q5_K. A tile has the [header](push_six_bit_header), and planes of one and of four bits for each group.
pub(crate) struct Q5K;

impl Codec for Q5K {
    const FORMAT: Format = Format::Q5_K;
    const MAX_CODE: u8 = 31;

    fn plan_repack(plan: &mut RepackPlan) {
        push_six_bit_header(plan);
        for group in 0..8 {
            plan.push_code_plane(group, 4..5);
            plan.push_code_plane(group, 0..4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let fields = panel.group(16, 20, group);
        unrolled!(quad in quads => sink(quad, fields.planes(0, [1, 4], quad)));
        [six_bit_scale(panel, group); 2]
    }
}

/// Q6_K. A tile has `d`. For each group it then has two scales with a bias of 128, and planes of two and of four bits.
pub(crate) struct Q6K;

impl Codec for Q6K {
    const FORMAT: Format = Format::Q6_K;
    const MAX_CODE: u8 = 63;
    const ZERO: Option<u8> = Some(32);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            for half in 0..2 {
                plan.push_mapped(plan.scale(2 * group + half), |scales| map(scales, |scale| scale ^ 0x80));
            }
            plan.push_code_plane(group, 4..6);
            plan.push_code_plane(group, 0..4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 26, group);
        unrolled!(quad in quads => sink(quad, fields.planes(2, [2, 4], quad)));
        halves!(half => Self::centred(s, biased(s, panel.f16(0), fields.byte(half), 128.0)))
    }
}

/// Appends `d`, `m`, and three words with the six-bit scales and minima of eight groups.
///
/// Byte `b` of the first word has scale `b`, below the top two bits of scale `4 + b`. The second word has the minima in
/// the same way. Byte `b` of the third has the low nibbles of scale `4 + b` and of minimum `4 + b`.
fn push_six_bit_header(plan: &mut RepackPlan) {
    plan.push_floats();
    for term in [RepackPlan::scale, RepackPlan::min] {
        plan.push(Bits::per_byte(1, |byte, _| Bits::join([term(plan, byte), term(plan, 4 + byte).slice(4..6)])));
    }
    plan.push(Bits::per_byte(1, |byte, _| {
        Bits::join([plan.scale(4 + byte).slice(0..4), plan.min(4 + byte).slice(0..4)])
    }));
}

/// Reads a group's scale and offset from the header of Q4_K or Q5_K.
#[inline(always)]
fn six_bit_scale<S: Simd>(panel: Panel<'_, S>, group: usize) -> Scale<S> {
    let s = panel.s;
    let from = group % 4 * 8;
    let scales = panel.word(4);
    let minima = panel.word(8);
    if group < 4 {
        return with_minimum(panel, bits(s, scales, from, 6), bits(s, minima, from, 6));
    }
    let scale = join(s, bits(s, scales, from + 6, 2), bits(s, panel.word(12), from, 4), 4);
    with_minimum(panel, scale, join(s, bits(s, minima, from + 6, 2), bits(s, panel.word(12), from + 4, 4), 4))
}

#[inline(always)]
fn with_minimum<S: Simd>(panel: Panel<'_, S>, scale: S::Ints, minimum: S::Ints) -> Scale<S> {
    [panel.s.mul(panel.f16(0), panel.s.convert(scale)), panel.s.mul(panel.f16(2), panel.s.convert(minimum))]
}
