//! What an executor needs from a GPU: buffers at fixed addresses, kernels, and lists of launches that it can repeat.

use std::ops::Range;

use crate::{Language, Result, Target};

/// One kernel, ready for the device's compiler. Its only parameters are its buffers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Source {
    /// The entry point.
    pub name: String,
    /// The language of the text.
    pub language: Language,
    /// A whole translation unit.
    pub text: String,
    /// How it uses each buffer, in order.
    pub buffers: Vec<Access>,
    /// The units in a cube, which has one axis.
    pub units: u32,
    /// Its shared memory. CUDA source declares that as dynamic.
    pub shared_bytes: usize,
    /// Whether it may start while earlier launches of its recording run. Its CUDA then has `griddepcontrol.wait` before
    /// it writes anything or reads what they write.
    pub starts_early: bool,
}

/// How a kernel uses a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    /// It reads a buffer that only the host writes. WGSL declares these `read`, and all others `read_write`.
    Constant,
    /// It reads a range of a buffer whose other ranges it may write.
    Read,
    /// It writes, and may read.
    Write,
}

/// A buffer of one driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferId(pub(crate) usize);

/// A compiled kernel of one driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelId(pub(crate) usize);

/// A list of launches of one driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordingId(pub(crate) usize);

/// A part of a buffer. For a kernel, it starts on a multiple of [`Target::ALIGNMENT`] and has at least 16 bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Binding {
    /// The buffer.
    pub buffer: BufferId,
    /// The part. Both ends are multiples of 4.
    pub bytes: Range<usize>,
}

/// The cubes of a launch. The first axis follows one of the two row counts of a run; the others are fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// Which row count: 0 or 1.
    pub count: usize,
    /// The rows that one cube covers.
    pub rows_per_cube: u32,
    /// The second and third axes, each from 1 to 65,535.
    pub fixed: [u32; 2],
}

impl Grid {
    /// The cubes on each axis for these row counts. With no rows there is nothing to launch.
    pub fn cubes(&self, rows: [u32; 2]) -> [u32; 3] {
        [rows[self.count].div_ceil(self.rows_per_cube), self.fixed[0], self.fixed[1]]
    }
}

/// The multiply-accumulates that a launch does for each row, as far as they are worth counting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RowWork {
    /// With an empty context.
    pub fixed: u64,
    /// For each token of the context.
    pub per_token: u64,
    /// With the longest context. A window or a choice of keys reaches this early.
    pub max: u64,
}

impl RowWork {
    /// With a context of this many tokens.
    pub fn at(self, context: usize) -> u64 {
        self.max.min(self.per_token.saturating_mul(context as u64).saturating_add(self.fixed))
    }
}

/// One launch.
#[derive(Debug, Clone)]
pub struct Dispatch {
    /// What runs.
    pub kernel: KernelId,
    /// One for each of its buffers.
    pub bindings: Vec<Binding>,
    /// How many cubes.
    pub grid: Grid,
    /// What it costs, for drivers that must keep their submissions short.
    pub work: RowWork,
}

/// An open GPU with one queue: calls take effect in order, and each launch sees what earlier ones wrote.
///
/// Only [`read`](Self::read) and [`finish`](Self::finish) need wait for the device. They report any failure since the
/// last wait, so wrong data is never returned as a result. Dropping the driver frees everything.
pub trait Driver: Send {
    /// What its kernels may assume.
    fn target(&self) -> Target;

    /// A buffer of zeros. `purpose` names it in the error when memory runs out.
    fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<BufferId>;

    /// Frees a buffer once earlier work is done with it. No recording that binds it may run again.
    fn free(&mut self, buffer: BufferId);

    /// Copies bytes to the device. Offset and length are multiples of 4. Staging memory is bounded and reused.
    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies a binding's bytes to an offset in another buffer.
    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()>;

    /// Waits for earlier work, and copies a binding's bytes to `out`, which is as long.
    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()>;

    /// Compiles kernels, or takes them from the cache on disk. `progress` hears, from any thread, how many are done.
    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>>;

    /// Prepares launches so that [`run`](Self::run) allocates nothing.
    ///
    /// With `replay`, the driver may make a graph that launches the cubes for those row counts on every run, so the
    /// kernels must learn the real counts from a buffer.
    fn record(&mut self, dispatches: Vec<Dispatch>, replay: Option<[u32; 2]>) -> Result<RecordingId>;

    /// Frees a recording.
    fn forget(&mut self, recording: RecordingId);

    /// Says how many tokens the longest sequence of the next runs has, which their [work](Dispatch::work) depends on.
    fn set_context(&mut self, _tokens: usize) {}

    /// Queues a recording's launches for these row counts.
    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()>;

    /// Waits for all queued work.
    fn finish(&mut self) -> Result<()>;
}
