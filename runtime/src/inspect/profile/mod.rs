//! Where the time of a forward pass goes, step by step, against what its devices can do at best.

mod measure;
mod overlay;
mod report;
mod roofline;
mod text;

pub use report::{DeviceCeilings, Profile, ProfileOptions, StepProfile};
