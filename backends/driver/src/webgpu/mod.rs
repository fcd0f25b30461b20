//! Metal, Vulkan and DirectX 12, through wgpu.

mod discovery;
mod driver;
mod faults;
mod pipelines;
mod queue;
mod submissions;
mod system;

pub(crate) use discovery::adapters;
