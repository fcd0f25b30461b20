//! The block of rows that a cube multiplies by one matrix, and their activations.
//!
//! With a stack of matrices, the result has an *expanded row* for each row and each matrix that the row is multiplied
//! by.

use cubecl::prelude::*;

use crate::definition::Quad;
use crate::kernels::matmul::activations::{ActivationLayout, SCALES_AT};
use crate::kernels::quads::quad_of_run;

/// How a cube finds its rows and its matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowRouting {
    /// Every row meets every matrix, and the z axis counts the matrices. This covers plain weights and stacks of heads.
    Dense,
    /// A cube takes one row and one of the experts that it chose. The z axis counts those choices.
    PerRow,
    /// The z axis counts experts, and a cube takes rows from the list that
    /// [`SortByExpert`](crate::kernels::routing::SortByExpert) made for its expert.
    SortedByExpert,
}

/// Some expanded rows that meet the same matrix.
#[derive(CubeType, Clone)]
pub(crate) struct RowBlock {
    /// The matrix, counted from the first that is bound.
    pub matrix: usize,
    /// The block's first expanded row or, if rows are sorted, that row's index in `expert_rows`.
    pub first: usize,
    /// How many of the matrix's rows follow the first, in this block and in later ones.
    pub rows_after: usize,
    /// The expanded rows, sorted by expert. It is read only if rows are sorted.
    pub expert_rows: Slice<u32>,
    #[cube(comptime)]
    pub routing: RowRouting,
    #[cube(comptime)]
    pub matrices_per_row: usize,
}

#[cube]
impl RowBlock {
    /// The expanded row that is the block's `nth`. Indices past the last row repeat it.
    pub fn row(&self, nth: usize) -> usize {
        if comptime![self.routing == RowRouting::SortedByExpert] {
            self.expert_rows[self.first + nth.min(self.rows_after)] as usize
        } else {
            self.first + nth.min(self.rows_after) * self.matrices_per_row
        }
    }
}

/// One K tile of a block of rows, in device or shared memory.
#[derive(CubeType, Clone)]
pub(crate) struct ActivationTile {
    pub quads: Slice<Quad<u32>>,
    pub block: RowBlock,
    /// Which K tile of the rows it is or, in shared memory, which of the two buffers.
    pub index: usize,
    /// The rows of the result that each row of activations serves.
    #[cube(comptime)]
    pub uses: usize,
    #[cube(comptime)]
    pub layout: ActivationLayout,
}

#[cube]
impl ActivationTile {
    /// One of the quads of the block's `row`th row.
    pub fn quad(&self, row: usize, quad_index: usize) -> Quad<u32> {
        let k_tiles = comptime![self.layout.k_tiles()];
        let quads = comptime![self.layout.quads()];
        let width = comptime![self.layout.float_width()];
        let shared_rows = comptime![self.layout.shared_rows()];
        if comptime![shared_rows > 0] {
            self.quads[(self.index * shared_rows + row) * quads + quad_index]
        } else if comptime![width == 0] {
            self.quads[(self.block.row(row) / self.uses * k_tiles + self.index) * quads + quad_index]
        } else {
            quad_of_run::<u32>(
                &self.quads,
                self.block.row(row) / self.uses,
                self.index * quads + quad_index,
                width,
                comptime![k_tiles * quads],
            )
        }
    }

    /// A row's scales, one for each 32 int8 values.
    pub fn scales(&self, row: usize) -> Quad<f32> {
        Quad::<f32>::reinterpret(self.quad(row, SCALES_AT))
    }
}
