//! What an executor needs from a GPU: buffers at fixed addresses, kernels, and lists of launches that it can repeat.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, Language, Peers, Result, Target};

/// One kernel, ready for the device's compiler. Its only parameters are its buffers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Source {
    /// The name of the entry point.
    pub name: String,
    /// The language of the text.
    pub language: Language,
    /// The source, as a whole translation unit.
    pub text: String,
    /// How the kernel uses each of its buffers, in the order of binding.
    pub buffers: Vec<Access>,
    /// The units (threads) in a cube, which has one axis.
    pub units: u32,
    /// The shared memory that a cube needs. CUDA source declares it as dynamic.
    pub shared_bytes: usize,
    /// Whether the kernel may start while earlier launches of its recording still run (programmatic dependent launch).
    /// Its CUDA source must then execute `griddepcontrol.wait` before it writes anything or reads what they write.
    pub starts_early: bool,
}

/// How a kernel uses a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    /// The kernel reads a buffer that only the host writes. WGSL declares these `read`, and all others `read_write`.
    Constant,
    /// The kernel reads a range of a buffer whose other ranges it may write.
    Read,
    /// The kernel writes the buffer, and may read it.
    Write,
}

/// A buffer of one driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferId(pub(crate) usize);

/// A compiled kernel of one driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelId(pub(crate) usize);

/// A *recording* of one driver: a list of launches that can be run many times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordingId(pub(crate) usize);

/// A read of one driver that has been started, and not yet finished.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ReadId(pub(crate) usize);

/// An upload of one driver that has been started, and not yet awaited.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct UploadId(pub(crate) usize);

/// System memory that is never written again, and that a driver may pin and keep.
pub type SharedMemory = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// One copy of an [upload](Driver::start_upload).
#[derive(Debug, Clone)]
pub struct HostCopy {
    /// The bytes of the system memory. Their number is a multiple of 4.
    pub from: Range<usize>,
    /// The buffer that takes them.
    pub to: BufferId,
    /// Their offset in that buffer, which is a multiple of 4.
    pub offset: usize,
}

impl HostCopy {
    /// The bytes that it takes of `memory`.
    pub(crate) fn source<'a>(&self, memory: &'a SharedMemory) -> Result<&'a [u8]> {
        let bytes: &[u8] = (**memory).as_ref();
        bytes.get(self.from.clone()).ok_or_else(|| Error::Refused(format!("no memory has the bytes {:?}", self.from)))
    }
}

/// Does an upload's copies as ordinary writes.
pub(crate) fn write_all(driver: &mut (impl Driver + ?Sized), memory: &SharedMemory, copies: &[HostCopy]) -> Result<()> {
    copies.iter().try_for_each(|copy| driver.write(copy.to, copy.offset, copy.source(memory)?))
}

/// A range of a buffer. To be bound to a kernel, it must start on a multiple of [`Target::ALIGNMENT`] and have at least
/// 16 bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Binding {
    /// The buffer that holds the range.
    pub buffer: BufferId,
    /// The range in bytes. Both ends are multiples of 4.
    pub bytes: Range<usize>,
}

/// The cubes of a launch. Each run of a recording is given two row counts, and the x axis follows one of them. The y
/// and z axes are fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// Which of the two row counts the x axis follows: 0 or 1.
    pub row_count_index: usize,
    /// The rows that one cube on the x axis covers.
    pub rows_per_cube: u32,
    /// The cubes on the y axis, from 1 to 65,535.
    pub y: u32,
    /// The cubes on the z axis, from 1 to 65,535.
    pub z: u32,
}

impl Grid {
    /// The cubes on the x, y and z axes for these row counts. With no rows there is nothing to launch.
    pub fn cubes(&self, rows: [u32; 2]) -> [u32; 3] {
        [rows[self.row_count_index].div_ceil(self.rows_per_cube), self.y, self.z]
    }
}

/// An estimate of the multiply-accumulates (MACs) that a launch does for each row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RowWork {
    /// The MACs with an empty context.
    pub fixed: u64,
    /// The further MACs for each token of the context.
    pub per_token: u64,
    /// The MACs with the longest context. Sliding-window and sparse attention reach this early.
    pub max: u64,
}

impl RowWork {
    /// The MACs for each row, with a context of this many tokens.
    pub fn at(self, context: usize) -> u64 {
        self.max.min(self.per_token.saturating_mul(context as u64).saturating_add(self.fixed))
    }
}

/// One launch of a kernel.
#[derive(Debug, Clone)]
pub struct Dispatch {
    /// The kernel to launch.
    pub kernel: KernelId,
    /// One binding for each of the kernel's buffers.
    pub bindings: Vec<Binding>,
    /// The cubes to launch.
    pub grid: Grid,
    /// What the launch costs, for drivers that must keep their submissions short.
    pub work: RowWork,
}

/// Sends and receives that happen together. The ranks at their other ends must have the matching ones in the same order.
#[derive(Debug, Clone)]
pub struct Exchange {
    /// The number of the recording's launches that come before it.
    pub after: usize,
    /// Its sends and receives.
    pub copies: Vec<PeerCopy>,
}

