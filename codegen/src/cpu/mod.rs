//! The CPU backend: vectorised kernels, chosen at run time, on one persistent thread pool.

mod attention;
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
mod pool;
mod probe;
mod product;
mod rows;
mod scan;
mod shared;
mod simd;
mod tile;

pub use executor::{Compiled, Cpu, Settings};
pub use isa::Isa;
pub(crate) use pool::Pool;
pub(crate) use probe::ceilings;

const _: () = assert!(cfg!(target_endian = "little"), "weights are repacked as little-endian words");
