//! Runs one leg of a step: its launches, and the transfers at its ends.

use std::time::Instant;

use tensorweld_codegen::{Member, Parcels, Result, Work};
use tensorweld_graph::Batch;

use super::Gpu;
use crate::failed;

impl Gpu {
    /// Replays the leg's recording. If values are watched, it goes step by step, since later ones reuse their memory.
    pub(super) fn launch(&mut self, leg: usize) -> tensorweld_devices::Result<()> {
        let (fused, (rung, rows)) = (&self.compiled.fused, self.last);
        let Some(mut watch) = self.watch.take_if(|watch| !watch.wanted.is_empty()) else {
            return self.driver.run(self.recordings[rung * fused.legs.len() + leg], rows);
        };
        let rung = &self.compiled.rungs[rung];
        for at in fused.legs[leg].clone() {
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
    fn transfer(&mut self, at: usize, is_sending: bool, parcels: &mut Parcels<'_>) -> tensorweld_devices::Result<()> {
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
            match (self.filled(id), bytemuck::cast_slice_mut(parcels.rows(id))) {
                (_, []) => {}
                (binding, bytes) if is_sending => self.driver.read(&binding, bytes)?,
                (binding, bytes) => self.driver.write(binding.buffer, binding.bytes.start, bytes)?,
            }
        }
        self.watch.iter_mut().for_each(|watch| watch.lap(at, &mut clock));
        Ok(())
    }
}

impl Member for Gpu {
    fn run_leg(&mut self, batch: &Batch, leg: usize, parcels: &mut Parcels<'_>) -> Result<()> {
        if leg == 0 {
            self.begin(batch)?;
        }
        if self.compiled.fused.phase(leg) != batch.phase {
            return Ok(());
        }
        let steps = self.compiled.fused.legs[leg].clone();
        self.transfer(steps.start, false, parcels).map_err(failed)?;
        self.launch(leg).map_err(failed)?;
        self.transfer(steps.end - 1, true, parcels).map_err(failed)
    }
}
