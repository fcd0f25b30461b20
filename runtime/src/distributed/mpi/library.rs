//! The few functions of MPI that the engine calls, from a library that is loaded at run time.
//!
//! MPI 5's standard ABI fixes the types and the constants, so no header is needed.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::Library;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

const LIBRARY_NAME: &str = if cfg!(target_os = "macos") { "libmpi_abi.1.dylib" } else { "libmpi_abi.so.1" };

/// A communicator, datatype, error handler, request or message, each of which is as wide as a pointer.
type Handle = usize;
/// `MPI_Status`, whose first field is the sender.
type Status = [c_int; 8];

const COMM_WORLD: Handle = 0x101;
const ERRORS_RETURN: Handle = 0x143;
const BYTE: Handle = 0x247;
const ANY_SOURCE: c_int = -1;
const THREAD_SERIALIZED: c_int = 2048;
const MAX_ERROR_STRING: usize = 512;
/// The tag of every message.
const TAG: c_int = 0;

macro_rules! functions {
    ($($field:ident = $name:literal ($($parameter:ty),*);)*) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: Each name is given the type that the standard declares for it, and the library stays loaded.
                unsafe { Ok(Self { $($field: *library.get($name)?,)* }) }
            }
        }
    };
}

functions! {
    init_thread = "MPI_Init_thread"(*mut c_int, *mut c_void, c_int, *mut c_int);
    finalize = "MPI_Finalize"();
    set_errhandler = "MPI_Comm_set_errhandler"(Handle, Handle);
    error_string = "MPI_Error_string"(c_int, *mut c_char, *mut c_int);
    rank = "MPI_Comm_rank"(Handle, *mut c_int);
    size = "MPI_Comm_size"(Handle, *mut c_int);
    isend = "MPI_Isend_c"(*const u8, i64, Handle, c_int, c_int, Handle, *mut Handle);
    improbe = "MPI_Improbe"(c_int, c_int, Handle, *mut c_int, *mut Handle, *mut Status);
    get_count = "MPI_Get_count_c"(*const Status, Handle, *mut i64);
    imrecv = "MPI_Imrecv_c"(*mut u8, i64, Handle, *mut Handle, *mut Handle);
    test = "MPI_Test"(*mut Handle, *mut c_int, *mut Status);
}

/// The initialised library. There is one, and its methods take it mutably, so calls into MPI never overlap.
pub(super) struct Mpi(Functions);

/// A send or a receive that has been started. If it is dropped unfinished, its memory is leaked, as MPI may yet use it.
pub(super) struct Transfer {
    request: Handle,
    bytes: ManuallyDrop<Vec<u8>>,
}

impl Mpi {
    /// Loads and initialises the library. Returns it with this process's rank, and the number of ranks.
    pub fn initialise() -> Result<(Self, usize, usize), String> {
        static HAS_STARTED: AtomicBool = AtomicBool::new(false);
        if HAS_STARTED.swap(true, Ordering::Relaxed) {
            return Err("a process can join its cluster only once".to_owned());
        }
        let functions = Functions::find(load()?).map_err(|why| format!("MPI's library is not of MPI 5: {why}"))?;
        let mpi = Self(functions);
        let mut thread_support = 0;
        let mut rank = 0;
        let mut ranks = 0;
        // SAFETY: This is the first call, which may take null for the arguments. The others each write one integer.
        unsafe {
            if (mpi.0.init_thread)(ptr::null_mut(), ptr::null_mut(), THREAD_SERIALIZED, &mut thread_support) != 0 {
                return Err("MPI does not start; its library and its launcher must be of one installation".to_owned());
            }
            mpi.check((mpi.0.set_errhandler)(COMM_WORLD, ERRORS_RETURN))?;
            mpi.check((mpi.0.rank)(COMM_WORLD, &mut rank))?;
            mpi.check((mpi.0.size)(COMM_WORLD, &mut ranks))?;
        }
        if thread_support < THREAD_SERIALIZED {
            return Err("this MPI cannot be called from several threads".to_owned());
        } else if ranks < 2 {
            return Err("MPI finds no other rank; its library and its launcher must be of one installation".to_owned());
        }
        Ok((mpi, rank as usize, ranks as usize))
    }

