//! NVIDIA's `mma.sync`, for kernels that are written wholly in cubecl.

use cubecl::prelude::*;

use crate::definition::Quad;

/// The columns of an instruction's result.
pub(crate) const COLUMNS: usize = 8;

/// A lane's two neighbouring sums in one row of the result.
pub(crate) type Sums = Vector<i32, Const<2>>;

/// One `mma.m16n8k32` on int8, on the `step`th four words of `left` and two of `right`.
#[cube]
pub(crate) fn accumulate(left: &Sequence<u32>, right: &Sequence<u32>, #[comptime] step: usize, sums: &mut Array<Sums>) {
    let mut a = Array::<Quad<i8>>::new(4usize);
    let mut b = Array::<Quad<i8>>::new(2usize);
    #[unroll]
    for register in 0..4usize {
        a[register] = Quad::<i8>::reinterpret(left[comptime![4 * step + register]]);
    }
    #[unroll]
    for register in 0..2usize {
        b[register] = Quad::<i8>::reinterpret(right[comptime![2 * step + register]]);
    }
    cmma::MmaDefinition::<i8, i8, i32>::new(16usize, COLUMNS, 32usize).execute_inplace(&a, &b, sums);
}
