//! The buffers of an output slice: those of its matmuls, and of the epilogue that combines them.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use super::rows::{ActivationTile, RowBlock};
use super::spec::{MatmulSpec, SliceSpec};
use crate::definition::{Definition, Quad};
use crate::kernels::matmul::epilogue::{Epilogue, OutputElement};
use crate::kernels::matmul::matrix::Matrix;
use crate::kernels::quads::view;

/// One matmul's input and weight.
#[derive(CubeType)]
pub(crate) struct MatmulBuffers {
    pub input: Array<Quad<u32>>,
    pub matrix: Matrix,
    #[cube(comptime)]
    pub spec: MatmulSpec,
}

#[cube]
impl MatmulBuffers {
    /// One K tile of a block's rows, in device memory.
    pub fn activation_tile(&self, block: &RowBlock, index: usize) -> ActivationTile {
        let uses = comptime![self.spec.uses];
        let layout = comptime![self.spec.activations];
        ActivationTile { quads: view::<u32>(&self.input), block: block.clone(), index, uses, layout }
    }
}

/// A [`SliceSpec`] with its buffers.
#[derive(CubeType)]
pub(crate) struct OutputSlice {
    pub matmuls: Sequence<MatmulBuffers>,
    pub epilogue: Epilogue,
    /// The slice's weight tiles in each matrix.
    #[cube(comptime)]
    pub tiles: usize,
}

impl OutputSlice {
    /// Declares the buffers: each matmul's input and matrix, and then the epilogue's.
    pub fn declare(definition: &mut Definition, spec: &SliceSpec) -> OutputSliceExpand {
        let matmuls = definition.sequence(&spec.matmuls, |definition, &spec| MatmulBuffersExpand {
            input: definition.buffer(Access::Read),
            matrix: Matrix::declare(definition, spec.layout),
            spec,
        });
        let epilogue = Epilogue::declare(definition, &spec.epilogue, spec.matmuls.len(), &spec.tiles);
        OutputSliceExpand { matmuls, epilogue, tiles: spec.tiles.len() }
    }
}

#[cube]
impl OutputSlice {
    /// The element at one of the slice's outputs, in the block's `nth` row.
    pub fn element(&self, block: &RowBlock, nth: usize, output: usize) -> OutputElement {
        self.epilogue.element(block.row(nth), output, nth <= block.rows_after)
    }
}
