//! Finds GPUs, and compiles and launches kernel source on them through CUDA or wgpu. Nothing here knows about models.
//!
//! [`adapters`] lists the devices of an API, and [`Adapter::open`] gives a [`Driver`] for one. The words are cubecl's:
//! a *unit* is a thread, a *plane* is a warp or subgroup, and a *cube* is a thread block or workgroup.

#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code, reason = "the backends share it"))]

mod adapter;
mod cache;
mod compilation;
#[cfg(feature = "cuda")]
mod cuda;
mod discovery;
mod driver;
mod error;
mod peers;
mod resources;
mod target;
#[cfg(feature = "testing")]
pub mod testing;
mod unified_memory;
#[cfg(feature = "wgpu")]
mod webgpu;

pub use adapter::{Adapter, AdapterKind, Api};
pub use cache::CacheEntry;
pub use discovery::adapters;
pub use driver::{
    Access, Binding, BufferId, Dispatch, Driver, Exchange, Grid, HostCopy, KernelId, PeerCopy, ReadId, RecordingId,
    RowWork, SharedMemory, Source, UploadId,
};
pub use error::{Error, Result};
pub use peers::Peers;
pub use target::{Card, Language, MatrixUnit, Pipeline, Target};
