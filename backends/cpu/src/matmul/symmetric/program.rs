//! Traces a symmetric format's matmul as a [`TileProgram`].

use bytemuck::Pod;
use tensorweld_codegen::offload::{InputLayout, TileProgram};
use tensorweld_graph::DType;

use super::blocks::{Block, Group};
use super::multiply::{fold, weight};
use crate::matmul::programs::{assemble, assemble_floats};
use crate::simd::Simd;
use crate::simd::tracer::{Tracer, Value, trace_panels};

/// The program for the tile layout of the instruction set `S`.
pub(super) fn trace<S: Simd, B: Block + Pod>(activations: DType) -> TileProgram {
    if const { S::WIDE_BIAS == 0.0 } {
        trace_with::<S, B, false>(activations)
    } else {
        trace_with::<S, B, true>(activations)
    }
}

fn trace_with<S: Simd, B: Block + Pod, const IS_BIASED: bool>(activations: DType) -> TileProgram {
    let s = Tracer::<S, IS_BIASED>::new();
    let quads = B::Group::QUADS;
    let block = B::zeroed();
    let bytes = bytemuck::bytes_of(&block);
    let unpack = |part: usize, panel: usize| {
        let mut codes = vec![None; quads];
        block.unpack::<Tracer<S, IS_BIASED>, 1, false>(s, panel, part, |quad: usize, [own]: [Value; 1]| {
            codes[quad] = Some(own)
        });
        let mut words = Vec::from_iter(codes.into_iter().flatten());
        let scale = block.scales(s, panel);
        if activations == DType::F32 {
            return (0..4 * quads).map(|input| weight::<_, B::Group>(s, words[input / 4], input % 4, scale)).collect();
        }
        words.push(scale);
        words
    };
    let groups = (0..B::PARTS).map(|part| trace_panels(bytes, &|panel| unpack(part, panel))).collect();
    if activations == DType::F32 {
        return assemble_floats(bytes.len(), groups);
    }
    assemble(InputLayout::Int8(4 * quads), bytes.len(), groups, &|group| {
        let input = group.trailer();
        let sum = group.dot(0..quads, IS_BIASED && B::Group::WIDE);
        fold::<_, B::Group>(s, group.sum, sum, group.weights[quads], input.scale, input.negated_sum)
    })
}
