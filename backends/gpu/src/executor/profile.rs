//! Times a forward pass kernel by kernel.

use std::collections::BTreeMap;

use tensorweld_codegen::Result;
use tensorweld_graph::{Batch, Rows};

use super::gpu::{Gpu, graph_rows};
use crate::timing::time;

/// The time of all the fused steps of a forward pass that launch the same kernels.
#[derive(Debug, Clone)]
pub(crate) struct Timing {
    /// The indices of the fused steps.
    pub steps: Vec<usize>,
    /// The time of all those steps together.
    pub seconds: f64,
}

impl Gpu {
    /// Measures the time of each kernel in a forward pass of `batch`. It leaves nonsense in the state of the batch's
    /// sequences.
    ///
    /// A kernel's launches run back to back, each on its own layer's weights and state, so caches help no more than in
    /// a real forward pass.
    pub(crate) fn profile(&mut self, batch: &Batch) -> Result<Vec<Timing>> {
        self.send_batch(batch)?;
        let bucket = &self.compiled.buckets[self.last_bucket];
        let rows = self.last_rows;
        let mut groups = BTreeMap::<Vec<usize>, Vec<usize>>::new();
        for (index, (launches, step)) in bucket.launches.steps.iter().zip(&self.compiled.fused.steps).enumerate() {
            let has_rows = step.rows != Rows::Outputs || rows[1] > 0;
            let runs = step.entry(&self.compiled.fused.graph) == batch.entry && has_rows;
            if runs && !launches.is_empty() {
                groups.entry(launches.iter().map(|launch| launch.kernel).collect()).or_default().push(index);
            }
        }
        let mut timings = Vec::new();
        for steps in groups.into_values() {
            let dispatches = steps.iter().flat_map(|&step| self.dispatches(bucket, step)).collect();
            let seconds = time(&mut *self.driver, dispatches, rows, graph_rows(bucket.plan.bucket))?;
            timings.push(Timing { steps, seconds });
        }
        Ok(timings)
    }
}
