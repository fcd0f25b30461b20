//! Times a plan kernel by kernel.

use std::collections::BTreeMap;

use tensorweld_codegen::Result;
use tensorweld_graph::{Batch, Rows};

use super::{Gpu, replay};
use crate::timing::time;

/// One kernel's launches in a step.
#[derive(Debug, Clone)]
pub struct Timing {
    /// Their entry points. A few steps need more than one.
    pub kernels: Vec<String>,
    /// The fused steps that run them.
    pub steps: Vec<usize>,
    /// For all of those steps.
    pub seconds: f64,
}

impl Gpu {
    /// The seconds that each kernel takes in a step of `batch`. It leaves nonsense in the state of its sequences.
    ///
    /// A kernel's launches run back to back, each on its own layer's weights and state, so caches help no more than in a
    /// real step.
    pub fn profile(&mut self, batch: &Batch) -> Result<Vec<Timing>> {
        self.begin(batch)?;
        let (rung, rows) = (&self.compiled.rungs[self.last.0], self.last.1);
        let mut groups = BTreeMap::<Vec<usize>, Vec<usize>>::new();
        for (index, (launches, step)) in rung.launches.steps.iter().zip(&self.compiled.fused.steps).enumerate() {
            let runs =
                step.entry(&self.compiled.fused.graph) == batch.entry && (step.rows != Rows::Outputs || rows[1] > 0);
            if runs && !launches.is_empty() {
                groups.entry(launches.iter().map(|launch| launch.kernel).collect()).or_default().push(index);
            }
        }
        let mut timings = Vec::new();
        for (kernels, steps) in groups {
            let dispatches = steps.iter().flat_map(|&step| self.dispatches(rung, step)).collect();
            let seconds = time(&mut *self.driver, dispatches, rows, replay(rung.plan.bucket))?;
            let kernels = kernels.into_iter().map(|kernel| self.compiled.catalogue.name(kernel)).collect();
            timings.push(Timing { kernels, steps, seconds });
        }
        Ok(timings)
    }
}
