//! The fused epilogue of a matmul: an elementwise program that combines the totals of one or more matmuls, such as SiLU
//! of the gate times the up projection, and stores the result.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_codegen::Program;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use crate::definition::Definition;
use crate::kernels::math::elementwise;
use crate::weights::layout::TILE;

/// An epilogue with its buffers.
#[derive(CubeType)]
pub(crate) struct Epilogue {
    /// The program's inputs besides the matmuls' totals, such as a bias or a residual.
    operands: Sequence<Array<f32>>,
    result: Array<f32>,
    /// The outputs of the result that this launch computes.
    #[cube(comptime)]
    outputs: Range<usize>,
    #[cube(comptime)]
    program: Program,
}

impl Epilogue {
    /// Declares the epilogue for a range of weight tiles. Its buffers are the program's inputs after the totals of the
    /// `matmuls`, and then the result.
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

/// The place of one element of a result.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct OutputElement {
    row: usize,
    column: usize,
    /// False for an element past the last row or output. Its indices then name the last one, and it is never stored.
    exists: bool,
}

#[cube]
impl Epilogue {
    /// The element in `row` of the result, at `output` counted from the first that this launch computes.
    pub fn element(&self, row: usize, output: usize, row_exists: bool) -> OutputElement {
        let end = comptime![self.outputs.end];
        let column = comptime![self.outputs.start] + output;
        OutputElement { row, column: column.min(end - 1), exists: row_exists && column < end }
    }

    /// Runs the program for one element, given each matmul's total for it.
    pub fn combine(&self, totals: Sequence<f32>, element: OutputElement) -> f32 {
        let width = comptime![self.program.inputs[0].shape.last()];
        let matmuls = totals.len();
        let mut values = totals;
        #[unroll]
        for index in 0..self.operands.len() {
            let ty = comptime![self.program.inputs[matmuls + index]];
            let stride = comptime![if ty.rows == Rows::Shared { 0 } else { width }];
            values.push(
                self.operands[index][element.row * stride + element.column * comptime![usize::from(ty.width() > 1)]],
            );
        }
        #[unroll]
        for index in 0..comptime![self.program.instructions.len()] {
            let instruction = comptime![self.program.instructions[index].clone()];
            let a = comptime![instruction.arguments[0]];
            let b = comptime![instruction.arguments[instruction.arguments.len() - 1]];
            values.push(elementwise(comptime![instruction.primitive], values[a], values[b]));
        }
        values[comptime![self.program.results[0]]]
    }

    pub fn store(&mut self, element: OutputElement, value: f32) {
        if element.exists {
            self.result[element.row * comptime![self.program.inputs[0].shape.last()] + element.column] = value;
        }
    }
}
