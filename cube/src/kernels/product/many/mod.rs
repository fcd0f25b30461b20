//! Products for many rows, where arithmetic is the limit.
//!
//! A cube takes a block of outputs and rows, whose [`Shape`] says what each run of 32 units has. The splits follow each
//! other. Activations pass through shared memory, and each stage is requested while the one before it is used.

mod portable;
mod tensor_cores;

use cubecl::prelude::*;

use super::activations::STAGE_QUADS;
use super::block::Block;
use super::engines::Share;
use super::piece::{Cell, Piece};
use super::simdgroup::Halves;
use super::{Engine, tensor_core};
use crate::definition::{Quad, UNITS};
use crate::weights::layout::{PAIRS, TILE};

/// How the planes of a cube share out its outputs and rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    /// The planes that take different outputs. Runs of that many take different rows.
    pub planes_down: usize,
    pub plane_tiles: usize,
    /// A multiple of eight.
    pub plane_rows: usize,
}

impl Shape {
    /// What every engine can take.
    pub const PLAIN: Self = Self { planes_down: 4, plane_tiles: 2, plane_rows: 32 };

    /// All planes take the same rows, so no two unpack the same weights.
    pub const fn for_tensor_cores(plane_tiles: usize, plane_rows: usize) -> Self {
        Self { planes_down: UNITS / 32, plane_tiles, plane_rows }
    }

    pub const fn tiles(self) -> usize {
        self.planes_down * self.plane_tiles
    }

    pub const fn rows(self) -> usize {
        UNITS / 32 / self.planes_down * self.plane_rows
    }
}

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
pub(crate) fn tiles(
    piece: &mut Piece,
    run: usize,
    block: &Block,
    one: f32,
    work: &Workspace,
    #[comptime] shape: Shape,
) {
    let (plane, last_tile) = (UNIT_POS_X as usize / 32, comptime![piece.tiles - 1]);
    let first_tile = (run * shape.planes_down + plane % shape.planes_down) * shape.plane_tiles;
    let (mut tiles, base) = (Sequence::<usize>::new(), block.matrix * comptime![piece.tiles]);
    #[unroll]
    for tile in 0..shape.plane_tiles {
        tiles.push(base + (first_tile + tile).min(last_tile));
    }
    let first_row = plane / shape.planes_down * shape.plane_rows % comptime![shape.rows()];
    let rows = tensor_core::rows_of_lane(first_row, shape.plane_rows);
    let share = Share { tiles, pair: UNIT_POS_X as usize / 4 % PAIRS, rows };

    let (mut totals, count) = (Sequence::<Array<f32>>::new(), piece.products.len());
    let (own_tile, together) =
        (base + (run * comptime![shape.tiles()] + plane).min(last_tile), comptime![piece.together]);
    #[unroll]
    for pass in 0..comptime![count / together] {
        let lead = &piece.products[comptime![pass * together]];
        if comptime![lead.spec.engine == Engine::TensorCore] {
            tensor_cores::multiply(&piece.pass(pass), &share, block, one, work, &mut totals, shape);
        } else {
            totals.push(portable::multiply(lead, &share, own_tile, block, one, work, shape));
        }
    }
    let own = share.rows.len();
    #[unroll]
    for output in 0..comptime![2 * shape.plane_tiles] {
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
            results.push(piece.combine(values, cells[row]));
        }
        #[unroll]
        for row in 0..own {
            piece.store(cells[row], results[row]);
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
