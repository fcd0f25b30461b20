//! The tile layout of MLX's affine formats. A block has the scale and the bias, and then for each group a plane of high
//! bits and, unless the width is a power of two, a plane of low bits.

use tensorweld_formats::{Affine, Format};
use tensorweld_graph::DType;

use super::codec::{Codec, GROUP};
use super::panel::{Panel, Scale};
use super::repack::RepackPlan;
use crate::matmul::routines::Routines;
use crate::matmul::unroll::{halves, unrolled};
use crate::simd::Simd;

/// The routines for one of MLX's formats, or `None` unless the activations are floats, or int8 in groups of 32.
pub(crate) fn routines<S: Simd>(format: Affine, activations: DType) -> Option<Routines<S>> {
    let floats = Affine::FLOATS.iter().position(|&floats| floats == format.floats())?;
    macro_rules! each {
        ($value:expr, $name:ident in [$($choice:literal)*] => $body:expr) => {
            match $value {
                $($choice => {
                    const $name: usize = $choice;
                    $body
                })*
                _ => None,
            }
        };
    }
    each!(format.bits(), BITS in [1 2 3 4 5 6 8] => each!(format.group(), WEIGHTS in [32 64 128] =>
        each!(floats, FLOATS in [0 1 2] => super::multiply::routines::<S, Mlx<BITS, WEIGHTS, FLOATS>>(activations))))
}

/// The format with codes of `BITS` bits, `WEIGHTS` weights in a block, and scales in `Affine::FLOATS[FLOATS]`.
struct Mlx<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize>;

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize> Mlx<BITS, WEIGHTS, FLOATS> {
    const AFFINE: Affine = Affine::new(BITS, WEIGHTS, Affine::FLOATS[FLOATS]).expect("MLX has this format");
}

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize> Codec for Mlx<BITS, WEIGHTS, FLOATS> {
    const FORMAT: Format = Format::Affine(Self::AFFINE);
    const MAX_CODE: u8 = u8::MAX >> (8 - BITS);

    fn plan_repack(plan: &mut RepackPlan) {
        plan_repack(Self::AFFINE, plan);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(const { 2 * Self::AFFINE.floats().block_bytes() }, 4 * BITS, group);
        unrolled!(quad in quads => sink(quad, if const { BITS == 8 } {
            s.wide_codes(s.xor(fields.word(4 * quad), s.splat_word(0x8080_8080)))
        } else if const { BITS.is_power_of_two() } {
            fields.plane(0, BITS, quad, 0)
        } else {
            fields.planes(0, const { Self::AFFINE.planes() }, quad)
        }));
        let [scale, bias] = halves!(term => match const { Self::AFFINE.floats() } {
            Format::BF16 => s.as_floats(s.shift_left(panel.half(2 * term), 16)),
            Format::F16 => panel.f16(2 * term),
            _ => s.as_floats(panel.word(4 * term)),
        });
        let offset = if BITS == 8 { s.mul(scale, s.splat(S::WIDE_BIAS - 128.0)) } else { s.splat(0.0) };
        [[scale, s.sub(offset, bias)]; 2]
    }
}

#[inline(never)]
fn plan_repack(format: Affine, plan: &mut RepackPlan) {
    let [_, low_bits] = format.planes();
    plan.push_floats();
    for group in 0..format.group() / GROUP {
        plan.push_code_plane(group, low_bits..format.bits());
        plan.push_code_plane(group, 0..low_bits);
    }
}
