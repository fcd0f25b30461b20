//! The inner loop of the portable GEMM on Apple's 8 × 8 simdgroup matrices.
//!
//! Halves hold any byte exactly and floats hold any group's sum, so the sums are those of the integer dot products, and
//! they are scaled and added in the same way. That is why these instructions can serve the GEMM while dot products
//! serve the GEMV, with the same bits.

use cubecl::cmma::{Matrix as Fragment, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::dot::{UnitTile, fold_group};
use super::rows::ActivationTile;
use super::spec::{GEMM_ROWS, GEMM_TILES, PLANE_ROWS, PLANE_TILES};
use crate::definition::UNITS;
use crate::kernels::matmul::matrix::{Matrix, WeightCoord, bytes_as_floats};
use crate::kernels::quads::{pick, quad};
use crate::weights::layout::{K_BLOCK, PAIRS, QUARTER, TILE};

/// The rows and the columns of a simdgroup matrix.
const SIDE: usize = 8;
const PLANE: usize = 32;
/// A plane's accumulator fragments: down the outputs, and across the rows.
const FRAGMENTS_DOWN: usize = PLANE_TILES * TILE / SIDE;
const FRAGMENTS_ACROSS: usize = PLANE_ROWS / SIDE;

/// The shared memory for a quarter of a K block of the whole cube, and for taking sums out of fragments.
#[derive(CubeType, Clone)]
pub(crate) struct SimdgroupShared {
    /// `[output, input]`
    weights: SharedMemory<f16>,
    /// `[row, input]`
    rows: SharedMemory<f16>,
    /// `[plane, output of a fragment, row]`
    sums: SharedMemory<f32>,
}

#[cube]
impl SimdgroupShared {
    pub fn new() -> SimdgroupShared {
        SimdgroupShared {
            weights: SharedMemory::new(GEMM_TILES * TILE * QUARTER),
            rows: SharedMemory::new(GEMM_ROWS * QUARTER),
            sums: SharedMemory::new(UNITS * SIDE),
        }
    }

    /// Adds a K block to `sums`. `activations` has the cube's rows, and `own_tile` is the weight tile that this unit's
    /// plane unpacks.
    pub fn add(
        &self,
        matrix: &Matrix,
        activations: &ActivationTile,
        k_block: usize,
        own_tile: usize,
        unit_tile: &UnitTile,
        sums: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        let quarters = comptime![group / QUARTER];
        for nth in 0..comptime![K_BLOCK / group] {
            let mut fragments = Sequence::<Fragment<f32>>::new();
            #[unroll]
            for _ in 0..FRAGMENTS_DOWN * FRAGMENTS_ACROSS {
                let ident = MatrixIdent::Accumulator;
                fragments.push(Fragment::<f32>::from_value(ident, SIDE, SIDE, SIDE, MatrixLayout::Undefined, 0.0));
            }
            for quarter in nth * quarters..(nth + 1) * quarters {
                self.stage_quarter(
                    matrix,
                    activations,
                    WeightCoord { tile: own_tile, pair: unit_tile.pair, k_block },
                    quarter,
                );
                sync_cube();
                self.multiply(&fragments);
                sync_cube();
            }
            fold_group(
                matrix,
                activations,
                k_block,
                nth * quarters,
                unit_tile,
                &self.unit_sums(&fragments, unit_tile),
                sums,
            );
        }
    }

    /// Converts a quarter to halves in shared memory. Each unit takes two K quads of a pair of outputs, and of a row.
    fn stage_quarter(&self, matrix: &Matrix, activations: &ActivationTile, coord: WeightCoord, quarter: usize) {
        let mut weights = self.weights;
        let mut rows = self.rows;
        let unit = UNIT_POS_X as usize;
        let quads = matrix.unpack(&matrix.load(coord, quarter));
        let row = unit / 4;
        let part = unit % 4;
        #[unroll]
        for nth in 0..4usize {
            let word = pick::<u32>(quad::<u32>(quads[nth], quads[nth + 4], quads[nth + 8], quads[nth + 12]), part);
            let output = unit / PLANE * TILE + comptime![nth % 2 * PAIRS] + coord.pair;
            store_bytes(&mut weights, output * QUARTER + 8 * part + comptime![nth / 2 * 4], word);
        }
        let codes = activations.quad(row, 2 * quarter + part / 2);
        #[unroll]
        for nth in 0..2usize {
            store_bytes(&mut rows, row * QUARTER + 8 * part + 4 * nth, pick::<u32>(codes, part % 2 * 2 + nth));
        }
    }

    /// Adds the staged quarter to this plane's accumulator fragments.
    fn multiply(&self, fragments: &Sequence<Fragment<f32>>) {
        let plane = UNIT_POS_X as usize / PLANE;
        let planes_down = comptime![GEMM_TILES / PLANE_TILES];
        let first_output = plane % planes_down * FRAGMENTS_DOWN * SIDE;
        let first_row = plane / planes_down * PLANE_ROWS;
        for k_step in 0..QUARTER / SIDE {
            let mut b_fragments = Sequence::<Fragment<f16>>::new();
            #[unroll]
            for across in 0..FRAGMENTS_ACROSS {
                let start = (first_row + across * SIDE) * QUARTER + k_step * SIDE;
                b_fragments.push(fragment(&self.rows, start, MatrixIdent::B, MatrixLayout::ColMajor));
            }
            #[unroll]
            for down in 0..FRAGMENTS_DOWN {
                let start = (first_output + down * SIDE) * QUARTER + k_step * SIDE;
                let weights = fragment(&self.weights, start, MatrixIdent::A, MatrixLayout::RowMajor);
                #[unroll]
                for across in 0..FRAGMENTS_ACROSS {
                    let sums = &fragments[comptime![down * FRAGMENTS_ACROSS + across]];
                    cmma::execute::<f16, f16, f32, f32>(&weights, &b_fragments[across], sums, sums);
                }
            }
        }
    }

    /// This unit's integer sums, as floats. Which lane holds which element of a fragment is not documented, so they
    /// pass through shared memory.
    fn unit_sums(&self, fragments: &Sequence<Fragment<f32>>, unit_tile: &UnitTile) -> Array<f32> {
        let mut shared_sums = self.sums;
        let first = UNIT_POS_X as usize / PLANE * SIDE * PLANE_ROWS;
        let mut int_sums = Array::<f32>::new(unit_tile.size());
        let rows = unit_tile.rows.len();
        #[unroll]
        for down in 0..FRAGMENTS_DOWN {
            #[unroll]
            for across in 0..FRAGMENTS_ACROSS {
                let mut to = shared_sums.slice_mut(first + across * SIDE, first + SIDE * PLANE_ROWS);
                let from = &fragments[comptime![down * FRAGMENTS_ACROSS + across]];
                cmma::store(&mut to, from, comptime![PLANE_ROWS as u32], MatrixLayout::RowMajor);
            }
            sync_cube();
            #[unroll]
            for row in 0..rows {
                int_sums[comptime![down * rows + row]] =
                    shared_sums[first + unit_tile.pair * PLANE_ROWS + unit_tile.rows[row] % PLANE_ROWS];
            }
            sync_cube();
        }
        int_sums
    }
}

#[cube]
fn fragment(
    from: &SharedMemory<f16>,
    start: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
) -> Fragment<f16> {
    let rows = from.slice(start, start + comptime![(SIDE - 1) * QUARTER + SIDE]);
    Fragment::<f16>::from_slice(ident, SIDE, SIDE, SIDE, layout, &rows, comptime![QUARTER as u32])
}

/// Stores the four signed bytes of a word as halves.
#[cube]
fn store_bytes(to: &mut SharedMemory<f16>, start: usize, word: u32) {
    let values = bytes_as_floats(word);
    #[unroll]
    for lane in 0..4usize {
        to[start + lane] = f16::cast_from(values[lane]);
    }
}
