//! GPU kernels for ops from outside. This follows cubecl's releases, and makes no promise of stability.

use std::fmt::Debug;

pub use cubecl;
use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{GpuKernel, Rows, Type};

use crate::definition::{self, Definition, Kernel};
use crate::kernels::table::Table;

/// The units in each cube.
pub const UNITS: usize = definition::UNITS;

/// The kernel of an op without state or packed weights. It runs on CUDA, Metal, Vulkan and DirectX 12.
///
/// Kernels with the same `Debug` text are compiled once, so that must show every size and setting. A row's bits must
/// not depend on the other rows. Nothing checks an index into a buffer.
pub trait RowKernel: Debug + Send + Sync + 'static {
    /// The cubes that share a row. `CUBE_POS_Y` tells them apart.
    fn cubes(&self) -> usize {
        1
    }

    /// Expands a `#[cube]` function.
    fn define(&self, scope: &mut Scope, buffers: Buffers);

    /// What an op's `gpu_kernel` returns.
    fn boxed(self) -> GpuKernel
    where
        Self: Sized,
    {
        GpuKernel::wrap(Box::new(self) as Box<dyn RowKernel>)
    }
}

/// What a kernel works on. Each buffer holds its rows one after another, with no padding; indices are stored as bits.
pub struct Buffers {
    /// The row that this cube works on.
    pub row: NativeExpand<usize>,
    /// The operands. A weight or a constant has one row.
    pub inputs: Vec<NativeExpand<Array<f32>>>,
    /// The result.
    pub output: NativeExpand<Array<f32>>,
}

/// A [`RowKernel`] with its operands.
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
        format!("the own kernel of {}", self.op)
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let inputs = self.inputs.iter().map(|&ty| definition.value(ty)).collect();
        let output = definition.buffer(Access::Write);
        let row = table.__expand_own_row_method(definition.scope(), self.axis);
        self.kernel.define(definition.scope(), Buffers { row, inputs, output });
    }
}
