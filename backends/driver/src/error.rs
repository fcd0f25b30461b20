//! What can go wrong with a GPU.

/// Why a GPU cannot be used, or stopped working. Each message ends with the remedy.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// There is no such device, or no driver or compiler for it.
    #[error("{0}")]
    Unavailable(String),

    /// An allocation failed. The driver still works.
    #[error(
        "the GPU is out of memory: no room for {}{purpose}; lower --context or --batch, take a smaller \
         quantisation of the model, close other programs that use the GPU, or run with --device cpu",
        amount(*bytes)
    )]
    OutOfMemory {
        /// What the memory was for.
        purpose: String,
        /// How much was asked for, or 0 if the device did not say.
        bytes: usize,
    },

    /// The device's compiler refused a kernel. The driver still works.
    #[error(
        "kernel {kernel} does not compile for this GPU:\n{}\nupdate the GPU's driver, or run with --device cpu, and \
         please report this message",
        log.trim_end()
    )]
    Compilation {
        /// The name of the kernel's entry point.
        kernel: String,
        /// What the compiler said.
        log: String,
    },

    /// The device stopped, or dropped work. Every later call to its driver fails in the same way.
    #[error(
        "the GPU was lost: {0}; start again, and if it recurs, lower --batch and --context, update the GPU's driver, \
         or run with --device cpu"
    )]
    Lost(String),

    /// A call broke the rules of [`Driver`](crate::Driver) or of the API under it.
    #[error("the GPU refused a request: {0}; this is a bug, so please report it, and run with --device cpu meanwhile")]
    Refused(String),
}

/// The result of a call to a GPU.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn out_of_memory(purpose: &str, bytes: usize) -> Self {
        Self::OutOfMemory { purpose: purpose.to_owned(), bytes }
    }
}

/// A size to put in front of a purpose in a message, such as `3 MiB of `.
fn amount(bytes: usize) -> String {
    match bytes {
        0 => String::new(),
        1..0x10_0000 => format!("{bytes} bytes of "),
        _ => format!("{} MiB of ", bytes.div_ceil(1 << 20)),
    }
}
