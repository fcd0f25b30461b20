//! Sampling from the last forward pass's logits, which the host may leave queued while it submits the next pass.

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Result, RunAhead};
use tensorweld_driver::Driver;

use super::Gpu;
use crate::device_error;
use crate::kernels::sample::Sampler;

impl Gpu {
    fn with_sampler(
        &mut self,
        call: impl FnOnce(&mut Sampler, &mut dyn Driver) -> tensorweld_driver::Result<()>,
    ) -> Result<()> {
        let sampler = self.sampler.as_mut().ok_or_else(|| tensorweld_graph::Error("the model has no logits".into()))?;
        call(sampler, &mut *self.driver).map_err(device_error)
    }
}

impl RunAhead for Gpu {
    fn queue_sampling(&mut self, output: &str, params: &[SamplingParams], kept_rows: usize) -> Result<()> {
        let id = self.compiled.fused.graph.output(output)?;
        let logits = self.compiled.sampling.as_ref().map_or(&[][..], |sampling| &sampling.logits);
        let [_, outputs] = self.last_rows;
        let entry = logits.iter().position(|&logits| logits == id).filter(|_| params.len() == outputs as usize);
        let Some((sampler, entry)) = self.sampler.as_mut().zip(entry) else {
            return Err(tensorweld_graph::Error(format!("the batch has no logits for {} samples", params.len())).into());
        };
        let recordings = &self.sampler_recordings[entry * self.compiled.buckets.len() + self.last_bucket];
        sampler.queue(&mut *self.driver, recordings, params, kept_rows).map_err(device_error)
    }

    fn take_samples(&mut self, samples: &mut [Sample]) -> Result<()> {
        self.with_sampler(|sampler, driver| sampler.take(driver, samples))
    }

    fn queue_kept_row(&mut self, row: usize) -> Result<()> {
        self.with_sampler(|sampler, driver| sampler.queue_kept_row(driver, row))
    }

    fn take_kept_row(&mut self, logits: &mut [f32]) -> Result<()> {
        self.with_sampler(|sampler, driver| sampler.take_kept_row(driver, logits))
    }

    fn abandon(&mut self) {
        if let Some(sampler) = &mut self.sampler {
            sampler.abandon(&mut *self.driver);
        }
    }
}
