//! Kernels whose pipeline is a CUDA C++ template, because cubecl cannot name its copies, barriers and instructions.
//!
//! cubecl still prints the kernel: its buffers, and the *hooks*, which are lambdas that hold everything particular to a
//! model or a format. The kernel's last statement passes those hooks to the template.

mod wgmma;

use std::fmt::Display;

use cubecl::prelude::*;
use tensorweld_driver::Pipeline;
pub(crate) use wgmma::Wgmma;

use crate::definition::Definition;
use crate::intrinsics::{call_on_words, statement};

/// cubecl prints an array as `buffer_N`. Those from this number on are pointers that a hook declares, not parameters.
const FIRST_POINTER: u32 = 1000;

/// What a kernel's template needs besides the text that cubecl prints.
#[derive(Debug, Clone)]
pub(crate) struct Template {
    /// Which form `ring.cuh` and `tensor_cores.cuh` take.
    pub pipeline: Pipeline,
    /// The `wgmma` instructions that it issues.
    pub instructions: Vec<Wgmma>,
    /// Its own source, which follows those two headers.
    pub headers: Vec<&'static str>,
    /// The units of a cube. The template admits the next launch itself.
    pub units: usize,
    /// The size of its shared memory, which any arrays that cubecl declares overlay.
    pub shared_bytes: usize,
}

impl Template {
    /// All its C++. The warpgroup form falls back to the other wherever it is not compiled for `sm_90a`.
    pub fn text(&self) -> String {
        let mut instructions = self.instructions.clone();
        instructions.sort_unstable();
        instructions.dedup();
        let wrappers = String::from_iter(instructions.into_iter().map(Wgmma::wrapper));
        let choice = match self.pipeline {
            Pipeline::Warpgroup => format!("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#define WARPGROUP\n{wrappers}#endif\n"),
            Pipeline::Warp => String::new(),
        };
        let shared = [&choice, include_str!("ring.cuh"), include_str!("tensor_cores.cuh")];
        [&shared[..], &self.headers].concat().join("\n")
    }
}

impl Definition {
    /// Writes a line of C++.
    pub fn statement(&mut self, text: impl Display) {
        statement(self.scope(), &text.to_string());
    }

    /// Defines the lambda `name` over the kernel's buffers. `parameters` are C++, which `body` reaches through
    /// [`index`](Self::index), [`pointer`](Self::pointer) and [`assign`](Self::assign).
    pub fn hook(&mut self, name: impl Display, parameters: &str, body: impl FnOnce(&mut Self)) {
        self.statement(format!("const auto {name} = [&]({parameters}) ALWAYS_INLINE {{"));
        body(self);
        self.statement("};");
    }

    /// The value of a C++ expression that is a count or an index.
    pub fn index(&mut self, expression: impl Display) -> NativeExpand<usize> {
        let word = call_on_words(self.scope(), &format!("first_of({expression}, "), [0u32; 3].map(Into::into));
        usize::__expand_cast_from(self.scope(), word)
    }

    /// Stores an index in a C++ variable.
    pub fn assign(&mut self, variable: impl Display, value: NativeExpand<usize>) {
        let word = u32::__expand_cast_from(self.scope(), value);
        call_on_words(self.scope(), &format!("assign({variable}, "), [word, 0u32.into(), 0u32.into()]);
    }

    /// A C++ pointer as an array. It may lead to any memory, or to registers if all indices are constants.
    pub fn pointer<T: CubePrimitive>(&mut self, expression: impl Display) -> NativeExpand<Array<T>> {
        let id = FIRST_POINTER + self.pointers;
        let element = T::as_type(self.scope());
        self.pointers += 1;
        let scalar = if element.is_float() { "float" } else { "uint32" };
        let name = match element.vector_size() {
            0 | 1 => scalar.to_owned(),
            lanes => format!("{scalar}_{lanes}"),
        };
        self.statement(format!("{name}* const buffer_{id} = ({name}*)({expression});"));
        self.scope().output(id, element).into()
    }

    /// The C++ name of a buffer.
    pub fn name_of<T: CubePrimitive>(buffer: &NativeExpand<Array<T>>) -> String {
        format!("buffer_{}", buffer.expand.index().expect("an array has an index"))
    }
}
