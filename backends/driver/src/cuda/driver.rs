//! The [`Driver`] for CUDA. A recording is replayed as a CUDA graph, or else launched kernel by kernel.

use cudarc::driver::sys::{CUdevice, CUdeviceptr};

use super::api::{self, Owned};
use super::compiler::Compiler;
use super::context::Context;
use super::download::Download;
use super::graph::{Graph, Queue, Stretch};
use super::launch::{Kernel, Launch};
use super::nccl::{Communicator, DeviceCopy};
use super::stream::Stream;
use super::upload::Uploads;
use super::virtual_memory::AddressRange;
use crate::adapter::DeviceHandle;
use crate::compilation::compile_all;
use crate::driver::write_all;
use crate::resources::{Buffers, HandleTable, Reads, bound_buffers};
use crate::{
    Adapter, Binding, BufferId, Dispatch, Driver, Exchange, HostCopy, KernelId, PeerCopy, Peers, ReadId, RecordingId,
    Result, SharedMemory, Source, Target, UploadId,
};

/// A usable NVIDIA GPU, with its compiler.
#[derive(Debug)]
pub(super) struct Device {
    pub handle: CUdevice,
    pub compiler: Compiler,
    /// Whether the kernels of a CUDA graph can overlap, by programmatic dependent launch.
    pub has_dependent_launch: bool,
    /// Whether memory can be mapped into a reserved range of addresses.
    pub has_virtual_memory: bool,
}

impl DeviceHandle for Device {
    fn compiler(&self) -> String {
        self.compiler.identity()
    }

    fn open(&self, adapter: &Adapter) -> Result<Box<dyn Driver>> {
        Ok(Box::new(CudaDriver::open(adapter, self)?))
    }
}

/// An open CUDA device. Fields are dropped in order, so each comes before those that it needs.
struct CudaDriver {
    target: Target,
    compiler: Compiler,
    has_dependent_launch: bool,
    /// The device, if it has virtual memory management.
    mapping_device: Option<CUdevice>,
    recordings: HandleTable<Recording>,
    /// Present once the driver is connected to other ranks.
    communicator: Option<Communicator>,
    kernels: HandleTable<Kernel>,
    buffers: Buffers<Memory>,
    reads: Reads<Download>,
    uploads: Uploads,
    stream: Stream,
    context: Context,
}

/// A buffer's memory.
enum Memory {
    Fixed(Owned<CUdeviceptr>),
    Growable(AddressRange),
}

impl Memory {
    fn address(&self) -> CUdeviceptr {
        match self {
            Self::Fixed(memory) => memory.get(),
            Self::Growable(range) => range.start(),
        }
    }
}

/// A list of launches, with their kernels and addresses resolved.
struct Recording {
    stretches: Vec<Stretch>,
    /// The same work as a CUDA graph, if one was asked for.
    graph: Option<Graph>,
    /// The buffers that the launches bind, which must all be live when the recording runs.
    buffers: Vec<BufferId>,
}

impl CudaDriver {
    fn open(adapter: &Adapter, device: &Device) -> Result<Self> {
        let context = Context::retain(device.handle)?;
        Ok(Self {
            target: adapter.target,
            compiler: device.compiler.clone(),
            has_dependent_launch: device.has_dependent_launch,
            mapping_device: device.has_virtual_memory.then_some(device.handle),
            recordings: HandleTable::new("recording"),
            communicator: None,
            kernels: HandleTable::new("kernel"),
            buffers: Buffers::new(adapter.total_bytes),
            reads: Reads::new(),
            uploads: context.enter(Uploads::new)?,
            stream: context.enter(Stream::new)?,
            context,
        })
    }

    /// Resolves a dispatch's kernel and bindings to a function and device addresses.
    fn prepare(&self, dispatch: &Dispatch) -> Result<Launch> {
        let kernel = self.kernels.get(dispatch.kernel.0)?;
        let bindings_of = self.buffers.bindings_of(dispatch, &kernel.name, kernel.buffers)?;
        let addresses = bindings_of.into_iter().map(|(memory, bytes)| memory.address() + bytes.start as u64).collect();
        Ok(Launch::new(kernel, addresses, dispatch.grid))
    }

    fn prepare_copy(&self, copy: &PeerCopy) -> Result<DeviceCopy> {
        let &PeerCopy { rank, is_send, ref rows, row_bytes, row_count_index } = copy;
        let memory = self.buffers.containing(rows.buffer, rows.bytes.start, rows.bytes.len())?;
        let address = memory.address() + rows.bytes.start as u64;
        Ok(DeviceCopy { rank, is_send, address, row_bytes, row_count_index, max_rows: rows.bytes.len() / row_bytes })
    }

