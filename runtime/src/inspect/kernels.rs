//! The source of a model's GPU kernels, made with no GPU.

use tensorweld_codegen::place;
use tensorweld_driver::{Card, Language, Source, Target};
use tensorweld_formats::Checkpoint;

use crate::engine::{Blueprint, GPU_BATCH};
use crate::options::choices;
use crate::{Device, Error, LoadOptions, Result};

choices! {
    /// A language of GPU kernels.
    KernelLanguage, "kernel language" {
        /// CUDA C++, which NVRTC compiles with no header.
        Cuda = "cuda",
        /// The Metal Shading Language.
        Msl = "msl",
        /// The WebGPU Shading Language.
        Wgsl = "wgsl",
    }
}

/// One kernel.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KernelSource {
    /// Its entry point, which no other kernel of the model has, and its language's extension.
    pub file_name: String,
    /// A whole translation unit. Its last line is a comment that says how it is launched.
    pub text: String,
}

impl KernelLanguage {
    /// A current GPU that takes this language.
    pub(crate) fn typical_target(self) -> Target {
        Target::typical(match self {
            Self::Cuda => Language::Cuda,
            Self::Msl => Language::Msl,
            Self::Wgsl => Language::Wgsl,
        })
    }
}

/// The best-known card of an architecture such as `sm_89`.
pub(crate) fn cuda_target(architecture: &str) -> Result<Target> {
    let digits = architecture.strip_prefix("sm_").map(|rest| rest.strip_suffix('a').unwrap_or(rest));
    let card = digits.and_then(|digits| Card::typical(digits.parse().ok()?));
    card.map(|card| Target::cuda(Some(card))).ok_or_else(|| {
        let known = Vec::from_iter((0..1000).filter_map(Card::typical).map(|card| format!("sm_{}", card.capability)));
        Error::InvalidOption(format!(
            "architecture {architecture:?} is not supported; choose from {}",
            known.join(", ")
        ))
    })
}

pub(crate) fn kernels(checkpoint: &Checkpoint, options: &LoadOptions, target: Target) -> Result<Vec<KernelSource>> {
    if options.devices.contains(&Device::Reference) {
        return Err(Error::InvalidOption("the reference device runs no kernels".to_owned()));
    }
    let options = &LoadOptions { batch: options.batch.or(Some(GPU_BATCH)), ..options.clone() };
    let blueprint = Blueprint::new(checkpoint, options)?;
    // As when the model runs, the CPU takes the ops that have no GPU kernel.
    let placed = place(&blueprint.fused()?, 2, |role| role.needs_cpu.into());
    let on_gpu = placed.map_err(Error::compiling)?.parts.swap_remove(0);
    let sources = blueprint.settings(options)?.for_gpu(on_gpu, target)?.sources(None).map_err(Error::compiling)?;
    let file = |Source { name, language, text, units, shared_bytes, .. }| KernelSource {
        file_name: format!("{name}.{}", language.extension()),
        text: format!("{text}\n// A cube has {units} units and {shared_bytes} bytes of shared memory.\n"),
    };
    Ok(sources.into_iter().map(file).collect())
}
