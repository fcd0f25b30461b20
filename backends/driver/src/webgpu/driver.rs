//! The [`Driver`] for wgpu. A recording is a list of bind groups, which each run encodes into compute passes.

use std::num::NonZero;

use wgpu::{BufferUsages, Features};

use super::faults::{Faults, catch_panic, scoped};
use super::pipelines::{Compiler, Kernel};
use super::queue::{Queue, Readback, create_buffer};
use super::submissions;
use crate::adapter::DeviceHandle;
use crate::compilation::compile_all;
use crate::resources::{Buffers, HandleTable, Reads, bound_buffers};
use crate::{
    Adapter, Binding, BufferId, Dispatch, Driver, Error, Grid, KernelId, ReadId, RecordingId, Result, RowWork, Source,
    Target,
};

impl DeviceHandle for wgpu::Adapter {
    fn compiler(&self) -> String {
        let info = self.get_info();
        info.driver + &info.driver_info
    }

    fn open(&self, adapter: &Adapter) -> Result<Box<dyn Driver>> {
        Ok(Box::new(WgpuDriver::open(adapter, self)?))
    }
}

/// An open wgpu device.
struct WgpuDriver {
    target: Target,
    faults: Faults,
    /// The queue, which is `None` only while the driver is being dropped.
    queue: Option<Queue>,
    buffers: Buffers<wgpu::Buffer>,
    reads: Reads<Readback>,
    kernels: HandleTable<Kernel>,
    recordings: HandleTable<Recording>,
    /// Whether freed buffers may still hold memory, which wgpu releases at the next wait.
    has_pending_frees: bool,
    /// The tokens of the longest sequence, from [`Driver::set_context`].
    context: usize,
}

/// A list of launches, with the buffers that must be live when it runs.
struct Recording {
    launches: Vec<Launch>,
    buffers: Vec<BufferId>,
}

struct Launch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    grid: Grid,
    work: RowWork,
}

impl WgpuDriver {
    fn open(adapter: &Adapter, raw: &wgpu::Adapter) -> Result<Self> {
        let mut wanted = Features::SUBGROUP | Features::PIPELINE_CACHE;
        wanted.set(Features::PASSTHROUGH_SHADERS, raw.get_info().backend == wgpu::Backend::Metal);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wanted & raw.features(),
            required_limits: raw.limits(),
            // Buffers are few and large, so big blocks would mostly be waste.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let request = || pollster::block_on(raw.request_device(&descriptor)).map_err(|cause| cause.to_string());
        let (device, queue) = catch_panic(request).flatten().map_err(|cause| {
            let remedy = "close other programs that use it, update its driver, or run with --device cpu";
            Error::Unavailable(format!("cannot open {}: {cause}; {remedy}", adapter.name))
        })?;
        let faults = Faults::watch(&device);
        Ok(Self {
            target: adapter.target,
            queue: Some(faults.guard(|| Queue::new(device, queue, faults.clone()))?),
            faults,
            buffers: Buffers::new(adapter.total_bytes),
            reads: Reads::new(),
            kernels: HandleTable::new("kernel"),
            recordings: HandleTable::new("recording"),
            has_pending_frees: false,
            context: 0,
        })
    }

    /// Makes the bind group of a dispatch.
    fn prepare(&self, device: &wgpu::Device, dispatch: &Dispatch) -> Result<Launch> {
        let kernel = self.kernels.get(dispatch.kernel.0)?;
        let entries: Vec<_> = (0..)
            .zip(self.buffers.bindings_of(dispatch, &kernel.name, kernel.buffers)?)
            .map(|(binding, (buffer, bytes))| {
                let offset = bytes.start as u64;
                let size = NonZero::new(bytes.len() as u64);
                let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
                wgpu::BindGroupEntry { binding, resource }
            })
            .collect();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &kernel.layout, entries: &entries };
        let bindings = scoped(device, || device.create_bind_group(&descriptor))
            .map_err(|cause| Error::Refused(format!("cannot bind the buffers of kernel {}: {cause}", kernel.name)))?;
        Ok(Launch { pipeline: kernel.pipeline.clone(), bindings, grid: dispatch.grid, work: dispatch.work })
    }
}

/// Calls wgpu with the queue, turning its panics and asynchronous failures into errors. Every call to wgpu goes through
/// here.
fn guarded<T>(faults: &Faults, queue: &mut Option<Queue>, call: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
    faults.guard(|| call(queue.as_mut().ok_or_else(|| Error::Lost("it was closed".into()))?))
}

impl Driver for WgpuDriver {
    fn target(&self) -> Target {
        self.target
    }

    fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<BufferId> {
        guarded(&self.faults, &mut self.queue, |queue| {
            if std::mem::take(&mut self.has_pending_frees) {
                queue.finish()?;
            }
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            self.buffers.add(bytes, purpose, |bytes| create_buffer(&queue.device, bytes, usage, purpose))
        })
    }

    fn free(&mut self, buffer: BufferId) {
        let Some(buffer) = self.buffers.remove(buffer) else { return };
        self.has_pending_frees = true;
        // A failure is kept for the next call that can report it.
        _ = guarded(&self.faults, &mut self.queue, |queue| {
            queue.flush();
            // Dropping it is not enough while a recording still binds it.
            buffer.destroy();
            Ok(())
        });
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        let buffer = self.buffers.containing(buffer, offset, bytes.len())?;
        guarded(&self.faults, &mut self.queue, |queue| queue.write(buffer, offset, bytes))
    }

    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()> {
        let (source, target) = self.buffers.for_copy(from, to, offset)?;
        guarded(&self.faults, &mut self.queue, |queue| {
            queue.copy(source, from.bytes.clone(), target, offset);
            Ok(())
        })
    }

    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()> {
        let buffer = self.buffers.for_read(from, out)?;
        guarded(&self.faults, &mut self.queue, |queue| queue.read(buffer, from.bytes.start, out))
    }

