//! The stream of a driver's kernels, with its memory and transfers. Everything here needs the context to be current.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{CUdeviceptr, CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::api::{self, Owned, check, error};
use crate::Result;

/// The size of each pinned staging buffer, and so the most that one copy moves to or from the host.
const STAGING_BYTES: usize = 8 << 20;
const STAGING: &str = "pinned host memory";
pub(super) const TRANSFER: &str = "a transfer";

/// A CUDA stream, with pinned staging buffers for its transfers.
pub(super) struct Stream {
    handle: Owned<CUstream>,
    /// Double buffering for uploads: the host fills the first while the device drains the second.
    uploads: [StagingBuffer; 2],
    /// The bytes of the first upload buffer that queued copies may still be reading.
    filled: usize,
    download: Owned<*mut c_void>,
}

/// Pinned host memory from which uploads are copied.
struct StagingBuffer {
    buffer: Owned<*mut c_void>,
    /// Recorded after the last copy from the staging buffer.
    drained: Owned<CUevent>,
}

impl Stream {
    pub fn new() -> Result<Self> {
        Ok(Self {
            handle: stream()?,
            uploads: [StagingBuffer::new()?, StagingBuffer::new()?],
            filled: 0,
            download: pinned_buffer(STAGING_BYTES)?,
        })
    }

    pub fn handle(&self) -> CUstream {
        self.handle.get()
    }

    /// Allocates zeroed device memory, aligned to 256 bytes. It may be dropped only when the stream is idle.
    pub fn allocate(&self, bytes: usize, purpose: &str) -> Result<Owned<CUdeviceptr>> {
        // SAFETY: The second function frees what the first allocates.
        let memory = unsafe { Owned::new(|address| api::cuMemAlloc_v2(address, bytes), api::cuMemFree_v2) };
        let memory = memory.map_err(|failure| error(failure, purpose, bytes))?;
        self.zero(memory.get(), bytes, purpose)?;
        Ok(memory)
    }

    /// Queues the zeroing of device memory.
    pub fn zero(&self, address: CUdeviceptr, bytes: usize, purpose: &str) -> Result<()> {
        self.fill(address, 0, bytes, purpose)
    }

    /// Queues the setting of each byte of some device memory to `value`.
    pub fn fill(&self, address: CUdeviceptr, value: u8, bytes: usize, purpose: &str) -> Result<()> {
        // SAFETY: It touches no memory of the host.
        check(unsafe { api::cuMemsetD8Async(address, value, bytes, self.handle()) }, purpose)
    }

    /// Queues a copy of `bytes` to an address on the device, and does not wait for it.
    pub fn write(&mut self, mut to: CUdeviceptr, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(STAGING_BYTES) {
            if self.filled + chunk.len() > STAGING_BYTES {
                self.swap_staging_buffers()?;
            }
            let staged = self.uploads[0].buffer.get().wrapping_byte_add(self.filled);
            // SAFETY: The chunk fits in the staging buffer, in a part that no queued copy reads.
            unsafe { ptr::copy_nonoverlapping(chunk.as_ptr(), staged.cast(), chunk.len()) };
            self.filled += chunk.len().next_multiple_of(256);
            // SAFETY: That part stays as it is until the copy is known to be done.
            check(unsafe { api::cuMemcpyHtoDAsync_v2(to, staged, chunk.len(), self.handle()) }, TRANSFER)?;
            to += chunk.len() as u64;
        }
        Ok(())
    }

    /// Waits until the device has drained the other staging buffer, and makes that the one to fill.
    fn swap_staging_buffers(&mut self) -> Result<()> {
        // SAFETY: The stream and both events are live. An event that was never recorded counts as done.
        unsafe {
            check(api::cuEventRecord(self.uploads[0].drained.get(), self.handle()), TRANSFER)?;
            check(api::cuEventSynchronize(self.uploads[1].drained.get()), TRANSFER)?;
        }
        self.uploads.swap(0, 1);
        self.filled = 0;
        Ok(())
    }

    /// Queues a copy between two addresses on the device.
    pub fn copy(&self, from: CUdeviceptr, to: CUdeviceptr, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: It touches no memory of the host.
        check(unsafe { api::cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle()) }, TRANSFER)
    }

    /// Waits for all work, and fills `out` from an address on the device.
    pub fn read(&mut self, mut from: CUdeviceptr, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return self.finish();
        }
        let staged = self.download.get();
        for chunk in out.chunks_mut(STAGING_BYTES) {
            // SAFETY: The chunk fits in the staging buffer.
            check(unsafe { api::cuMemcpyDtoHAsync_v2(staged, from, chunk.len(), self.handle()) }, TRANSFER)?;
            self.finish()?;
            // SAFETY: The copy has finished, and wrote this many bytes.
            unsafe { ptr::copy_nonoverlapping(staged.cast(), chunk.as_mut_ptr(), chunk.len()) };
            from += chunk.len() as u64;
        }
        Ok(())
    }

    /// Waits for all queued work.
    pub fn finish(&mut self) -> Result<()> {
        // SAFETY: The stream is live.
        check(unsafe { api::cuStreamSynchronize(self.handle()) }, "queued work")?;
        self.filled = 0;
        Ok(())
    }
}

impl StagingBuffer {
    fn new() -> Result<Self> {
        Ok(Self { buffer: pinned_buffer(STAGING_BYTES)?, drained: event()? })
    }
}

pub(super) fn stream() -> Result<Owned<CUstream>> {
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: The second function destroys what the first creates.
    let stream = unsafe { Owned::new(|stream| api::cuStreamCreate(stream, flags), api::cuStreamDestroy_v2) };
    stream.map_err(|failure| error(failure, "a stream", 0))
}

pub(super) fn event() -> Result<Owned<CUevent>> {
    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: The second function destroys what the first creates.
    let event = unsafe { Owned::new(|event| api::cuEventCreate(event, flags), api::cuEventDestroy_v2) };
    event.map_err(|failure| error(failure, "an event", 0))
}

pub(super) fn pinned_buffer(bytes: usize) -> Result<Owned<*mut c_void>> {
    // SAFETY: The second function frees what the first allocates.
    let buffer = unsafe { Owned::new(|buffer| api::cuMemHostAlloc(buffer, bytes, 0), api::cuMemFreeHost) };
    buffer.map_err(|failure| error(failure, STAGING, bytes))
}
