//! The lowering of plans through cubecl to CUDA, Metal, Vulkan and DirectX 12.
//!
//! cubecl is the compiler here, and a [`Driver`](tensorweld_driver::Driver) runs the source that it gives. [`Compiled`]
//! chooses the kernels and plans the memory, from headers alone and with no device. Loading it gives a [`Gpu`].

mod backend;
mod compiled;
pub mod custom;
mod definition;
mod emit;
mod executor;
mod intrinsics;
mod kernels;
mod lowering;
mod self_check;
mod template;
mod timing;
mod weights;

pub use backend::GpuBackend;
pub use compiled::{Compiled, Precision, Settings};
pub use executor::{Gpu, Timing};
pub use timing::ceilings;

fn failed(cause: tensorweld_driver::Error) -> tensorweld_codegen::Error {
    match cause {
        tensorweld_driver::Error::Lost(_) => tensorweld_codegen::Error::Lost(cause.to_string()),
        _ => tensorweld_codegen::Error::Device(Box::new(cause)),
    }
}
