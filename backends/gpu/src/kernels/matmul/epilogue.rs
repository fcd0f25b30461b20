//! The elementwise program that combines the totals of some products, and stores the result.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_codegen::Program;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use crate::definition::Definition;
use crate::kernels::math::elementwise;
use crate::weights::layout::TILE;

#[derive(CubeType)]
pub(crate) struct Epilogue {
    operands: Sequence<Array<f32>>,
    result: Array<f32>,
    /// The outputs of the result that it computes.
    #[cube(comptime)]
    outputs: Range<usize>,
    #[cube(comptime)]
    program: Program,
}

impl Epilogue {
    /// For a run of tiles. Its buffers are the program's inputs after the totals of `products`, and then the result.
    pub fn declare(
        definition: &mut Definition,
        program: &Program,
        matmuls: usize,
        tiles: &Range<usize>,
    ) -> EpilogueExpand {
        EpilogueExpand {
            operands: definition.sequence(&program.inputs[matmuls..], |definition, &ty| definition.value(ty)),
            result: definition.buffer(Access::Write),
            outputs: tiles.start * TILE..program.inputs[0].shape.last().min(tiles.end * TILE),
            program: program.clone(),
        }
    }
}

/// An element of a result.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Cell {
    row: usize,
    column: usize,
    /// False past the last row or output. It then names that one, and is never stored.
    exists: bool,
}

#[cube]
impl Epilogue {
    /// The `nth` of its outputs, in a row of the result.
    pub fn cell(&self, row: usize, nth: usize, row_exists: bool) -> Cell {
        let end = comptime![self.outputs.end];
        let column = comptime![self.outputs.start] + nth;
        Cell { row, column: column.min(end - 1), exists: row_exists && column < end }
    }

    /// Its value for one total of each product.
    pub fn combine(&self, totals: Sequence<f32>, cell: Cell) -> f32 {
        let width = comptime![self.program.inputs[0].shape.last()];
        let matmuls = totals.len();
        let mut values = totals;
        #[unroll]
        for index in 0..self.operands.len() {
            let ty = comptime![self.program.inputs[matmuls + index]];
            let stride = comptime![if ty.rows == Rows::Shared { 0 } else { width }];
            values.push(self.operands[index][cell.row * stride + cell.column * comptime![usize::from(ty.width() > 1)]]);
        }
        #[unroll]
        for index in 0..comptime![self.program.instructions.len()] {
            let step = comptime![self.program.instructions[index].clone()];
            let a = comptime![step.arguments[0]];
            let b = comptime![step.arguments[step.arguments.len() - 1]];
            values.push(elementwise(comptime![step.primitive], values[a], values[b]));
        }
        values[comptime![self.program.results[0]]]
    }

    pub fn store(&mut self, cell: Cell, value: f32) {
        if cell.exists {
            self.result[cell.row * comptime![self.program.inputs[0].shape.last()] + cell.column] = value;
        }
    }
}
