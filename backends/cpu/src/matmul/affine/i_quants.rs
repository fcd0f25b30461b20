//! The tile layouts of the I-quants.
//!
//! The low bytes of codebook indices are fields of their own, so that scalar loads can reach them. With AVX-512 VBMI,
//! the codebooks of IQ2_XXS and IQ3_XXS stay in registers. Every other lookup is a single load. Those of IQ2_XS, IQ2_S
//! and IQ3_S go by an index's low byte alone, and its high bits [choose within the entry](super::paired).

use tensorweld_formats::{Format, codebooks};

use super::codec::Codec;
use super::paired::{pairs, pairs_of_pairs, point_of, select, two_quads};
use super::panel::{Panel, Scale, biased, bits, join, shifted_levels};
use super::repack::{Bits, RepackPlan};
use super::signs::{Signs, push_signs, push_signs_with_payload};
use crate::matmul::unroll::{halves, unrolled};
use crate::simd::{LANES, Lanes, Simd, SmallCodebook};

/// The entries of a codebook as little-endian integers, with each level changed.
macro_rules! entries {
    ($codebook:ident as $integer:ty) => {
        entries!($codebook as $integer, |level| level)
    };
    ($codebook:ident as $integer:ty, |$level:ident| $code:expr) => {{
        let mut entries = [0; codebooks::$codebook.len()];
        let width = size_of::<$integer>();
        let mut at = 0;
        while at < entries.len() * width {
            let $level = codebooks::$codebook[at / width][at % width];
            entries[at / width] |= ($code as $integer) << (at % width * 8);
            at += 1;
        }
        entries
    }};
}

static IQ1_S: [u64; 2048] = entries!(IQ1_S as u64, |level| level + 1);
static IQ1_M: [u64; 2048] = entries!(IQ1_S as u64, |level| 8 * (level + 1));
static IQ2_XXS: [u64; 256] = entries!(IQ2_XXS as u64);
static IQ2_XS: [u32; 256] = pairs(&codebooks::IQ2_XS);
static IQ2_S: [u64; 256] = pairs_of_pairs(&codebooks::IQ2_S);
static IQ3_XXS: [u32; 256] = entries!(IQ3_XXS as u32);
static IQ3_S: [u32; 256] = pairs(&codebooks::IQ3_S);
static SMALL_IQ2_XXS: SmallCodebook = SmallCodebook::new(&codebooks::IQ2_XXS, 43);
static SMALL_IQ3_XXS: SmallCodebook = SmallCodebook::new(&codebooks::IQ3_XXS, 62);
const IQ4: [u8; 16] = shifted_levels(codebooks::IQ4, 0);

/// IQ1_S. A tile has `d`. For each group it then has a halfword with the high bits of four indices, the scale and the
/// shift, and the low bytes of those indices.
pub(crate) struct Iq1S;

impl Codec for Iq1S {
    const FORMAT: Format = Format::IQ1_S;
    const MAX_CODE: u8 = 2;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            let high_bits = plan.code_bits(4 * group..4 * group + 4, 8..11);
            let shift = plan.code(4 * group).slice(11..12);
            plan.push(Bits::join([high_bits, plan.scale(group), shift]));
            plan.push_index_bytes(4 * group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 6, group);
        let rest = fields.half(0);
        unrolled!(point in [0 1 2 3] => {
            let quads = s.gather_pairs(&IQ1_S, &indices(fields, 2 + point, bits(s, rest, 3 * point, 3)));
            unrolled!(half in [0 1] => sink(2 * point + half, quads[half]));
        });
        let scale = odd_scale(panel, bits(s, rest, 12, 3), 1.0);
        let zero = s.mul_add(s.convert(s.shift_right(rest, 15)), s.splat(0.25), s.splat(0.875));
        [[scale, s.mul(scale, zero)]; 2]
    }
}

/// IQ1_M. A tile has `d`, the low two bits of 16 scales, and their high bits. For each group it then has four nibbles,
/// each with an index's high bits and its shift, and four index bytes. An unpacked code is eight times the shifted
/// level, plus 9.
pub(crate) struct Iq1M;

