//! Why a model file cannot be used.

use std::io;
use std::path::{Path, PathBuf};

/// The result of reading a model file.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to read a model. Each message is one line that names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system could not open or read the file.
    #[error("cannot read {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// The file is damaged, incomplete or not a model at all.
    #[error("{}: {reason}", path.display())]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// What was expected and what was found.
        reason: String,
    },
    /// The file may be sound, but uses something that is not implemented.
    #[error("{}: {reason}", path.display())]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// What the file uses, and what would work.
        reason: String,
    },
    /// A required metadata key is absent.
    #[error("{}: the key {} is missing", path.display(), quoted(key))]
    MissingKey {
        /// The GGUF file or `config.json`.
        path: PathBuf,
        /// The key's full name.
        key: String,
    },
    /// A metadata key has the wrong type, or a value that is not allowed.
    #[error("{}: the key {} should be {expected}, but is {found}", path.display(), quoted(key))]
    BadValue {
        /// The GGUF file or `config.json`.
        path: PathBuf,
        /// The key's full name.
        key: String,
        /// What the key may hold.
        expected: String,
        /// What it holds.
        found: String,
    },
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.to_owned(), cause }
    }
}

/// Returns [`Error::Invalid`] for a path, with a formatted reason.
macro_rules! invalid {
    ($path:expr, $($reason:tt)+) => {
        return Err($crate::Error::Invalid { path: $path.to_path_buf(), reason: format!($($reason)+) })
    };
}

/// Returns [`Error::Unsupported`] for a path, with a formatted reason.
macro_rules! unsupported {
    ($path:expr, $($reason:tt)+) => {
        return Err($crate::Error::Unsupported { path: $path.to_path_buf(), reason: format!($($reason)+) })
    };
}

pub(crate) use invalid;
pub(crate) use unsupported;

/// Text from a file, made fit for a one-line message: quoted, escaped and of bounded length.
pub(crate) fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 100;
    let end = text.char_indices().nth(MAX_CHARS).map_or(text.len(), |(at, _)| at);
    format!("`{}{}`", text[..end].escape_debug(), if end < text.len() { "..." } else { "" })
}
