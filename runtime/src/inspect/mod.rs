//! Looking into a model: `info`, `dump` and `kernels` from its headers alone, and `profile`, `check` and `capture`
//! while it runs.

mod capture;
mod check;
mod dump;
mod info;
mod kernels;
mod prediction;
mod profile;
mod replay;
mod stored;

pub use capture::Captured;
pub use check::{CheckOptions, CheckReport, StepCheck};
pub use dump::{Dump, DumpFormat, DumpOptions, Stage, StepShape};
pub use info::{DeviceShare, Info};
pub use kernels::{KernelLanguage, KernelSource};
pub use prediction::{PhasePrediction, Prediction};
pub use profile::{DeviceCeilings, Profile, ProfileOptions, StepProfile};
