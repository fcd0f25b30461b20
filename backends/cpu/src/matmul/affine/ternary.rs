//! TQ1_0, which stays in base 3, and TQ2_0.

use tensorweld_formats::Format;

use super::columns::{Fields, Rows};
use super::panel::{Panel, centred};
use super::{Codec, Scale, unrolled};
use crate::simd::Simd;

/// `d`, and the file's 13 words of digits.
pub(in super::super) struct Tq1;

impl Codec for Tq1 {
    const FORMAT: Format = Format::TQ1_0;
    const LARGEST: u8 = 2;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        fields.half(&file.at(52));
        fields.words(file, 0, 13);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, digits(p, 8 * group + quad)));
        [centred(p.s, p.f16(0), 1.0); 2]
    }
}

/// A byte is a base-3 fraction of 256. Multiplying by 3ⁿ drops n digits, and by 3 again carries out the next.
#[inline(always)]
fn digits<S: Simd>(p: Panel<'_, S>, quad: usize) -> S::Ints {
    /// The word of each quad, and 3ⁿ.
    const PLACES: [(u8, u8); 64] = {
        let (mut places, mut quad) = ([(0, 0); 64], 0u8);
        while quad < 64 {
            let (word, digit) = match quad {
                0..40 => (quad % 8, quad / 8),
                40..60 => (8 + quad % 4, quad / 4 - 10),
                _ => (12, quad - 60),
            };
            places[quad as usize] = (word, 3u8.pow(digit as u32));
            quad += 1;
        }
        places
    };
    let (s, (word, power)) = (p.s, PLACES[quad]);
    let bytes = p.word(2 + 4 * usize::from(word));
    let (even, odd) = (s.times_low_byte(bytes, power), s.times_high_byte(bytes, power));
    s.join_high_bytes(s.times_low_byte(even, 3), s.times_low_byte(odd, 3))
}

/// `d`; for each group, a plane of two bits.
pub(in super::super) struct Tq2;

impl Codec for Tq2 {
    const FORMAT: Format = Format::TQ2_0;
    const LARGEST: u8 = 3;

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        let codes = file.striped::<16>(0, 2, 32);
        fields.half(&file.at(64));
        (0..8).for_each(|group| fields.plane(&codes, group));
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let own = p.group(2, 8, group);
        unrolled!(quad in quads => sink(quad, own.plane(0, 2, quad, 0)));
        [centred(p.s, p.f16(0), 1.0); 2]
    }
}