    /// Turns a call's result into the first line of MPI's description of it.
    fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let mut text = [0u8; MAX_ERROR_STRING + 1];
        // SAFETY: It writes no more than the standard's limit, and one integer.
        unsafe { (self.0.error_string)(code, text.as_mut_ptr().cast(), &mut 0) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(text.lines().next().unwrap_or("an unknown error").trim_end_matches(", error stack:").to_owned())
    }

    pub fn start_sending(&mut self, rank: usize, bytes: Vec<u8>) -> Result<Transfer, String> {
        let mut transfer = Transfer { request: 0, bytes: ManuallyDrop::new(bytes) };
        let Transfer { request, bytes } = &mut transfer;
        // SAFETY: The bytes stay where they are, and unchanged, until `test` has seen the request complete.
        let code = unsafe {
            (self.0.isend)(bytes.as_ptr(), bytes.len() as i64, BYTE, rank as c_int, TAG, COMM_WORLD, request)
        };
        self.check(code).map(|()| transfer)
    }

    /// Starts to receive the next message that any rank has announced, if there is one, and returns it with that rank.
    pub fn start_receiving(&mut self) -> Result<Option<(usize, Transfer)>, String> {
        let mut is_there = 0;
        let mut message = 0;
        let mut status = Status::default();
        // SAFETY: Each pointer is to a value of the type that it writes.
        self.check(unsafe { (self.0.improbe)(ANY_SOURCE, TAG, COMM_WORLD, &mut is_there, &mut message, &mut status) })?;
        if is_there == 0 {
            return Ok(None);
        }
        let mut length = 0;
        // SAFETY: The status is that of a message, and it writes one count.
        self.check(unsafe { (self.0.get_count)(&status, BYTE, &mut length) })?;
        let mut transfer = Transfer { request: 0, bytes: ManuallyDrop::new(vec![0; length as usize]) };
        let Transfer { request, bytes } = &mut transfer;
        // SAFETY: The bytes are as long as the message, and nothing touches them until the request is complete.
        self.check(unsafe { (self.0.imrecv)(bytes.as_mut_ptr(), length, BYTE, &mut message, request) })?;
        Ok(Some((status[0] as usize, transfer)))
    }

    /// Takes a transfer's bytes, if it is complete.
    pub fn test(&mut self, transfer: &mut Transfer) -> Result<Option<Vec<u8>>, String> {
        let mut is_complete = 0;
        // SAFETY: The request is MPI's own, or the null request that MPI has put in its place.
        self.check(unsafe { (self.0.test)(&mut transfer.request, &mut is_complete, &mut Status::default()) })?;
        Ok((is_complete != 0).then(|| std::mem::take(&mut *transfer.bytes)))
    }

    /// Waits for every rank to do the same.
    pub fn finalise(self) {
        // SAFETY: No call can follow, as this takes the only handle on the library.
        unsafe { (self.0.finalize)() };
    }
}

/// Loads the library that `TENSORWELD_MPI` names. By default that is the launcher's own, or else the system's.
fn load() -> Result<&'static Library, String> {
    let beside_launcher = || Some(launcher()?.parent()?.parent()?.join("lib").join(LIBRARY_NAME));
    let path = env::var_os("TENSORWELD_MPI")
        .or_else(|| beside_launcher().filter(|path| path.is_file()).map(OsString::from))
        .unwrap_or_else(|| LIBRARY_NAME.into());
    // SAFETY: Loading an MPI library runs only its own initialisers.
    let library = unsafe { Library::new(&path) }.map_err(|_| {
        format!(
            "this process is one rank of an MPI job, but {} cannot be loaded; install MPICH 5 or later, or name a \
             library with MPI's standard ABI in TENSORWELD_MPI",
            path.display()
        )
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// The program that started this process.
fn launcher() -> Option<PathBuf> {
    let mut system = System::new();
    let mut refresh = |pid| {
        let facts = ProcessRefreshKind::nothing().with_exe(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, facts);
        system.process(pid).map(|process| (process.parent(), process.exe().map(PathBuf::from)))
    };
    let (parent, _) = refresh(sysinfo::get_current_pid().ok()?)?;
    refresh(parent?)?.1
}
