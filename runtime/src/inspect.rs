//! What can be told about a model from its headers alone.

mod dump;
mod info;
mod kernels;

pub(crate) use dump::dump;
pub use dump::{DumpFormat, DumpOptions, Stage, StepShape};
pub(crate) use info::info;
pub use info::{DeviceShare, Info};
pub(crate) use kernels::kernels;
pub use kernels::{KernelLanguage, KernelSource};
