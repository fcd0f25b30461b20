//! Wrappers for `wgmma`. Inline PTX must name every register, so each form and size has its own.

/// A variant of `wgmma`, with its N: the columns of the accumulator, a multiple of 8 up to 256.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wgmma {
    /// `wgmma` on halves, with A in registers.
    Halves(usize),
    /// `wgmma_transposed`: on halves, with A in registers, and with B's K axis along the rows of its cores.
    Transposed(usize),
    /// `wgmma_shared`: on halves, with A in shared memory.
    Shared(usize),
    /// `wgmma` on int8, with A in registers.
    Int8(usize),
    /// `wgmma_fp8` on E4M3, with A in registers.
    Fp8(usize),
}

impl Wgmma {
    /// A C++ function that issues the instruction. It has the signature that `tensor_cores.cuh` gives the same variant
    /// on `mma.sync`.
    pub(super) fn wrapper(self) -> String {
        let (name, columns, types, immediates) = match self {
            Self::Halves(columns) => ("wgmma", columns, "k16.f32.f16.f16", ", 1, 1, 0"),
            Self::Transposed(columns) => ("wgmma_transposed", columns, "k16.f32.f16.f16", ", 1, 1, 1"),
            Self::Shared(columns) => ("wgmma_shared", columns, "k16.f32.f16.f16", ", 1, 1, 0, 0"),
            Self::Int8(columns) => ("wgmma", columns, "k32.s32.s8.s8", ""),
            Self::Fp8(columns) => ("wgmma_fp8", columns, "k32.f32.e4m3.e4m3", ", 1, 1"),
        };
        let (sum_type, constraint) = if let Self::Int8(_) = self { ("int", "r") } else { ("float", "f") };
        let count = columns / 2;
        let numbered =
            |first: usize, count: usize| Vec::from_iter((first..first + count).map(|index| format!("%{index}")));
        let (a_type, a_operand, a_inputs, b_index) = if let Self::Shared(_) = self {
            ("unsigned long long", format!("%{count}"), r#""l"(a)"#, count + 1)
        } else {
            let registers = format!("{{{}}}", numbered(count, 4).join(", "));
            ("const unsigned*", registers, r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#, count + 4)
        };
        let sums = numbered(0, count).join(", ");
        let outputs = Vec::from_iter((0..count).map(|index| format!(r#""+{constraint}"(d[{index}])"#))).join(", ");
        let keep = b_index + 1;
        format!(
            r#"__device__ __forceinline__ void {name}({sum_type} (&d)[{count}], {a_type} a, unsigned long long b, int keep) {{
  asm volatile("{{.reg .pred keep; setp.ne.b32 keep, %{keep}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{columns}{types} {{{sums}}}, {a_operand}, %{b_index}, keep{immediates};}}"
               : {outputs}
               : {a_inputs}, "l"(b), "r"(keep));
}}
"#
        )
    }
}
