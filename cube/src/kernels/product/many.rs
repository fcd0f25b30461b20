//! Products for many rows, where arithmetic is the limit.
//!
//! A cube takes 128 outputs by 64 rows, and each run of 32 units takes 32 by 32 of those. The splits follow each other.
//! Activations pass through shared memory, and each stage is requested while the one before it is used.

use cubecl::prelude::*;

use super::activations::{STAGE_QUADS, Stage, Stages};
use super::block::{Block, Selection};
use super::engines::{Share, add_dots, add_floats};
use super::piece::{Piece, Product};
use super::simdgroup::Halves;
use super::{Engine, tensor_core};
use crate::definition::{Quad, UNITS};
use crate::kernels::quads::filled;
use crate::weights::layout::{PAIRS, TILE};

pub(crate) const TILES: usize = 8;
pub(crate) const ROWS: usize = 64;
pub(crate) const PLANE_TILES: usize = 2;
pub(crate) const PLANE_ROWS: usize = 32;

/// A cube's shared memory.
#[derive(CubeType, Clone)]
pub(crate) struct Workspace {
    /// `[turn, row, quad]`
    staged: SharedMemory<Quad<u32>>,
    halves: Halves,
    /// With two stages taking turns, one barrier separates them.
    #[cube(comptime)]
    turns: usize,
}

#[cube]
impl Workspace {
    pub fn new(#[comptime] turns: usize) -> Workspace {
        Workspace { staged: SharedMemory::new(comptime![turns * ROWS * STAGE_QUADS]), halves: Halves::new(), turns }
    }
}

/// Computes the piece's `run`th run of tiles, for a block of rows.
#[cube]
pub(crate) fn tiles(piece: &mut Piece, run: usize, block: &Block, one: f32, work: &Workspace) {
    let (plane, planes_down) = (UNIT_POS_X as usize / 32, comptime![TILES / PLANE_TILES]);
    let (first_tile, last_tile) = (run * TILES + plane % planes_down * PLANE_TILES, comptime![piece.tiles - 1]);
    let (mut tiles, base) = (Sequence::<usize>::new(), block.matrix * comptime![piece.tiles]);
    #[unroll]
    for tile in 0..PLANE_TILES {
        tiles.push(base + (first_tile + tile).min(last_tile));
    }
    let rows = tensor_core::rows_of_lane(plane / planes_down * PLANE_ROWS, PLANE_ROWS);
    let share = Share { tiles, pair: UNIT_POS_X as usize / 4 % PAIRS, rows };

    let mut products = Sequence::<Array<f32>>::new();
    #[unroll]
    for index in 0..piece.products.len() {
        let own_tile = base + (run * TILES + plane).min(last_tile);
        products.push(multiply(&piece.products[index], &share, own_tile, block, one, work));
    }
    let own = share.rows.len();
    #[unroll]
    for at in 0..share.size() {
        let row = share.rows[comptime![at % own]];
        if row <= block.more {
            let mut totals = Sequence::<f32>::new();
            #[unroll]
            for index in 0..products.len() {
                totals.push(products[index][at]);
            }
            piece.finish(totals, block.row(row), first_tile * TILE + comptime![at / own * PAIRS] + share.pair);
        }
    }
}

#[cube]
fn multiply(
    product: &Product,
    share: &Share,
    own_tile: usize,
    block: &Block,
    one: f32,
    work: &Workspace,
) -> Array<f32> {
    let (matrix, spec) = (&product.matrix, comptime![product.spec]);
    let (last, length) = (comptime![spec.stages.count() - 1], comptime![spec.split_stages()]);
    let (mut totals, mut sums) = (filled::<f32>(0.0f32, share.size()), filled::<f32>(0.0f32, share.size()));
    let mut staged = work.staged;
    let mut next_rows = Array::<Quad<u32>>::new(comptime![(ROWS * spec.stages.quads()).div_ceil(UNITS)]);
    let mut next_weights = Array::<u32>::new(comptime![PLANE_TILES * spec.lane_words()]);
    fetch(product, share, &product.stage(block, 0usize), &mut next_rows, &mut next_weights);

    for stage in 0..comptime![last + 1] {
        let turn = stage % work.turns;
        let quads = comptime![spec.stages.quads()];
        #[unroll]
        for nth in 0..comptime![(ROWS * quads).div_ceil(UNITS)] {
            let at = UNIT_POS_X as usize + nth * UNITS;
            if at < ROWS * quads {
                staged[(turn * ROWS + at / quads) * STAGE_QUADS + at % quads] = next_rows[nth];
            }
        }
        let loaded = snapshot(&next_weights, comptime![spec.lane_words()]);
        sync_cube();
        let following = product.stage(block, (stage + 1).min(last));
        fetch(product, share, &following, &mut next_rows, &mut next_weights);

        let stages = comptime![Stages::Staged];
        let x = Stage { quads: staged.to_slice(), block: block.clone(), index: turn, uses: 1usize, stages };
        if comptime![spec.engine == Engine::Simdgroup] {
            work.halves.add(matrix, &x, stage, own_tile, share, &mut sums, spec.group);
        } else if comptime![spec.engine == Engine::TensorCore && block.selection != Selection::Listed] {
            // The test below would cost up to 80 registers, and spills on some cards.
            tensor_core::add(matrix, &loaded, &x, true, share, &mut sums, spec.group);
        } else if share.rows[0] / PLANE_ROWS * PLANE_ROWS <= block.more {
            // Most experts have too few rows for all planes.
            match comptime![spec.engine] {
                Engine::TensorCore => tensor_core::add(matrix, &loaded, &x, true, share, &mut sums, spec.group),
                Engine::Dots => add_dots(matrix, &x, stage, share, &mut sums, spec.group, false),
                _ => add_floats(matrix, &x, stage, share, &mut sums, false),
            }
        }
        if (stage + 1) % length == 0 || stage == last {
            #[unroll]
            for at in 0..share.size() {
                totals[at] = fma(sums[at], one, totals[at]);
                sums[at] = 0.0;
            }
        }
        if comptime![work.turns == 1] {
            sync_cube();
        }
    }
    sync_cube();
    totals
}

/// Requests this unit's part of a stage's rows and, for a tensor core, its weights.
#[cube]
fn fetch(product: &Product, share: &Share, x: &Stage, rows: &mut Array<Quad<u32>>, weights: &mut Array<u32>) {
    let (quads, words) = (comptime![product.spec.stages.quads()], comptime![product.spec.lane_words()]);
    #[unroll]
    for nth in 0..comptime![(ROWS * quads).div_ceil(UNITS)] {
        let at = (UNIT_POS_X as usize + nth * UNITS).min(ROWS * quads - 1);
        rows[nth] = x.quad(at / quads, at % quads);
    }
    if comptime![product.spec.engine == Engine::TensorCore] {
        let loaded = tensor_core::load(&product.matrix, x.index, share);
        #[unroll]
        for at in 0..comptime![PLANE_TILES * words] {
            weights[at] = loaded[comptime![at / words]][comptime![at % words]];
        }
    }
}

/// The words of each tile, as values that the next request does not overwrite.
#[cube]
fn snapshot(weights: &Array<u32>, #[comptime] words: usize) -> Sequence<Sequence<u32>> {
    let mut tiles = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..PLANE_TILES {
        let mut loaded = Sequence::<u32>::new();
        #[unroll]
        for word in 0..words {
            loaded.push(weights[comptime![tile * words + word]]);
        }
        tiles.push(loaded);
    }
    tiles
}
