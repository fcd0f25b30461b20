//! A span on Apple's 8 × 8 matrix instructions.
//!
//! Halves hold any byte exactly and floats hold any group's sum, so the sums are those of the integer dot products,
//! and they are folded in the same way. That is why these can serve many rows while dot products serve one.

use cubecl::cmma::{Matrix as Fragment, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::activations::Stage;
use super::engines::{Share, fold_group};
use super::many::{PLANE_ROWS, PLANE_TILES, ROWS, TILES};
use super::matrix::{Matrix, Spot, bytes_as_floats};
use crate::definition::UNITS;
use crate::kernels::quads::{pick, quad};
use crate::weights::layout::{PAIRS, QUARTER, SPAN, TILE};

const SIDE: usize = 8;
const PLANE: usize = 32;
/// A plane's fragments of sums, down the outputs and across the rows.
const DOWN: usize = PLANE_TILES * TILE / SIDE;
const ACROSS: usize = PLANE_ROWS / SIDE;

/// A quarter of a span for the whole cube, and the place where planes take their sums out of fragments.
#[derive(CubeType, Clone)]
pub(crate) struct Halves {
    /// `[output, input]`
    weights: SharedMemory<f16>,
    /// `[row, input]`
    rows: SharedMemory<f16>,
    /// `[plane, output of a fragment, row]`
    sums: SharedMemory<f32>,
}

#[cube]
impl Halves {
    pub fn new() -> Halves {
        Halves {
            weights: SharedMemory::new(TILES * TILE * QUARTER),
            rows: SharedMemory::new(ROWS * QUARTER),
            sums: SharedMemory::new(UNITS * SIDE),
        }
    }

    /// Adds a span. `x` has the cube's rows, and `own_tile` is the tile that this unit's plane unpacks.
    pub fn add(
        &self,
        matrix: &Matrix,
        x: &Stage,
        span: usize,
        own_tile: usize,
        share: &Share,
        sums: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        let quarters = comptime![group / QUARTER];
        for nth in 0..comptime![SPAN / group] {
            let mut fragments = Sequence::<Fragment<f32>>::new();
            #[unroll]
            for _ in 0..DOWN * ACROSS {
                let ident = MatrixIdent::Accumulator;
                fragments.push(Fragment::<f32>::from_value(ident, SIDE, SIDE, SIDE, MatrixLayout::Undefined, 0.0));
            }
            for quarter in nth * quarters..(nth + 1) * quarters {
                self.fill(matrix, x, Spot { tile: own_tile, pair: share.pair, span }, quarter);
                sync_cube();
                self.multiply(&fragments);
                sync_cube();
            }
            fold_group(matrix, x, span, nth * quarters, share, &self.take(&fragments, share), sums);
        }
    }

    /// Each unit converts two slots of a pair of outputs, and of a row.
    fn fill(&self, matrix: &Matrix, x: &Stage, spot: Spot, quarter: usize) {
        let (mut weights, mut rows) = (self.weights, self.rows);
        let (unit, quads) = (UNIT_POS_X as usize, matrix.unpack(&matrix.load(spot, quarter)));
        let (row, part) = (unit / 4, unit % 4);
        #[unroll]
        for nth in 0..4usize {
            let word = pick::<u32>(quad::<u32>(quads[nth], quads[nth + 4], quads[nth + 8], quads[nth + 12]), part);
            let output = unit / PLANE * TILE + comptime![nth % 2 * PAIRS] + spot.pair;
            store_bytes(&mut weights, output * QUARTER + 8 * part + comptime![nth / 2 * 4], word);
        }
        let codes = x.quad(row, 2 * quarter + part / 2);
        #[unroll]
        for nth in 0..2usize {
            store_bytes(&mut rows, row * QUARTER + 8 * part + 4 * nth, pick::<u32>(codes, part % 2 * 2 + nth));
        }
    }

    fn multiply(&self, fragments: &Sequence<Fragment<f32>>) {
        let (plane, planes_down) = (UNIT_POS_X as usize / PLANE, comptime![TILES / PLANE_TILES]);
        let (first_output, first_row) = (plane % planes_down * DOWN * SIDE, plane / planes_down * PLANE_ROWS);
        for step in 0..QUARTER / SIDE {
            let mut columns = Sequence::<Fragment<f16>>::new();
            #[unroll]
            for across in 0..ACROSS {
                let at = (first_row + across * SIDE) * QUARTER + step * SIDE;
                columns.push(fragment(&self.rows, at, MatrixIdent::B, MatrixLayout::ColMajor));
            }
            #[unroll]
            for down in 0..DOWN {
                let at = (first_output + down * SIDE) * QUARTER + step * SIDE;
                let weights = fragment(&self.weights, at, MatrixIdent::A, MatrixLayout::RowMajor);
                #[unroll]
                for across in 0..ACROSS {
                    let sums = &fragments[comptime![down * ACROSS + across]];
                    cmma::execute::<f16, f16, f32, f32>(&weights, &columns[across], sums, sums);
                }
            }
        }
    }

    /// This unit's sums. Which lane holds which element of a fragment is not documented, so they pass through memory.
    fn take(&self, fragments: &Sequence<Fragment<f32>>, share: &Share) -> Array<f32> {
        let (mut board, first) = (self.sums, UNIT_POS_X as usize / PLANE * SIDE * PLANE_ROWS);
        let (mut exact, rows) = (Array::<f32>::new(share.size()), share.rows.len());
        #[unroll]
        for down in 0..DOWN {
            #[unroll]
            for across in 0..ACROSS {
                let mut to = board.slice_mut(first + across * SIDE, first + SIDE * PLANE_ROWS);
                let from = &fragments[comptime![down * ACROSS + across]];
                cmma::store(&mut to, from, comptime![PLANE_ROWS as u32], MatrixLayout::RowMajor);
            }
            sync_cube();
            #[unroll]
            for row in 0..rows {
                exact[comptime![down * rows + row]] =
                    board[first + share.pair * PLANE_ROWS + share.rows[row] % PLANE_ROWS];
            }
            sync_cube();
        }
        exact
    }
}

#[cube]
fn fragment(
    from: &SharedMemory<f16>,
    at: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
) -> Fragment<f16> {
    let rows = from.slice(at, at + comptime![(SIDE - 1) * QUARTER + SIDE]);
    Fragment::<f16>::from_slice(ident, SIDE, SIDE, SIDE, layout, &rows, comptime![QUARTER as u32])
}

#[cube]
fn store_bytes(to: &mut SharedMemory<f16>, at: usize, word: u32) {
    let values = bytes_as_floats(word);
    #[unroll]
    for lane in 0..4usize {
        to[at + lane] = f16::cast_from(values[lane]);
    }
}
