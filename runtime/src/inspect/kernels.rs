//! The source of a model's GPU kernels, made with no GPU.

use tensorweld_codegen::place;
use tensorweld_devices::{Language, Source, Target};
use tensorweld_formats::Checkpoint;

use crate::engine::Blueprint;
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
    /// A whole translation unit.
    pub text: String,
}

pub(crate) fn kernels(
    checkpoint: &Checkpoint,
    options: &LoadOptions,
    language: KernelLanguage,
) -> Result<Vec<KernelSource>> {
    if options.devices.contains(&Device::Reference) {
        return Err(Error::InvalidOption("the reference device runs no kernels".to_owned()));
    }
    let target = Target::typical(match language {
        KernelLanguage::Cuda => Language::Cuda,
        KernelLanguage::Msl => Language::Msl,
        KernelLanguage::Wgsl => Language::Wgsl,
    });
    let blueprint = Blueprint::new(checkpoint, options)?;
    // As when the model runs, the CPU takes the ops that have no GPU kernel.
    let placed = place(&blueprint.fused()?, 2, |role| role.needs_cpu.into());
    let on_gpu = placed.map_err(Error::compiling)?.parts.swap_remove(0);
    let sources = blueprint.settings(options)?.for_gpu(on_gpu, target)?.sources(None).map_err(Error::compiling)?;
    let file = |Source { name, language, text, .. }| KernelSource {
        file_name: format!("{name}.{}", language.extension()),
        text,
    };
    Ok(sources.into_iter().map(file).collect())
}
