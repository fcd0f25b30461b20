//! The self-check at load, which tests a model's tensor-core kernels on the device that is about to run them.
//!
//! Those kernels rest on details of the hardware and of NVIDIA's compiler, and only some cards have ever run them. So
//! each is compared with the portable kernel on small random operands, and with itself at one row and at many. One that
//! fails is dropped at every batch size, which keeps results batch-invariant. Outcomes are cached with the compiled
//! kernels.

mod attention;
mod matmuls;
mod probe;

use probe::Probe;
use rayon::prelude::*;
use tensorweld_codegen::Result;
use tensorweld_driver::{Adapter, Pipeline, Target};
use tensorweld_formats::Checkpoint;

use crate::{Compiled, Settings};

/// Kernels that use one of the target's pipelines, and so pass or fail together.
struct KernelFamily {
    name: &'static str,
    pipeline: fn(&mut Target) -> &mut Option<Pipeline>,
    /// Makes a probe for each variant of the kernels that a model has with these settings.
    probes: fn(&Compiled, Settings) -> Result<Vec<Probe>>,
}

const FAMILIES: [KernelFamily; 2] = [
    KernelFamily { name: "matmuls", pipeline: |target| &mut target.gemm, probes: matmuls::probes },
    KernelFamily { name: "attention", pipeline: |target| &mut target.attention, probes: attention::probes },
];

impl Compiled {
    /// The model's target, less the pipelines that give wrong results on `adapter`. If that differs from
    /// [`target`](Self::target), the model must be compiled again for it. `wgmma` gives way to `mma.sync`, and that to
    /// the portable kernels, each with a warning.
    pub(crate) fn checked_target(&self, adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Target> {
        let mut settings = self.settings;
        for family in FAMILIES {
            while let Some(pipeline) = *(family.pipeline)(&mut settings.target) {
                let probes = (family.probes)(self, settings)?;
                let faults = probes.par_iter().map(|probe| probe.fault(adapter, checkpoint));
                let Some(fault) = faults.collect::<Result<Vec<_>>>()?.into_iter().flatten().next() else { break };
                let name = family.name;
                tracing::warn!(
                    "{name} will be slower, as the kernels with {pipeline} fail on {}: {fault}",
                    adapter.name
                );
                *(family.pipeline)(&mut settings.target) = (pipeline == Pipeline::Warpgroup).then_some(Pipeline::Warp);
            }
        }
        Ok(settings.target)
    }
}
