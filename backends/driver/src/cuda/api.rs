//! The functions of libcuda that the engine calls, and what their failures mean.
//!
//! cudarc looks each function up when it is first called, and panics if it is missing. So the other modules import them
//! from here, and call them only after [`initialise`] has found them all.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{fmt, ptr};

use cudarc::driver::sys::{self, CUresult};

use crate::{Error, Result};

macro_rules! functions {
    ($($name:ident)*) => {
        pub(super) use sys::{$($name),*};
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}

functions! {
    cuInit cuGetErrorName cuGetErrorString
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxSetCurrent
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuMemHostRegister_v2 cuMemHostUnregister
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess
    cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventSynchronize
    cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel
    cuGraphCreate cuGraphDestroy cuGraphAddKernelNode_v2
    cuGraphInstantiateWithFlags cuGraphExecDestroy cuGraphUpload cuGraphLaunch
    cuStreamBeginCapture_v2 cuStreamEndCapture
}

/// Drivers have these functions from CUDA 12.3 on, so they are called only if [`has_programmatic_edges`].
pub(super) use sys::{cuGraphAddDependencies_v2, cuStreamGetCaptureInfo_v3, cuStreamUpdateCaptureDependencies_v2};

/// Whether CUDA graphs support programmatic dependent launch, in which a kernel starts before the previous one ends.
/// Call it after [`initialise`].
pub(super) fn has_programmatic_edges() -> bool {
    !is_missing("cuGraphAddDependencies_v2")
}

/// Whether libcuda lacks the function `name`. Call it only if the library is present.
fn is_missing(name: &str) -> bool {
    // SAFETY: The library is there, and the address is not used.
    unsafe { sys::culib().get::<unsafe extern "C" fn()>(name.as_bytes()) }.is_err()
}

/// A version of CUDA or of NVRTC, or a compute capability.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: i32,
    pub minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };

/// The error that says why CUDA cannot be used, then gives the remedy and the other devices to try.
pub(super) fn unavailable(why: impl fmt::Display, remedy: &str) -> Error {
    Error::Unavailable(format!("{why}; {remedy}, or run with --device wgpu or --device cpu"))
}

/// Loads and initialises the driver, and returns the version of CUDA that it supports.
pub(super) fn initialise() -> Result<Version> {
    if cfg!(target_vendor = "apple") {
        return Err(Error::Unavailable("macOS has no CUDA; run with --device wgpu, which uses Metal".into()));
    }
    // SAFETY: Loading NVIDIA's driver runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        let library = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let remedy = "install it (a container needs --gpus all)";
        return Err(unavailable(format!("NVIDIA's driver is missing: {library} cannot be loaded"), remedy));
    }
    let update = "update it to release 525 or later";

    let mut number = 0;
    if !is_missing("cuDriverGetVersion") {
        // SAFETY: It exists, may be called first of all, and writes one integer.
        _ = unsafe { sys::cuDriverGetVersion(&mut number) };
    }
    let version = Version { major: number / 1000, minor: number % 1000 / 10 };
    if number > 0 && version < OLDEST_DRIVER {
        let why = format!("NVIDIA's driver is too old: it supports CUDA {version}, and {OLDEST_DRIVER} is needed");
        return Err(unavailable(why, update));
    }
    if let Some(name) = FUNCTIONS.iter().find(|name| is_missing(name)) {
        return Err(unavailable(format!("NVIDIA's driver is too old: it has no {name}"), update));
    }

    // SAFETY: It takes no pointers, and may be called any number of times.
    match unsafe { cuInit(0) } {
        CUresult::CUDA_SUCCESS => Ok(version),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(no_device()),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err(unavailable(
            "libcuda is the toolkit's stub, not NVIDIA's driver",
            "take the folder `stubs` out of LD_LIBRARY_PATH",
        )),
        other => Err(unavailable(
            format!("NVIDIA's driver does not start: {}", describe(other)),
            "see that nvidia-smi works (an updated driver needs a reboot)",
        )),
    }
}

pub(super) fn no_device() -> Error {
    unavailable("NVIDIA's driver finds no GPU", "see that nvidia-smi lists one and CUDA_VISIBLE_DEVICES allows it")
}

/// Turns the status of a call into a result. `purpose` names the call in the error.
pub(super) fn check(result: CUresult, purpose: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(result, purpose, 0)) }
}

/// Classifies a failed call. `bytes` is the memory that the call asked for, or 0.
pub(super) fn error(failure: CUresult, purpose: &str, bytes: usize) -> Error {
    match failure {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::out_of_memory(purpose, bytes),
        CUresult::CUDA_ERROR_INVALID_VALUE
        | CUresult::CUDA_ERROR_INVALID_HANDLE
        | CUresult::CUDA_ERROR_INVALID_CONTEXT
        | CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => Error::Refused(format!("{purpose}: {}", describe(failure))),
        // The rest come from earlier work, whichever call reports them, and leave the context unusable.
        _ => Error::Lost(describe(failure)),
    }
}

/// The driver's description of an error, followed by the error's name.
pub(super) fn describe(result: CUresult) -> String {
    let look_up_text = |look_up: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: It writes one pointer.
        _ = unsafe { look_up(result, &mut text) };
        // SAFETY: Unless it is null, that points to a static C string.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    match (look_up_text(cuGetErrorString), look_up_text(cuGetErrorName)) {
        (Some(words), Some(name)) => format!("{words} ({name})"),
        _ => format!("CUDA error {}", result as u32),
    }
}

/// A CUDA handle that is destroyed when dropped, which must happen while its context is current.
pub(super) struct Owned<H: Copy> {
    handle: H,
    destroy: unsafe fn(H) -> CUresult,
}

// SAFETY: CUDA's handles belong to a context, not to a thread.
unsafe impl<H: Copy> Send for Owned<H> {}

impl<H: Copy + Default> Owned<H> {
    /// Takes the handle that `create` writes.
    ///
    /// # Safety
    ///
    /// If `create` succeeds, `destroy` must be the function that frees what it made.
    pub unsafe fn new(
        create: impl FnOnce(&mut H) -> CUresult,
        destroy: unsafe fn(H) -> CUresult,
    ) -> std::result::Result<Self, CUresult> {
        let mut handle = H::default();
        match create(&mut handle) {
            CUresult::CUDA_SUCCESS => Ok(Self { handle, destroy }),
            failure => Err(failure),
        }
    }

    pub fn get(&self) -> H {
        self.handle
    }
}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: The handle is live, and nothing else destroys it. A failure shows again in the next call.
        _ = unsafe { (self.destroy)(self.handle) };
    }
}
