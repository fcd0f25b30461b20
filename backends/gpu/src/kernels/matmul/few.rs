//! Products for a few rows, where memory is the limit.
//!
//! A cube takes one tile, and its units take the splits side by side. So even 5,120 outputs make 320 cubes, with every
//! weight of a short matrix requested at once.

use cubecl::prelude::*;

use super::block::Block;
use super::engines::{Share, add_dots, add_floats};
use super::piece::{Piece, Product};
use super::{Engine, MAX_SPLITS};
use crate::definition::UNITS;
use crate::intrinsics::await_inputs;
use crate::kernels::quads::filled;
use crate::weights::layout::{PAIRS, TILE};

/// Computes a tile for a block of `rows`. `board` has room for every split's sums.
#[cube]
pub(crate) fn tile(
    piece: &mut Piece,
    tile: usize,
    block: &Block,
    one: f32,
    board: &mut SharedMemory<f32>,
    #[comptime] rows: usize,
) {
    let (unit, cells, tiles) = (UNIT_POS_X as usize, comptime![rows * TILE], comptime![piece.tiles]);
    let mut totals = Sequence::<f32>::new();
    #[unroll]
    for index in 0..piece.matmuls.len() {
        let product = &piece.matmuls[index];
        let splits = comptime![product.spec.splits()];
        if comptime![index > 0] {
            sync_cube();
        }
        add_splits(product, block.matrix * tiles + tile, block, board, rows);
        sync_cube();
        let mut total = 0.0f32;
        if unit < cells {
            for split in 0..splits {
                total = fma(board[split * cells + unit], one, total);
            }
        }
        totals.push(total);
    }
    if unit < cells {
        let cell = piece.cell(block, unit / TILE, tile * TILE + unit % TILE);
        let result = piece.epilogue.combine(totals, cell);
        piece.epilogue.store(cell, result);
    }
}

/// Leaves each split's sums on the board, as `[split, row, output]`.
#[cube]
fn add_splits(product: &Product, tile: usize, block: &Block, board: &mut SharedMemory<f32>, #[comptime] rows: usize) {
    let (unit, spec) = (UNIT_POS_X as usize, comptime![product.spec]);
    let (stages, length) = (comptime![spec.stages.count()], comptime![spec.split_stages()]);
    let split = unit / comptime![UNITS / MAX_SPLITS];
    let (first, mut tiles) = (split * length, Sequence::<usize>::new());
    tiles.push(tile);

    await_inputs();
    let mut own_rows = Sequence::<usize>::new();
    #[unroll]
    for row in 0..rows {
        own_rows.push(row);
    }
    let share = Share { tiles, pair: unit % PAIRS, rows: own_rows };
    let mut sums = filled::<f32>(0.0f32, share.size());
    for stage in first..(first + length).min(stages) {
        let x = product.stage(block, stage);
        if comptime![spec.engine == Engine::Floats] {
            add_floats(&product.matrix, &x, stage, &share, &mut sums, comptime![rows == 1]);
        } else {
            add_dots(&product.matrix, &x, stage, &share, &mut sums, spec.group, comptime![rows == 1]);
        }
    }
    post(&sums, &share, split, board, rows);
}

#[cube]
fn post(sums: &Array<f32>, share: &Share, split: usize, board: &mut SharedMemory<f32>, #[comptime] rows: usize) {
    #[unroll]
    for at in 0..comptime![2 * rows] {
        board[(split * rows + comptime![at % rows]) * TILE + comptime![at / rows * PAIRS] + share.pair] = sums[at];
    }
}
