//! The CPU backend: vectorised kernels, chosen at run time, on one persistent thread pool.
//!
//! [`CpuBackend`] is the entry point. To read the crate, start with `kernel` (what a kernel is), `select` (which kernel
//! each fused step gets) and `executor` (how a forward pass runs them). Each kernel is written once over the `Simd`
//! trait in `simd`, and its module opens with its memory layout and the order of its sums. That order never depends on
//! the batch or on the number of threads, so neither do a token's logits.

mod attention;
mod backend;
mod conv;
mod executor;
mod gather;
mod host_experts;
mod isa;
mod kernel;
mod lora;
mod math;
mod matmul;
mod mla;
mod pool;
mod pooling;
mod probe;
mod quantised_kv;
mod rows;
mod scan;
mod select;
mod shared;
mod simd;
#[cfg(feature = "testing")]
pub mod testing;
mod tile;
mod top_k;

pub use backend::CpuBackend;
pub use executor::{Compiled, Cpu, Settings};
pub use isa::Isa;

const _: () = assert!(cfg!(target_endian = "little"), "weights are repacked as little-endian words");
