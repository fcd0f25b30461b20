//! The K formats. Each group's codes are brought together in planes.

use tensorweld_formats::Format;

use super::columns::{Fields, Rows};
use super::panel::{Panel, biased, bits, centred, join};
use super::{Codec, Scale, halves, unrolled};
use crate::simd::Simd;

/// `d`, `m`; for each group, two bytes of scale and minimum, and a plane of two bits.
pub(in super::super) struct Q2K;

impl Codec for Q2K {
    const FORMAT: Format = Format::Q2_K;
    const LARGEST: u8 = 3;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let codes = file.striped::<16>(16, 2, 32);
        fields.half(&file.at(80));
        fields.half(&file.at(82));
        for group in 0..8 {
            fields.bytes(&file.at(2 * group), 2);
            fields.plane(&codes, group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(4, 10, group));
        unrolled!(quad in quads => sink(quad, own.plane(2, 2, quad, 0)));
        halves!(half => with_minimum(p, bits(s, own.byte(half), 0, 4), s.shift_right(own.byte(half), 4)))
    }
}

/// `d`, the file's three words of scales; for each group, planes of one and two bits.
pub(in super::super) struct Q3K;

impl Codec for Q3K {
    const FORMAT: Format = Format::Q3_K;
    const LARGEST: u8 = 7;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let (high, low) = (file.striped::<8>(0, 1, 32), file.striped::<16>(32, 2, 32));
        fields.half(&file.at(108));
        fields.words(file, 96, 3);
        for group in 0..8 {
            fields.plane(&high, group);
            fields.plane(&low, group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(14, 12, group));
        unrolled!(quad in quads => sink(quad, own.planes(0, [1, 2], quad)));
        halves!(half => {
            let (byte, run) = (group % 2 * 2 + half, group / 2);
            let low = bits(s, p.word(2 + run % 2 * 4), 8 * byte + run / 2 * 4, 4);
            let scale = join(s, bits(s, p.word(10), 8 * byte + 2 * run, 2), low, 4);
            centred(s, biased(s, p.f16(0), scale, 32.0), 4.0)
        })
    }
}

/// `d`, `m`, the file's three words of scales and minima; for each group, a plane of four bits.
pub(in super::super) struct Q4K;

impl Codec for Q4K {
    const FORMAT: Format = Format::Q4_K;
    const LARGEST: u8 = 15;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let codes = file.striped::<32>(16, 4, 32);
        six_bit_header(file, fields);
        (0..8).for_each(|group| fields.plane(&codes, group));
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let own = p.group(16, 16, group);
        unrolled!(quad in quads => sink(quad, own.plane(0, 4, quad, 0)));
        [six_bit_scale(p, group); 2]
    }
}

/// As [`Q4K`], with planes of one and four bits.
pub(in super::super) struct Q5K;

impl Codec for Q5K {
    const FORMAT: Format = Format::Q5_K;
    const LARGEST: u8 = 31;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let (high, low) = (file.striped::<8>(16, 1, 32), file.striped::<32>(48, 4, 32));
        six_bit_header(file, fields);
        for group in 0..8 {
            fields.plane(&high, group);
            fields.plane(&low, group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let own = p.group(16, 20, group);
        unrolled!(quad in quads => sink(quad, own.planes(0, [1, 4], quad)));
        [six_bit_scale(p, group); 2]
    }
}

/// `d`; for each group, two scales plus 128, and planes of two and four bits.
pub(in super::super) struct Q6K;

impl Codec for Q6K {
    const FORMAT: Format = Format::Q6_K;
    const LARGEST: u8 = 63;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let (high, low) = (file.striped::<16>(128, 2, 32), file.striped::<32>(0, 4, 64));
        fields.half(&file.at(208));
        for group in 0..8 {
            fields.bytes(&file.at(192 + 2 * group).map(|scales| scales ^ 0x8080), 2);
            fields.plane(&high, group);
            fields.plane(&low, group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(2, 26, group));
        unrolled!(quad in quads => sink(quad, own.planes(2, [2, 4], quad)));
        halves!(half => centred(s, biased(s, p.f16(0), own.byte(half), 128.0), 32.0))
    }
}

fn six_bit_header(file: &Rows, fields: &mut Fields<'_>) {
    fields.half(&file.at(0));
    fields.half(&file.at(2));
    fields.words(file, 4, 3);
}

#[inline(always)]
fn six_bit_scale<S: Simd>(p: Panel<'_, S>, group: usize) -> Scale<S> {
    let (s, from, scales, minima) = (p.s, group % 4 * 8, p.word(4), p.word(8));
    if group < 4 {
        return with_minimum(p, bits(s, scales, from, 6), bits(s, minima, from, 6));
    }
    let scale = join(s, bits(s, scales, from + 6, 2), bits(s, p.word(12), from, 4), 4);
    with_minimum(p, scale, join(s, bits(s, minima, from + 6, 2), bits(s, p.word(12), from + 4, 4), 4))
}

#[inline(always)]
fn with_minimum<S: Simd>(p: Panel<'_, S>, scale: S::Ints, minimum: S::Ints) -> Scale<S> {
    [p.s.mul(p.f16(0), p.s.convert(scale)), p.s.mul(p.f16(2), p.s.convert(minimum))]
}