impl Codec for Iq1M {
    const FORMAT: Format = Format::IQ1_M;
    const MAX_CODE: u8 = 18;
    const ZERO: Option<u8> = Some(9);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        plan.push(plan.scale_bits(0..16, 0..2));
        plan.push(plan.scale_bits(0..16, 2..3));
        for group in 0..8 {
            plan.push(plan.code_bits(4 * group..4 * group + 4, 8..12));
            plan.push_index_bytes(4 * group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(8, 6, group);
        let nibbles = fields.half(0);
        let upward = s.xor(join(s, nibbles, nibbles, 16), s.splat_word(!0));
        unrolled!(point in [0 1 2 3] => {
            let quads = s.gather_pairs(&IQ1_M, &indices(fields, 2 + point, bits(s, nibbles, 4 * point, 3)));
            let shift = s.and(s.shift_right(upward, 4 * point as u32 + 2), s.splat_word(0x0002_0002));
            unrolled!(half in [0 1] => sink(2 * point + half, s.or(quads[half], join(s, shift, shift, 8))));
        });
        halves!(half => {
            let at = 2 * group + half;
            Self::centred(s, odd_scale(panel, join(s, bits(s, panel.half(6), at, 1), bits(s, panel.word(2), 2 * at, 2), 2), 0.125))
        })
    }
}

/// IQ2_XXS. A tile has `d`, and for each group [`Signs`] that carry the scale, and four indices.
pub(crate) struct Iq2Xxs;

impl Codec for Iq2Xxs {
    const FORMAT: Format = Format::IQ2_XXS;
    const MAX_CODE: u8 = 2 * 43;
    const ZERO: Option<u8> = Some(43);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            push_signs_with_payload(plan, group, plan.scale(group));
            plan.push_index_bytes(4 * group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 8, group);
        let (mut signs, scale) = Signs::with_payload(s, fields.word(0), 43);
        let points = four_indices(fields, 4);
        if let Some(quads) = s.permute_points::<8>(&SMALL_IQ2_XXS, points, signs.for_permutes(0)) {
            unrolled!(quad in quads => sink(quad, quads[quad]));
        } else {
            unrolled!(point in [0 1 2 3] => signs.apply(point, s.gather_pairs(&IQ2_XXS, points[point]), &mut sink));
        }
        [Self::centred(s, odd_scale(panel, scale, 0.125)); 2]
    }
}

/// IQ2_XS. A tile has `d`, and for each group [`Signs`] that carry the high bits of the indices, a byte with two
/// scales, and four index bytes.
pub(crate) struct Iq2Xs;

impl Codec for Iq2Xs {
    const FORMAT: Format = Format::IQ2_XS;
    const MAX_CODE: u8 = 2 * 43;
    const ZERO: Option<u8> = Some(43);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            push_signs_with_payload(plan, group, plan.code_bits(4 * group..4 * group + 4, 8..9));
            plan.push(plan.scale_bits(2 * group..2 * group + 2, 0..4));
            plan.push_index_bytes(4 * group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 9, group);
        let (mut signs, high) = Signs::with_payload(s, fields.word(0), 43);
        unrolled!(point in [0 1 2 3] => {
            let nibbles = point_of(s, s.gather(&IQ2_XS, fields.bytes(5 + point)), bits(s, high, point, 1));
            signs.apply(point, two_quads(s, nibbles), &mut sink);
        });
        halves!(half => Self::centred(s, odd_scale(panel, bits(s, fields.byte(4), 4 * half, 4), 0.125)))
    }
}

/// IQ2_S. A tile has `d`, and for each group [`Signs`], a byte with two scales, the high bits of the indices, and four
/// index bytes.
pub(crate) struct Iq2S;

impl Codec for Iq2S {
    const FORMAT: Format = Format::IQ2_S;
    const MAX_CODE: u8 = 2 * 43;
    const ZERO: Option<u8> = Some(43);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            push_signs(plan, group);
            plan.push(plan.scale_bits(2 * group..2 * group + 2, 0..4));
            plan.push(plan.code_bits(4 * group..4 * group + 4, 8..10));
            plan.push_index_bytes(4 * group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 10, group);
        let mut signs = Signs::new(s, fields.word(0), 43);
        let high = fields.byte(5);
        unrolled!(point in [0 1 2 3] => {
            let pair = select(s, s.gather_pairs(&IQ2_S, fields.bytes(6 + point)), bits(s, high, 2 * point + 1, 1));
            signs.apply(point, two_quads(s, point_of(s, pair, bits(s, high, 2 * point, 1))), &mut sink);
        });
        halves!(half => Self::centred(s, odd_scale(panel, bits(s, fields.byte(4), 4 * half, 4), 0.125)))
    }
}

/// IQ3_XXS. A tile has `d`, and for each group [`Signs`] that carry the scale, and eight indices.
pub(crate) struct Iq3Xxs;

