//! Instructions that every GPU language has and cubecl 0.10 cannot name.
//!
//! A call is written as a comment with the function's name and then an `fma` of three words. [`link`] puts the name in
//! place of `fma`, and adds the language's definitions.

use cubecl::ir::{Arithmetic, FmaOperator, Instruction, NonSemantic};
use cubecl::prelude::*;
use tensorweld_devices::Language;

const MARK: &str = "intrinsic ";

/// A function of the preludes.
#[derive(Clone, Copy)]
struct Name(&'static str);

/// Resolves the calls in source that cubecl printed.
pub(crate) fn link(text: &str, language: Language) -> String {
    let prelude = match language {
        Language::Cuda => include_str!("prelude.cu"),
        Language::Msl => include_str!("prelude.metal"),
        Language::Wgsl => include_str!("prelude.wgsl"),
    };
    let mark = format!("// {MARK}");
    let mut pieces = text.split(&mark);
    let mut linked = format!("{prelude}\n{}", pieces.next().unwrap_or_default());
    for (name, rest) in pieces.filter_map(|piece| piece.split_once('\n')) {
        linked += &rest.replacen("fma(", &format!("{name}("), 1);
    }
    linked
}

#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
fn call(#[comptime] name: Name, a: u32, b: u32, c: u32) -> u32 {
    intrinsic!(|scope| {
        let result = scope.create_local(u32::as_type(scope));
        let operands = FmaOperator { a: *a.expand, b: *b.expand, c: *c.expand };
        scope.register(NonSemantic::Comment { content: format!("{MARK}{}", name.0) });
        scope.register(Instruction::new(Arithmetic::Fma(operands), *result));
        result.into()
    })
}

/// `sum` plus the dot product of two words of signed bytes. Sums are two's complement.
#[cube]
pub(crate) fn dot_bytes(a: u32, b: u32, sum: u32) -> u32 {
    call(comptime![Name("dot_bytes")], a, b, sum)
}

/// The low (0) or high (1) half of a word, as a float.
#[cube]
pub(crate) fn unpack_half(word: u32, which: u32) -> f32 {
    f32::reinterpret(call(comptime![Name("unpack_half")], word, which, 0u32))
}

/// Two floats as the nearest halves, low first. Larger values saturate.
#[cube]
pub(crate) fn pack_halves(low: f32, high: f32) -> u32 {
    call(comptime![Name("pack_halves")], u32::reinterpret(low), u32::reinterpret(high), 0u32)
}
