//! Loads NVIDIA's libraries by their paths.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::path::Path;

use libloading::Library;

/// Loads a library, and never unloads it.
pub(super) fn keep_loaded(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: Loading NVIDIA's libraries runs only their own initialisers.
    let library = unsafe { Library::new(path.as_os_str()) }.map_err(loader_message)?;
    Ok(Box::leak(Box::new(library)))
}

fn loader_message(error: libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

/// Looks up a function in the library.
///
/// # Safety
///
/// `F` must be the function's type.
pub(super) unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: The caller gives the type, and the library is never unloaded.
    unsafe { library.get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(loader_message)
}
