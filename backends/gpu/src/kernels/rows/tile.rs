//! Finishes a unit's quads of a row tile by any Hadamard transform, and stores them as floats or as int8.

use cubecl::prelude::*;

use super::schedule::RowTiling;
use crate::definition::{Quad, UNITS};
use crate::kernels::matmul::activations::{quantise, store_in_k_tile};
use crate::kernels::matmul::tensor_core::{PackedLayout, PackedRow};
use crate::kernels::quads::{UNCHECKED_LEN, quad};
use crate::kernels::subwarp::SubWarps;
use crate::weights::layout::K_BLOCK;

/// A unit's quads of a finished row tile.
#[derive(CubeType)]
pub(super) struct TileQuads {
    /// The quads. Those past the row's end mean nothing.
    pub quads: Array<Quad<f32>>,
    pub row: usize,
    /// The tile's index in its row.
    row_tile: usize,
    subwarps: SubWarps,
    #[cube(comptime)]
    pub tiling: RowTiling,
}

#[cube]
impl TileQuads {
    /// The index in its row of one of this unit's quads.
    pub fn own_quad(&self, #[comptime] nth_quad: usize) -> usize {
        own_quad(self.row_tile, nth_quad, comptime![self.tiling])
    }
}

#[cube]
pub(super) fn own_quad(row_tile: usize, #[comptime] nth_quad: usize, #[comptime] tiling: RowTiling) -> usize {
    (row_tile * comptime![tiling.quads_per_unit()] + nth_quad) * UNITS + UNIT_POS_X as usize
}

/// Finishes a row tile by its Hadamard transform, if it has one. The butterflies go from near to far: within a quad,
/// between units, and between a unit's own quads.
#[cube]
pub(super) fn finish_tile(
    subwarps: &SubWarps,
    row: usize,
    sources: Sequence<Quad<f32>>,
    row_tile: usize,
    #[comptime] tiling: RowTiling,
) -> TileQuads {
    let quads_per_unit = comptime![tiling.quads_per_unit()];
    let mut quads = Array::<Quad<f32>>::new(quads_per_unit);
    #[unroll]
    for nth_quad in 0..quads_per_unit {
        if comptime![tiling.block > 1] {
            quads[nth_quad] = rotate_in_subwarp(subwarps, sources[nth_quad], tiling.block);
        } else {
            quads[nth_quad] = sources[nth_quad];
        }
    }
    #[unroll]
    for level in 0..comptime![quads_per_unit.ilog2()] {
        #[unroll]
        for low in 0..quads_per_unit {
            let high = comptime![low | 1 << level];
            if comptime![low != high] {
                let sum = quads[low] + quads[high];
                let difference = quads[low] - quads[high];
                quads[low] = sum;
                quads[high] = difference;
            }
        }
    }
    TileQuads { quads, row, row_tile, subwarps: subwarps.clone(), tiling }
}

/// Scales a Hadamard block, and does its butterflies within a quad and between the units of a sub-warp.
#[cube]
pub(super) fn rotate_in_subwarp(subwarps: &SubWarps, source: Quad<f32>, #[comptime] block: usize) -> Quad<f32> {
    let x = source * Quad::new(comptime![(block as f32).sqrt().recip()]);
    let mut y = quad::<f32>(x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]);
    if comptime![block > 2] {
        y = quad::<f32>(y[0] + y[2], y[1] + y[3], y[0] - y[2], y[1] - y[3]);
    }
    #[unroll]
    for level in 0..comptime![(block / 4).clamp(1, UNITS).ilog2()] {
        let distance = comptime![1usize << level];
        let sign = select(UNIT_POS_X as usize & distance == 0, 1.0f32, -1.0f32);
        y = fma(y, Quad::new(sign), subwarps.shuffle_xor(y, distance));
    }
    y
}

/// Stores a unit's quads float by float, in a row that starts at `first`.
#[cube]
pub(super) fn scatter(tile: &TileQuads, output: &mut SliceMut<f32>, first: usize) {
    #[unroll]
    for nth_quad in 0..comptime![tile.tiling.quads_per_unit()] {
        let position = 4 * tile.own_quad(nth_quad);
        let quad = tile.quads[nth_quad];
        #[unroll]
        for lane in 0..4usize {
            if position + lane < comptime![tile.tiling.width] {
                output[first + position + lane] = quad[lane];
            }
        }
    }
}

/// Stores a result of any width.
#[cube]
pub(super) fn write_floats(tile: &TileQuads, output: &mut Array<f32>) {
    scatter(tile, &mut output.slice_mut(0usize, UNCHECKED_LEN), tile.row * comptime![tile.tiling.width]);
}

/// Stores a result whose width is whole quads.
#[cube]
pub(super) fn write_quads(tile: &TileQuads, output: &mut Array<Quad<f32>>) {
    let row_quads = comptime![tile.tiling.width / 4];
    #[unroll]
    for nth_quad in 0..comptime![tile.tiling.quads_per_unit()] {
        let position = tile.own_quad(nth_quad);
        if position < row_quads {
            output[tile.row * row_quads + position] = tile.quads[nth_quad];
        }
    }
}

/// Quantises to the int8 that matmuls read: the portable K tiles or, if `packed` is given, the GEMM's layout for a
/// batch of `rows`. Along the last axis, the last K block is padded with zeros.
#[cube]
pub(super) fn write_int8(
    tile: &TileQuads,
    output: &mut Array<u32>,
    rows: usize,
    #[comptime] group: usize,
    #[comptime] packed: Option<PackedLayout>,
) {
    let tiling = comptime![tile.tiling];
    #[unroll]
    for nth_quad in 0..comptime![tiling.quads_per_unit()] {
        let position = tile.own_quad(nth_quad);
        let x = select(4 * position % tiling.padded_run < tiling.run, tile.quads[nth_quad], Quad::new(0.0f32));
        let bytes = quantise(x, &tile.subwarps, group, comptime![packed.is_some_and(PackedLayout::has_sums)]);
        if position < comptime![tiling.padded_width() / 4] {
            if comptime![packed.is_some()] {
                PackedRow::in_gemm(tile.row, rows, comptime![packed.unwrap()]).store_quantised(output, position, bytes);
            } else {
                store_in_k_tile(output, tile.row, position, bytes, comptime![tiling.padded_width() / K_BLOCK]);
            }
        }
    }
}