/// A send of some rows to another rank's GPU, or their receipt from it.
#[derive(Debug, Clone)]
pub struct PeerCopy {
    /// The rank at the other end.
    pub rank: usize,
    /// Whether this rank is the sender.
    pub is_send: bool,
    /// Room for the most rows that the recording runs with.
    pub rows: Binding,
    /// The size of a row.
    pub row_bytes: usize,
    /// Which of a run's two row counts says how many rows there are: 0 or 1.
    pub row_count_index: usize,
}

/// An open GPU with one queue: calls take effect in order, and each launch sees what earlier ones wrote. Only
/// [uploads](Self::start_upload) may run beside it.
///
/// Only reads and [`finish`](Self::finish) need wait for the device. They report any failure since the
/// last wait, so wrong data is never returned as a result. Dropping the driver frees everything.
pub trait Driver: Send {
    /// What kernels for this device may assume.
    fn target(&self) -> Target;

    /// Allocates a buffer of zeros. `purpose` names it in the error when memory runs out.
    fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<BufferId>;

    /// Allocates a buffer of zeros that may come to [grow](Self::grow_in_place) to `max_bytes`.
    fn allocate_growable(&mut self, bytes: usize, _max_bytes: usize, purpose: &str) -> Result<BufferId> {
        self.allocate(bytes, purpose)
    }

    /// Lengthens a buffer to `bytes` with zeros, without moving it or waiting for the device. Bindings that reached its
    /// end, in recordings too, then reach its new end. Returns false, and changes nothing, if the driver cannot.
    fn grow_in_place(&mut self, _buffer: BufferId, _bytes: usize, _purpose: &str) -> Result<bool> {
        Ok(false)
    }

    /// Frees a buffer once earlier work is done with it. No recording that binds it may run again.
    fn free(&mut self, buffer: BufferId);

    /// Copies bytes to the device. Offset and length are multiples of 4. Staging memory is bounded and reused.
    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies from `memory` to the device after all earlier work. If it returns an id, the copies run beside later
    /// work, which must not touch their destinations until [`await_upload`](Self::await_upload).
    ///
    /// CUDA pins the memory when it first sees it, and uses a copy stream. Other drivers do ordinary writes.
    fn start_upload(&mut self, memory: &SharedMemory, copies: &[HostCopy]) -> Result<Option<UploadId>> {
        write_all(self, memory, copies).map(|()| None)
    }

    /// Makes all later work wait for an upload. The host does not wait.
    fn await_upload(&mut self, _upload: UploadId) -> Result<()> {
        Ok(())
    }

    /// Copies a binding's bytes to an offset in another buffer.
    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()>;

    /// Waits for earlier work, and copies a binding's bytes to `out`, which is as long.
    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()>;

    /// Queues a copy of a binding's bytes to the host. Staging memory of each size is reused.
    fn start_read(&mut self, from: &Binding) -> Result<ReadId>;

    /// Waits for a read and the work before it, but for none that was queued later. It fills `out` from the front of
    /// what was read.
    fn finish_read(&mut self, read: ReadId, out: &mut [u8]) -> Result<()>;

    /// Compiles kernels, or takes them from the cache on disk. `progress` is called, from any thread, with the number
    /// that are done.
    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>>;

    /// Prepares a list of launches, so that [`run`](Self::run) allocates nothing.
    ///
    /// With `graph_rows`, the driver may capture them in a CUDA graph, which launches the cubes for those row counts on
    /// every run. The kernels must then read the real counts from a buffer.
    fn record(&mut self, dispatches: Vec<Dispatch>, graph_rows: Option<[u32; 2]>) -> Result<RecordingId>;

    /// Connects this GPU to those of the other ranks, which all call this together. If that cannot be done, they all get
    /// [`Error::Unavailable`].
    fn connect(&mut self, _peers: &dyn Peers) -> Result<()> {
        Err(Error::Unavailable("only CUDA copies from GPU to GPU".to_owned()))
    }

    /// Does what [`record`](Self::record) does, with exchanges between the launches, once the driver is
    /// [connected](Self::connect). A CUDA graph copies all of `graph_rows`, so the ranks must agree on those.
    fn record_with_exchanges(
        &mut self,
        _dispatches: Vec<Dispatch>,
        _exchanges: Vec<Exchange>,
        _graph_rows: Option<[u32; 2]>,
    ) -> Result<RecordingId> {
        Err(Error::Refused("this driver cannot copy to other ranks".to_owned()))
    }

    /// Frees a recording.
    fn forget(&mut self, recording: RecordingId);

    /// Sets the length of the longest sequence in the next runs, on which their [work](Dispatch::work) depends.
    fn set_context(&mut self, _tokens: usize) {}

    /// Queues a recording's launches for these row counts.
    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()>;

    /// Waits for all queued work and uploads.
    fn finish(&mut self) -> Result<()>;
}