    fn start_read(&mut self, from: &Binding) -> Result<ReadId> {
        let bytes = from.bytes.len();
        let buffer = self.buffers.containing(from.buffer, from.bytes.start, bytes)?;
        guarded(&self.faults, &mut self.queue, |queue| {
            let start = |readback: &mut Readback| {
                readback.started = Some(queue.start_read(&readback.buffer, Some((buffer, from.bytes.start)), bytes));
                Ok(())
            };
            self.reads.start(bytes, |capacity| Readback::new(&queue.device, capacity), start)
        })
    }

    fn finish_read(&mut self, read: ReadId, out: &mut [u8]) -> Result<()> {
        guarded(&self.faults, &mut self.queue, |queue| {
            self.reads.finish(read, out, |readback, out| {
                queue.finish_read(&readback.buffer, readback.started.take().expect("the read was started"), out)
            })
        })
    }

    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>> {
        guarded(&self.faults, &mut self.queue, |queue| {
            let compiler = Compiler::new(&queue.device, sources);
            let kernels = compile_all(sources, progress, |source| compiler.compile(source))?;
            compiler.save();
            Ok(kernels.into_iter().map(|kernel| KernelId(self.kernels.insert(kernel))).collect())
        })
    }

    fn record(&mut self, dispatches: Vec<Dispatch>, _: Option<[u32; 2]>) -> Result<RecordingId> {
        let device = guarded(&self.faults, &mut self.queue, |queue| Ok(queue.device.clone()))?;
        let launches =
            self.faults.guard(|| dispatches.iter().map(|dispatch| self.prepare(&device, dispatch)).collect())?;
        Ok(RecordingId(self.recordings.insert(Recording { launches, buffers: bound_buffers(&dispatches) })))
    }

    fn forget(&mut self, recording: RecordingId) {
        self.recordings.remove(recording.0);
    }

    fn set_context(&mut self, tokens: usize) {
        self.context = tokens;
    }

    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()> {
        let recording = self.recordings.get(recording.0)?;
        self.buffers.check_live(&recording.buffers)?;
        let launches = recording.launches.iter().filter(|launch| rows[launch.grid.row_count_index] > 0);
        let macs = launches
            .clone()
            .map(|launch| launch.work.at(self.context).saturating_mul(rows[launch.grid.row_count_index].into()));
        guarded(&self.faults, &mut self.queue, |queue| {
            let mut launches = launches;
            for length in submissions::lengths(macs, rows[0].max(rows[1])) {
                queue.compute(|pass| {
                    for launch in launches.by_ref().take(length) {
                        let [x, y, z] = launch.grid.cubes(rows);
                        pass.set_pipeline(&launch.pipeline);
                        pass.set_bind_group(0, &launch.bindings, &[]);
                        pass.dispatch_workgroups(x, y, z);
                    }
                });
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> Result<()> {
        guarded(&self.faults, &mut self.queue, Queue::finish)
    }
}

impl Drop for WgpuDriver {
    /// wgpu panics when a queue is dropped with seconds of work left, or on a device that failed in an unusual way.
    fn drop(&mut self) {
        _ = self.finish();
        _ = catch_panic(|| self.queue = None);
    }
}

#[cfg(test)]
mod tests {
    use std::any::Any;

    use super::*;

    /// A driver on each of wgpu's adapters.
    fn drivers() -> Vec<WgpuDriver> {
        let open = |adapter: &Adapter| {
            let handle: &dyn Any = adapter.handle.as_deref().unwrap();
            WgpuDriver::open(adapter, handle.downcast_ref().unwrap()).unwrap()
        };
        crate::testing::adapters_with("wgpu", |adapter| adapter.api == crate::Api::Wgpu).iter().map(open).collect()
    }

    /// Breaks a driver on each adapter, and expects every later call to say so.
    fn assert_lost_after(sabotage: impl Fn(&mut Queue), cause: &str) {
        for mut driver in drivers() {
            let buffer = driver.allocate(16, "a test").unwrap();
            driver.write(buffer, 0, &[1; 16]).unwrap();
            sabotage(driver.queue.as_mut().unwrap());

            let read = driver.read(&Binding { buffer, bytes: 0..16 }, &mut [0; 16]).unwrap_err();
            for error in [read, driver.finish().unwrap_err(), driver.allocate(16, "a test").unwrap_err()] {
                let message = error.to_string();
                assert!(matches!(error, Error::Lost(_)), "{message}");
                assert!(message.contains(cause) && message.ends_with("--device cpu"), "{message}");
            }
        }
    }

    #[test]
    fn a_destroyed_device_is_lost() {
        assert_lost_after(|queue| queue.device.destroy(), "the GPU was lost");
    }

    #[test]
    fn work_that_is_dropped_in_silence_loses_the_device() {
        assert_lost_after(Queue::drop_a_pass, "it ran 0 of 1");
    }

    #[test]
    fn a_panic_in_wgpu_loses_the_device() {
        for mut driver in drivers() {
            let map_what_is_not_mapped = |queue: &mut Queue| {
                create_buffer(&queue.device, 16, BufferUsages::MAP_READ, "a test")?.get_mapped_range(..);
                Ok(())
            };
            let result = guarded(&driver.faults, &mut driver.queue, map_what_is_not_mapped);
            assert!(matches!(result, Err(Error::Lost(_))), "{result:?}");
            assert!(matches!(driver.finish(), Err(Error::Lost(_))));
        }
    }
}
