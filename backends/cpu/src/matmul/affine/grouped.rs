//! The tile layout of the formats of MLX, AWQ and GPTQ. A block has the scale and any offset, and then for each group a
//! plane of high bits and, unless the width is a power of two, a plane of low bits.

use tensorweld_formats::{Affine, Format, Offset};
use tensorweld_graph::DType;

use super::codec::{Codec, GROUP};
use super::panel::{Panel, Scale};
use super::repack::RepackPlan;
use crate::matmul::routines::Routines;
use crate::matmul::unroll::{halves, unrolled};
use crate::simd::Simd;

/// The routines for one of these formats, or `None` unless the activations are floats, or int8 in groups of 32.
pub(crate) fn routines<S: Simd>(format: Affine, activations: DType) -> Option<Routines<S>> {
    let floats = Affine::FLOATS.iter().position(|&floats| floats == format.floats())?;
    let offset = Offset::ALL.iter().position(|&offset| offset == format.offset())?;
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
    macro_rules! among {
        (offset $offset:tt, bits $bits:tt, groups $groups:tt, floats $floats:tt) => {
            each!(offset, OFFSET in $offset => each!(format.bits(), BITS in $bits =>
                each!(format.group(), WEIGHTS in $groups => each!(floats, FLOATS in $floats =>
                    super::multiply::routines::<S, Grouped<BITS, WEIGHTS, FLOATS, OFFSET>>(activations)))))
        };
    }
    match (format.offset(), format.bits()) {
        (Offset::Bias, _) => among!(offset [0], bits [1 2 3 4 5 6 8], groups [32 64 128], floats [0 1 2]),
        (_, 4) => among!(offset [1 2], bits [4], groups [32 64 128], floats [0 1]),
        _ => among!(offset [2], bits [8], groups [128], floats [0 1]),
    }
}

/// The format with codes of `BITS` bits, `WEIGHTS` weights in a block, scales in `Affine::FLOATS[FLOATS]`, and the offset
/// `Offset::ALL[OFFSET]`.
struct Grouped<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize, const OFFSET: usize>;

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize, const OFFSET: usize>
    Grouped<BITS, WEIGHTS, FLOATS, OFFSET>
{
    const AFFINE: Affine = Affine::new(BITS, WEIGHTS, Affine::FLOATS[FLOATS])
        .expect("MLX has this format")
        .with_offset(Offset::ALL[OFFSET])
        .expect("the format has this offset");
}

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize, const OFFSET: usize> Codec
    for Grouped<BITS, WEIGHTS, FLOATS, OFFSET>
{
    const FORMAT: Format = Format::Affine(Self::AFFINE);
    const MAX_CODE: u8 = u8::MAX >> (8 - BITS);

    fn plan_repack(plan: &mut RepackPlan) {
        plan_repack(Self::AFFINE, plan);
    }

    #[inline(always)]
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let s = panel.s;
        let fields = panel.group(const { Self::AFFINE.header_bytes() }, 4 * BITS, group);
        unrolled!(quad in quads => sink(quad, if const { BITS == 8 } {
            s.wide_codes(s.xor(fields.word(4 * quad), s.splat_word(0x8080_8080)))
        } else if const { BITS.is_power_of_two() } {
            fields.plane(0, BITS, quad, 0)
        } else {
            fields.planes(0, const { Self::AFFINE.planes() }, quad)
        }));
        // A symmetric format has no second float, and loads its first one twice.
        let has_offset = const { !matches!(Self::AFFINE.offset(), Offset::Symmetric) };
        let [scale, stored_offset] = halves!(term => match const { Self::AFFINE.floats() } {
            Format::BF16 => s.as_floats(s.shift_left(panel.half(2 * term * usize::from(has_offset)), 16)),
            Format::F16 => panel.f16(2 * term * usize::from(has_offset)),
            _ => s.as_floats(panel.word(4 * term)),
        });
        // What unpacking has added to each code.
        let raised_by = if BITS == 8 { S::WIDE_BIAS - 128.0 } else { 0.0 };
        let subtracted = match const { Self::AFFINE.offset() } {
            Offset::Bias if BITS == 8 => s.sub(s.mul(scale, s.splat(raised_by)), stored_offset),
            Offset::Bias => s.sub(s.splat(0.0), stored_offset),
            Offset::ZeroPoint => s.mul(scale, stored_offset),
            Offset::Symmetric => s.mul(scale, s.splat(raised_by + f32::from(Self::AFFINE.midpoint()))),
        };
        [[scale, subtracted]; 2]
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
