//! The GPU backend, for CUDA, Metal, Vulkan and DirectX 12.
//!
//! [`GpuBackend`] is the entry point. It compiles a model's fused steps to a [`Compiled`] model, which chooses the
//! kernels and plans the memory from the checkpoint's headers alone, with no device. Loading that gives a [`Gpu`],
//! which runs forward passes. cubecl only turns kernels into source; a [`Driver`](tensorweld_driver::Driver) compiles
//! and launches it.
//!
//! A good order to read the modules in:
//!
//! | Module | Job |
//! |---|---|
//! | `definition`, `intrinsics`, `template`, `emit` | What a kernel is, and how it becomes CUDA, MSL or WGSL |
//! | `weights` | The layout of weights on the device, and their upload |
//! | `kernels` | Matmuls, attention, row programs, the scan, sampling and the rest |
//! | `lowering` | Chooses the launches of each fused step, for each batch-size bucket |
//! | `compiled`, `executor` | The compiled model; its buffers, KV cache and CUDA graphs |
//! | `executor::offload` | Runs the matmuls of experts that live in system memory: the expert cache, and streaming |
//! | `self_check` | Tests the tensor-core kernels on the device at load |
//!
//! The words for threads are cubecl's: a *unit* is a thread, a *plane* is a warp, and a *cube* is a thread block. A
//! *quad* is a vector of four values, a *word* has 32 bits, and *halves* are half-precision floats.

mod backend;
mod compiled;
pub mod custom;
mod definition;
mod edit;
mod emit;
mod executor;
mod intrinsics;
mod kernels;
mod lowering;
mod self_check;
mod settings;
mod template;
mod timing;
mod weights;

pub use backend::GpuBackend;
pub use compiled::Compiled;
pub use executor::Gpu;
pub use settings::{Precision, Settings};

/// Converts a driver's error, keeping a lost device apart from failures that leave the device usable.
fn device_error(cause: tensorweld_driver::Error) -> tensorweld_codegen::Error {
    match cause {
        tensorweld_driver::Error::Lost(_) => tensorweld_codegen::Error::Lost(cause.to_string()),
        _ => tensorweld_codegen::Error::Device(Box::new(cause)),
    }
}
