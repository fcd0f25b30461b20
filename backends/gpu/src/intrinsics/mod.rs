//! Instructions that cubecl 0.10 cannot name.
//!
//! A call is written as a comment and then a *stand-in*: something that cubecl can name, with the same operands. [`link`]
//! puts the comment's function in place of the stand-in, and adds the language's definitions.

pub(crate) mod halves;

use cubecl::ir::{Arithmetic, FmaOperator, Instruction, NonSemantic};
use cubecl::prelude::*;
use tensorweld_driver::Language;

const MARK: &str = "intrinsic ";
/// The stand-in for a function of three words.
const FMA: &str = "fma(";
/// The stand-in for a tensor core's product.
const MMA: &str = "__mma_m16n8k32_int8_int8_int32(";
/// Ends a statement's line, which a comment cannot.
const LINE_END: &str = "/*end*/";
/// These enclose text that only CUDA compiles.
const CUDA_ONLY: [&str; 2] = ["/*cuda ", " cuda*/"];

/// A function of the preludes.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub &'static str);

/// Replaces the first `from` in source that cubecl printed.
///
/// # Panics
///
/// If there is none. An edit that missed in silence could be a race that shows only on hardware.
pub(crate) fn replace_once(text: &str, from: &str, to: &str) -> String {
    let (before, after) = text.split_once(from).unwrap_or_else(|| panic!("cubecl no longer prints {from:?}"));
    [before, to, after].concat()
}

/// Resolves the calls in source that cubecl printed. `headers` follow the language's prelude.
pub(crate) fn link(text: &str, language: Language, headers: &str) -> String {
    let prelude = match language {
        Language::Cuda => include_str!("prelude.cu"),
        Language::Msl => include_str!("prelude.metal"),
        Language::Wgsl => include_str!("prelude.wgsl"),
    };
    let mark = format!("// {MARK}");
    let mut pieces = text.split(&mark);
    let mut linked = format!("{prelude}\n{headers}{}", pieces.next().unwrap_or_default());
    for (line, rest) in pieces.filter_map(|piece| piece.split_once('\n')) {
        let (stand_in, call) = line.split_once('=').unwrap_or_default();
        linked += &replace_once(rest, stand_in, &call.replace(LINE_END, "\n"));
    }
    if language == Language::Cuda { CUDA_ONLY.iter().fold(linked, |text, end| text.replace(end, "")) } else { linked }
}

/// Has `text` replace the next `stand_in`. With none, it is a statement.
fn mark(scope: &mut Scope, stand_in: &str, text: &str) {
    scope.register(NonSemantic::Comment { content: format!("{MARK}{stand_in}={text}") });
}

/// Puts a line of C++ into a CUDA kernel.
pub(crate) fn statement(scope: &mut Scope, text: &str) {
    mark(scope, "", &format!("{text}{LINE_END}"));
}

fn cuda_only(text: &str) -> String {
    CUDA_ONLY.join(text)
}

/// `opening` is the call up to its three words.
pub(crate) fn call_on_words(scope: &mut Scope, opening: &str, [a, b, c]: [NativeExpand<u32>; 3]) -> NativeExpand<u32> {
    let result = scope.create_local(u32::as_type(scope));
    mark(scope, FMA, opening);
    scope
        .register(Instruction::new(Arithmetic::Fma(FmaOperator { a: *a.expand, b: *b.expand, c: *c.expand }), *result));
    result.into()
}

/// Calls a function of a prelude, or of a template's headers.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
pub(crate) fn call(#[comptime] name: Name, a: u32, b: u32, c: u32) -> u32 {
    intrinsic!(|scope| call_on_words(scope, &format!("{}(", name.0), [a, b, c]))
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

/// Makes the next tensor-core product `mma.m16n8k16` on halves, whose registers are as many. Its sums are floats.
#[cube]
pub(crate) fn next_product_takes_halves() {
    intrinsic!(|scope| mark(scope, MMA, "multiply_halves("))
}

/// `a / b` within two units in the last place, as graphics APIs give it. On CUDA an exact division has a branch, which no
/// load and no other division can overlap.
#[cube]
pub(crate) fn divide(a: f32, b: f32) -> f32 {
    f32::reinterpret(call(comptime![Name("divide_floats")], u32::reinterpret(a), u32::reinterpret(b), 0u32))
}

/// `1 / x` within a unit in the last place, if both are normal. On CUDA it is one instruction.
#[cube]
pub(crate) fn reciprocal(x: f32) -> f32 {
    f32::reinterpret(call(comptime![Name("reciprocal")], u32::reinterpret(x), 0u32, 0u32))
}

/// Has CUDA's compiler request a word by this point. Left alone, it moves each load down to its first use.
#[cube]
pub(crate) fn pin(word: u32) {
    call(comptime![Name("pin")], word, 0u32, 0u32);
}

/// Keeps CUDA's compiler from moving the loads before this point into a later branch. All units of a plane must call it.
#[cube]
pub(crate) fn issue_loads() {
    intrinsic!(|scope| mark(scope, "", &cuda_only("__syncwarp();")))
}

/// Adds `share` to a counter, on CUDA. If that makes `total`, it resets the counter and gives 1, and otherwise 0.
///
/// It releases the stores before it to the whole device, and acquires those before every earlier addition.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
pub(crate) fn count_arrival(counters: &mut Array<u32>, at: u32, share: u32, total: u32) -> u32 {
    intrinsic!(|scope| {
        let buffer = counters.expand.index().expect("an array has an index");
        call_on_words(scope, &format!("count_arrival(buffer_{buffer}, "), [at, share, total])
    })
}

/// Lets the next launch start, as far as its [`await_inputs`].
#[cube]
pub(crate) fn admit_next_launch() {
    intrinsic!(|scope| mark(scope, "", &cuda_only("admit_next_launch();")))
}

/// Waits until earlier launches have ended. Before that, a kernel writes nothing, and reads only the table, constants
/// and its own state. At least one of its cubes must wait, or later launches could overtake the earlier ones.
#[cube]
pub(crate) fn await_inputs() {
    intrinsic!(|scope| mark(scope, "", &cuda_only("await_inputs();")))
}

/// Adds a constant to the index of the next access, in CUDA alone. Added this way it cannot wrap, so it costs no
/// instruction and no register.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads it")]
pub(crate) fn displace_next_index(#[comptime] elements: usize) {
    intrinsic!(|scope| mark(scope, "[", &format!("[{elements}ull + ")))
}
