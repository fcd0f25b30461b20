//! Errors in building or reading a graph.

/// A broken type rule, a missing weight, an unsupported setting or a malformed dump. The text names the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of a graph operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)+);
        }
    };
}

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error(format!($($message)+)).into())
    };
}
