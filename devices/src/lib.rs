//! Finds GPUs, and runs kernel source on them through CUDA or wgpu. Nothing here knows about models.

mod adapter;
mod cache;
mod compilation;
mod cuda;
mod driver;
mod error;
mod portable;
mod resources;
mod target;
#[cfg(feature = "testing")]
pub mod testing;

pub use adapter::{Adapter, Api, Kind, adapters};
pub use driver::{Access, Binding, BufferId, Dispatch, Driver, Grid, KernelId, RecordingId, Source};
pub use error::{Error, Result};
pub use target::{Language, MatrixUnit, Target};
