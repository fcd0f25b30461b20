//! One copy of NVRTC, loaded from a given file.
//!
//! cudarc has the types, but it loads only the first library on the loader's path, and that may not suit the driver.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use libloading::Library;

use super::api::Version;
use super::installs;
use super::library::{function, keep_loaded};

/// NVRTC's result code, which is 0 for success. Newer libraries add values, so it is not an enum.
type Status = c_int;
type Texts = *const *const c_char;

/// What NVRTC compiles a kernel to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OutputFormat {
    /// Machine code.
    Cubin,
    /// Assembly, which the driver compiles further.
    Ptx,
}

/// The functions of one loaded NVRTC library.
#[derive(Debug)]
pub(super) struct Nvrtc {
    pub version: Version,
    /// The compute capabilities that this library compiles for.
    pub capabilities: Vec<Version>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    explain: unsafe extern "C" fn(Status) -> *const c_char,
    log: Output,
    cubin: Output,
    ptx: Output,
}

/// The two functions that fetch one result of a compilation.
#[derive(Debug)]
struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    copy: unsafe extern "C" fn(Program, *mut c_char) -> Status,
}

impl Nvrtc {
    /// Loads the library at `path`, and keeps it loaded for the rest of the process.
    pub fn load(path: &Path) -> Result<Self, String> {
        for builtins in installs::builtins_beside(path) {
            // If the one that is needed fails to load, the first compilation says so.
            _ = keep_loaded(&builtins);
        }
        let library = keep_loaded(path)?;
        // SAFETY: Each name is given the type that nvrtc.h declares for it.
        unsafe {
            let output = |name: &str| -> Result<Output, String> {
                Ok(Output { size: function(library, &format!("{name}Size"))?, copy: function(library, name)? })
            };
            Ok(Self {
                version: version(library)?,
                capabilities: capabilities(library)?,
                create: function(library, "nvrtcCreateProgram")?,
                compile: function(library, "nvrtcCompileProgram")?,
                destroy: function(library, "nvrtcDestroyProgram")?,
                explain: function(library, "nvrtcGetErrorString")?,
                log: output("nvrtcGetProgramLog")?,
                cubin: output("nvrtcGetCUBIN")?,
                ptx: output("nvrtcGetPTX")?,
            })
        }
    }

    /// Compiles a translation unit, on any thread. PTX ends with a zero. The error is the compiler's log.
    pub fn compile(&self, name: &str, text: &str, options: &[&str], format: OutputFormat) -> Result<Vec<u8>, String> {
        let terminated = |text: &str| CString::new(text).map_err(|cause| cause.to_string());
        let file = terminated(&format!("{name}.cu"))?;
        let text = terminated(text)?;
        let options = options.iter().copied().map(terminated).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let mut program = ptr::null_mut();
        // SAFETY: Both strings are terminated, and there are no headers.
        self.check(unsafe { (self.create)(&mut program, text.as_ptr(), file.as_ptr(), 0, ptr::null(), ptr::null()) })?;
        // SAFETY: The program is live, and there are this many terminated options.
        let compiled = self.check(unsafe { (self.compile)(program, options.len() as c_int, options.as_ptr()) });
        let result = match compiled {
            Ok(()) => self.fetch(program, if format == OutputFormat::Cubin { &self.cubin } else { &self.ptx }),
            Err(status) => {
                let log = self.fetch(program, &self.log).unwrap_or_default();
                Err(format!("{}{status}", String::from_utf8_lossy(&log).trim_end_matches('\0')))
            }
        };
        // SAFETY: The program is not used again.
        unsafe { (self.destroy)(&mut program) };
        result
    }

    /// Copies one output of a compiled program.
    fn fetch(&self, program: Program, output: &Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: The program is live, and this writes one size.
        self.check(unsafe { (output.size)(program, &mut size) })?;
        let mut bytes = vec![0u8; size.max(1)];
        // SAFETY: This writes that many bytes.
        self.check(unsafe { (output.copy)(program, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }

    fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: It returns a static C string for any number.
        let name = unsafe { CStr::from_ptr((self.explain)(status)) };
        Err(format!("{} (NVRTC {})", name.to_string_lossy(), self.version))
    }
}

fn version(library: &'static Library) -> Result<Version, String> {
    type Query = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: It has this type, and writes two integers.
    let status = unsafe { function::<Query>(library, "nvrtcVersion")?(&mut major, &mut minor) };
    (status == 0).then_some(Version { major, minor }).ok_or_else(|| "it does not tell its version".into())
}

fn capabilities(library: &'static Library) -> Result<Vec<Version>, String> {
    type Query = unsafe extern "C" fn(*mut c_int) -> Status;
    let mut count = 0;
    // SAFETY: It has this type, and writes one integer.
    let counted = unsafe { function::<Query>(library, "nvrtcGetNumSupportedArchs")?(&mut count) };
    let mut numbers = vec![0; count.max(0) as usize];
    // SAFETY: It has this type, and writes that many integers.
    let mut list = || unsafe { function::<Query>(library, "nvrtcGetSupportedArchs").map(|f| f(numbers.as_mut_ptr())) };
    if counted != 0 || count <= 0 || list()? != 0 {
        return Err("it does not tell its architectures".into());
    }
    Ok(numbers.into_iter().map(|number| Version { major: number / 10, minor: number % 10 }).collect())
}
