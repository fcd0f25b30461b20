//! Q4_1, Q5_0 and Q5_1. Their fields are those of the file.

use tensorweld_formats::Format;

use super::columns::{Fields, Rows, exchange_position_bits};
use super::panel::{Panel, centred};
use super::{Codec, Scale, unrolled};
use crate::simd::Simd;

pub(in super::super) struct Q4One;

impl Codec for Q4One {
    const FORMAT: Format = Format::Q4_1;
    const LARGEST: u8 = 15;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        fields.half(&file.at(2));
        fields.words(file, 4, 4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, p.plane(4, 4, quad, 0)));
        [with_offset(p); 2]
    }
}

pub(in super::super) struct Q5Zero;

impl Codec for Q5Zero {
    const FORMAT: Format = Format::Q5_0;
    const LARGEST: u8 = 31;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        five_bits(file, 2, fields);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, p.planes(2, [1, 4], quad)));
        [centred(p.s, p.f16(0), 16.0); 2]
    }
}

pub(in super::super) struct Q5One;

impl Codec for Q5One {
    const FORMAT: Format = Format::Q5_1;
    const LARGEST: u8 = 31;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(0));
        fields.half(&file.at(2));
        five_bits(file, 4, fields);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, p.planes(4, [1, 4], quad)));
        [with_offset(p); 2]
    }
}

/// The nibbles are a plane already. The high bits become one when bit `4 · quad + byte` moves to `8 · byte + quad`.
fn five_bits(file: &Rows, at: usize, fields: &mut Fields<'_>) {
    fields.word(&file.at(at).map(|bits| {
        let bits = exchange_position_bits(exchange_position_bits(bits, 4, 1), 3, 0);
        exchange_position_bits(exchange_position_bits(bits, 2, 1), 1, 0)
    }));
    fields.words(file, at + 4, 4);
}

#[inline(always)]
fn with_offset<S: Simd>(p: Panel<'_, S>) -> Scale<S> {
    [p.f16(0), p.s.sub(p.s.splat(0.0), p.f16(2))]
}
