//! Images, and their preprocessing into the patches that a vision tower takes.

mod file;
mod fit;
mod patches;
mod resample;

pub use file::Image;
pub use fit::{Canvas, Fit};
pub use patches::{Patching, PixelOrder};
pub use resample::Filter;

/// Why an image cannot be used. It displays as a message that names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// The result of reading an image.
pub type Result<T> = std::result::Result<T, Error>;
