//! MLX's affine formats: the scale, the bias, and for each group a plane of high bits and perhaps one of low bits.

use tensorweld_formats::{Affine, Format};
use tensorweld_graph::DType;

use super::columns::{Column, Fields, Rows};
use super::panel::Panel;
use super::{Codec, GROUP, QUADS, Routines, Scale, halves, unrolled};
use crate::simd::Simd;

/// As [`super::routines`].
pub(in super::super) fn routines<S: Simd>(format: Affine, activations: DType) -> Option<Routines<S>> {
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
        each!(floats, FLOATS in [0 1 2] => super::routines::<S, Mlx<BITS, WEIGHTS, FLOATS>>(activations))))
}

struct Mlx<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize>;

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize> Mlx<BITS, WEIGHTS, FLOATS> {
    const AFFINE: Affine = Affine::new(BITS, WEIGHTS, Affine::FLOATS[FLOATS]).expect("MLX has this format");
}

impl<const BITS: usize, const WEIGHTS: usize, const FLOATS: usize> Codec for Mlx<BITS, WEIGHTS, FLOATS> {
    const FORMAT: Format = Format::Affine(Self::AFFINE);
    const LARGEST: u8 = u8::MAX >> (8 - BITS);

    fn repack(file: &Rows, fields: &mut Fields<'_>) {
        repack(Self::AFFINE, file, fields);
    }

    #[inline(always)]
    fn unpack<S: Simd>(p: Panel<'_, S>, group: usize, mut sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2] {
        let (s, own) = (p.s, p.group(const { Self::AFFINE.header_bytes() }, 4 * BITS, group));
        unrolled!(quad in quads => sink(quad, if const { BITS == 8 } {
            s.wide_codes(s.xor(own.word(4 * quad), s.splat_word(0x8080_8080)))
        } else if const { BITS.is_power_of_two() } {
            own.plane(0, BITS, quad, 0)
        } else {
            own.planes(0, const { Self::AFFINE.planes() }, quad)
        }));
        let [scale, bias] = halves!(term => match const { Self::AFFINE.floats() } {
            Format::BF16 => s.as_floats(s.shift_left(p.half(2 * term), 16)),
            Format::F16 => p.f16(2 * term),
            _ => s.as_floats(p.word(4 * term)),
        });
        let offset = if BITS == 8 { s.mul(scale, s.splat(S::WIDE_BIAS - 128.0)) } else { s.splat(0.0) };
        [[scale, s.sub(offset, bias)]; 2]
    }
}

#[inline(never)]
fn repack(format: Affine, file: &Rows, fields: &mut Fields<'_>) {
    let (bits, header, [high, low]) = (format.bits(), format.header_bytes(), format.planes());
    for term in [0, header / 2].map(|at| file.at(at)) {
        if header == 8 { fields.word(&term) } else { fields.half(&term) }
    }
    for group in 0..format.group() / GROUP {
        let quads: [Column; QUADS] = std::array::from_fn(|quad| {
            let (first, mask) = (8 * header + 4 * bits * (group * QUADS + quad), (1 << bits) - 1);
            let byte = |stream: u32, nth: usize| (stream >> (first % 8 + nth * bits) & mask) << (8 * nth);
            file.at(first / 8).map(|stream| byte(stream, 0) | byte(stream, 1) | byte(stream, 2) | byte(stream, 3))
        });
        fields.plane_of(high, |quad| (&quads[quad], low));
        fields.plane_of(low, |quad| (&quads[quad], 0));
    }
}
