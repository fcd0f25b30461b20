//! The IQ formats. The low bytes of codebook indices are fields of their own, which scalar loads can reach.

use tensorweld_formats::{Format, codebooks};

use super::columns::{Column, Fields, Rows};
use super::paired::{either, pairs, pairs_of_pairs, point_of, two_quads};
use super::panel::{Panel, biased, bits, centred, join, raised};
use super::signs::{Signs, arrange, arrange_with_passenger};
use super::{Codec, Scale, halves, unrolled};
use crate::simd::{LANES, Lanes, Simd, SmallCodebook};

/// The entries of a codebook as little-endian integers, with each level changed.
macro_rules! entries {
    ($codebook:ident as $integer:ty) => {
        entries!($codebook as $integer, |level| level)
    };
    ($codebook:ident as $integer:ty, |$level:ident| $code:expr) => {{
        let (mut entries, width, mut at) = ([0; codebooks::$codebook.len()], size_of::<$integer>(), 0);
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
const IQ4: [u8; 16] = raised(codebooks::IQ4, 0);

/// `d`; for each group, the file's halfword and four indices.
pub(in super::super) struct Iq1S;

impl Codec for Iq1S {
    const FORMAT: Format = Format::IQ1_S;
    const LARGEST: u8 = 2;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        for group in 0..8 {
            fields.half(&file.at(34 + 2 * group));
            fields.bytes(&file.at(2 + 4 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 6, group));
        let rest = own.half(0);
        unrolled!(point in [0 1 2 3] => {
            let quads = s.gather_pairs(&IQ1_S, &indices(own, 2 + point, bits(s, rest, 3 * point, 3)));
            unrolled!(half in [0 1] => sink(2 * point + half, quads[half]));
        });
        let scale = odd(p, bits(s, rest, 12, 3), 1.0);
        let zero = s.mul_add(s.convert(s.shift_right(rest, 15)), s.splat(0.25), s.splat(0.875));
        [[scale, s.mul(scale, zero)]; 2]
    }
}

/// `d`, the low two bits of 16 scales, their high bits; for each group, the file's four nibbles and four indices.
/// A code is eight times the shifted level, plus 9.
pub(in super::super) struct Iq1M;

impl Codec for Iq1M {
    const FORMAT: Format = Format::IQ1_M;
    const LARGEST: u8 = 18;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let [mut d, mut low, mut high] = [Column::ZERO; 3];
        for run in 0..4 {
            let halfword = file.at(48 + 2 * run);
            d.insert(4 * run, &halfword, 12, 15);
            for scale in 0..4 {
                low.insert(2 * (4 * run + scale), &halfword, 3 * scale, 3);
                high.insert(4 * run + scale, &halfword, 3 * scale + 2, 1);
            }
        }
        fields.half(&d);
        fields.word(&low);
        fields.half(&high);
        for group in 0..8 {
            fields.half(&file.at(32 + 2 * group));
            fields.bytes(&file.at(4 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(8, 6, group));
        let nibbles = own.half(0);
        let upward = s.xor(join(s, nibbles, nibbles, 16), s.splat_word(!0));
        unrolled!(point in [0 1 2 3] => {
            let quads = s.gather_pairs(&IQ1_M, &indices(own, 2 + point, bits(s, nibbles, 4 * point, 3)));
            let shift = s.and(s.shift_right(upward, 4 * point as u32 + 2), s.splat_word(0x0002_0002));
            unrolled!(half in [0 1] => sink(2 * point + half, s.or(quads[half], join(s, shift, shift, 8))));
        });
        halves!(half => {
            let at = 2 * group + half;
            centred(s, odd(p, join(s, bits(s, p.half(6), at, 1), bits(s, p.word(2), 2 * at, 2), 2), 0.125), 9.0)
        })
    }
}

/// `d`; for each group, [`Signs`] that carry the scale, and four indices.
pub(in super::super) struct Iq2Xxs;

impl Codec for Iq2Xxs {
    const FORMAT: Format = Format::IQ2_XXS;
    const LARGEST: u8 = 2 * 43;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        for group in 0..8 {
            fields.word(&signs_and_scale(file, 6 + 8 * group));
            fields.bytes(&file.at(2 + 8 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 8, group));
        let (mut signs, scale) = Signs::with_passenger(s, own.word(0), 43);
        let points = four_indices(own, 4);
        if let Some(quads) = s.permute_points::<8>(&SMALL_IQ2_XXS, points, signs.for_permutes(0)) {
            unrolled!(quad in quads => sink(quad, quads[quad]));
        } else {
            unrolled!(point in [0 1 2 3] => signs.apply(point, s.gather_pairs(&IQ2_XXS, points[point]), &mut sink));
        }
        [centred(s, odd(p, scale, 0.125), 43.0); 2]
    }
}

/// `d`; for each group, [`Signs`] that carry the high bits of indices, two scales in a byte, and four indices.
pub(in super::super) struct Iq2Xs;

impl Codec for Iq2Xs {
    const FORMAT: Format = Format::IQ2_XS;
    const LARGEST: u8 = 2 * 43;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        for group in 0..8 {
            let [mut signs, mut low] = [Column::ZERO; 2];
            for point in 0..4 {
                let entry = file.at(2 + 8 * group + 2 * point);
                low.insert(8 * point, &entry, 0, 0xFF);
                signs.insert(28 + point, &entry, 8, 1);
                signs.insert(7 * point, &entry, 9, 0x7F);
            }
            fields.word(&signs.map(arrange_with_passenger));
            fields.bytes(&file.at(66 + group), 1);
            fields.bytes(&low, 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 9, group));
        let (mut signs, high) = Signs::with_passenger(s, own.word(0), 43);
        unrolled!(point in [0 1 2 3] => {
            let nibbles = point_of(s, s.gather(&IQ2_XS, own.bytes(5 + point)), bits(s, high, point, 1));
            signs.apply(point, two_quads(s, nibbles), &mut sink);
        });
        halves!(half => centred(s, odd(p, bits(s, own.byte(4), 4 * half, 4), 0.125), 43.0))
    }
}

/// `d`; for each group, [`Signs`], two scales in a byte, the high bits of indices, and four indices.
pub(in super::super) struct Iq2S;

impl Codec for Iq2S {
    const FORMAT: Format = Format::IQ2_S;
    const LARGEST: u8 = 2 * 43;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        for group in 0..8 {
            fields.word(&file.at(34 + 4 * group).map(|signs| arrange(signs.swap_bytes())));
            fields.bytes(&file.at(74 + group), 1);
            fields.bytes(&file.at(66 + group), 1);
            fields.bytes(&file.at(2 + 4 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 10, group));
        let (mut signs, high) = (Signs::new(s, own.word(0), 43), own.byte(5));
        unrolled!(point in [0 1 2 3] => {
            let pair = either(s, s.gather_pairs(&IQ2_S, own.bytes(6 + point)), bits(s, high, 2 * point + 1, 1));
            signs.apply(point, two_quads(s, point_of(s, pair, bits(s, high, 2 * point, 1))), &mut sink);
        });
        halves!(half => centred(s, odd(p, bits(s, own.byte(4), 4 * half, 4), 0.125), 43.0))
    }
}

/// `d`; for each group, [`Signs`] that carry the scale, and eight indices.
pub(in super::super) struct Iq3Xxs;

impl Codec for Iq3Xxs {
    const FORMAT: Format = Format::IQ3_XXS;
    const LARGEST: u8 = 2 * 62;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        for group in 0..8 {
            fields.word(&signs_and_scale(file, 66 + 4 * group));
            fields.bytes(&file.at(2 + 8 * group), 4);
            fields.bytes(&file.at(6 + 8 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 12, group));
        let (mut signs, scale) = Signs::with_passenger(s, own.word(0), 62);
        let permuted = halves!(half => {
            s.permute_points::<4>(&SMALL_IQ3_XXS, four_indices(own, 4 + 4 * half), signs.for_permutes(4 * half))
        });
        if let [Some(first), Some(second)] = permuted {
            unrolled!(quad in quads => sink(quad, [first, second][quad / 4][quad % 4]));
        } else {
            unrolled!(pair in [0 1 2 3] => {
                signs.apply(pair, halves!(half => s.gather(&IQ3_XXS, own.bytes(4 + 2 * pair + half))), &mut sink);
            });
        }
        [centred(s, odd(p, scale, 0.25), 62.0); 2]
    }
}

/// `d`, eight scales; for each group, [`Signs`], the high bits of indices, and eight indices.
pub(in super::super) struct Iq3S;

impl Codec for Iq3S {
    const FORMAT: Format = Format::IQ3_S;
    const LARGEST: u8 = 2 * 15;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        fields.word(&file.at(106));
        for group in 0..8 {
            fields.word(&file.at(74 + 4 * group).map(|signs| arrange(signs.swap_bytes())));
            fields.bytes(&file.at(66 + group), 1);
            fields.bytes(&file.at(2 + 8 * group), 4);
            fields.bytes(&file.at(6 + 8 * group), 4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(6, 13, group));
        let (mut signs, high) = (Signs::new(s, own.word(0), 15), own.byte(4));
        unrolled!(pair in [0 1 2 3] => {
            let quads = halves!(half => {
                let quad = 2 * pair + half;
                point_of(s, s.gather(&IQ3_S, own.bytes(5 + quad)), bits(s, high, quad, 1))
            });
            signs.apply(pair, quads, &mut sink);
        });
        [centred(s, odd(p, bits(s, p.word(2), 4 * group, 4), 1.0), 15.0); 2]
    }
}

/// The fields of the file.
pub(in super::super) struct Iq4Nl;

impl Codec for Iq4Nl {
    const FORMAT: Format = Format::IQ4_NL;
    const LARGEST: u8 = u8::MAX;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        fields.words(file, 2, 4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = p.s;
        unrolled!(quad in quads => sink(quad, s.wide_codes(s.look_up(&IQ4, p.plane(2, 4, quad, 0)))));
        [centred(s, p.f16(0), S::WIDE_BIAS); 2]
    }
}

/// The fields of the file.
pub(in super::super) struct Iq4Xs;

impl Codec for Iq4Xs {
    const FORMAT: Format = Format::IQ4_XS;
    const LARGEST: u8 = u8::MAX;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        fields.half(&file.at(2));
        fields.words(file, 4, 33);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(8, 16, group));
        unrolled!(quad in quads => sink(quad, s.wide_codes(s.look_up(&IQ4, own.plane(0, 4, quad, 0)))));
        let scale = join(s, bits(s, p.half(2), 2 * group, 2), bits(s, p.word(4), 4 * group, 4), 4);
        [centred(s, biased(s, p.f16(0), scale, 32.0), S::WIDE_BIAS); 2]
    }
}

#[inline(always)]
fn four_indices<S: Simd>(p: Panel<'_, S>, at: usize) -> [&Lanes<u8>; 4] {
    [p.bytes(at), p.bytes(at + 1), p.bytes(at + 2), p.bytes(at + 3)]
}

/// The byte at `at`, below `high`.
#[inline(always)]
fn indices<S: Simd>(p: Panel<'_, S>, at: usize, high: S::Ints) -> Lanes<u32> {
    let mut indices = [0; LANES];
    p.s.store_words(join(p.s, high, p.byte(at), 8), &mut indices);
    indices
}

/// `d · (2 · stored + 1) · unit`.
#[inline(always)]
fn odd<S: Simd>(p: Panel<'_, S>, stored: S::Ints, unit: f32) -> S::Floats {
    let s = p.s;
    s.mul(p.f16(0), s.mul_add(s.convert(stored), s.splat(2.0 * unit), s.splat(unit)))
}

fn signs_and_scale(file: &Rows, at: usize) -> Column {
    file.at(at).map(arrange_with_passenger)
}
