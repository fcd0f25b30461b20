//! Errors in building a model.

/// Why a file does not describe a model that can be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is missing or has the wrong type.
    #[error(transparent)]
    File(#[from] tensorweld_formats::Error),
    /// A setting or tensor is unsupported, or does not fit the others.
    #[error(transparent)]
    Graph(#[from] tensorweld_graph::Error),
}

/// The result of building a model.
pub type Result<T> = std::result::Result<T, Error>;
