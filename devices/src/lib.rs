//! Finds GPUs, and runs kernel source on them through CUDA or wgpu. Nothing here knows about models.

mod driver;
mod error;
mod target;

pub use driver::{Access, Binding, BufferId, Dispatch, Driver, Grid, KernelId, RecordingId, Source};
pub use error::{Error, Result};
pub use target::{Language, MatrixUnit, Target};
