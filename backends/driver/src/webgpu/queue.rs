//! Submits work, waits for it, and checks that all of it ran.
//!
//! wgpu does not notice when Metal drops a command buffer, as it does on a timeout or when memory is short. So every
//! compute pass ends by incrementing a counter on the device, and every read brings that counter back with it.

use std::sync::mpsc;
use std::time::Duration;

use wgpu::{BufferUsages, SubmissionIndex};

use super::faults::{Faults, scoped};
use super::pipelines::Compiler;
use crate::{Access, Error, Language, Result, Source};

/// The most that one copy moves to or from the host.
const MAX_COPY_BYTES: usize = 8 << 20;
/// The staged writes that are submitted at once. At most twice this much staging memory is alive.
const STAGING_BYTES: usize = 64 << 20;
/// Roughly the staging memory that wgpu spends on the smallest write.
const MIN_STAGED_BYTES: usize = 16 << 10;
/// The bytes of the pass counter, which comes first in the readback buffer.
const COUNTER_BYTES: usize = 16;

/// The kernel that increments the pass counter.
const COUNT_PASS: &str = "
@group(0) @binding(0) var<storage, read_write> counter: array<u32>;
@compute @workgroup_size(1) fn count_pass() { counter[0] += 1u; }";

/// A buffer that the host can map, with the copy into it that is under way, if one is.
pub(super) struct Readback {
    pub buffer: wgpu::Buffer,
    pub started: Option<StartedRead>,
}

impl Readback {
    pub fn new(device: &wgpu::Device, capacity: usize) -> Result<Self> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        Ok(Self { buffer: create_buffer(device, COUNTER_BYTES + capacity, usage, "staging")?, started: None })
    }
}

/// A copy to the host that has been submitted.
pub(super) struct StartedRead {
    submission: SubmissionIndex,
    mapped: mpsc::Receiver<std::result::Result<(), wgpu::BufferAsyncError>>,
    /// The bytes that are being mapped, the counter's included.
    bytes: u64,
    /// The compute passes before it.
    passes: u32,
}

/// A wgpu queue that notices dropped work.
pub(super) struct Queue {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    faults: Faults,
    readback: wgpu::Buffer,
    pass_counter: wgpu::Buffer,
    /// The kernel that increments `pass_counter`.
    count_pipeline: wgpu::ComputePipeline,
    count_bindings: wgpu::BindGroup,
    /// The compute passes submitted so far, which `pass_counter` must equal after a wait.
    passes: u32,
    /// The staging memory of the writes that have not been submitted.
    staged_bytes: usize,
    last_upload: Option<SubmissionIndex>,
}

