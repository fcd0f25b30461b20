//! Copies from pinned system memory on a stream of their own, which the copy engine runs beside the kernels. They need
//! the context to be current.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUdeviceptr, CUevent, CUstream};

use super::api::{self, Owned, check, describe};
use super::stream::{Stream, TRANSFER, event, stream};
use crate::resources::HandleTable;
use crate::{Result, SharedMemory, UploadId};

/// The copy stream, with the memory that it reads. It may be dropped only when it is idle.
pub(super) struct Uploads {
    stream: Owned<CUstream>,
    /// Recorded on the kernels' stream before each upload, which waits for it.
    may_start: Owned<CUevent>,
    /// For each upload that has not been awaited, the event after its last copy.
    started: HandleTable<Owned<CUevent>>,
    sources: Vec<Source>,
}

/// Memory that uploads have been asked to read. Fields are dropped in order, so it is unpinned before it is freed.
struct Source {
    /// `None` if the system would not pin it.
    pinned: Option<Owned<*mut c_void>>,
    memory: SharedMemory,
}

impl Uploads {
    pub fn new() -> Result<Self> {
        Ok(Self { stream: stream()?, may_start: event()?, started: HandleTable::new("upload"), sources: Vec::new() })
    }

    /// Whether `memory` is pinned. The first call for it tries to pin it.
    pub fn pin(&mut self, memory: &SharedMemory) -> bool {
        if let Some(source) = self.sources.iter().find(|source| Arc::ptr_eq(&source.memory, memory)) {
            return source.pinned.is_some();
        }
        let bytes: &[u8] = (**memory).as_ref();
        let register = |start: &mut *mut c_void| {
            *start = bytes.as_ptr().cast_mut().cast();
            // SAFETY: The bytes are kept until they are unregistered, and the device only reads them.
            unsafe { api::cuMemHostRegister_v2(*start, bytes.len(), CU_MEMHOSTREGISTER_PORTABLE) }
        };
        // SAFETY: The second function undoes the first.
        let pinned = unsafe { Owned::new(register, api::cuMemHostUnregister) };
        if let Err(failure) = pinned {
            tracing::warn!("copies to the GPU will be slower, as memory cannot be pinned: {}", describe(failure));
        }
        let is_pinned = pinned.is_ok();
        self.sources.push(Source { pinned: pinned.ok(), memory: memory.clone() });
        is_pinned
    }

    /// Queues copies to addresses on the device, behind all that is now queued on `kernels`.
    ///
    /// # Safety
    ///
    /// The bytes must lie in memory that this has [pinned](Self::pin).
    pub unsafe fn start(&mut self, kernels: &Stream, copies: &[(CUdeviceptr, &[u8])]) -> Result<UploadId> {
        let stream = self.stream.get();
        let arrived = event()?;
        // SAFETY: The streams and events are live. The bytes are never written, and outlive the stream's work.
        unsafe {
            check(api::cuEventRecord(self.may_start.get(), kernels.handle()), TRANSFER)?;
            check(api::cuStreamWaitEvent(stream, self.may_start.get(), 0), TRANSFER)?;
            for &(to, bytes) in copies.iter().filter(|(_, bytes)| !bytes.is_empty()) {
                check(api::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream), TRANSFER)?;
            }
            check(api::cuEventRecord(arrived.get(), stream), TRANSFER)?;
        }
        Ok(UploadId(self.started.insert(arrived)))
    }

    /// Makes the work that is queued on `kernels` from now on wait for an upload.
    pub fn hold_back(&mut self, kernels: &Stream, upload: UploadId) -> Result<()> {
        let arrived = self.started.get(upload.0)?.get();
        // SAFETY: The stream and the event are live. The wait outlasts the event's destruction.
        check(unsafe { api::cuStreamWaitEvent(kernels.handle(), arrived, 0) }, TRANSFER)?;
        self.started.remove(upload.0);
        Ok(())
    }

    /// Waits for all uploads.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: The stream is live.
        check(unsafe { api::cuStreamSynchronize(self.stream.get()) }, TRANSFER)
    }
}
