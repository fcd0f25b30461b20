//! The source of a model's GPU kernels, made with no GPU.

use tensorweld_codegen::{Step, place};
use tensorweld_driver::{Card, Language, Target};

use crate::device::ResolvedDevice;

use crate::load::{GPU_BATCH, ModelSpec};
use crate::options::choices;
use crate::{Device, Error, LoadOptions, ModelFile, Result};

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

/// The generated source of one GPU kernel.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KernelSource {
    /// The name of the kernel's function, which no other kernel of the model has, with its language's extension.
    pub file_name: String,
    /// A whole translation unit. Its last line is a comment that says how it is launched.
    pub text: String,
}

impl KernelLanguage {
    /// A current GPU that takes this language.
    fn typical_target(self) -> Target {
        Target::typical(match self {
            Self::Cuda => Language::Cuda,
            Self::Msl => Language::Msl,
            Self::Wgsl => Language::Wgsl,
        })
    }
}

/// The best-known card of an architecture such as `sm_89`.
fn cuda_target(architecture: &str) -> Result<Target> {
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

impl ModelFile {
    /// The source of every kernel that a typical GPU would run with these options. It needs no GPU.
    pub fn kernels(&self, options: &LoadOptions, language: KernelLanguage) -> Result<Vec<KernelSource>> {
        self.kernels_for(options, language.typical_target())
    }

    /// The source of every CUDA kernel that the best-known card of an architecture, such as `sm_89`, would run with
    /// these options. It needs no GPU.
    pub fn cuda_kernels(&self, options: &LoadOptions, architecture: &str) -> Result<Vec<KernelSource>> {
        self.kernels_for(options, cuda_target(architecture)?)
    }

    fn kernels_for(&self, options: &LoadOptions, target: Target) -> Result<Vec<KernelSource>> {
        if options.devices.contains(&Device::Reference) {
            return Err(Error::InvalidOption("the reference device runs no kernels".to_owned()));
        }
        let options = &LoadOptions { batch: options.batch.or(Some(GPU_BATCH)), ..options.clone() };
        let spec = ModelSpec::new(self.checkpoint(), options)?;
        let settings = spec.settings(options)?;
        let gpu = ResolvedDevice::TypicalGpu { target: Box::new(target), why_unusable: String::new() };
        let backend = settings.backend(&gpu)?;

        // As when the model runs, a second device takes the ops that have no GPU kernel.
        let fused = spec.fused()?;
        let device_of = |step: &Step, _| usize::from(!backend.supports(&fused.graph, step));
        let mut on_gpu = place(&fused, 2, device_of).map_err(Error::from_backend)?.parts.swap_remove(0);
        // Layers are alike, so with any experts offloaded, all are.
        on_gpu.offload(|_| options.cpu_experts > 0);
        let backend = settings.backend_with(&gpu, settings.offload(&on_gpu, &spec.checkpoint, options)?)?;
        let compiled = backend.compile(on_gpu, &spec.checkpoint, settings.compile_options());
        let sources = compiled.and_then(|compiled| compiled.kernel_sources(None)).map_err(Error::from_backend)?;
        let file = |source| {
            let tensorweld_codegen::KernelSource { name, extension, text, block_threads, shared_bytes } = source;
            KernelSource {
                file_name: format!("{name}.{extension}"),
                text: format!(
                    "{text}\n// A cube has {block_threads} units and {shared_bytes} bytes of shared memory.\n"
                ),
            }
        };
        Ok(sources.into_iter().map(file).collect())
    }
}
