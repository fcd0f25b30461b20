//! Holds what keeps the engine's threads alive, on behalf of a Python object.

use std::{mem, process};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::errors::failure;

/// A value that can be closed. Dropping it may wait for a forward pass, so that happens without the GIL.
///
/// A forked process has none of the engine's threads, and would wait for them for ever. There the value is refused, and
/// never dropped.
pub struct Owned<T: Send> {
    value: Mutex<Option<T>>,
    process_id: u32,
}

impl<T: Send> Owned<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process_id: process::id() }
    }

    /// The value, which messages call `what`. It is an error if another thread is using it.
    pub fn get(&self, what: &str) -> PyResult<MappedMutexGuard<'_, T>> {
        if self.is_forked() {
            return Err(failure(format!("a {what} cannot be used after a fork; load the model in the new process")));
        }
        let value = self.value.try_lock().ok_or_else(|| failure(format!("another thread is using the {what}")))?;
        MutexGuard::try_map(value, Option::as_mut).map_err(|_| failure(format!("the {what} is closed")))
    }

    /// Drops the value. No guard from [`get`](Self::get) may be held across a release of the GIL meanwhile.
    pub fn close(&self, py: Python<'_>) {
        let value = self.value.lock().take();
        if self.is_forked() {
            mem::forget(value);
        } else {
            py.detach(|| drop(value));
        }
    }

    fn is_forked(&self) -> bool {
        process::id() != self.process_id
    }
}

impl<T: Send> Drop for Owned<T> {
    fn drop(&mut self) {
        Python::attach(|py| self.close(py));
    }
}
