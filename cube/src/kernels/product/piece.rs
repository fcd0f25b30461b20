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
    input: Array<Quad<u32>>,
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
            first_output: spec.tiles.start * TILE,
            epilogue: spec.epilogue.clone(),
        }
    }
}

#[cube]
impl Piece {
    /// Stores the epilogue of one total of each product, unless `output` is past the piece's end.
    pub fn finish(&mut self, totals: Sequence<f32>, row: usize, output: usize) {
        let width = comptime![self.epilogue.inputs[0].shape.last()];
        let column = self.first_output + output;
        if column < comptime![width.min(self.first_output + self.tiles * TILE)] {
            let mut values = totals;
            #[unroll]
            for index in 0..self.operands.len() {
                let ty = comptime![self.epilogue.inputs[self.products.len() + index]];
                let stride = comptime![if ty.rows == Rows::Shared { 0 } else { width }];
                values.push(self.operands[index][row * stride + column * comptime![usize::from(ty.width() > 1)]]);
            }
            #[unroll]
            for index in 0..comptime![self.epilogue.instructions.len()] {
                let step = comptime![self.epilogue.instructions[index].clone()];
                let (a, b) = (comptime![step.arguments[0]], comptime![step.arguments[step.arguments.len() - 1]]);
                values.push(elementwise(comptime![step.primitive], values[a], values[b]));
            }
            self.result[row * width + column] = values[comptime![self.epilogue.results[0]]];
        }
    }
}
