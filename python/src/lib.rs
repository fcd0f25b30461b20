//! `tensorweld._native`, the part of the Python package that calls the Rust API.
//!
//! The package's Python files have the public names, their types and their documentation. `_native.pyi` describes this
//! module to them.

mod array;
mod errors;
mod generation;
mod keywords;
mod load;
mod log;
mod model;
mod owned;
mod request;
mod retrieval;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;
use tensorweld::{Registry, cli};

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| cli::main_with(Registry::default(), launcher, arguments))
}

/// The variables that the command line wants set before it starts.
#[pyfunction]
fn command_environment() -> Vec<(&'static str, &'static str)> {
    cli::missing_environment()
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Array>()?;
    module.add_class::<generation::Generation>()?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(command_environment, module)?)?;
    module.add_function(wrap_pyfunction!(load::load, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
