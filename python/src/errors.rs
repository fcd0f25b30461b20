//! Turns the engine's errors into the exceptions of `_errors.py`.

use pyo3::prelude::*;
use tensorweld::Error;

/// The classes of `_errors.py`.
mod class {
    pyo3::import_exception!(tensorweld._errors, ContextOverflowError);
    pyo3::import_exception!(tensorweld._errors, DeviceError);
    pyo3::import_exception!(tensorweld._errors, Error);
    pyo3::import_exception!(tensorweld._errors, HubError);
    pyo3::import_exception!(tensorweld._errors, InvalidArgumentError);
    pyo3::import_exception!(tensorweld._errors, ModelError);
    pyo3::import_exception!(tensorweld._errors, QueueFullError);
    pyo3::import_exception!(tensorweld._errors, ResourceError);
}

/// The exception that stands for an error.
pub fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    with_message(error.to_string(), error)
}

/// An exception of the class that suits an error.
fn with_message(message: String, error: Error) -> PyErr {
    match error {
        Error::Input { cause, .. } => with_message(message, *cause),
        Error::ContextOverflow { needed, context, .. } => {
            class::ContextOverflowError::new_err((message, needed, context))
        }
        Error::InvalidOption(_)
        | Error::UnknownToken { .. }
        | Error::EmptyPrompt
        | Error::Text(_)
        | Error::Image(_) => invalid(message),
        Error::File(_) | Error::Model(_) | Error::BadLogits { .. } => class::ModelError::new_err(message),
        Error::Hub(_) => class::HubError::new_err(message),
        Error::Resources(_) => class::ResourceError::new_err(message),
        Error::Device(_) | Error::Lost(_) => class::DeviceError::new_err(message),
        Error::QueueFull { .. } => class::QueueFullError::new_err(message),
        _ => failure(message),
    }
}

/// The exception for an argument that cannot be used.
pub fn invalid(message: impl Into<String>) -> PyErr {
    class::InvalidArgumentError::new_err(message.into())
}

/// The exception for a failure of no particular kind.
pub fn failure(message: impl Into<String>) -> PyErr {
    class::Error::new_err(message.into())
}
