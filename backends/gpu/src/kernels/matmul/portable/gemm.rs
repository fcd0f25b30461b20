//! The portable GEMM, for many rows, where arithmetic is the limit.
//!
//! A cube takes an output tile of [`GEMM_TILES`] weight tiles by [`GEMM_ROWS`] rows, and each plane of 32 units has a
//! part of that. The splits of K follow each other. Activations pass through shared memory, and each K tile is loaded
//! into registers while the one before it is used. Weights go straight to registers.

use cubecl::prelude::*;

use super::dot::{UnitTile, add_dots, add_floats};
use super::rows::{ActivationTile, RowBlock};
use super::simdgroup::SimdgroupShared;
use super::slice::{MatmulBuffers, OutputSlice};
use super::spec::{DotMethod, GEMM_ROWS, GEMM_TILES, PLANE_ROWS, PLANE_TILES, PLANES_ALONG_OUTPUTS};
use crate::definition::{Quad, UNITS};
use crate::kernels::matmul::activations::{ActivationLayout, K_TILE_QUADS};
use crate::kernels::matmul::epilogue::OutputElement;
use crate::kernels::quads::filled;
use crate::weights::layout::{PAIRS, TILE};

/// A cube's shared memory.
#[derive(CubeType, Clone)]
pub(crate) struct GemmShared {
    /// K tiles of the block's rows, as `[buffer, row, quad]`.
    activations: SharedMemory<Quad<u32>>,
    simdgroup: SimdgroupShared,
    /// The K tiles that are held: one or two. With double buffering, one barrier for each K tile is enough.
    #[cube(comptime)]
    buffers: usize,
}

#[cube]
impl GemmShared {
    pub fn new(#[comptime] buffers: usize, #[comptime] rows: usize) -> GemmShared {
        GemmShared {
            activations: SharedMemory::new(comptime![buffers * rows * K_TILE_QUADS]),
            simdgroup: SimdgroupShared::new(),
            buffers,
        }
    }
}

/// Computes the output tile of a slice's `cube`th cube, for a block of rows. `one` is the batch table's opaque 1.
#[cube]
pub(crate) fn multiply(slice: &mut OutputSlice, cube: usize, block: &RowBlock, one: f32, shared: &GemmShared) {
    let plane = UNIT_POS_X as usize / 32;
    let last_tile = comptime![slice.tiles - 1];
    let first_tile = (cube * PLANES_ALONG_OUTPUTS + plane % PLANES_ALONG_OUTPUTS) * PLANE_TILES;
    let mut tiles = Sequence::<usize>::new();
    let matrix_start = block.matrix * comptime![slice.tiles];
    #[unroll]
    for tile in 0..PLANE_TILES {
        tiles.push(matrix_start + (first_tile + tile).min(last_tile));
    }
    let first_row = plane / PLANES_ALONG_OUTPUTS * PLANE_ROWS;
    // Of each eight rows, a unit has two neighbours, as in the accumulator fragment of an MMA.
    let mut rows = Sequence::<usize>::new();
    #[unroll]
    for nth in 0..PLANE_ROWS / 4 {
        rows.push(first_row + UNIT_POS_X as usize % 4 * 2 + comptime![nth / 2 * 8 + nth % 2]);
    }
    let unit_tile = UnitTile { tiles, pair: UNIT_POS_X as usize / 4 % PAIRS, rows };

    let mut totals = Sequence::<Array<f32>>::new();
    let count = slice.matmuls.len();
    let own_tile = matrix_start + (cube * GEMM_TILES + plane).min(last_tile);
    #[unroll]
    for index in 0..count {
        totals.push(sum_over_k(&slice.matmuls[index], &unit_tile, own_tile, block, one, shared));
    }
    let unit_rows = unit_tile.rows.len();
    #[unroll]
    for output in 0..comptime![2 * PLANE_TILES] {
        // An output's loads come before its stores, so that they are in flight together.
        let mut elements = Sequence::<OutputElement>::new();
        let mut results = Sequence::<f32>::new();
        #[unroll]
        for row in 0..unit_rows {
            let mut values = Sequence::<f32>::new();
            #[unroll]
            for index in 0..count {
                values.push(totals[index][comptime![output * unit_rows + row]]);
            }
            elements.push(slice.element(
                block,
                unit_tile.rows[row],
                first_tile * TILE + comptime![output * PAIRS] + unit_tile.pair,
            ));
            results.push(slice.epilogue.combine(values, elements[row]));
        }
        #[unroll]
        for row in 0..unit_rows {
            slice.epilogue.store(elements[row], results[row]);
        }
    }
}

