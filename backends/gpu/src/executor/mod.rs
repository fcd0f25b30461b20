//! Loads a compiled model onto a device, and runs forward passes on it as an [`Executor`].

mod buffers;
mod gpu;
mod growable;
mod growth;
mod messages;
mod offload;
mod profile;
mod ranks;
mod recording;
mod sampling;
mod stages;

use std::ops::Range;

pub use gpu::Gpu;
use profile::Timing;
use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{
    Bucket, Ceilings, Executor, Observation, Result, RunAhead, StateItem, TransferBuffer, take_state,
};
use tensorweld_graph::Batch;

use crate::device_error;
use crate::lowering::state::Capacity;

impl Executor for Gpu {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        self.reserve_state(Capacity { slots, pages })
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.begin_batch(batch)?;
        for stage in 0..self.compiled.fused.stages.len() {
            if self.compiled.fused.entry(stage) == batch.entry {
                self.launch_stage(stage)?;
            }
        }
        Ok(())
    }

    fn run_chunk(&mut self, batch: &Batch, steps: Range<usize>) -> Result<()> {
        if steps.start == 0 {
            self.begin_batch(batch)?;
        }
        self.run_steps(steps)
    }

    fn run_stage(&mut self, batch: &Batch, stage: usize, transfers: &mut TransferBuffer<'_>) -> Result<()> {
        self.run_with_transfers(batch, stage, transfers)
    }

    fn finish(&mut self) -> Result<()> {
        self.driver.finish().map_err(device_error)
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        let binding = self.filled_binding(self.compiled.fused.graph.output(name)?);
        let floats = binding.bytes.len() / 4;
        self.output.resize(floats, 0.0);
        match floats {
            0 => self.driver.finish(),
            _ => self.driver.read(&binding, bytemuck::cast_slice_mut(&mut self.output)),
        }
        .map_err(device_error)?;
        Ok(&self.output)
    }

    fn output_row(&mut self, name: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let mut binding = self.filled_binding(self.compiled.fused.graph.output(name)?);
        binding.bytes.start += row * size_of_val(out);
        binding.bytes.end = binding.bytes.end.min(binding.bytes.start + size_of_val(out));
        self.driver.read(&binding, bytemuck::cast_slice_mut(out)).map_err(device_error)
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        self.queue_sampling(output, params, 0)?;
        self.take_samples(samples)
    }

    fn run_ahead(&mut self) -> Option<&mut dyn RunAhead> {
        // With offloaded experts the host takes part in a forward pass, and so cannot be ahead of it.
        if self.sampler.is_some() && self.compiled.offload.is_none() { Some(self) } else { None }
    }

    fn observe(&mut self, observation: &Observation) -> Result<()> {
        self.observation = Some(observation.clone());
        Ok(())
    }

    fn take_observations(&mut self, batch: &Batch) -> Result<Vec<Observation>> {
        let mut observation = self.observation.take().unwrap_or_default();
        if observation.is_timed {
            for Timing { steps, seconds } in self.profile(batch)? {
                for &step in &steps {
                    *observation.seconds.entry(step).or_default() += seconds / steps.len() as f64;
                }
            }
        }
        observation.compute_types.extend(self.compiled.compute_types());
        Ok(vec![observation])
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        Ok(vec![crate::timing::ceilings(&mut *self.driver)?])
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.buffers.copy(&mut *self.driver, &self.compiled, from, to).map_err(device_error)
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        for part in self.buffers.state_bindings(&self.compiled, item) {
            let start = out.len();
            out.resize(start + part.bytes.len(), 0);
            self.driver.read(&part, &mut out[start..]).map_err(device_error)?;
        }
        Ok(())
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        for part in self.buffers.state_bindings(&self.compiled, item) {
            self.driver
                .write(part.buffer, part.bytes.start, take_state(bytes, part.bytes.len())?)
                .map_err(device_error)?;
        }
        Ok(())
    }

    fn max_pages(&self) -> usize {
        self.compiled.max_capacity().pages
    }

    fn limit(&self) -> Option<Bucket> {
        Some(self.compiled.max_bucket())
    }
}
