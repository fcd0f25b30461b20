//! The tile layouts of TQ1_0 and TQ2_0.

use tensorweld_formats::Format;

use super::codec::Codec;
use super::panel::{Panel, Scale};
use super::repack::RepackPlan;
use crate::matmul::unroll::unrolled;
use crate::simd::Simd;

/// TQ1_0. A tile has `d`, and 13 words of digits. The bytes of digits are moved whole, so they stay in base 3, in the
/// order of [`Levels::BaseThree`](tensorweld_formats::unpack::Levels::BaseThree).
pub(crate) struct Tq1;

impl Codec for Tq1 {
    const FORMAT: Format = Format::TQ1_0;
    const MAX_CODE: u8 = 2;
    const ZERO: Option<u8> = Some(1);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for word in 0..13 {
            plan.push(plan.code_bits(4 * word..4 * word + 4, 0..8));
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, digits(panel, 8 * group + quad)));
        [Self::centred(panel.s, panel.f16(0)); 2]
    }
}

/// Extracts one of the block's 64 quads. A byte is a base-3 fraction of 256: multiplying it by 3ⁿ drops `n` digits, and
/// multiplying by 3 once more carries out the next.
#[inline(always)]
fn digits<S: Simd>(panel: Panel<'_, S>, quad: usize) -> S::Ints {
    /// For each quad, the word that holds it, and 3ⁿ if it is digit `n` of that word's bytes.
    const PLACES: [(u8, u8); 64] = {
        let mut places = [(0, 0); 64];
        let mut quad = 0u8;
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
    let s = panel.s;
    let (word, power) = PLACES[quad];
    let bytes = panel.word(2 + 4 * usize::from(word));
    let even = s.times_low_byte(bytes, power);
    let odd = s.times_high_byte(bytes, power);
    s.join_high_bytes(s.times_low_byte(even, 3), s.times_low_byte(odd, 3))
}

/// TQ2_0. A tile has `d`, and a plane of two bits for each group.
pub(crate) struct Tq2;

impl Codec for Tq2 {
    const FORMAT: Format = Format::TQ2_0;
    const MAX_CODE: u8 = 3;
    const ZERO: Option<u8> = Some(1);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        for group in 0..8 {
            plan.push_code_plane(group, 0..2);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let fields = panel.group(2, 8, group);
        unrolled!(quad in quads => sink(quad, fields.plane(0, 2, quad, 0)));
        [Self::centred(panel.s, panel.f16(0)); 2]
    }
}
