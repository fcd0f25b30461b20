//! What a kernel is: a plain value that can write itself in cubecl's IR, for any target and with no device.

use std::fmt::Debug;

use cubecl::prelude::*;
use tensorweld_driver::{Access, Language, Target};
use tensorweld_graph::{Rows, Type};

use crate::intrinsics::{admit_next_launch, await_inputs};
use crate::template::Template;

/// The units (threads) of every cube but a template's. All devices allow this many.
pub(crate) const UNITS: usize = 256;

/// The most cubes on one axis of a launch.
pub(crate) const MAX_CUBES: usize = 65_535;

/// The size, in words, of the buffer of counters with which the cubes of a launch find out which of them finishes last.
pub(crate) const MAX_COUNTERS: usize = 1 << 14;

/// An index or a count in a kernel that is being written.
pub(crate) type Index = NativeExpand<usize>;

/// A vector of four values, which is loaded or stored by one instruction.
pub(crate) type Quad<T> = Vector<T, Const<4>>;

/// What a kernel does while the previous launch still runs, on a device with programmatic dependent launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// The kernel does not start until the previous one ends. So its inputs never change, and the compiler may move
    /// their loads freely.
    Late,
    /// The kernel starts early, and its first instruction waits for earlier launches.
    WaitsFirst,
    /// The kernel starts early, prefetches its weights or its state, and calls [`await_inputs`] itself.
    WaitsInBody,
    /// The kernel calls [`await_inputs`] itself, and no buffer is marked `__restrict__`, so that every load stays on
    /// its side of the wait. A load from a buffer that is known to be constant would sink past it.
    PinsLoads,
}

/// A kernel's whole configuration. Values with equal `Debug` text share one compiled kernel.
pub(crate) trait Kernel: Debug + Send + Sync {
    /// The kind of kernel, as an identifier. Entry points and the files of `dump --emit` begin with it.
    fn name(&self) -> &'static str;

    /// The tiling and the other choices that were made, for dumps.
    fn describe(&self) -> String;

    /// The language that the kernel is written in. It differs from the target's only for MSL kernels among WGSL ones.
    fn language(&self, target: Target) -> Language {
        target.language
    }

    /// How the kernel overlaps with the launch before it.
    fn start(&self) -> Start {
        Start::WaitsFirst
    }

    /// The CUDA template that the kernel calls, if it is not written wholly in cubecl.
    fn template(&self) -> Option<Template> {
        None
    }

    /// Declares the kernel's buffers, in the order in which they are bound, and expands its body.
    fn define(&self, definition: &mut Definition);
}

/// A kernel whose IR is being written.
pub(crate) struct Definition {
    pub target: Target,
    builder: KernelBuilder,
    /// How each buffer that has been declared is used.
    buffers: Vec<Access>,
    /// The number of C++ pointers that [`pointer`](Self::pointer) has declared.
    pub(crate) pointer_count: u32,
}

impl Definition {
    /// Builds the IR of a kernel, and returns it with the way in which each buffer is used.
    pub fn build(kernel: &dyn Kernel, target: Target, name: &str) -> (KernelDefinition, Vec<Access>) {
        let mut builder = KernelBuilder::new();
        // These describe tensor-core fragments, and nothing else reads them.
        #[cfg(feature = "cuda")]
        builder.runtime_properties(cubecl::cuda::CudaRuntime::target_properties());
        AddressType::U32.register(&mut builder.scope);
        let mut definition = Self { target, builder, buffers: Vec::new(), pointer_count: 0 };
        if kernel.template().is_none() {
            admit_next_launch::expand(definition.scope());
        }
        if kernel.start() == Start::WaitsFirst {
            await_inputs::expand(definition.scope());
        }
        kernel.define(&mut definition);
        // cubecl would declare these in the order of a hash table, and source that varies is never found in a cache.
        let scope = definition.scope();
        let mut variables = scope.allocator.take_variables();
        variables.sort_by_key(|variable| variable.index());
        scope.locals.extend(variables);
        let settings = KernelSettings::default().cube_dim(CubeDim::new_1d(UNITS as u32)).kernel_name(name);
        (definition.builder.build(settings), definition.buffers)
    }

    /// The scope in which `#[cube]` functions expand.
    pub fn scope(&mut self) -> &mut Scope {
        &mut self.builder.scope
    }

    /// Declares the next buffer. Nothing checks an index into it.
    pub fn buffer<T: CubePrimitive>(&mut self, access: Access) -> NativeExpand<Array<T>> {
        let element = T::as_type(&self.builder.scope);
        self.buffers.push(access);
        match access {
            Access::Constant | Access::Read => self.builder.input_array(element).into(),
            Access::Write => self.builder.output_array(element).into(),
        }
    }

    /// The C++ name of the buffer that was declared last.
    pub fn last_buffer(&self) -> String {
        format!("buffer_{}", self.buffers.len() - 1)
    }

    /// Declares the next buffer as a value of the graph that is only read.
    pub fn value<T: CubePrimitive>(&mut self, ty: Type) -> NativeExpand<Array<T>> {
        self.buffer(if ty.rows == Rows::Shared { Access::Constant } else { Access::Read })
    }

    /// Calls `declare` for each item, and collects the results in a cubecl `Sequence`.
    pub fn sequence<T: CubeType, I>(
        &mut self,
        items: impl IntoIterator<Item = I>,
        mut declare: impl FnMut(&mut Self, I) -> T::ExpandType,
    ) -> SequenceExpand<T> {
        let mut sequence = Sequence::__expand_new(self.scope());
        for item in items {
            let declared = declare(self, item);
            sequence.__expand_push_method(self.scope(), declared);
        }
        sequence
    }
}
