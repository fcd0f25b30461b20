//! NVIDIA's `mma.sync`, for kernels that are written wholly in cubecl.

use cubecl::prelude::*;

use crate::definition::Quad;

/// The columns (N) of an instruction's result.
pub(crate) const COLUMNS: usize = 8;

/// A lane's two neighbouring accumulators in one row of the result.
pub(crate) type Sums = Vector<i32, Const<2>>;

/// Issues one `mma.m16n8k32` on int8. Its A fragment is the `k_step`th four of `a_words`, and its B fragment the
/// `k_step`th two of `b_words`.
#[cube]
pub(crate) fn accumulate(
    a_words: &Sequence<u32>,
    b_words: &Sequence<u32>,
    #[comptime] k_step: usize,
    sums: &mut Array<Sums>,
) {
    let mut a = Array::<Quad<i8>>::new(4usize);
    let mut b = Array::<Quad<i8>>::new(2usize);
    #[unroll]
    for register in 0..4usize {
        a[register] = Quad::<i8>::reinterpret(a_words[comptime![4 * k_step + register]]);
    }
    #[unroll]
    for register in 0..2usize {
        b[register] = Quad::<i8>::reinterpret(b_words[comptime![2 * k_step + register]]);
    }
    cmma::MmaDefinition::<i8, i8, i32>::new(16usize, COLUMNS, 32usize).execute_inplace(&a, &b, sums);
}
