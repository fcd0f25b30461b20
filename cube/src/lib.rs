//! The lowering of plans through cubecl to CUDA, Metal, Vulkan and DirectX 12.

mod definition;
mod emit;
mod intrinsics;
mod kernels;
