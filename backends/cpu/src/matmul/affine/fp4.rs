//! MXFP4 and NVFP4. A code is twice the weight's float, plus 12.

use tensorweld_formats::{Format, codebooks};

use super::columns::{Fields, Rows};
use super::panel::{Panel, centred, raised};
use super::{Codec, Scale, halves, unrolled};
use crate::simd::Simd;

const ZERO: u8 = 12;
const CODES: [u8; 16] = raised(codebooks::FP4, ZERO);

/// The exponent, and a plane of four bits.
pub(in super::super) struct Mxfp4;

impl Codec for Mxfp4 {
    const FORMAT: Format = Format::MXFP4;
    const LARGEST: u8 = 2 * ZERO;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.bytes(&file.at(0), 1);
        fields.words(file, 1, 4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = p.s;
        unrolled!(quad in quads => sink(quad, s.look_up(&CODES, p.plane(1, 4, quad, 0))));
        // 2^(e − 128) can be subnormal, so it is made of two factors that each have half of the exponent.
        let [a, b] = halves!(half => {
            let exponent = s.shift_right(s.add_words(p.byte(0), s.splat_word(126 + half as u32)), 1);
            s.as_floats(s.shift_left(exponent, 23))
        });
        [centred(s, s.mul(a, b), ZERO.into()); 2]
    }
}

/// For each group, two scales with zero for NaN, and a plane of four bits.
pub(in super::super) struct Nvfp4;

impl Codec for Nvfp4 {
    const FORMAT: Format = Format::NVFP4;
    const LARGEST: u8 = 2 * ZERO;
    const HALVED: bool = true;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let codes = file.striped::<8>(4, 4, 8);
        for group in 0..2 {
            for half in 0..2 {
                fields.bytes(&file.at(2 * group + half).map(|x| if x & 0xFF == 0x7F { 0 } else { x & 0x7F }), 1);
            }
            fields.plane(&codes, group);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(0, 18, group));
        unrolled!(quad in quads => sink(quad, s.look_up(&CODES, own.plane(2, 4, quad, 0))));
        halves!(half => {
            // Read as if it were normal, a subnormal scale has a leading one too many, and only then is the other less.
            let normal = s.as_floats(s.add_words(s.shift_left(own.byte(half), 20), s.splat_word((127 - 8) << 23)));
            centred(s, s.min(normal, s.sub(s.add(normal, normal), s.splat(1.0 / 128.0))), ZERO.into())
        })
    }
}
