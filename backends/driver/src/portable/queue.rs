//! Submits work, waits for it, and checks that all of it ran.
//!
//! wgpu does not notice when Metal drops a command buffer, as it does on a timeout or when memory is short. So every
//! pass ends by adding one to a tally on the device, and every read brings the tally back with it.

use std::sync::mpsc;
use std::time::Duration;

use wgpu::{BufferUsages, SubmissionIndex};

use super::faults::{Faults, scoped};
use super::pipelines::Compiler;
use crate::{Access, Error, Language, Result, Source};

/// The most that one copy moves to or from the host.
const PIECE_BYTES: usize = 8 << 20;
/// How much staging memory is submitted at once. Twice this is alive at most.
const STAGING_BYTES: usize = 64 << 20;
/// What wgpu spends on the smallest write, roughly.
const MIN_STAGED_BYTES: usize = 16 << 10;
/// The tally's place at the start of the readback buffer.
const TALLY_BYTES: usize = 16;

const COUNT_PASS: &str = "
@group(0) @binding(0) var<storage, read_write> tally: array<u32>;
@compute @workgroup_size(1) fn count_pass() { tally[0] += 1u; }";

pub(super) struct Queue {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    faults: Faults,
    readback: wgpu::Buffer,
    tally: wgpu::Buffer,
    count_pass: (wgpu::ComputePipeline, wgpu::BindGroup),
    passes: u32,
    staged_bytes: usize,
    last_upload: Option<SubmissionIndex>,
}

impl Queue {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, faults: Faults) -> Result<Self> {
        let readable = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let readback = create_buffer(&device, TALLY_BYTES + PIECE_BYTES, readable, "staging")?;
        let tally = create_buffer(&device, TALLY_BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC, "staging")?;
        let kernel = Compiler::new(&device, &[]).compile(&Source {
            name: "count_pass".into(),
            language: Language::Wgsl,
            text: COUNT_PASS.into(),
            buffers: vec![Access::Write],
            units: 1,
            shared_bytes: 0,
            starts_early: false,
        })?;
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &kernel.layout,
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: tally.as_entire_binding() }],
        });
        let count_pass = (kernel.pipeline, bindings);
        Ok(Self { device, queue, faults, readback, tally, count_pass, passes: 0, staged_bytes: 0, last_upload: None })
    }

    /// Submits one compute pass.
    pub fn compute(&mut self, encode: impl FnOnce(&mut wgpu::ComputePass)) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        encode(&mut pass);
        pass.set_pipeline(&self.count_pass.0);
        pass.set_bind_group(0, &self.count_pass.1, &[]);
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

    /// Submits the writes so far.
    pub fn flush(&mut self) -> SubmissionIndex {
        self.queue.submit([])
    }

    pub fn write(&mut self, to: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (at, piece) in (offset..).step_by(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES)) {
            self.queue.write_buffer(to, at as u64, piece);
            self.staged_bytes += piece.len().max(MIN_STAGED_BYTES);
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

    pub fn read(&mut self, from: &wgpu::Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return self.finish();
        }
        let mut pieces = (offset..).step_by(PIECE_BYTES).zip(out.chunks_mut(PIECE_BYTES));
        pieces.try_for_each(|(at, piece)| self.fetch(Some((from, at)), piece))
    }

    pub fn finish(&mut self) -> Result<()> {
        self.fetch(None, &mut [])
    }

    /// Waits for everything, then checks the tally and fills `out` from a buffer and an offset in it.
    fn fetch(&mut self, from: Option<(&wgpu::Buffer, usize)>, out: &mut [u8]) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        if let Some((buffer, offset)) = from {
            encoder.copy_buffer_to_buffer(buffer, offset as u64, &self.readback, TALLY_BYTES as u64, out.len() as u64);
        }
        encoder.copy_buffer_to_buffer(&self.tally, 0, &self.readback, 0, TALLY_BYTES as u64);
        let submission = self.queue.submit([encoder.finish()]);

        let range = 0..(TALLY_BYTES + out.len()) as u64;
        let (sender, mapped) = mpsc::channel();
        self.readback.map_async(wgpu::MapMode::Read, range.clone(), move |result| _ = sender.send(result));
        self.wait(submission)?;
        if mapped.try_recv() != Ok(Ok(())) {
            return Err(self.lose("its results cannot be read".into()));
        }
        let view = self.readback.get_mapped_range(range);
        let counted: u32 = bytemuck::pod_read_unaligned(&view[..4]);
        out.copy_from_slice(&view[TALLY_BYTES..]);
        drop(view);
        self.readback.unmap();
        (self.staged_bytes, self.last_upload) = (0, None);

        if counted != self.passes {
            let why = "as it does when work takes too long or memory is short";
            return Err(self.lose(format!("it ran {counted} of {} batches of kernels, {why}", self.passes)));
        }
        Ok(())
    }

    fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        loop {
            self.faults.check()?;
            // wgpu's own wait on Metal sleeps a millisecond at a time, and never returns if the work failed.
            let timeout = cfg!(target_vendor = "apple").then_some(Duration::ZERO);
            match self.device.poll(wgpu::PollType::Wait { submission_index: Some(submission.clone()), timeout }) {
                Ok(_) => return self.faults.check(),
                Err(wgpu::PollError::Timeout) => std::thread::sleep(Duration::from_micros(50)),
                Err(cause) => return Err(self.lose(cause.to_string())),
            }
        }
    }

    fn lose(&self, cause: String) -> Error {
        self.faults.record(Error::Lost(cause))
    }

    /// Counts a pass that the device never sees.
    #[cfg(test)]
    pub fn drop_a_pass(&mut self) {
        self.passes += 1;
    }
}

/// A buffer of zeros.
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
