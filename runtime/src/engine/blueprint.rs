//! A model's graph, and the settings that its options resolve to: all that loading, `info` and `dump` start from.

use std::thread::available_parallelism;

use tensorweld_codegen::cpu::{self, Isa};
use tensorweld_codegen::{CacheType, Fused, Rounding, fuse, lower};
use tensorweld_cube as cube;
use tensorweld_devices::Target;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;
use tensorweld_models::{Families, Model};

use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, Result};

const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 16_384;
const DEFAULT_BATCH: usize = 512;

pub(crate) struct Blueprint<'c> {
    pub checkpoint: &'c Checkpoint,
    pub model: Model,
    rounding: Rounding,
}

/// What a backend is compiled with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    /// Its batch and cache type hold for GPUs too.
    pub cpu: cpu::Settings,
    pub context: usize,
}

impl<'c> Blueprint<'c> {
    /// Reads headers only.
    pub fn new(checkpoint: &'c Checkpoint, options: &LoadOptions) -> Result<Self> {
        let model = Families::default().build(checkpoint).map_err(Error::building)?;
        if let Some(context) = options.context.filter(|&context| context > model.context_length) {
            tracing::warn!("the context is {} tokens, the model's own limit, not {context}", model.context_length);
        }
        let is_exact = options.devices == [Device::Reference] || options.activations == Activations::F32;
        Ok(Self { checkpoint, model, rounding: if is_exact { Rounding::None } else { Rounding::Int8 } })
    }

    /// As they are before memory has a say.
    pub fn settings(&self, options: &LoadOptions) -> Result<Settings> {
        let limit = self.model.context_length;
        let context = count("the context", options.context, usize::MAX)?.unwrap_or(limit).min(limit);
        let cpu = cpu::Settings {
            isa: Isa::best(options.instruction_set.map(isa)),
            threads: count("threads", options.threads, MAX_THREADS)?.unwrap_or_else(default_threads),
            batch: count("the batch", options.batch, MAX_BATCH)?.unwrap_or(DEFAULT_BATCH).min(context),
            cache: match options.kv_dtype {
                KvDtype::F16 => CacheType::F16,
                KvDtype::F32 => CacheType::F32,
            },
            mapped_experts: false,
        };
        Ok(Settings { cpu, context })
    }

    pub fn lowered(&self) -> Result<Graph> {
        lower(&self.model.graph, self.checkpoint.hadamard(), self.rounding).map_err(Error::compiling)
    }

    pub fn fused(&self) -> Result<Fused> {
        self.lowered().map(fuse)
    }
}

impl Settings {
    pub fn for_cpu(self, fused: Fused, checkpoint: &Checkpoint) -> Result<cpu::Compiled> {
        cpu::Compiled::new(fused, checkpoint, self.cpu).map_err(Error::compiling)
    }

    pub fn for_gpu(self, fused: Fused, target: Target) -> Result<cube::Compiled> {
        let Self { cpu: cpu::Settings { batch, cache, .. }, context } = self;
        cube::Compiled::new(fused, cube::Settings { target, batch, context, cache }).map_err(Error::compiling)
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
