//! A model's graph with its options resolved: all that loading, `info` and `dump` start from.

use std::thread::available_parallelism;

use tensorweld_codegen::cpu::{self, Isa, Settings};
use tensorweld_codegen::{CacheType, Executor, Fused, Reference, Rounding, fuse, lower};
use tensorweld_cube::{self as cube, Progress};
use tensorweld_devices::Target;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Graph, PAGE_TOKENS};
use tensorweld_models::{Families, Model};

use crate::device::{Backend, Demand};
use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, LoadProgress, Result};

const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 16_384;
const DEFAULT_BATCH: usize = 512;
/// The tokens that a GPU must have room for when no context is given. A model's own limit is often more than any
/// GPU holds, and is seldom reached.
const USUAL_CONTEXT: usize = 4096;

pub(crate) struct Blueprint<'c> {
    checkpoint: &'c Checkpoint,
    pub model: Model,
    pub settings: Settings,
    pub context: usize,
    assured_context: usize,
    rounding: Rounding,
}

impl<'c> Blueprint<'c> {
    /// Reads headers only.
    pub fn new(checkpoint: &'c Checkpoint, options: &LoadOptions) -> Result<Self> {
        let model = Families::default().build(checkpoint).map_err(Error::building)?;
        let context = count("the context", options.context, usize::MAX)?.unwrap_or(model.context_length);
        if context > model.context_length {
            tracing::warn!("the context is {} tokens, the model's own limit, not {context}", model.context_length);
        }
        let context = context.min(model.context_length);
        let assured_context = context.min(options.context.unwrap_or(USUAL_CONTEXT));
        let settings = Settings {
            isa: Isa::best(options.instruction_set.map(isa)),
            threads: count("threads", options.threads, MAX_THREADS)?.unwrap_or_else(default_threads),
            batch: count("the batch", options.batch, MAX_BATCH)?.unwrap_or(DEFAULT_BATCH).min(context),
            cache: match options.kv_dtype {
                KvDtype::F16 => CacheType::F16,
                KvDtype::F32 => CacheType::F32,
            },
            mapped_experts: false,
        };
        let on_reference = options.device == Device::Reference;
        let rounding =
            if on_reference || options.activations == Activations::F32 { Rounding::None } else { Rounding::Int8 };
        Ok(Self { checkpoint, model, settings, context, assured_context, rounding })
    }

    pub fn device_name(&self, backend: &Backend) -> String {
        if let Some((_, name)) = backend.gpu() {
            return name;
        }
        match self.settings {
            _ if matches!(backend, Backend::Reference) => "reference".to_owned(),
            Settings { isa, threads: 1, .. } => format!("cpu ({isa}, 1 thread)"),
            Settings { isa, threads, .. } => format!("cpu ({isa}, {threads} threads)"),
        }
    }

    fn lowered(&self) -> Result<Graph> {
        lower(&self.model.graph, self.checkpoint.hadamard(), self.rounding).map_err(Error::compiling)
    }

    pub fn fused(&self) -> Result<Fused> {
        self.lowered().map(fuse)
    }

    pub fn for_cpu(&self) -> Result<cpu::Compiled> {
        cpu::Compiled::new(self.fused()?, self.checkpoint, self.settings).map_err(Error::compiling)
    }

    pub fn for_gpu(&self, target: Target) -> Result<cube::Compiled> {
        let Settings { batch, cache, .. } = self.settings;
        let settings = cube::Settings { target, batch, context: self.context, cache };
        cube::Compiled::new(self.fused()?, settings).map_err(Error::compiling)
    }

    /// What one sequence needs on a GPU.
    pub fn demand(&self, target: Target) -> Result<Demand> {
        let (memory, context) = (self.for_gpu(target)?.memory(), self.assured_context);
        let cache = (context.div_ceil(PAGE_TOKENS) as u64).saturating_mul(memory.page as u64);
        Ok(Demand { bytes: cache.saturating_add((memory.weights + memory.working + memory.slot) as u64), context })
    }

    pub fn load(&self, backend: &Backend, progress: &(dyn Fn(LoadProgress) + Sync)) -> Result<Box<dyn Executor>> {
        let weights = |done, total| progress(LoadProgress::Weights { done, total });
        Ok(match backend {
            Backend::Reference => Box::new(
                Reference::load(self.lowered()?, self.checkpoint, self.settings.cache).map_err(Error::compiling)?,
            ),
            Backend::Cpu => Box::new(self.for_cpu()?.load(self.checkpoint, &weights).map_err(Error::compiling)?),
            Backend::Gpu(adapter) => {
                let compiled = self.for_gpu(adapter.target)?;
                let driver = adapter.open().map_err(|error| Error::Device(error.to_string()))?;
                let report = |progress_so_far| match progress_so_far {
                    Progress::Kernels { done, total } => progress(LoadProgress::Kernels { done, total }),
                    Progress::Weights { done, total } => weights(done, total),
                };
                Box::new(compiled.load(driver, self.checkpoint, &report).map_err(Error::compiling)?)
            }
            Backend::Typical(_) => unreachable!("a placement for loading has a real device"),
        })
    }
}

/// One for each physical core that the process may use.
pub(crate) fn default_threads() -> usize {
    num_cpus::get_physical().min(available_parallelism().map_or(1, usize::from))
}

fn count(what: &str, given: Option<usize>, most: usize) -> Result<Option<usize>> {
    match given {
        Some(0) => Err(Error::InvalidOption(format!("{what} must be at least 1"))),
        Some(count) if count > most => Err(Error::InvalidOption(format!("{what} must be at most {most}, not {count}"))),
        _ => Ok(given),
    }
}

fn isa(set: InstructionSet) -> Isa {
    match set {
        InstructionSet::Portable => Isa::Portable,
        InstructionSet::Neon => Isa::Neon,
        InstructionSet::Avx2 => Isa::Avx2,
        InstructionSet::AvxVnni => Isa::AvxVnni,
        InstructionSet::Avx512 => Isa::Avx512,
    }
}