    fn queue(&self) -> Queue<'_> {
        Queue { stream: &self.stream, communicator: self.communicator.as_ref() }
    }

    /// Waits for all queued work, so that anything may be dropped. A lost device is reported by the next call that can
    /// fail.
    fn wait_until_idle(&mut self) {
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
        self.allocate_growable(bytes, bytes, purpose)
    }

    fn allocate_growable(&mut self, bytes: usize, max_bytes: usize, purpose: &str) -> Result<BufferId> {
        let allocate = |bytes| {
            let device = self.mapping_device.filter(|_| max_bytes > bytes);
            match device.and_then(|device| AddressRange::reserve(device, max_bytes)) {
                Some(mut range) => range.map_up_to(bytes, &self.stream, purpose).map(|()| Memory::Growable(range)),
                None => self.stream.allocate(bytes, purpose).map(Memory::Fixed),
            }
        };
        self.context.enter(|| self.buffers.add(bytes, purpose, allocate))
    }

    fn grow_in_place(&mut self, buffer: BufferId, bytes: usize, purpose: &str) -> Result<bool> {
        let grow = |memory: &mut Memory, bytes| match memory {
            Memory::Growable(range) if range.can_hold(bytes) => {
                range.map_up_to(bytes, &self.stream, purpose).map(|()| true)
            }
            _ => Ok(false),
        };
        self.context.enter(|| self.buffers.grow(buffer, bytes, purpose, grow))
    }

    fn free(&mut self, buffer: BufferId) {
        self.wait_until_idle();
        self.buffers.remove(buffer);
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        let memory = self.buffers.containing(buffer, offset, bytes.len())?;
        self.context.enter(|| self.stream.write(memory.address() + offset as u64, bytes))
    }

    #[allow(unsafe_code)]
    fn start_upload(&mut self, memory: &SharedMemory, copies: &[HostCopy]) -> Result<Option<UploadId>> {
        if !self.context.enter(|| Ok(self.uploads.pin(memory)))? {
            return write_all(self, memory, copies).map(|()| None);
        }
        let resolve = |copy: &HostCopy| {
            let bytes = copy.source(memory)?;
            Ok((self.buffers.containing(copy.to, copy.offset, bytes.len())?.address() + copy.offset as u64, bytes))
        };
        let copies = copies.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        // SAFETY: The bytes are parts of the memory that was just found to be pinned.
        self.context.enter(|| unsafe { self.uploads.start(&self.stream, &copies) }).map(Some)
    }

    fn await_upload(&mut self, upload: UploadId) -> Result<()> {
        self.context.enter(|| self.uploads.hold_back(&self.stream, upload))
    }

    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()> {
        let (source, target) = self.buffers.for_copy(from, to, offset)?;
        let source = source.address() + from.bytes.start as u64;
        let target = target.address() + offset as u64;
        self.context.enter(|| self.stream.copy(source, target, from.bytes.len()))
    }

    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()> {
        let memory = self.buffers.for_read(from, out)?;
        self.context.enter(|| self.stream.read(memory.address() + from.bytes.start as u64, out))
    }

    fn start_read(&mut self, from: &Binding) -> Result<ReadId> {
        let bytes = from.bytes.len();
        let address =
            self.buffers.containing(from.buffer, from.bytes.start, bytes)?.address() + from.bytes.start as u64;
        self.context
            .enter(|| self.reads.start(bytes, Download::new, |download| download.start(&self.stream, address, bytes)))
    }

    fn finish_read(&mut self, read: ReadId, out: &mut [u8]) -> Result<()> {
        self.context.enter(|| self.reads.finish(read, out, Download::finish))
    }

    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>> {
        let context = &self.context;
        let compiler = &self.compiler;
        // Loading is parallel too, because that is where PTX is compiled.
        let load = |source: &Source| context.enter(|| Kernel::load(source, &compiler.image(source)?));
        let kernels = context.enter(|| compile_all(sources, progress, load))?;
        Ok(kernels.into_iter().map(|kernel| KernelId(self.kernels.insert(kernel))).collect())
    }

    fn record(&mut self, dispatches: Vec<Dispatch>, graph_rows: Option<[u32; 2]>) -> Result<RecordingId> {
        self.record_with_exchanges(dispatches, Vec::new(), graph_rows)
    }

    fn connect(&mut self, peers: &dyn Peers) -> Result<()> {
        self.communicator = Some(self.context.enter(|| Communicator::connect(peers, &mut self.stream))?);
        Ok(())
    }

    fn record_with_exchanges(
        &mut self,
        dispatches: Vec<Dispatch>,
        exchanges: Vec<Exchange>,
        graph_rows: Option<[u32; 2]>,
    ) -> Result<RecordingId> {
        let mut buffers = bound_buffers(&dispatches);
        buffers.extend(exchanges.iter().flat_map(|exchange| &exchange.copies).map(|copy| copy.rows.buffer));
        buffers.dedup();
        let graph_rows = graph_rows.filter(|_| exchanges.is_empty() || api::has_programmatic_edges());

        let mut stretches = Vec::new();
        let mut start = 0;
        for Exchange { after, copies } in
            exchanges.into_iter().chain([Exchange { after: usize::MAX, copies: Vec::new() }])
        {
            let launches = dispatches.iter().take(after).skip(start).map(|dispatch| self.prepare(dispatch));
            let copies = copies.iter().map(|copy| self.prepare_copy(copy));
            stretches
                .push(Stretch { launches: launches.collect::<Result<_>>()?, copies: copies.collect::<Result<_>>()? });
            start = after;
        }
        let build_graph = |rows| Graph::new(&stretches, rows, self.has_dependent_launch, self.queue());
        let graph = self.context.enter(|| graph_rows.map_or(Ok(None), build_graph))?;
        Ok(RecordingId(self.recordings.insert(Recording { stretches, graph, buffers })))
    }

    fn forget(&mut self, recording: RecordingId) {
        // CUDA keeps a graph that is running until it ends.
        _ = self.context.make_current();
        self.recordings.remove(recording.0);
    }

    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()> {
        let Recording { stretches, graph, buffers } = self.recordings.get(recording.0)?;
        self.buffers.check_live(buffers)?;
        self.context.enter(|| match graph {
            Some(graph) if graph.covers(rows) => graph.enqueue(&self.stream),
            _ => self.queue().enqueue(stretches, rows),
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.context.enter(|| self.uploads.finish().and_then(|()| self.stream.finish()))
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        self.wait_until_idle();
    }
}
