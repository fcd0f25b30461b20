//! The tile layouts of Q4_1, Q5_0 and Q5_1, whose block is one group.

use tensorweld_formats::Format;

use super::codec::Codec;
use super::panel::{Panel, Scale};
use super::repack::{RepackPlan, map};
use crate::matmul::routines::swap_position_bits;
use crate::matmul::unroll::unrolled;
use crate::simd::Simd;

/// Q4_1. A tile has `d`, `m`, and a plane of four bits.
pub(crate) struct Q4One;

impl Codec for Q4One {
    const FORMAT: Format = Format::Q4_1;
    const MAX_CODE: u8 = 15;

    fn plan_repack(plan: &mut RepackPlan) {
        plan.push_floats();
        plan.push_code_plane(0, 0..4);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, panel.plane(4, 4, quad, 0)));
        [with_offset(panel); 2]
    }
}

/// Q5_0. A tile has `d`, and planes of one and of four bits.
pub(crate) struct Q5Zero;

impl Codec for Q5Zero {
    const FORMAT: Format = Format::Q5_0;
    const MAX_CODE: u8 = 31;
    const ZERO: Option<u8> = Some(16);

    fn plan_repack(plan: &mut RepackPlan) {
        plan_five_bits(plan);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, panel.planes(2, [1, 4], quad)));
        [Self::centred(panel.s, panel.f16(0)); 2]
    }
}

/// Q5_1. A tile has `d`, `m`, and planes of one and of four bits.
pub(crate) struct Q5One;

impl Codec for Q5One {
    const FORMAT: Format = Format::Q5_1;
    const MAX_CODE: u8 = 31;

    fn plan_repack(plan: &mut RepackPlan) {
        plan_five_bits(plan);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, _: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        unrolled!(quad in quads => sink(quad, panel.planes(4, [1, 4], quad)));
        [with_offset(panel); 2]
    }
}

/// Appends the block's floats, a plane of one bit and a plane of four.
fn plan_five_bits(plan: &mut RepackPlan) {
    plan.push_floats();
    // Bit `4 · quad + byte` moves to `8 · byte + quad`. As a transpose, that takes fewer operations than as shifts.
    plan.push_mapped(plan.code_bits(0..32, 4..5), |column| {
        map(column, |bits| {
            let bits = swap_position_bits(swap_position_bits(bits, 4, 1), 3, 0);
            swap_position_bits(swap_position_bits(bits, 2, 1), 1, 0)
        })
    });
    plan.push_code_plane(0, 0..4);
}

#[inline(always)]
fn with_offset<S: Simd>(panel: Panel<'_, S>) -> Scale<S> {
    [panel.f16(0), panel.s.sub(panel.s.splat(0.0), panel.f16(2))]
}
