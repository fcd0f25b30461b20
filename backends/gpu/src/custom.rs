//! GPU kernels for ops from outside. This follows cubecl's releases, and makes no promise of stability.

use std::fmt::Debug;

pub use cubecl;
use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{GpuKernel, Rows, Type};

use crate::definition::{self, Definition, Kernel};
use crate::kernels::batch_table::BatchTable;

/// The units (threads) in each cube.
pub const UNITS: usize = definition::UNITS;

/// The GPU kernel of an op that has no state and no packed weights. It runs on CUDA, Metal, Vulkan and DirectX 12.
///
/// Kernels with the same `Debug` text are compiled once, so that text must show every size and setting. A row's bits
/// must not depend on the other rows. Nothing checks an index into a buffer.
pub trait RowKernel: Debug + Send + Sync + 'static {
    /// The number of cubes that share one row. `CUBE_POS_Y` tells them apart.
    fn cubes(&self) -> usize {
        1
    }

    /// Writes the kernel's body, by calling the `expand` function of a `#[cube]` function on `buffers`.
    fn define(&self, scope: &mut Scope, buffers: Buffers);

    /// Wraps the kernel as the value that an op's `gpu_kernel` returns.
    fn boxed(self) -> GpuKernel
    where
        Self: Sized,
    {
        GpuKernel::wrap(Box::new(self) as Box<dyn RowKernel>)
    }
}

/// The buffers of a [`RowKernel`]. Each holds its rows one after another, with no padding. Indices are stored as the
/// bits of floats.
pub struct Buffers {
    /// The row that this cube works on.
    pub row: NativeExpand<usize>,
    /// The op's operands, in order. A weight or a constant has one row.
    pub inputs: Vec<NativeExpand<Array<f32>>>,
    /// The op's result.
    pub output: NativeExpand<Array<f32>>,
}

/// A [`RowKernel`] with the types of its operands. Its buffers are the batch table, the operands and the result.
#[derive(Debug)]
pub(crate) struct Custom {
    pub op: &'static str,
    pub kernel: Box<dyn RowKernel>,
    pub inputs: Vec<Type>,
    pub axis: Rows,
}

impl Kernel for Custom {
    fn name(&self) -> &'static str {
        "custom"
    }

    fn describe(&self) -> String {
        format!("the custom kernel of {}", self.op)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let inputs = self.inputs.iter().map(|&ty| definition.value(ty)).collect();
        let output = definition.buffer(Access::Write);
        let row = table.__expand_cube_row_method(definition.scope(), self.axis);
        self.kernel.define(definition.scope(), Buffers { row, inputs, output });
    }
}