/// The main loop over K for one matmul, which returns this unit's totals. `own_tile` is the weight tile that the unit's
/// plane unpacks for simdgroup matrices.
#[cube]
fn sum_over_k(
    matmul: &MatmulBuffers,
    unit_tile: &UnitTile,
    own_tile: usize,
    block: &RowBlock,
    one: f32,
    shared: &GemmShared,
) -> Array<f32> {
    let matrix = &matmul.matrix;
    let spec = comptime![matmul.spec];
    let rows = comptime![GEMM_ROWS];
    let last = comptime![spec.activations.k_tiles() - 1];
    let quads = comptime![spec.activations.quads()];
    let mut totals = filled::<f32>(0.0f32, unit_tile.size());
    let mut sums = filled::<f32>(0.0f32, unit_tile.size());
    let mut staged = shared.activations;
    let mut prefetched = Array::<Quad<u32>>::new(comptime![(rows * quads).div_ceil(UNITS)]);
    prefetch(&matmul.activation_tile(block, 0usize), &mut prefetched, rows);

    for k_tile in 0..comptime![last + 1] {
        let buffer = k_tile % shared.buffers;
        #[unroll]
        for nth in 0..comptime![(rows * quads).div_ceil(UNITS)] {
            let index = UNIT_POS_X as usize + nth * UNITS;
            if index < rows * quads {
                staged[(buffer * rows + index / quads) * K_TILE_QUADS + index % quads] = prefetched[nth];
            }
        }
        sync_cube();
        prefetch(&matmul.activation_tile(block, (k_tile + 1).min(last)), &mut prefetched, rows);

        let layout = comptime![ActivationLayout::Shared { rows }];
        let activations =
            ActivationTile { quads: staged.to_slice(), block: block.clone(), index: buffer, uses: 1usize, layout };
        if comptime![spec.method == DotMethod::Simdgroup] {
            shared.simdgroup.add(matrix, &activations, k_tile, own_tile, unit_tile, &mut sums, spec.group);
        } else if unit_tile.rows[0] / PLANE_ROWS * PLANE_ROWS <= block.rows_after {
            // Most experts have too few rows for all planes.
            if comptime![spec.method == DotMethod::IntDot] {
                add_dots(matrix, &activations, k_tile, unit_tile, &mut sums, spec.group, false);
            } else {
                add_floats(matrix, &activations, k_tile, unit_tile, &mut sums, false);
            }
        }
        if (k_tile + 1) % comptime![spec.split_k_tiles()] == 0 || k_tile == last {
            end_split(&mut sums, &mut totals, one, unit_tile.size());
        }
        if comptime![shared.buffers == 1] {
            sync_cube();
        }
    }
    sync_cube();
    totals
}

/// Loads this unit's part of a K tile into registers.
#[cube]
fn prefetch(activations: &ActivationTile, registers: &mut Array<Quad<u32>>, #[comptime] rows: usize) {
    let quads = comptime![activations.layout.quads()];
    #[unroll]
    for nth in 0..comptime![(rows * quads).div_ceil(UNITS)] {
        let index = (UNIT_POS_X as usize + nth * UNITS).min(rows * quads - 1);
        registers[nth] = activations.quad(index / quads, index % quads);
    }
}

/// Adds a finished split's sums to the totals, and clears them for the next.
#[cube]
fn end_split(sums: &mut Array<f32>, totals: &mut Array<f32>, one: f32, #[comptime] size: usize) {
    #[unroll]
    for index in 0..size {
        totals[index] = fma(sums[index], one, totals[index]);
        sums[index] = 0.0;
    }
}
