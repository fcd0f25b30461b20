//! Finds GPUs, and runs kernel source on them through CUDA or wgpu. Nothing here knows about models.

#![cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code, reason = "the backends share it"))]

mod adapter;
mod cache;
mod compilation;
#[cfg(feature = "cuda")]
mod cuda;
mod driver;
mod error;
#[cfg(feature = "wgpu")]
mod portable;
mod resources;
mod target;
#[cfg(feature = "testing")]
pub mod testing;
mod unified;

pub use adapter::{Adapter, Api, Kind, adapters};
pub use cache::Entry as CacheEntry;
pub use driver::{Access, Binding, BufferId, Dispatch, Driver, Grid, KernelId, RecordingId, RowWork, Source};
pub use error::{Error, Result};
pub use target::{Card, Language, MatrixUnit, Pipeline, Target};
