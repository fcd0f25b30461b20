//! Copies to the host that the caller waits for one by one, while later work goes on. They need the context to be
//! current.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{CUdeviceptr, CUevent};

use super::api::{self, Owned, check};
use super::stream::{Stream, TRANSFER, event, pinned_buffer};
use crate::Result;

/// Pinned host memory for one copy at a time. It may be dropped only when that copy has ended.
pub(super) struct Download {
    buffer: Owned<*mut c_void>,
    capacity: usize,
    /// Recorded after the copy.
    arrived: Owned<CUevent>,
}

impl Download {
    pub fn new(capacity: usize) -> Result<Self> {
        Ok(Self { buffer: pinned_buffer(capacity)?, capacity, arrived: event()? })
    }

    /// Queues a copy of `bytes` from an address on the device.
    pub fn start(&mut self, stream: &Stream, from: CUdeviceptr, bytes: usize) -> Result<()> {
        assert!(bytes <= self.capacity);
        // SAFETY: The bytes fit in the buffer, which is not read until the event has come. The stream and the event are
        // live.
        unsafe {
            check(api::cuMemcpyDtoHAsync_v2(self.buffer.get(), from, bytes, stream.handle()), TRANSFER)?;
            check(api::cuEventRecord(self.arrived.get(), stream.handle()), TRANSFER)
        }
    }

    /// Waits for the copy, and fills `out` from the front of it.
    pub fn finish(&mut self, out: &mut [u8]) -> Result<()> {
        assert!(out.len() <= self.capacity);
        // SAFETY: The event is live.
        check(unsafe { api::cuEventSynchronize(self.arrived.get()) }, "queued work")?;
        // SAFETY: The copy has ended, and the buffer has this many bytes.
        unsafe { ptr::copy_nonoverlapping(self.buffer.get().cast(), out.as_mut_ptr(), out.len()) };
        Ok(())
    }
}
