//! Runs one pipeline stage of a forward pass: its launches, and the transfers at its two ends.

use std::ops::Range;
use std::time::Instant;

use tensorweld_codegen::{Result, TransferBuffer, Work};
use tensorweld_graph::Batch;

use super::gpu::Gpu;
use super::offload::launch_once;
use crate::device_error;

impl Gpu {
    /// Runs the stage's recording. If values are being captured, it runs one fused step at a time, since later steps
    /// reuse their memory.
    pub(super) fn launch_stage(&mut self, stage: usize) -> Result<()> {
        let fused = &self.compiled.fused;
        let bucket = self.last_bucket;
        let Some(mut observation) = self.observation.take_if(|observation| !observation.wanted.is_empty()) else {
            return self.run_spans(bucket * fused.stages.len() + stage);
        };
        for step_index in fused.stages[stage].clone() {
            self.run_steps(step_index..step_index + 1)?;
            let writes = &self.compiled.buckets[bucket].launches.merges.fused.steps[step_index].writes;
            for &id in writes.iter().filter(|id| observation.wanted.contains(id)) {
                let binding = self.filled_binding(id);
                let mut values = vec![0.0; binding.bytes.len() / 4];
                if !values.is_empty() {
                    self.driver.read(&binding, bytemuck::cast_slice_mut(&mut values)).map_err(device_error)?;
                }
                observation.values.insert(id, values);
            }
        }
        self.observation = Some(observation);
        Ok(())
    }

    /// Runs some fused steps of the forward pass that has begun, and waits for them.
    pub(super) fn run_steps(&mut self, steps: Range<usize>) -> Result<()> {
        let mut start = steps.start;
        while start < steps.end {
            let offloaded = (start..steps.end).find(|&step| self.compiled.fused.steps[step].is_offloaded());
            let end = offloaded.map_or(steps.end, |step| step + 1);
            let bucket = &self.compiled.buckets[self.last_bucket];
            let dispatches = (start..end).flat_map(|step| self.dispatches(bucket, step)).collect();
            launch_once(&mut *self.driver, dispatches, self.last_rows).map_err(device_error)?;
            offloaded.map_or(Ok(()), |step| self.finish_offloaded(step))?;
            start = end;
        }
        self.driver.finish().map_err(device_error)
    }

    /// Runs the fused step at `step_index` if it is a transfer: a send if `is_sending`, and otherwise a receive.
    fn transfer(
        &mut self,
        step_index: usize,
        is_sending: bool,
        transfers: &mut TransferBuffer<'_>,
    ) -> tensorweld_driver::Result<()> {
        let step = &self.compiled.fused.steps[step_index];
        let values = match step.work {
            Work::Send if is_sending => &step.reads,
            Work::Receive if !is_sending => &step.writes,
            _ => return Ok(()),
        };
        if self.observation.is_some() {
            self.driver.finish()?;
        }
        let mut clock = Instant::now();
        for &id in values {
            match (self.filled_binding(id), bytemuck::cast_slice_mut(transfers.rows(id))) {
                (_, []) => {}
                (binding, bytes) if is_sending => self.driver.read(&binding, bytes)?,
                (binding, bytes) => self.driver.write(binding.buffer, binding.bytes.start, bytes)?,
            }
        }
        if let Some(observation) = &mut self.observation {
            observation.lap(step_index, &mut clock);
        }
        Ok(())
    }

    /// Receives the stage's inputs from `transfers`, launches its kernels, and sends its results on.
    pub(super) fn run_with_transfers(
        &mut self,
        batch: &Batch,
        stage: usize,
        transfers: &mut TransferBuffer<'_>,
    ) -> Result<()> {
        if stage == 0 {
            self.begin_batch(batch)?;
        }
        if self.compiled.fused.entry(stage) != batch.entry {
            return Ok(());
        }
        let steps = self.compiled.fused.stages[stage].clone();
        self.transfer(steps.start, false, transfers).map_err(device_error)?;
        self.launch_stage(stage)?;
        self.transfer(steps.end - 1, true, transfers).map_err(device_error)
    }
}
