//! A device's primary context, which the drivers and any other CUDA library in the process share.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUresult};

use super::api::{self, check, describe};
use crate::{Error, Result};

/// A retained primary context.
pub(super) struct Context {
    device: CUdevice,
    handle: CUcontext,
    /// The error with which the device was lost, which every later call returns.
    lost: OnceLock<Error>,
}

// SAFETY: A context may be current on any thread.
unsafe impl Send for Context {}
// SAFETY: It may be current on several at once, and the driver API locks for itself.
unsafe impl Sync for Context {}

impl Context {
    /// Retains the device's primary context. The error says why the device cannot be used, with the remedy.
    pub fn retain(device: CUdevice) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: It writes one handle.
        match unsafe { api::cuDevicePrimaryCtxRetain(&mut handle, device) } {
            CUresult::CUDA_SUCCESS => Ok(Self { device, handle, lost: OnceLock::new() }),
            failure => Err(api::unavailable(
                format!("CUDA cannot start on this GPU: {}", describe(failure)),
                "close the programs that nvidia-smi shows on it",
            )),
        }
    }

    /// Runs `calls` with the context current on this thread, unless the device has been lost.
    pub fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(error) = self.lost.get() {
            return Err(error.clone());
        }
        self.make_current().and_then(|()| calls()).inspect_err(|error| {
            if matches!(error, Error::Lost(_)) {
                _ = self.lost.set(error.clone());
            }
        })
    }

    /// Makes the context current on this thread, as it must be before any of its resources is dropped.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: The context is retained.
        check(unsafe { api::cuCtxSetCurrent(self.handle) }, "the context")
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: It writes two sizes.
        self.enter(|| check(unsafe { api::cuMemGetInfo_v2(&mut free, &mut total) }, "the context"))?;
        Ok(free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: This undoes the one retain.
        _ = unsafe { api::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
