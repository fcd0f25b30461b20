//! Traces an affine format's matmul as a [`TileProgram`].

use tensorweld_codegen::offload::{InputLayout, TileProgram};
use tensorweld_formats::Format;
use tensorweld_graph::DType;

use super::arithmetic::{scaled, weight};
use super::codec::{Codec, GROUP, QUADS, zero_point};
use super::panel::{Line, Panel};
use crate::matmul::programs::{assemble, assemble_floats};
use crate::simd::tracer::{Tracer, Value, trace_panels};
use crate::simd::{Portable, Simd};

/// What tracing needs to know about a format. It has no type parameter for the format, so the rest is compiled once.
struct Unpacker<const IS_BIASED: bool> {
    format: Format,
    /// Gives a group's quads of codes, and then the scale and the offset of each half.
    unpack: fn(Panel<'_, Tracer<Portable, IS_BIASED>>, usize) -> Vec<Value>,
    scale_per_16: bool,
    zero_point: Option<u32>,
}

/// The format's program. `IS_BIASED` says that its codes are wide, and that the instruction set has those unsigned.
pub(super) fn trace<C: Codec, const IS_BIASED: bool>(activations: DType) -> TileProgram {
    let unpack = |panel: Panel<'_, _>, group| {
        let mut quads = [None; QUADS];
        let scales = C::unpack(panel, group, |quad, codes| quads[quad] = Some(codes));
        quads.into_iter().flatten().chain(scales.into_iter().flatten()).collect()
    };
    let zero_point = zero_point::<Tracer<Portable, IS_BIASED>, C>();
    Unpacker::<IS_BIASED> { format: C::FORMAT, unpack, scale_per_16: C::SCALE_PER_16, zero_point }.trace(activations)
}

impl<const IS_BIASED: bool> Unpacker<IS_BIASED> {
    #[inline(never)]
    fn trace(&self, activations: DType) -> TileProgram {
        let s = Tracer::<Portable, IS_BIASED>::new();
        let block = vec![Line::default(); self.format.block_bytes()];
        let bytes: &[u8] = bytemuck::cast_slice(&block);
        let scale = |words: &[Value], half: usize| [words[QUADS + 2 * half], words[QUADS + 2 * half + 1]];
        let groups = |finish: &dyn Fn(Vec<Value>) -> Vec<Value>| {
            let of_group =
                |group| trace_panels(bytes, &|index| finish((self.unpack)(Panel { s, block: &block, index }, group)));
            (0..self.format.block_weights() / GROUP).map(of_group).collect()
        };
        if activations == DType::F32 {
            let half = |input: usize| usize::from(self.scale_per_16 && input >= GROUP / 2);
            let weights = |words: Vec<Value>| {
                (0..GROUP).map(|input| weight(s, words[input / 4], input % 4, scale(&words, half(input)))).collect()
            };
            return assemble_floats(bytes.len(), groups(&weights));
        }
        assemble(InputLayout::Int8(GROUP), bytes.len(), groups(&|words| words), &|group| {
            let input = group.trailer();
            let minus = |sum| s.mul_words(sum, s.splat_word(u32::MAX));
            let second_half_sum = s.add_words(input.integer_sum, minus(input.first_half_sum));
            let halves = match self.scale_per_16 {
                true => vec![(0..QUADS / 2, input.first_half_sum), (QUADS / 2..QUADS, second_half_sum)],
                false => vec![(0..QUADS, input.integer_sum)],
            };
            let mut products = None;
            let mut offsets = Vec::new();
            for (half, (quads, input_sum)) in halves.into_iter().enumerate() {
                let [scale, offset] = scale(&group.weights, half);
                let mut sum = group.dot(quads, IS_BIASED);
                match self.zero_point {
                    Some(zero) => sum = s.add_words(sum, s.mul_words(input_sum, s.splat_word(zero.wrapping_neg()))),
                    None => offsets.push(offset),
                }
                products = Some(scaled(s, products, sum, scale));
            }
            let y = s.mul_add(products.expect("a group has a half"), input.scale, group.sum);
            let first = s.mul(input.scale, s.convert(minus(input.first_half_sum)));
            let negated_sums =
                if self.scale_per_16 { [first, s.sub(input.negated_sum, first)] } else { [input.negated_sum; 2] };
            offsets.into_iter().zip(negated_sums).fold(y, |y, (offset, negated_sum)| s.mul_add(negated_sum, offset, y))
        })
    }
}
