//! The products behind one result, or behind a run of its outputs, and the epilogue that combines them.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::activations::Stage;
use super::block::Block;
use super::epilogue::{Cell, Epilogue};
use super::matrix::Matrix;
use super::{PieceSpec, ProductSpec};
use crate::definition::{Definition, Quad};
use crate::kernels::quads::view;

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
    pub matmuls: Sequence<Product>,
    pub epilogue: Epilogue,
    #[cube(comptime)]
    pub tiles: usize,
}

impl Piece {
    /// Its buffers are each product's input and matrix, and then the epilogue's.
    pub fn declare(definition: &mut Definition, spec: &PieceSpec) -> PieceExpand {
        let matmuls = definition.sequence(&spec.matmuls, |definition, &spec| ProductExpand {
            input: definition.buffer(Access::Read),
            matrix: Matrix::declare(definition, spec.layout),
            spec,
        });
        let epilogue = Epilogue::declare(definition, &spec.epilogue, spec.matmuls.len(), &spec.tiles);
        PieceExpand { matmuls, epilogue, tiles: spec.tiles.len() }
    }
}

#[cube]
impl Piece {
    /// One of the piece's outputs, in the block's `nth` row.
    pub fn cell(&self, block: &Block, nth: usize, output: usize) -> Cell {
        self.epilogue.cell(block.row(nth), output, nth <= block.more)
    }
}
