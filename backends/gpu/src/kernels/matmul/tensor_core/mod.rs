//! Matmuls on NVIDIA's tensor cores: a [GEMM](gemm) for any number of rows, and a [GEMV](gemv) for one.
//!
//! Both are CUDA templates that stream a weight tile's K blocks through shared memory and unpack them in registers, by
//! the same [hooks](weights). K is cut into *splits* (split-K) at points that depend only on the weight's shape and the
//! card. Each split is summed from zero, an instruction at a time from the first input, and the splits are added in
//! order. So both give the same bits.
//!
//! An [`OutputSlice`] may have several matmuls, such as a gate and an up projection. A *part* is one split of one of
//! them.

mod arithmetic;
mod gemm;
mod gemv;
mod packed;
mod plan;
mod row_order;
mod slice;
mod sort;
mod tiling;
mod weights;

pub(crate) use arithmetic::Arithmetic;
pub(crate) use gemm::Gemm;
pub(crate) use gemv::{Gemv, GemvInput};
pub(crate) use packed::{PackActivations, PackedInput, PackedLayout, PackedRow};
pub(crate) use plan::{MatmulPlan, TensorCores};
pub(crate) use row_order::{CORE_ROWS, RowOrder};
pub(crate) use slice::OutputSlice;
pub(crate) use sort::SortRows;
