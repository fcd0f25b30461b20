//! NVIDIA's GPUs, through the driver API and NVRTC. Both are loaded at run time, in their versions 12 or 13.

mod api;
mod compiler;
mod context;
mod discovery;
mod download;
mod driver;
mod graph;
mod installs;
mod launch;
mod library;
mod nccl;
mod nvrtc;
mod stream;
mod upload;
mod virtual_memory;

pub(crate) use discovery::adapters;
