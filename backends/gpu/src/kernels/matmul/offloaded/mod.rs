//! The kernels for [offloaded](tensorweld_codegen::offload) experts, which give the bits of the CPU's matmul.
//!
//! They read weights in the CPU's layout, and know no format: the matmul's inner loop is the CPU kernel's own, as a
//! [`TileProgram`](tensorweld_codegen::offload::TileProgram). So they use neither tensor cores nor split-K.

mod floats;
mod lane;
mod multiply;
mod pack;

pub(crate) use multiply::{ExpertMatmul, NO_SLOT};
pub(crate) use pack::PackExpertInput;
