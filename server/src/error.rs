//! Why a server cannot start or go on.

use std::io;

/// Why a server cannot start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address is taken, unknown or forbidden.
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    /// The address, or a proxy in front of it, is open to others, and there is no key.
    #[error(
        "other machines can reach the server at {0}, so it needs a key: give --api-key-file, --api-key or TENSORWELD_API_KEY, or \
         serve everybody with --allow-no-key"
    )]
    NoKey(String),
    /// A key cannot be used.
    #[error("an API key must be printable ASCII without spaces, and not empty")]
    BadKey,
    /// The system refused a thread or a signal handler.
    #[error("cannot start the server: {0}")]
    System(io::Error),
    /// The model did not load, or was lost.
    #[error("{0}")]
    Model(String),
}
