//! Copies between NVIDIA GPUs through NCCL, which is loaded at run time. Everything here needs the context to be current.
//!
//! Only its sends and receives are used. They move bytes, so the order of NCCL's own sums never matters.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, ptr, thread};

use cudarc::driver::sys::{CUdeviceptr, CUstream};

use super::library::{function, keep_loaded};
use super::stream::Stream;
use crate::{Error, Peers, Result};

/// NCCL's result code, which is 0 for success.
type Status = c_int;

/// Release 2.18, as `ncclGetVersion` gives it.
const OLDEST_VERSION: c_int = 21_800;
const UINT8: c_int = 1;
const ID_BYTES: usize = 128;

/// What the ranks of one communicator find each other by.
#[repr(C)]
struct UniqueId([u8; ID_BYTES]);

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: A communicator may be used by any one thread at a time.
unsafe impl Send for Handle {}

type CopyFunction = unsafe extern "C" fn(CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> Status;

#[derive(Clone, Copy)]
struct Nccl {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> Status,
    abort: unsafe extern "C" fn(Handle) -> Status,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    send: CopyFunction,
    receive: CopyFunction,
    explain: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Nccl {
    /// Loads the library that `TENSORWELD_NCCL` names, or else the system's.
    fn load() -> std::result::Result<Self, String> {
        let path = env::var_os("TENSORWELD_NCCL").map_or_else(|| "libnccl.so.2".into(), PathBuf::from);
        let library = keep_loaded(&path)?;
        // SAFETY: Each name is given the type that nccl.h declares for it. The first writes one integer.
        unsafe {
            let mut version = 0;
            function::<unsafe extern "C" fn(*mut c_int) -> Status>(library, "ncclGetVersion")?(&mut version);
            if version < OLDEST_VERSION {
                return Err(format!("{} is older than 2.18", path.display()));
            }
            Ok(Self {
                unique_id: function(library, "ncclGetUniqueId")?,
                init: function(library, "ncclCommInitRank")?,
                abort: function(library, "ncclCommAbort")?,
                group_start: function(library, "ncclGroupStart")?,
                group_end: function(library, "ncclGroupEnd")?,
                send: function(library, "ncclSend")?,
                receive: function(library, "ncclRecv")?,
                explain: function(library, "ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, status: Status) -> std::result::Result<(), String> {
        if status == 0 {
            Ok(())
        } else {
            // SAFETY: It returns a static C string for any code.
            Err(unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy().into())
        }
    }
}

/// A send or a receive, with its address resolved.
pub(super) struct DeviceCopy {
    pub rank: usize,
    pub is_send: bool,
    pub address: CUdeviceptr,
    pub row_bytes: usize,
    pub row_count_index: usize,
    /// The rows that there is room for at the address.
    pub max_rows: usize,
}

/// This rank's end of NCCL's links to all others. It must outlive the CUDA graphs that hold its copies.
pub(super) struct Communicator {
    nccl: Nccl,
    /// `None` once it has been aborted.
    handle: Arc<Mutex<Option<Handle>>>,
}

impl Communicator {
    /// Every rank calls this together. If any of them cannot use NCCL, they all get [`Error::Unavailable`].
    pub fn connect(peers: &dyn Peers, stream: &mut Stream) -> Result<Self> {
        let nccl = agree(peers, Nccl::load())?;
        let mut id = UniqueId([0; ID_BYTES]);
        // SAFETY: It writes one id.
        let made = if peers.rank() == 0 { nccl.check(unsafe { (nccl.unique_id)(&mut id) }) } else { Ok(()) };
        agree(peers, made)?;
        let ids = peers.all_gather(&id.0)?;
        id.0.copy_from_slice(&ids[0]);

        let mut handle = Handle(ptr::null_mut());
        // SAFETY: It writes one handle.
        let status = unsafe { (nccl.init)(&mut handle, ids.len() as c_int, id, peers.rank() as c_int) };
        let communicator = nccl.check(status).map(|()| Self { nccl, handle: Arc::new(Some(handle).into()) });
        let communicator = agree(peers, communicator)?;
        // A kernel that waits for a dead rank ends only by an abort, which itself waits for the graphs to be dropped.
        let handle = communicator.handle.clone();
        peers.on_failure(Box::new(move || _ = thread::Builder::new().spawn(move || abort(nccl, &handle))));
        agree(peers, communicator.greet(peers.rank(), ids.len(), stream).map_err(|why| why.to_string()))?;
        Ok(communicator)
    }

    /// Swaps numbers with every rank. That makes NCCL open its links now, and shows that they carry what is sent.
    fn greet(&self, own: usize, ranks: usize, stream: &mut Stream) -> Result<()> {
        let memory = stream.allocate(4 * ranks, "a test of NCCL")?;
        let address = |rank: usize| memory.get() + 4 * rank as u64;
        stream.fill(address(own), own as u8 + 1, 4, "a test of NCCL")?;
        let copy = |rank, is_send| {
            let address = address(if is_send { own } else { rank });
            DeviceCopy { rank, is_send, address, row_bytes: 4, row_count_index: 0, max_rows: 1 }
        };
        let others = (0..ranks).filter(|&rank| rank != own);
        self.exchange(&Vec::from_iter(others.flat_map(|rank| [copy(rank, true), copy(rank, false)])), stream, [1; 2])?;
        let mut numbers = vec![0; 4 * ranks];
        stream.read(memory.get(), &mut numbers)?;
        match numbers.chunks(4).enumerate().position(|(rank, number)| number != [rank as u8 + 1; 4]) {
            Some(rank) => Err(Error::Unavailable(format!("what rank {rank} sent has not arrived"))),
            None => Ok(()),
        }
    }

    /// Queues the copies as one group, for these row counts.
    pub fn exchange(&self, copies: &[DeviceCopy], stream: &Stream, rows: [u32; 2]) -> Result<()> {
        let nccl = &self.nccl;
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = handle.as_ref().ok_or_else(|| Error::Lost("another rank has failed".to_owned()))?;
        let queue = |copy: &DeviceCopy| {
            let bytes = copy.row_bytes * copy.max_rows.min(rows[copy.row_count_index] as usize);
            let function = if copy.is_send { nccl.send } else { nccl.receive };
            // SAFETY: The communicator is live while it is locked, and the address has room for that many bytes.
            (bytes > 0)
                .then(|| unsafe { function(copy.address, bytes, UINT8, copy.rank as c_int, *handle, stream.handle()) })
        };
        // SAFETY: It takes no arguments, and the group is ended below whatever fails.
        let started = nccl.check(unsafe { (nccl.group_start)() });
        let queued = copies.iter().filter_map(queue).try_for_each(|status| nccl.check(status));
        // SAFETY: As above.
        let ended = nccl.check(unsafe { (nccl.group_end)() });
        started.and(queued).and(ended).map_err(|why| Error::Lost(format!("NCCL failed: {why}")))
    }
}

impl Drop for Communicator {
    /// Destroying it in the ordinary way would wait for the other ranks.
    fn drop(&mut self) {
        abort(self.nccl, &self.handle);
    }
}

fn abort(nccl: Nccl, handle: &Mutex<Option<Handle>>) {
    let taken = handle.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(handle) = taken {
        // SAFETY: It was taken, so nothing uses it again.
        unsafe { (nccl.abort)(handle) };
    }
}

/// Passes on this rank's outcome if every rank has succeeded.
fn agree<T>(peers: &dyn Peers, outcome: std::result::Result<T, String>) -> Result<T> {
    let successes = peers.all_gather(&[outcome.is_ok().into()])?;
    let value = outcome.map_err(Error::Unavailable)?;
    match successes.iter().position(|success| success == &[0]) {
        Some(rank) => Err(Error::Unavailable(format!("rank {rank} cannot use it"))),
        None => Ok(value),
    }
}
