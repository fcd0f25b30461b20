//! What can go wrong with a GPU.

/// Why a GPU cannot be used, or stopped working. Each message ends with the remedy.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// There is no such device, or no driver or compiler for it.
    #[error("{0}")]
    Unavailable(String),
}

/// The result of a call to a GPU.
pub type Result<T> = std::result::Result<T, Error>;