impl Queue {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, faults: Faults) -> Result<Self> {
        let readback = Readback::new(&device, MAX_COPY_BYTES)?.buffer;
        let pass_counter =
            create_buffer(&device, COUNTER_BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC, "staging")?;
        let kernel = Compiler::new(&device, &[]).compile(&Source {
            name: "count_pass".into(),
            language: Language::Wgsl,
            text: COUNT_PASS.into(),
            buffers: vec![Access::Write],
            units: 1,
            shared_bytes: 0,
            starts_early: false,
        })?;
        let count_bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &kernel.layout,
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: pass_counter.as_entire_binding() }],
        });
        let count_pipeline = kernel.pipeline;
        Ok(Self {
            device,
            queue,
            faults,
            readback,
            pass_counter,
            count_pipeline,
            count_bindings,
            passes: 0,
            staged_bytes: 0,
            last_upload: None,
        })
    }

    /// Submits one compute pass.
    pub fn compute(&mut self, encode: impl FnOnce(&mut wgpu::ComputePass)) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        encode(&mut pass);
        pass.set_pipeline(&self.count_pipeline);
        pass.set_bind_group(0, &self.count_bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        self.passes = self.passes.wrapping_add(1);
        self.queue.submit([encoder.finish()]);
    }

    pub fn copy(&mut self, from: &wgpu::Buffer, bytes: std::ops::Range<usize>, to: &wgpu::Buffer, offset: usize) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(from, bytes.start as u64, to, offset as u64, bytes.len() as u64);
        self.queue.submit([encoder.finish()]);
    }

    /// Submits the writes that are staged so far.
    pub fn flush(&mut self) -> SubmissionIndex {
        self.queue.submit([])
    }

    /// Stages a write, and waits for earlier ones if staging memory is short.
    pub fn write(&mut self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (position, chunk) in (offset..).step_by(MAX_COPY_BYTES).zip(bytes.chunks(MAX_COPY_BYTES)) {
            self.queue.write_buffer(to, position as u64, chunk);
            self.staged_bytes += chunk.len().max(MIN_STAGED_BYTES);
            if self.staged_bytes >= STAGING_BYTES {
                let upload = self.flush();
                self.staged_bytes = 0;
                if let Some(earlier) = self.last_upload.replace(upload) {
                    self.wait(earlier)?;
                }
            }
        }
        Ok(())
    }

    /// Waits for all work, and fills `out` from an offset in a buffer.
    pub fn read(&mut self, from: &wgpu::Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return self.finish();
        }
        for (position, chunk) in (offset..).step_by(MAX_COPY_BYTES).zip(out.chunks_mut(MAX_COPY_BYTES)) {
            self.read_back(Some((from, position)), chunk)?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.read_back(None, &mut [])
    }

    /// Waits for all work, and fills `out` from the buffer and offset in `from`.
    fn read_back(&mut self, from: Option<(&wgpu::Buffer, usize)>, out: &mut [u8]) -> Result<()> {
        self.finish_read(&self.readback, self.start_read(&self.readback, from, out.len()), out)?;
        self.staged_bytes = 0;
        self.last_upload = None;
        Ok(())
    }

    /// Submits a copy into `readback` of the pass counter, and of `bytes` from the buffer and offset in `from`.
    pub fn start_read(
        &self,
        readback: &wgpu::Buffer,
        from: Option<(&wgpu::Buffer, usize)>,
        bytes: usize,
    ) -> StartedRead {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        if let Some((buffer, offset)) = from {
            encoder.copy_buffer_to_buffer(buffer, offset as u64, readback, COUNTER_BYTES as u64, bytes as u64);
        }
        encoder.copy_buffer_to_buffer(&self.pass_counter, 0, readback, 0, COUNTER_BYTES as u64);
        let submission = self.queue.submit([encoder.finish()]);

        let bytes = (COUNTER_BYTES + bytes) as u64;
        let (sender, mapped) = mpsc::channel();
        readback.map_async(wgpu::MapMode::Read, 0..bytes, move |result| _ = sender.send(result));
        StartedRead { submission, mapped, bytes, passes: self.passes }
    }

    /// Waits for a copy, checks the pass counter that came with it, and fills `out` from the front of its bytes.
    pub fn finish_read(&self, readback: &wgpu::Buffer, started: StartedRead, out: &mut [u8]) -> Result<()> {
        let StartedRead { submission, mapped, bytes, passes } = started;
        self.wait(submission)?;
        if mapped.try_recv() != Ok(Ok(())) {
            return Err(self.mark_lost("its results cannot be read".into()));
        }
        let view = readback.get_mapped_range(0..bytes);
        let counted: u32 = bytemuck::pod_read_unaligned(&view[..4]);
        out.copy_from_slice(&view[COUNTER_BYTES..][..out.len()]);
        drop(view);
        readback.unmap();

        if counted != passes {
            let why = "as it does when work takes too long or memory is short";
            return Err(self.mark_lost(format!("it ran {counted} of {passes} batches of kernels, {why}")));
        }
        Ok(())
    }

    /// Waits for a submission, or for the device to fail.
    fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        loop {
            self.faults.check()?;
            // wgpu's own wait on Metal sleeps a millisecond at a time, and never returns if the work failed.
            let timeout = cfg!(target_vendor = "apple").then_some(Duration::ZERO);
            match self.device.poll(wgpu::PollType::Wait { submission_index: Some(submission.clone()), timeout }) {
                Ok(_) => return self.faults.check(),
                Err(wgpu::PollError::Timeout) => std::thread::sleep(Duration::from_micros(50)),
                Err(cause) => return Err(self.mark_lost(cause.to_string())),
            }
        }
    }

    fn mark_lost(&self, cause: String) -> Error {
        self.faults.record(Error::Lost(cause))
    }

    /// Counts a pass that the device never sees.
    #[cfg(test)]
    pub fn drop_a_pass(&mut self) {
        self.passes += 1;
    }
}

/// Creates a buffer of zeros. `purpose` names it in the error when memory runs out.
pub(super) fn create_buffer(
    device: &wgpu::Device,
    bytes: usize,
    usage: BufferUsages,
    purpose: &str,
) -> Result<wgpu::Buffer> {
    let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
    scoped(device, || device.create_buffer(&descriptor)).map_err(|error| match error {
        wgpu::Error::Validation { description, .. } if descriptor.size <= device.limits().max_buffer_size => {
            Error::Refused(description)
        }
        _ => Error::out_of_memory(purpose, bytes),
    })
}
