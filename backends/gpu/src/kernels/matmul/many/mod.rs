//! Products for many rows, where arithmetic is the limit.
//!
//! A cube takes [`TILES`] tiles by [`ROWS`] rows, and each run of 32 units has a part of those. The splits follow each
//! other. Activations pass through shared memory, and each stage is requested while the one before it is used.

mod pass;

use cubecl::prelude::*;

use super::activations::STAGE_QUADS;
use super::block::Block;
use super::engines::Share;
use super::epilogue::Cell;
use super::piece::Piece;
use super::simdgroup::Halves;
use crate::definition::{Quad, UNITS};
use crate::weights::layout::{PAIRS, TILE};

/// The planes that take different outputs. Runs of that many take different rows.
const PLANES_DOWN: usize = 4;
pub(super) const PLANE_TILES: usize = 2;
pub(super) const PLANE_ROWS: usize = 32;
pub(super) const TILES: usize = PLANES_DOWN * PLANE_TILES;
pub(super) const ROWS: usize = UNITS / 32 / PLANES_DOWN * PLANE_ROWS;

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
    pub fn new(#[comptime] turns: usize, #[comptime] rows: usize) -> Workspace {
        Workspace { staged: SharedMemory::new(comptime![turns * rows * STAGE_QUADS]), halves: Halves::new(), turns }
    }
}

/// Computes the piece's `run`th run of tiles, for a block of rows.
#[cube]
pub(crate) fn tiles(piece: &mut Piece, run: usize, block: &Block, one: f32, work: &Workspace) {
    let (plane, last_tile) = (UNIT_POS_X as usize / 32, comptime![piece.tiles - 1]);
    let first_tile = (run * PLANES_DOWN + plane % PLANES_DOWN) * PLANE_TILES;
    let (mut tiles, base) = (Sequence::<usize>::new(), block.matrix * comptime![piece.tiles]);
    #[unroll]
    for tile in 0..PLANE_TILES {
        tiles.push(base + (first_tile + tile).min(last_tile));
    }
    let first_row = plane / PLANES_DOWN * PLANE_ROWS;
    // Of each eight rows, a unit has two neighbours, as in a fragment of a matrix unit.
    let mut rows = Sequence::<usize>::new();
    #[unroll]
    for nth in 0..PLANE_ROWS / 4 {
        rows.push(first_row + UNIT_POS_X as usize % 4 * 2 + comptime![nth / 2 * 8 + nth % 2]);
    }
    let share = Share { tiles, pair: UNIT_POS_X as usize / 4 % PAIRS, rows };

    let (mut totals, count) = (Sequence::<Array<f32>>::new(), piece.matmuls.len());
    let own_tile = base + (run * TILES + plane).min(last_tile);
    #[unroll]
    for index in 0..count {
        totals.push(pass::multiply(&piece.matmuls[index], &share, own_tile, block, one, work));
    }
    let own = share.rows.len();
    #[unroll]
    for output in 0..comptime![2 * PLANE_TILES] {
        // An output's loads come before its stores, so that they are in flight together.
        let (mut cells, mut results) = (Sequence::<Cell>::new(), Sequence::<f32>::new());
        #[unroll]
        for row in 0..own {
            let mut values = Sequence::<f32>::new();
            #[unroll]
            for index in 0..count {
                values.push(totals[index][comptime![output * own + row]]);
            }
            cells.push(piece.cell(block, share.rows[row], first_tile * TILE + comptime![output * PAIRS] + share.pair));
            results.push(piece.epilogue.combine(values, cells[row]));
        }
        #[unroll]
        for row in 0..own {
            piece.epilogue.store(cells[row], results[row]);
        }
    }
}

#[cube]
fn end_split(sums: &mut Array<f32>, totals: &mut Array<f32>, one: f32, #[comptime] size: usize) {
    #[unroll]
    for at in 0..size {
        totals[at] = fma(sums[at], one, totals[at]);
        sums[at] = 0.0;
    }
}
