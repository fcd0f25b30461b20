//! The tile layouts of MXFP4 and NVFP4. An unpacked code is twice the weight's E2M1 value, plus 12.

use tensorweld_formats::{Format, codebooks};

use super::codec::Codec;
use super::panel::{Panel, Scale, shifted_levels};
use super::repack::{RepackPlan, map};
use crate::matmul::unroll::{halves, unrolled};
use crate::simd::Simd;

/// The unpacked code of a zero weight.
const ZERO: u8 = 12;
const CODES: [u8; 16] = shifted_levels(codebooks::FP4, ZERO);

/// MXFP4. A tile has the exponent, and a plane of four bits.
pub(crate) struct Mxfp4;

impl Codec for Mxfp4 {
    const FORMAT: Format = Format::MXFP4;
    const MAX_CODE: u8 = 2 * ZERO;
    const ZERO: Option<u8> = Some(ZERO);

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push(plan.scale(0));
        plan.push_code_plane(0, 0..4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        unrolled!(quad in quads => sink(quad, s.look_up(&CODES, panel.plane(1, 4, quad, 0))));
        // 2^(e − 128) can be subnormal, so it is made of two factors that each have half of the exponent.
        let [a, b] = halves!(half => {
            let exponent = s.shift_right(s.add_words(panel.byte(0), s.splat_word(126 + half as u32)), 1);
            s.as_floats(s.shift_left(exponent, 23))
        });
        [Self::centred(s, s.mul(a, b)); 2]
    }
}

/// NVFP4. For each group, a tile has two scales, with zero in place of NaN, and a plane of four bits.
pub(crate) struct Nvfp4;

impl Codec for Nvfp4 {
    const FORMAT: Format = Format::NVFP4;
    const MAX_CODE: u8 = 2 * ZERO;
    const ZERO: Option<u8> = Some(ZERO);
    const SCALE_PER_16: bool = true;

    fn plan_repack(plan: &mut RepackPlan) {
        for group in 0..2 {
            for half in 0..2 {
                plan.push_mapped(plan.scale(2 * group + half), |scales| {
                    map(scales, |x| if x == 0x7F { 0 } else { x & 0x7F })
                });
            }
            plan.push_code_plane(group, 0..4);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(0, 18, group);
        unrolled!(quad in quads => sink(quad, s.look_up(&CODES, fields.plane(2, 4, quad, 0))));
        halves!(half => {
            // Read as if it were normal, a subnormal scale has a spurious leading one. Only then is the corrected
            // value, `2 · normal − 2⁻⁷`, the smaller of the two.
            let normal = s.as_floats(s.add_words(s.shift_left(fields.byte(half), 20), s.splat_word((127 - 8) << 23)));
            Self::centred(s, s.min(normal, s.sub(s.add(normal, normal), s.splat(1.0 / 128.0))))
        })
    }
}
