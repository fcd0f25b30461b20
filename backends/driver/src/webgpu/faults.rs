//! Turns wgpu's three ways of failing into errors: its callbacks, its error scopes and its panics.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once, OnceLock};

use wgpu::ErrorFilter;

use crate::{Error, Result};

/// Holds the first failure of a device that no error scope caught. Work has been dropped by then, so the failure is
/// final.
#[derive(Clone)]
pub(super) struct Faults(Arc<OnceLock<Error>>);

impl Faults {
    /// Starts to record the device's failures. This replaces wgpu's own handler, which panics.
    pub fn watch(device: &wgpu::Device) -> Self {
        let faults = Self(Arc::default());
        let on_error = faults.clone();
        let on_loss = faults.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.record(match error {
                wgpu::Error::Validation { description, .. } => Error::Refused(description.trim_end().to_owned()),
                other => Error::Lost(other.to_string()),
            });
        }));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.record(Error::Lost(if message.is_empty() { format!("{reason:?}") } else { message }));
        });
        faults
    }

    /// Records a failure, and returns the first one that was recorded.
    pub fn record(&self, error: Error) -> Error {
        self.0.get_or_init(|| error).clone()
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }

    /// Runs `call` unless the device has failed. Polling and mapping panic when the device is lost during the call, so
    /// panics are caught.
    pub fn guard<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        let result = catch_panic(call).unwrap_or_else(|message| Err(self.record(Error::Lost(message))));
        self.check()?;
        result
    }
}

/// Runs `create` in wgpu's error scopes, so that an error which it raises is returned and the device stays usable.
pub(super) fn scoped<T>(device: &wgpu::Device, create: impl FnOnce() -> T) -> std::result::Result<T, wgpu::Error> {
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
    let scopes = filters.map(|filter| device.push_error_scope(filter));
    let created = create();
    // The innermost comes first: what could not be allocated is invalid too.
    let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
    errors.into_iter().next().map_or(Ok(created), Err)
}

/// Returns the message of a panic in `call` instead of printing it. Other panics reach the program's hook as before.
pub(super) fn catch_panic<T>(call: impl FnOnce() -> T) -> std::result::Result<T, String> {
    thread_local!(static CATCHING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    // Where panics abort, the hook's message is all that there will be.
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(|| {
            let previous = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !CATCHING.get() {
                    previous(panic);
                }
            }));
        });
    }
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(outer);
    result.map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        message.unwrap_or("wgpu gave no reason").split_whitespace().collect::<Vec<_>>().join(" ")
    })
}
