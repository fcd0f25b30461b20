//! Runs one stage of a step: its launches, and the transfers at its ends.

use std::time::Instant;

use tensorweld_codegen::{Result, TransferBuffer, Work};
use tensorweld_graph::Batch;

use super::Gpu;
use crate::failed;

impl Gpu {
    /// Replays the stage's recording. If values are watched, it goes step by step, since later ones reuse their memory.
    pub(super) fn launch(&mut self, stage: usize) -> tensorweld_driver::Result<()> {
        let (fused, (rung, rows)) = (&self.compiled.fused, self.last);
        let Some(mut watch) = self.watch.take_if(|watch| !watch.wanted.is_empty()) else {
            return self.driver.run(self.recordings[rung * fused.stages.len() + stage], rows);
        };
        let rung = &self.compiled.rungs[rung];
        for at in fused.stages[stage].clone() {
            let dispatches = self.dispatches(rung, at);
            let recording = self.driver.record(dispatches, None)?;
            let ran = self.driver.run(recording, rows).and_then(|()| self.driver.finish());
            self.driver.forget(recording);
            ran?;
            for &id in rung.launches.merges.fused.steps[at].writes.iter().filter(|id| watch.wanted.contains(id)) {
                let binding = self.filled(id);
                let mut values = vec![0.0; binding.bytes.len() / 4];
                if !values.is_empty() {
                    self.driver.read(&binding, bytemuck::cast_slice_mut(&mut values))?;
                }
                watch.values.insert(id, values);
            }
        }
        self.watch = Some(watch);
        Ok(())
    }

    /// Does the step of this index, if it is a transfer in the direction of `is_sending`.
    fn transfer(
        &mut self,
        at: usize,
        is_sending: bool,
        transfers: &mut TransferBuffer<'_>,
    ) -> tensorweld_driver::Result<()> {
        let step = &self.compiled.fused.steps[at];
        let values = match step.work {
            Work::Send if is_sending => &step.reads,
            Work::Receive if !is_sending => &step.writes,
            _ => return Ok(()),
        };
        if self.watch.is_some() {
            self.driver.finish()?;
        }
        let mut clock = Instant::now();
        for &id in values {
            match (self.filled(id), bytemuck::cast_slice_mut(transfers.rows(id))) {
                (_, []) => {}
                (binding, bytes) if is_sending => self.driver.read(&binding, bytes)?,
                (binding, bytes) => self.driver.write(binding.buffer, binding.bytes.start, bytes)?,
            }
        }
        self.watch.iter_mut().for_each(|watch| watch.lap(at, &mut clock));
        Ok(())
    }

    pub(super) fn run_with_transfers(
        &mut self,
        batch: &Batch,
        stage: usize,
        transfers: &mut TransferBuffer<'_>,
    ) -> Result<()> {
        if stage == 0 {
            self.begin(batch)?;
        }
        if self.compiled.fused.entry(stage) != batch.entry {
            return Ok(());
        }
        let steps = self.compiled.fused.stages[stage].clone();
        self.transfer(steps.start, false, transfers).map_err(failed)?;
        self.launch(stage).map_err(failed)?;
        self.transfer(steps.end - 1, true, transfers).map_err(failed)
    }
}
