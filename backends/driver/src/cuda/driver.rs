//! [`Driver`] on CUDA.

use super::compiler::Compiler;
use super::context::Context;
use super::discovery::Device;
use super::launch::{Graph, Kernel, Launch};
use super::stream::{Memory, Stream};
use crate::compilation::compile_all;
use crate::resources::{Buffers, Table, buffers_of};
use crate::{Adapter, Binding, BufferId, Dispatch, Driver, KernelId, RecordingId, Result, Source, Target};

/// Fields are dropped in order, so each comes before those that it needs.
pub(crate) struct CudaDriver {
    target: Target,
    compiler: Compiler,
    overlaps: bool,
    recordings: Table<Recording>,
    kernels: Table<Kernel>,
    buffers: Buffers<Memory>,
    stream: Stream,
    context: Context,
}

struct Recording {
    launches: Vec<Launch>,
    graph: Option<Graph>,
    buffers: Vec<BufferId>,
}

impl CudaDriver {
    pub fn open(adapter: &Adapter, device: &Device) -> Result<Self> {
        let context = Context::retain(device.handle)?;
        Ok(Self {
            target: adapter.target,
            compiler: device.compiler.clone(),
            overlaps: device.overlaps,
            recordings: Table::new("recording"),
            kernels: Table::new("kernel"),
            buffers: Buffers::new(adapter.total_bytes),
            stream: context.enter(Stream::new)?,
            context,
        })
    }

    fn prepare(&self, dispatch: &Dispatch) -> Result<Launch> {
        let kernel = self.kernels.get(dispatch.kernel.0)?;
        let bound = self.buffers.bound(dispatch, &kernel.name, kernel.buffers)?;
        let addresses = bound.into_iter().map(|(memory, bytes)| memory.get() + bytes.start as u64).collect();
        Ok(Launch::new(kernel, addresses, dispatch.grid))
    }

    /// Makes it safe to drop anything. A lost device is reported by the next call that can.
    fn settle(&mut self) {
        if self.finish().is_err() {
            _ = self.context.make_current();
        }
    }
}

impl Driver for CudaDriver {
    fn target(&self) -> Target {
        self.target
    }

    fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<BufferId> {
        self.context.enter(|| self.buffers.add(bytes, purpose, |bytes| self.stream.allocate(bytes, purpose)))
    }

    fn free(&mut self, buffer: BufferId) {
        self.settle();
        self.buffers.remove(buffer);
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        let memory = self.buffers.holding(buffer, offset, bytes.len())?;
        self.context.enter(|| self.stream.write(memory.get() + offset as u64, bytes))
    }

    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()> {
        let (source, target) = self.buffers.copyable(from, to, offset)?;
        let (source, target) = (source.get() + from.bytes.start as u64, target.get() + offset as u64);
        self.context.enter(|| self.stream.copy(source, target, from.bytes.len()))
    }

    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()> {
        let memory = self.buffers.readable(from, out)?;
        self.context.enter(|| self.stream.read(memory.get() + from.bytes.start as u64, out))
    }

    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>> {
        let (context, compiler) = (&self.context, &self.compiler);
        // Loading is parallel too, because that is where PTX is compiled.
        let load = |source: &Source| context.enter(|| Kernel::load(source, &compiler.image(source)?));
        let kernels = context.enter(|| compile_all(sources, progress, load))?;
        Ok(kernels.into_iter().map(|kernel| KernelId(self.kernels.insert(kernel))).collect())
    }

    fn record(&mut self, dispatches: Vec<Dispatch>, replay: Option<[u32; 2]>) -> Result<RecordingId> {
        let launches = dispatches.iter().map(|dispatch| self.prepare(dispatch)).collect::<Result<Vec<_>>>()?;
        let chain = |rows| Graph::new(&launches, rows, self.overlaps, &self.stream);
        let graph = self.context.enter(|| replay.map_or(Ok(None), chain))?;
        Ok(RecordingId(self.recordings.insert(Recording { launches, graph, buffers: buffers_of(&dispatches) })))
    }

    fn forget(&mut self, recording: RecordingId) {
        // CUDA keeps a graph that is running until it ends.
        _ = self.context.make_current();
        self.recordings.remove(recording.0);
    }

    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()> {
        let Recording { launches, graph, buffers } = self.recordings.get(recording.0)?;
        self.buffers.all_exist(buffers)?;
        self.context.enter(|| match graph {
            Some(graph) if graph.covers(rows) => graph.queue(&self.stream),
            _ => launches.iter().try_for_each(|launch| launch.queue(&self.stream, rows)),
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.context.enter(|| self.stream.finish())
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        self.settle();
    }
}
