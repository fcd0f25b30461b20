//! The error of the compiler and of every backend.

/// Why a graph cannot be compiled or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The graph breaks a rule.
    #[error(transparent)]
    Graph(#[from] tensorweld_graph::Error),
    /// The system refused memory.
    #[error("cannot allocate {bytes} bytes for {purpose}: {cause}")]
    Memory {
        /// The size of the allocation.
        bytes: usize,
        /// What the memory was for.
        purpose: &'static str,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The system refused a thread.
    #[error("cannot start a worker thread: {0}")]
    Thread(std::io::Error),
    /// A GPU cannot be used, or has refused something.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
    /// A device has failed for good, so every later call to the executor will fail too.
    #[error("{0}")]
    Lost(String),
    /// The caller broke off the load.
    #[error("loading was cancelled")]
    Cancelled,
}

/// The result of compiling or running.
pub type Result<T> = std::result::Result<T, Error>;