impl Codec for Iq3Xxs {
    const FORMAT: Format = Format::IQ3_XXS;
    const MAX_CODE: u8 = 2 * 62;
    const ZERO: Option<u8> = Some(62);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            push_signs_with_payload(plan, group, plan.scale(group));
            plan.push_index_bytes(8 * group);
            plan.push_index_bytes(8 * group + 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(2, 12, group);
        let (mut signs, scale) = Signs::with_payload(s, fields.word(0), 62);
        let permuted = halves!(half => {
            s.permute_points::<4>(&SMALL_IQ3_XXS, four_indices(fields, 4 + 4 * half), signs.for_permutes(4 * half))
        });
        if let [Some(first), Some(second)] = permuted {
            unrolled!(quad in quads => sink(quad, [first, second][quad / 4][quad % 4]));
        } else {
            unrolled!(pair in [0 1 2 3] => {
                signs.apply(pair, halves!(half => s.gather(&IQ3_XXS, fields.bytes(4 + 2 * pair + half))), &mut sink);
            });
        }
        [Self::centred(s, odd_scale(panel, scale, 0.25)); 2]
    }
}

/// IQ3_S. A tile has `d` and eight scales, and for each group [`Signs`], the high bits of the indices, and eight index
/// bytes.
pub(crate) struct Iq3S;

impl Codec for Iq3S {
    const FORMAT: Format = Format::IQ3_S;
    const MAX_CODE: u8 = 2 * 15;
    const ZERO: Option<u8> = Some(15);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        plan.push(plan.scale_bits(0..8, 0..4));
        for group in 0..8 {
            push_signs(plan, group);
            plan.push(plan.code_bits(8 * group..8 * group + 8, 8..9));
            plan.push_index_bytes(8 * group);
            plan.push_index_bytes(8 * group + 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(6, 13, group);
        let mut signs = Signs::new(s, fields.word(0), 15);
        let high = fields.byte(4);
        unrolled!(pair in [0 1 2 3] => {
            let quads = halves!(half => {
                let quad = 2 * pair + half;
                point_of(s, s.gather(&IQ3_S, fields.bytes(5 + quad)), bits(s, high, quad, 1))
            });
            signs.apply(pair, quads, &mut sink);
        });
        [Self::centred(s, odd_scale(panel, bits(s, panel.word(2), 4 * group, 4), 1.0)); 2]
    }
}

/// IQ4_NL. A tile has `d`, and a plane of four bits.
pub(crate) struct Iq4Nl;

impl Codec for Iq4Nl {
    const FORMAT: Format = Format::IQ4_NL;
    const MAX_CODE: u8 = u8::MAX;
    const ZERO: Option<u8> = Some(0);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        plan.push_code_plane(0, 0..4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        unrolled!(quad in quads => sink(quad, s.wide_codes(s.look_up(&IQ4, panel.plane(2, 4, quad, 0)))));
        [Self::centred(s, panel.f16(0)); 2]
    }
}

/// IQ4_XS. A tile has `d`, the top two bits of eight scales, their low nibbles, and a plane of four bits for each
/// group.
pub(crate) struct Iq4Xs;

impl Codec for Iq4Xs {
    const FORMAT: Format = Format::IQ4_XS;
    const MAX_CODE: u8 = u8::MAX;
    const ZERO: Option<u8> = Some(0);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        plan.push(plan.scale_bits(0..8, 4..6));
        plan.push(plan.scale_bits(0..8, 0..4));
        for group in 0..8 {
            plan.push_code_plane(group, 0..4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(8, 16, group);
        unrolled!(quad in quads => sink(quad, s.wide_codes(s.look_up(&IQ4, fields.plane(0, 4, quad, 0)))));
        let scale = join(s, bits(s, panel.half(2), 2 * group, 2), bits(s, panel.word(4), 4 * group, 4), 4);
        [Self::centred(s, biased(s, panel.f16(0), scale, 32.0)); 2]
    }
}

#[inline(always)]
fn four_indices<S: Simd>(panel: Panel<'_, S>, at: usize) -> [&Lanes<u8>; 4] {
    [panel.bytes(at), panel.bytes(at + 1), panel.bytes(at + 2), panel.bytes(at + 3)]
}

/// Joins the index bytes in the field at `at` with their `high` bits.
#[inline(always)]
fn indices<S: Simd>(panel: Panel<'_, S>, at: usize, high: S::Ints) -> Lanes<u32> {
    let mut indices = [0; LANES];
    panel.s.store_words(join(panel.s, high, panel.byte(at), 8), &mut indices);
    indices
}

/// Computes a sub-block's scale as `d · (2 · stored + 1) · unit`.
#[inline(always)]
fn odd_scale<S: Simd>(panel: Panel<'_, S>, stored: S::Ints, unit: f32) -> S::Floats {
    let s = panel.s;
    s.mul(panel.f16(0), s.mul_add(s.convert(stored), s.splat(2.0 * unit), s.splat(unit)))
}
