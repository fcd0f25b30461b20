//! The products behind one result, or behind a run of its outputs, and the epilogue that combines them.

use cubecl::prelude::*;
use tensorweld_codegen::Program;
use tensorweld_devices::Access;
use tensorweld_graph::Rows;

use super::activations::Stage;
use super::block::Block;
use super::matrix::Matrix;
use super::{PieceSpec, ProductSpec};
use crate::definition::{Definition, Quad};
use crate::kernels::math::elementwise;
use crate::kernels::quads::view;
use crate::weights::layout::TILE;

#[derive(CubeType)]
pub(crate) struct Product {
    pub input: Array<Quad<u32>>,
    pub matrix: Matrix,
    #[cube(comptime)]
    pub spec: ProductSpec,
}

#[cube]
impl Product {
    /// A stage of the input, where it lies.
    pub fn stage(&self, block: &Block, index: usize) -> Stage {
        let (uses, stages) = (comptime![self.spec.uses], comptime![self.spec.stages]);
        Stage { quads: view::<u32>(&self.input), block: block.clone(), index, uses, stages }
    }
}

#[derive(CubeType)]
pub(crate) struct Piece {
    pub products: Sequence<Product>,
    operands: Sequence<Array<f32>>,
    result: Array<f32>,
    #[cube(comptime)]
    pub tiles: usize,
    /// See [`PieceSpec::together`].
    #[cube(comptime)]
    pub together: usize,
    #[cube(comptime)]
    first_output: usize,
    #[cube(comptime)]
    epilogue: Program,
}

impl Piece {
    /// Its buffers are each product's input and matrix, then the epilogue's other operands, then the result.
    pub fn declare(definition: &mut Definition, spec: &PieceSpec) -> PieceExpand {
        let products = definition.sequence(&spec.products, |definition, &spec| ProductExpand {
            input: definition.buffer(Access::Read),
            matrix: Matrix::declare(definition, spec.layout),
            spec,
        });
        let others = &spec.epilogue.inputs[spec.products.len()..];
        let operands = definition.sequence(others, |definition, &ty| definition.value(ty));
        PieceExpand {
            products,
            operands,
            result: definition.buffer(Access::Write),
            tiles: spec.tiles.len(),
            together: spec.together(),
            first_output: spec.tiles.start * TILE,
            epilogue: spec.epilogue.clone(),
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
impl Piece {
    /// The products of its `nth` pass over an input.
    #[allow(unused_variables, reason = "only the expansion reads it")]
    pub fn pass(&self, #[comptime] nth: usize) -> Sequence<Product> {
        intrinsic!(|scope| {
            let mut pass = Sequence::__expand_new(scope);
            let products = self.products.iter_cloned().skip(nth * self.together).take(self.together);
            products.for_each(|product| pass.__expand_push_method(scope, product));
            pass
        })
    }

    /// One of the piece's outputs, in the block's `nth` row.
    pub fn cell(&self, block: &Block, nth: usize, output: usize) -> Cell {
        let end = comptime![self.epilogue.inputs[0].shape.last().min(self.first_output + self.tiles * TILE)];
        let column = self.first_output + output;
        Cell { row: block.row(nth), column: column.min(end - 1), exists: nth <= block.more && column < end }
    }

    /// The epilogue of one total of each product.
    pub fn combine(&self, totals: Sequence<f32>, cell: Cell) -> f32 {
        let (width, mut values) = (comptime![self.epilogue.inputs[0].shape.last()], totals);
        #[unroll]
        for index in 0..self.operands.len() {
            let ty = comptime![self.epilogue.inputs[self.products.len() + index]];
            let stride = comptime![if ty.rows == Rows::Shared { 0 } else { width }];
            values.push(self.operands[index][cell.row * stride + cell.column * comptime![usize::from(ty.width() > 1)]]);
        }
        #[unroll]
        for index in 0..comptime![self.epilogue.instructions.len()] {
            let step = comptime![self.epilogue.instructions[index].clone()];
            let (a, b) = (comptime![step.arguments[0]], comptime![step.arguments[step.arguments.len() - 1]]);
            values.push(elementwise(comptime![step.primitive], values[a], values[b]));
        }
        values[comptime![self.epilogue.results[0]]]
    }

    pub fn store(&mut self, cell: Cell, value: f32) {
        if cell.exists {
            self.result[cell.row * comptime![self.epilogue.inputs[0].shape.last()] + cell.column] = value;
        }
    }
}
