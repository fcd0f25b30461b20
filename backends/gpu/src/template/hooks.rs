//! Writes the C++ around a template's call: its hooks, and its structs of constants.

use std::fmt::Display;

use cubecl::prelude::*;

use crate::definition::Definition;
use crate::intrinsics::{call_on_words, statement};

/// cubecl prints an array as `buffer_N`. Those from this number on are pointers that a hook declares, not parameters.
const FIRST_POINTER: u32 = 1000;

impl Definition {
    /// Writes a line of C++.
    pub fn statement(&mut self, text: impl Display) {
        statement(self.scope(), &text.to_string());
    }

    /// Defines the C++ struct `name`, whose members are these compile-time constants. Templates take their sizes so.
    pub fn constants(&mut self, name: &str, constants: &[(&str, usize)]) {
        let members = Vec::from_iter(constants.iter().map(|(member, value)| format!("{member} = {value}")));
        self.statement(format!("struct {name} {{ enum : int {{ {} }}; }};", members.join(", ")));
    }

    /// Defines the lambda `name` over the kernel's buffers. `parameters` are C++, which `body` reaches through
    /// [`index`](Self::index), [`pointer`](Self::pointer) and [`assign`](Self::assign).
    pub fn hook(&mut self, name: impl Display, parameters: &str, body: impl FnOnce(&mut Self)) {
        self.statement(format!("const auto {name} = [&]({parameters}) ALWAYS_INLINE {{"));
        body(self);
        self.statement("};");
    }

    /// Reads a C++ expression that is a count or an index.
    pub fn index(&mut self, expression: impl Display) -> NativeExpand<usize> {
        let word = call_on_words(self.scope(), &format!("first_of({expression}, "), [0u32; 3].map(Into::into));
        usize::__expand_cast_from(self.scope(), word)
    }

    /// Stores an index in a C++ variable.
    pub fn assign(&mut self, variable: impl Display, value: NativeExpand<usize>) {
        let word = u32::__expand_cast_from(self.scope(), value);
        call_on_words(self.scope(), &format!("assign({variable}, "), [word, 0u32.into(), 0u32.into()]);
    }

    /// Views a C++ pointer as a cubecl array. It may lead to any memory, or to registers if all indices are constants.
    pub fn pointer<T: CubePrimitive>(&mut self, expression: impl Display) -> NativeExpand<Array<T>> {
        let id = FIRST_POINTER + self.pointer_count;
        let element = T::as_type(self.scope());
        self.pointer_count += 1;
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
