//! Looking into a model: from its headers alone, and while it runs.

mod capture;
mod check;
mod dump;
mod info;
mod kernels;
mod profile;
mod replay;

pub use capture::Captured;
pub use check::{CheckOptions, CheckReport, StepCheck};
pub(crate) use dump::dump;
pub use dump::{Dump, DumpFormat, DumpOptions, Stage, StepShape};
pub(crate) use info::info;
pub use info::{DeviceShare, Info};
pub use kernels::{KernelLanguage, KernelSource};
pub(crate) use kernels::{cuda_target, kernels};
pub use profile::{DeviceCeilings, Profile, ProfileOptions, StepProfile};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{Error, Result};

/// What every stored format begins with.
#[derive(Deserialize)]
struct Stored {
    version: u32,
    /// Only a graph has them.
    outputs: Option<IgnoredAny>,
}

/// Refuses a version that this build does not know, before its fields are.
fn read_stored(text: &str, what: &str, known: u32) -> Result<Stored> {
    match serde_json::from_str::<Stored>(text) {
        Ok(stored) if stored.version == known => Ok(stored),
        Ok(Stored { version, .. }) => {
            Err(Error::InvalidOption(format!("{what} version {version} is unknown; this build reads {known}")))
        }
        Err(why) => Err(Error::InvalidOption(format!("not a {what}: {why}"))),
    }
}
