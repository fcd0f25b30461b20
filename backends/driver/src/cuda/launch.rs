//! Loads kernels, and prepares their launches. Everything here needs the context to be current.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUdeviceptr, CUfunction, CUfunction_attribute, CUjit_option, CUmodule, CUresult,
};

use super::api::{self, Owned, check, describe, error};
use super::stream::Stream;
use crate::{Error, Grid, Result, Source};

/// The shared memory that a kernel may use without opting in to more.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

/// A kernel that is loaded on the device.
pub(super) struct Kernel {
    pub name: String,
    /// The number of buffers that the kernel takes.
    pub buffers: usize,
    function: Function,
    _module: Owned<CUmodule>,
}

/// What every launch of a kernel has in common. It is valid while its [`Kernel`] lives.
#[derive(Clone, Copy)]
struct Function {
    handle: CUfunction,
    units: u32,
    shared_bytes: u32,
    starts_early: bool,
}

// SAFETY: A function belongs to a context, not to a thread.
unsafe impl Send for Function {}

impl Kernel {
    /// Loads `image`, which is what the compiler made of `source`.
    pub fn load(source: &Source, image: &[u8]) -> Result<Self> {
        let module = load_module(source, image)?;
        let name = CString::new(source.name.as_str()).unwrap_or_default();
        let mut function = ptr::null_mut();
        // SAFETY: The module is live, and the name is terminated. This also loads the code, which is otherwise put off.
        let mut result = unsafe { api::cuModuleGetFunction(&mut function, module.get(), name.as_ptr()) };
        if result == CUresult::CUDA_SUCCESS && source.shared_bytes > DEFAULT_SHARED_BYTES {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: The function is live.
            result = unsafe { api::cuFuncSetAttribute(function, limit, source.shared_bytes as i32) };
        }
        if result != CUresult::CUDA_SUCCESS {
            return Err(load_error(source, result, ""));
        }
        let &Source { units, shared_bytes, starts_early, .. } = source;
        let function = Function { handle: function, units, shared_bytes: shared_bytes as u32, starts_early };
        Ok(Self { name: source.name.clone(), buffers: source.buffers.len(), function, _module: module })
    }
}

fn load_module(source: &Source, image: &[u8]) -> Result<Owned<CUmodule>> {
    let mut log = [0u8; 4096];
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: The image is NVRTC's whole output, and the log is as long as the options say.
    let module = unsafe {
        let image = image.as_ptr().cast();
        let options = options.as_mut_ptr();
        let values = values.as_mut_ptr();
        Owned::new(|module| api::cuModuleLoadDataEx(module, image, 2, options, values), api::cuModuleUnload)
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    module.map_err(|failure| load_error(source, failure, &log))
}

/// Tells a module that the driver refuses from a failure of the device.
fn load_error(source: &Source, failure: CUresult, log: &str) -> Error {
    match failure {
        CUresult::CUDA_ERROR_INVALID_IMAGE
        | CUresult::CUDA_ERROR_INVALID_PTX
        | CUresult::CUDA_ERROR_INVALID_SOURCE
        | CUresult::CUDA_ERROR_INVALID_VALUE
        | CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED
        | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND
        | CUresult::CUDA_ERROR_NOT_FOUND
        | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
        | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Error::Compilation {
            kernel: source.name.clone(),
            log: format!("the driver does not load it: {}\n{log}", describe(failure)),
        },
        _ => error(failure, "kernels", 0),
    }
}

/// A kernel with its arguments. The kernel and the buffers must outlive every use of it.
pub(super) struct Launch {
    function: Function,
    grid: Grid,
    /// Names the launch in errors.
    pub purpose: String,
    /// One pointer to each address, which is how CUDA takes arguments.
    arguments: Vec<*mut c_void>,
    _addresses: Vec<CUdeviceptr>,
}

// SAFETY: The pointers lead into its own heap memory.
unsafe impl Send for Launch {}

impl Launch {
    /// `addresses` has the device address of each of the kernel's buffers.
    pub fn new(kernel: &Kernel, mut addresses: Vec<CUdeviceptr>, grid: Grid) -> Self {
        let first = addresses.as_mut_ptr();
        let arguments = (0..addresses.len()).map(|index| first.wrapping_add(index).cast()).collect();
        let purpose = format!("a launch of kernel {}", kernel.name);
        Self { function: kernel.function, grid, purpose, arguments, _addresses: addresses }
    }

    /// Queues the launch for these row counts. With no cubes, it does nothing.
    pub fn enqueue(&self, stream: &Stream, rows: [u32; 2]) -> Result<()> {
        let [x @ 1..=u32::MAX, y, z] = self.grid.cubes(rows) else { return Ok(()) };
        let Function { handle: function, units, shared_bytes, .. } = self.function;
        let stream = stream.handle();
        let arguments = self.arguments.as_ptr().cast_mut();
        // SAFETY: The kernel takes these pointers and nothing else. They are only read, and only during the call.
        let result = unsafe {
            api::cuLaunchKernel(function, x, y, z, units, 1, 1, shared_bytes, stream, arguments, ptr::null_mut())
        };
        check(result, &self.purpose)
    }

    /// Whether the kernel may start while the one before it still runs.
    pub fn starts_early(&self) -> bool {
        self.function.starts_early
    }

    /// The launch as a node of a CUDA graph, or `None` if it has no cubes for these row counts.
    pub fn node(&self, rows: [u32; 2]) -> Option<CUDA_KERNEL_NODE_PARAMS> {
        let [x @ 1..=u32::MAX, y, z] = self.grid.cubes(rows) else { return None };
        Some(CUDA_KERNEL_NODE_PARAMS {
            func: self.function.handle,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.function.units,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.function.shared_bytes,
            kernelParams: self.arguments.as_ptr().cast_mut(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        })
    }
}
