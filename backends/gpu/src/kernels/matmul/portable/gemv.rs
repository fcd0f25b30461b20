//! The portable GEMV, for one row or a few, where memory bandwidth is the limit.
//!
//! A cube takes one weight tile. Each run of eight units takes one split of K, with a pair of outputs to a unit, and
//! the splits are then added in order through shared memory. So even 5,120 outputs make 320 cubes, and every weight of
//! a short matrix is loaded at once.

use cubecl::prelude::*;

use super::dot::{UnitTile, add_dots, add_floats};
use super::rows::RowBlock;
use super::slice::{MatmulBuffers, OutputSlice};
use super::spec::{DotMethod, MAX_SPLITS};
use crate::definition::UNITS;
use crate::intrinsics::await_inputs;
use crate::kernels::quads::filled;
use crate::weights::layout::{PAIRS, TILE};

/// Computes one weight tile of a slice for a block of `rows`. `partials` has space for the sums of every split, and
/// `one` is the batch table's opaque 1.
#[cube]
pub(crate) fn multiply(
    slice: &mut OutputSlice,
    tile: usize,
    block: &RowBlock,
    one: f32,
    partials: &mut SharedMemory<f32>,
    #[comptime] rows: usize,
) {
    let unit = UNIT_POS_X as usize;
    let elements = comptime![rows * TILE];
    let tiles = comptime![slice.tiles];
    let mut totals = Sequence::<f32>::new();
    #[unroll]
    for index in 0..slice.matmuls.len() {
        let matmul = &slice.matmuls[index];
        let splits = comptime![matmul.spec.splits()];
        if comptime![index > 0] {
            sync_cube();
        }
        sum_own_split(matmul, block.matrix * tiles + tile, block, partials, rows);
        sync_cube();
        let mut total = 0.0f32;
        if unit < elements {
            for split in 0..splits {
                total = fma(partials[split * elements + unit], one, total);
            }
        }
        totals.push(total);
    }
    if unit < elements {
        let element = slice.element(block, unit / TILE, tile * TILE + unit % TILE);
        let result = slice.epilogue.combine(totals, element);
        slice.epilogue.store(element, result);
    }
}

/// Sums this unit's split, and leaves the sums in `partials` as `[split, row, output]`.
#[cube]
fn sum_own_split(
    matmul: &MatmulBuffers,
    tile: usize,
    block: &RowBlock,
    partials: &mut SharedMemory<f32>,
    #[comptime] rows: usize,
) {
    let unit = UNIT_POS_X as usize;
    let spec = comptime![matmul.spec];
    let k_tiles = comptime![spec.activations.k_tiles()];
    let split_k_tiles = comptime![spec.split_k_tiles()];
    let split = unit / comptime![UNITS / MAX_SPLITS];
    let first = split * split_k_tiles;
    let mut tiles = Sequence::<usize>::new();
    tiles.push(tile);

    await_inputs();
    let mut own_rows = Sequence::<usize>::new();
    #[unroll]
    for row in 0..rows {
        own_rows.push(row);
    }
    let unit_tile = UnitTile { tiles, pair: unit % PAIRS, rows: own_rows };
    let mut sums = filled::<f32>(0.0f32, unit_tile.size());
    for k_tile in first..(first + split_k_tiles).min(k_tiles) {
        let activations = matmul.activation_tile(block, k_tile);
        if comptime![spec.method == DotMethod::Floats] {
            add_floats(&matmul.matrix, &activations, k_tile, &unit_tile, &mut sums, comptime![rows == 1]);
        } else {
            add_dots(&matmul.matrix, &activations, k_tile, &unit_tile, &mut sums, spec.group, comptime![rows == 1]);
        }
    }
    store_partials(&sums, &unit_tile, split, partials, rows);
}

/// Leaves a unit's sums among those of its split.
#[cube]
fn store_partials(
    sums: &Array<f32>,
    unit_tile: &UnitTile,
    split: usize,
    partials: &mut SharedMemory<f32>,
    #[comptime] rows: usize,
) {
    #[unroll]
    for index in 0..comptime![2 * rows] {
        partials[(split * rows + comptime![index % rows]) * TILE + comptime![index / rows * PAIRS] + unit_tile.pair] =
            sums[index];
    }
}
