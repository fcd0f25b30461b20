//! The result of a part of a download.

/// The error is a clause that says why, for the caller to put after the model's id.
pub(crate) type Outcome<T> = Result<T, String>;
