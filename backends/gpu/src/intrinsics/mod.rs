//! Instructions that cubecl 0.10 cannot name.
//!
//! A call is written as a comment, the *mark*, and then a *stand-in*: an instruction that cubecl can name, with the
//! same operands. [`link`] puts the mark's function in place of the stand-in, and adds the language's definitions of
//! those functions, its *prelude*. It fails unless it finds every mark and every stand-in.

pub(crate) mod halves;

use cubecl::ir::{Arithmetic, Branch, FmaOperator, Instruction, NonSemantic, Operation};
use cubecl::prelude::*;
use tensorweld_driver::Language;
use tensorweld_graph::Result;

use crate::edit::{replace_first, unexpected_source};

/// How a mark begins. The rest of its line is `stand-in=replacement`.
const MARK: &str = "intrinsic ";
/// The stand-in for a function of three words.
const FMA: &str = "fma(";
/// The stand-in for an `mma.sync` instruction.
const MMA: &str = "__mma_m16n8k32_int8_int8_int32(";
/// Stands for the line break after a statement, which a mark cannot hold.
const LINE_END: &str = "/*end*/";
/// These enclose a statement that only CUDA compiles. In other languages it stays a comment.
const CUDA_ONLY_START: &str = "/*cuda ";
const CUDA_ONLY_END: &str = " cuda*/";

/// The name of a function of the preludes.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub &'static str);

/// The number of marks in a kernel's IR, all of which [`link`] must find in the printed source.
pub(crate) fn count_calls(scope: &Scope) -> usize {
    let count_in = |instruction: &Instruction| match &instruction.operation {
        Operation::NonSemantic(NonSemantic::Comment { content }) => usize::from(content.starts_with(MARK)),
        Operation::Branch(Branch::If(branch)) => count_calls(&branch.scope),
        Operation::Branch(Branch::IfElse(branch)) => count_calls(&branch.scope_if) + count_calls(&branch.scope_else),
        Operation::Branch(Branch::RangeLoop(branch)) => count_calls(&branch.scope),
        Operation::Branch(Branch::Loop(branch)) => count_calls(&branch.scope),
        Operation::Branch(Branch::Switch(branch)) => {
            branch.cases.iter().map(|(_, case)| case).chain([&branch.scope_default]).map(count_calls).sum()
        }
        _ => 0,
    };
    scope.instructions.iter().map(count_in).sum()
}

/// Resolves the `call_count` marks in source that cubecl printed, and puts the language's prelude and then `headers` in
/// front.
pub(crate) fn link(text: &str, call_count: usize, language: Language, headers: &str) -> Result<String> {
    let prelude = match language {
        Language::Cuda => include_str!("prelude.cu"),
        Language::Msl => include_str!("prelude.metal"),
        Language::Wgsl => include_str!("prelude.wgsl"),
    };
    let mark = format!("// {MARK}");
    let mut sections = text.split(&mark);
    let mut linked = format!("{prelude}\n{headers}{}", sections.next().unwrap_or_default());
    let mut found = 0;
    for section in sections {
        linked += &resolve_mark(section, language)?;
        found += 1;
    }
    if found != call_count {
        return Err(unexpected_source(&format!("{found} of its {call_count} intrinsics")));
    }
    Ok(linked)
}

/// Resolves the mark that `section` begins with. The section ends at the next mark, so its stand-in must lie within
/// it.
fn resolve_mark(section: &str, language: Language) -> Result<String> {
    let damaged = || unexpected_source("a damaged intrinsic");
    let (line, code) = section.split_once('\n').ok_or_else(damaged)?;
    let (stand_in, mut replacement) = line.split_once('=').ok_or_else(damaged)?;
    // A kernel has real FMAs too, so a later one must not be taken for a stand-in that is missing.
    if stand_in == FMA && !code.split(';').next().is_some_and(|statement| statement.contains(FMA)) {
        return Err(unexpected_source(&format!("no stand-in right after {replacement:?}")));
    }
    if let Some(rest) = replacement.strip_prefix(CUDA_ONLY_START).filter(|_| language == Language::Cuda) {
        replacement = rest.strip_suffix(CUDA_ONLY_END).ok_or_else(damaged)?;
    }
    match replacement.strip_suffix(LINE_END) {
        Some(statement) => replace_first(code, stand_in, &format!("{statement}\n")),
        None => replace_first(code, stand_in, replacement),
    }
}

/// Writes a mark, by which `text` replaces the next `stand_in`. With an empty stand-in, `text` is inserted as a
/// statement.
fn mark(scope: &mut Scope, stand_in: &str, text: &str) {
    scope.register(NonSemantic::Comment { content: format!("{MARK}{stand_in}={text}") });
}

/// Puts a line of C++ into a CUDA kernel.
pub(crate) fn statement(scope: &mut Scope, text: &str) {
    mark(scope, "", &format!("{text}{LINE_END}"));
}

fn cuda_only(text: &str) -> String {
    format!("{CUDA_ONLY_START}{text}{CUDA_ONLY_END}")
}

