//! Reads keyword arguments.

use std::str::FromStr;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::errors::{exception, invalid};

/// Calls `set` with each argument that is not `None`, and puts the argument's name in front of any error.
pub fn for_each<'py>(
    arguments: &Bound<'py, PyDict>,
    mut set: impl FnMut(&str, &Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    let py = arguments.py();
    for (name, value) in arguments.iter().filter(|(_, value)| !value.is_none()) {
        let name: String = name.extract()?;
        set(&name, &value).map_err(|error| {
            let message = format!("{name}: {}", error.value(py));
            if error.is_instance_of::<PyTypeError>(py) { PyTypeError::new_err(message) } else { invalid(message) }
        })?;
    }
    Ok(())
}

/// The error for a name that `set` does not know.
pub fn unknown() -> PyErr {
    PyTypeError::new_err("there is no such option")
}

/// Parses a word such as `cpu` or `int8`.
pub fn word<T: FromStr<Err: Into<tensorweld::Error>>>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    value.extract::<String>()?.parse().map_err(exception)
}

/// Reads one value, or a list or tuple of them.
pub fn one_or_more<'py, T>(
    value: &Bound<'py, PyAny>,
    read: impl Fn(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        value.try_iter()?.map(|item| read(&item?)).collect()
    } else {
        Ok(vec![read(value)?])
    }
}

/// Reads whatever Python's `json` module can write.
pub fn json(value: &Bound<'_, PyAny>) -> PyResult<serde_json::Value> {
    let text: String = value.py().import("json")?.call_method1("dumps", (value,))?.extract()?;
    serde_json::from_str(&text).map_err(|why| invalid(format!("it is not JSON: {why}")))
}
