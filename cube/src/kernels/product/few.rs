//! Products for a few rows, where memory is the limit.
//!
//! A cube takes one tile, and its units take the splits side by side. So even 5,120 outputs make 320 cubes, with every
//! weight of a short matrix requested at once.

use cubecl::prelude::*;

use super::Engine;
use super::activations::{Stage, Stages};
use super::block::Block;
use super::engines::{Share, add_dots, add_floats};
use super::piece::{Piece, Product};
use super::tensor_core::{self, Eight, Span};
use crate::definition::{Quad, UNITS};
use crate::intrinsics::await_inputs;
use crate::kernels::quads::filled;
use crate::weights::layout::{PAIRS, TILE};

/// The words of weights that a tensor-core lane requests before it uses any.
const WORDS_IN_FLIGHT: usize = 24;

/// Computes a tile for a block of `rows`. `board` has room for every split's sums.
#[cube]
pub(crate) fn tile(
    piece: &mut Piece,
    tile: usize,
    block: &Block,
    one: f32,
    board: &mut SharedMemory<f32>,
    row: &mut SharedMemory<Quad<u32>>,
    #[comptime] rows: usize,
) {
    let (unit, cells, tiles) = (UNIT_POS_X as usize, comptime![rows * TILE], comptime![piece.tiles]);
    let mut totals = Sequence::<f32>::new();
    #[unroll]
    for index in 0..piece.products.len() {
        let product = &piece.products[index];
        let splits = comptime![product.spec.splits()];
        if comptime![index > 0] {
            sync_cube();
        }
        add_splits(
            product,
            block.matrix * tiles + tile,
            block,
            board,
            row,
            comptime![index % piece.together == 0],
            rows,
        );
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
        let result = piece.combine(totals, cell);
        piece.store(cell, result);
    }
}

/// Leaves each split's sums on the board, as `[split, row, output]`.
#[cube]
fn add_splits(
    product: &Product,
    tile: usize,
    block: &Block,
    board: &mut SharedMemory<f32>,
    row: &mut SharedMemory<Quad<u32>>,
    #[comptime] has_new_input: bool,
    #[comptime] rows: usize,
) {
    let (unit, spec) = (UNIT_POS_X as usize, comptime![product.spec]);
    let (stages, length) = (comptime![spec.stages.count()], comptime![spec.split_stages()]);
    let split = unit / comptime![UNITS / spec.engine.most_splits()];
    let (first, mut tiles) = (split * length, Sequence::<usize>::new());
    tiles.push(tile);

    if comptime![spec.engine == Engine::TensorCore] {
        let share = Share { tiles, pair: unit / 4 % PAIRS, rows: tensor_core::rows_of_lane(0usize, rows) };
        let mut sums = filled::<f32>(0.0f32, share.size());
        let rounds = comptime![length.div_ceil((WORDS_IN_FLIGHT / spec.layout.unit_words()).clamp(2, 6))];
        let (together, end) = (comptime![length.div_ceil(rounds)], (first + length).min(stages));
        // Where all splits are as long, no span needs a check.
        let is_even = comptime![stages == length * spec.engine.most_splits()];
        let whole = comptime![if is_even { length / together } else { rounds }];
        for round in 0..whole {
            let is_first = has_new_input && round == 0;
            add_spans(
                product,
                block,
                &share,
                first + round * together,
                end,
                is_first,
                row,
                &mut sums,
                together,
                is_even,
                rows,
            );
        }
        if comptime![whole < rounds] {
            let rest = comptime![length - whole * together];
            add_spans(product, block, &share, end - rest, end, false, row, &mut sums, rest, is_even, rows);
        }
        post(&sums, &share, split, board, rows);
    } else {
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
}

/// Adds `count` spans from `start` on tensor cores. Unless it `is_even`, some may be past `end`.
#[cube]
fn add_spans(
    product: &Product,
    block: &Block,
    share: &Share,
    start: usize,
    end: usize,
    is_first: bool,
    row: &mut SharedMemory<Quad<u32>>,
    sums: &mut Array<f32>,
    #[comptime] count: usize,
    #[comptime] is_even: bool,
    #[comptime] rows: usize,
) {
    let (is_staged, group) = (comptime![product.spec.staged_quads(rows) > 0], comptime![product.spec.group]);
    let (mut spans, mut loaded) = (Sequence::<usize>::new(), Sequence::<Sequence<Sequence<u32>>>::new());
    #[unroll]
    for nth in 0..count {
        spans.push(if is_even { start + nth } else { (start + nth).min(end - 1) });
        loaded.push(tensor_core::load(&product.matrix, spans[nth], share));
    }
    if is_first {
        await_inputs();
        if is_staged {
            stage_row(product, block, row);
        }
    }
    // Without this, the compiler saves registers by putting off each load until its use.
    sync_plane();
    #[unroll]
    for nth in 0..count {
        let later = comptime![if is_even { nth } else { 0 }];
        let (index, stages) = (spans[comptime![nth - later]], comptime![Stages::Staged { rows: 1 }]);
        let x = if is_staged {
            Stage { quads: row.to_slice(), block: block.clone(), index, uses: 1usize, stages }
        } else {
            product.stage(block, index)
        };
        let eight = Eight::read(&x, share, is_even || start + nth < end, 0usize, later);
        Span::unpack(&product.matrix, loaded[nth].clone()).add(&product.matrix, &eight, share, sums, group);
    }
}

/// Copies a block's only row to shared memory, so that the cube waits for it once.
#[cube]
fn stage_row(product: &Product, block: &Block, row: &mut SharedMemory<Quad<u32>>) {
    let (quads, whole) = (comptime![product.spec.staged_quads(1)], product.stage(block, 0usize));
    let mut loaded = Sequence::<Quad<u32>>::new();
    #[unroll]
    for nth in 0..comptime![quads.div_ceil(UNITS)] {
        loaded.push(whole.quad(0usize, (nth * UNITS + UNIT_POS_X as usize).min(quads - 1)));
    }
    #[unroll]
    for nth in 0..comptime![quads.div_ceil(UNITS)] {
        if nth * UNITS + (UNIT_POS_X as usize) < quads {
            row[nth * UNITS + UNIT_POS_X as usize] = loaded[nth];
        }
    }
    sync_cube();
}

#[cube]
fn post(sums: &Array<f32>, share: &Share, split: usize, board: &mut SharedMemory<f32>, #[comptime] rows: usize) {
    let own = share.rows.len();
    #[unroll]
    for at in 0..comptime![2 * own] {
        let row = share.rows[comptime![at % own]];
        if row < rows {
            board[(split * rows + row) * TILE + comptime![at / own * PAIRS] + share.pair] = sums[at];
        }
    }
}
