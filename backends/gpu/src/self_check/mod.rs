//! Checks a model's tuned pipelines on the device that is about to run them.
//!
//! They rest on details of the hardware and of NVIDIA's compiler, and only some cards have ever run them. So each is
//! compared with the portable kernel on small random operands, and with itself at one row and at many. One that fails is
//! dropped at every row count, which keeps results exact. Verdicts are cached with the compiled kernels.

mod attention;
mod matmuls;
mod probe;

use probe::Probe;
use rayon::prelude::*;
use tensorweld_codegen::Result;
use tensorweld_driver::{Adapter, Pipeline, Target};
use tensorweld_formats::Checkpoint;

use crate::{Compiled, Settings};

/// A kind of kernel that has a pipeline.
struct Kind {
    name: &'static str,
    pipeline: fn(&mut Target) -> &mut Option<Pipeline>,
    /// One for each form of it that a model has with these settings.
    probes: fn(&Compiled, Settings) -> Result<Vec<Probe>>,
}

const KINDS: [Kind; 2] = [
    Kind { name: "matrix products", pipeline: |target| &mut target.gemm, probes: matmuls::probes },
    Kind { name: "attention", pipeline: |target| &mut target.attention, probes: attention::probes },
];

impl Compiled {
    /// Its target, less the pipelines that give wrong results on `adapter`. If that is not the same, the model must be
    /// compiled again for it. `wgmma` gives way to `mma.sync`, and that to the portable kernels, each with a warning.
    pub fn checked_target(&self, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Target> {
        let mut settings = self.settings;
        for kind in KINDS {
            while let Some(pipeline) = *(kind.pipeline)(&mut settings.target) {
                let probes = (kind.probes)(self, settings)?;
                let faults = probes.par_iter().map(|probe| probe.fault(adapter, checkpoint));
                let Some(fault) = faults.collect::<Result<Vec<_>>>()?.into_iter().flatten().next() else { break };
                let name = kind.name;
                tracing::warn!(
                    "{name} will be slower, as the kernels with {pipeline} fail on {}: {fault}",
                    adapter.name
                );
                *(kind.pipeline)(&mut settings.target) = (pipeline == Pipeline::Warpgroup).then_some(Pipeline::Warp);
            }
        }
        Ok(settings.target)
    }
}
