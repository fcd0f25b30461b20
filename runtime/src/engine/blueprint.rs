//! A model's graph with its options resolved: all that loading, `info` and `dump` start from.

use std::thread::available_parallelism;

use tensorweld_codegen::cpu::{Compiled, Isa, Settings};
use tensorweld_codegen::{CacheType, Fused, Rounding, fuse, lower};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;
use tensorweld_models::{Families, Model};

use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, Result};

const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 16_384;
const DEFAULT_BATCH: usize = 512;

pub(crate) struct Blueprint<'c> {
    checkpoint: &'c Checkpoint,
    pub model: Model,
    pub settings: Settings,
    pub context: usize,
    pub on_reference: bool,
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
        let cores = || num_cpus::get_physical().min(available_parallelism().map_or(1, usize::from));
        let settings = Settings {
            isa: Isa::best(options.instruction_set.map(isa)),
            threads: count("threads", options.threads, MAX_THREADS)?.unwrap_or_else(cores),
            batch: count("the batch", options.batch, MAX_BATCH)?.unwrap_or(DEFAULT_BATCH).min(context),
            cache: match options.kv_dtype {
                KvDtype::F16 => CacheType::F16,
                KvDtype::F32 => CacheType::F32,
            },
        };
        let on_reference = options.device == Device::Reference;
        let rounding =
            if on_reference || options.activations == Activations::F32 { Rounding::None } else { Rounding::Int8 };
        Ok(Self { checkpoint, model, settings, context, on_reference, rounding })
    }

    pub fn device(&self) -> String {
        match self.settings {
            _ if self.on_reference => "reference".to_owned(),
            Settings { isa, threads: 1, .. } => format!("cpu ({isa}, 1 thread)"),
            Settings { isa, threads, .. } => format!("cpu ({isa}, {threads} threads)"),
        }
    }

    pub fn lowered(&self) -> Result<Graph> {
        lower(&self.model.graph, self.checkpoint.hadamard(), self.rounding).map_err(Error::compiling)
    }

    pub fn fused(&self) -> Result<Fused> {
        self.lowered().map(fuse)
    }

    pub fn compiled(&self) -> Result<Compiled> {
        Compiled::new(self.fused()?, self.checkpoint, self.settings).map_err(Error::compiling)
    }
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
