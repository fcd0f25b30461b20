//! What a kernel is: a plain value that can write itself in cubecl's IR, for any target and with no device.

use std::fmt::Debug;

use cubecl::prelude::*;
use tensorweld_driver::{Access, Language, Target};
use tensorweld_graph::{Rows, Type};

use crate::intrinsics::{admit_next_launch, await_inputs};
use crate::template::Template;

/// The units of every cube but a template's. All devices allow this many.
pub(crate) const UNITS: usize = 256;

/// Four values, moved as one.
pub(crate) type Quad<T> = Vector<T, Const<4>>;

/// What a kernel does while the launch before it runs, on a device that lets them overlap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// It does not start until that one ends. So its inputs never change, and the compiler may move their loads freely.
    Late,
    /// It takes its place on the device, and waits.
    Idle,
    /// It fetches what it can, and calls [`await_inputs`] itself.
    Busy,
    /// The same, and every load stays on its side of the wait. A load of what is known to be constant would sink past it.
    Prefetching,
}

/// A kernel's whole configuration. Values with equal `Debug` text share one compiled kernel.
pub(crate) trait Kernel: Debug + Send + Sync {
    /// Its kind, as an identifier.
    fn name(&self) -> &'static str;

    /// What was chosen, for dumps.
    fn describe(&self) -> String;

    /// The language that it is written in, where a device takes two.
    fn language(&self, target: Target) -> Language {
        target.language
    }

    fn start(&self) -> Start {
        Start::Idle
    }

    /// The CUDA template that it calls, if it is not written wholly in cubecl.
    fn template(&self) -> Option<Template> {
        None
    }

    /// Declares its buffers, in the order in which they are bound, and expands its body.
    fn define(&self, definition: &mut Definition);
}

/// A kernel being written.
pub(crate) struct Definition {
    pub target: Target,
    builder: KernelBuilder,
    buffers: Vec<Access>,
    /// How many arrays [`pointer`](Self::pointer) has named.
    pub(crate) pointers: u32,
}

impl Definition {
    /// The IR of a kernel, and how it uses each buffer.
    pub fn build(kernel: &dyn Kernel, target: Target, name: &str) -> (KernelDefinition, Vec<Access>) {
        let mut builder = KernelBuilder::new();
        // These describe tensor-core fragments, and nothing else reads them.
        #[cfg(feature = "cuda")]
        builder.runtime_properties(cubecl::cuda::CudaRuntime::target_properties());
        AddressType::U32.register(&mut builder.scope);
        let mut definition = Self { target, builder, buffers: Vec::new(), pointers: 0 };
        if kernel.template().is_none() {
            admit_next_launch::expand(definition.scope());
        }
        if kernel.start() == Start::Idle {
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

    /// Where `#[cube]` functions expand.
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

    /// Declares something for each item.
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