/// Calls a function whose last three arguments are words. `opening` is the text of the call up to those.
pub(crate) fn call_on_words(scope: &mut Scope, opening: &str, [a, b, c]: [NativeExpand<u32>; 3]) -> NativeExpand<u32> {
    let result = scope.create_local(u32::as_type(scope));
    mark(scope, FMA, opening);
    let stand_in = Arithmetic::Fma(FmaOperator { a: *a.expand, b: *b.expand, c: *c.expand });
    scope.register(Instruction::new(stand_in, *result));
    result.into()
}

/// Calls a function of a prelude, or of a template's headers.
#[cube]
#[allow(unused_variables, reason = "only the expansion reads them")]
pub(crate) fn call(#[comptime] name: Name, a: u32, b: u32, c: u32) -> u32 {
    intrinsic!(|scope| call_on_words(scope, &format!("{}(", name.0), [a, b, c]))
}

/// `sum` plus the dot product of two words of four signed bytes (`dp4a`). Sums are two's complement.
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

/// Turns the next int8 `mma.m16n8k32` into `mma.m16n8k16` on halves, which takes as many registers. Its sums are the
/// bits of floats.
#[cube]
pub(crate) fn next_mma_takes_halves() {
    intrinsic!(|scope| mark(scope, MMA, "multiply_halves("))
}

/// `a / b` within two units in the last place, as graphics APIs give it. On CUDA an exact division has a branch, which
/// no load and no other division can overlap.
#[cube]
pub(crate) fn divide(a: f32, b: f32) -> f32 {
    f32::reinterpret(call(comptime![Name("divide_floats")], u32::reinterpret(a), u32::reinterpret(b), 0u32))
}

/// `1 / x` within a unit in the last place, if both are normal. On CUDA it is one instruction.
#[cube]
pub(crate) fn reciprocal(x: f32) -> f32 {
    f32::reinterpret(call(comptime![Name("reciprocal")], u32::reinterpret(x), 0u32, 0u32))
}

/// Makes CUDA's compiler issue the load of `word` by this point. Left alone, it moves each load down to its first use.
#[cube]
pub(crate) fn pin(word: u32) {
    call(comptime![Name("pin")], word, 0u32, 0u32);
}

/// Keeps CUDA's compiler from moving the loads before this point into a later branch. All units of a plane must call
/// it.
#[cube]
pub(crate) fn issue_loads() {
    intrinsic!(|scope| mark(scope, "", &cuda_only("__syncwarp();")))
}

/// Atomically adds `share` to the counter at `at`, on CUDA. If that makes `total`, it resets the counter and returns 1,
/// and otherwise 0.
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

/// Lets the next launch start and run as far as its [`await_inputs`] (`griddepcontrol.launch_dependents`).
#[cube]
pub(crate) fn admit_next_launch() {
    intrinsic!(|scope| mark(scope, "", &cuda_only("admit_next_launch();")))
}

/// Waits until earlier launches have ended (`griddepcontrol.wait`). Before that, a kernel writes nothing, and reads
/// only the batch table, constants and its own state. At least one of its cubes must wait, or later launches could
/// overtake the earlier ones.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn link_body(text: &str, call_count: usize, language: Language) -> Result<String> {
        Ok(link(text, call_count, language, "BODY")?.split_once("BODY").unwrap().1.to_owned())
    }

    #[test]
    fn a_mark_replaces_its_own_stand_in_and_no_other() {
        let text = "// intrinsic fma(=dot_bytes(\nx = fma(a, b, c);\ny = fma(x, x, x);";
        assert_eq!(link_body(text, 1, Language::Wgsl).unwrap(), "x = dot_bytes(a, b, c);\ny = fma(x, x, x);");
    }

    #[test]
    fn only_cuda_gets_the_wait_for_earlier_launches() {
        let text = format!("// intrinsic ={}\nx = y;", cuda_only("await_inputs();"));
        assert_eq!(link_body(&text, 1, Language::Cuda).unwrap(), "await_inputs();x = y;");
        assert_eq!(link_body(&text, 1, Language::Msl).unwrap(), "/*cuda await_inputs(); cuda*/x = y;");
    }

    #[test]
    fn a_mark_or_a_stand_in_that_is_missing_is_an_error() {
        for (text, cause) in [
            ("x = y;", "0 of its 1 intrinsics"),
            ("/* intrinsic =await_inputs(); */\nx = y;", "0 of its 1 intrinsics"),
            ("// intrinsic fma(=dot_bytes(\nx = a * b + c;\ny = fma(x, x, x);", "no stand-in"),
            ("// intrinsic [=[4ull + \nx = *y;", "no \"[\""),
            ("// intrinsic fma(\nx = fma(a, b, c);", "damaged"),
            ("// intrinsic =await_inputs();", "damaged"),
            ("// intrinsic =/*cuda await_inputs();\nx = y;", "damaged"),
        ] {
            let error = link_body(text, 1, Language::Cuda).unwrap_err();
            assert!(error.0.contains(cause), "{text:?}: {error}");
        }
    }
}
