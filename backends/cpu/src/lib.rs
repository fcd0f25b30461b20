//! The CPU backend: vectorised kernels, chosen at run time, on one persistent thread pool.

mod attention;
mod backend;
mod blocks;
mod choice;
mod coded;
mod conv;
mod executor;
mod fetch;
mod isa;
mod kernel;
mod latent;
mod math;
mod matmul;
mod pool;
mod probe;
mod rows;
mod scan;
mod shared;
mod simd;
#[cfg(feature = "testing")]
pub mod testing;
mod tile;

pub use backend::CpuBackend;
pub use executor::{Compiled, Cpu, Settings};
pub use isa::Isa;

const _: () = assert!(cfg!(target_endian = "little"), "weights are repacked as little-endian words");
