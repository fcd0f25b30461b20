//! A model's graph, and the settings that its options resolve to: all that loading, `info` and `dump` start from.

use std::thread::available_parallelism;

use tensorweld_codegen::{Fused, KvCacheType, Rounding, fuse, lower, lower_weights, rotate_cache};
use tensorweld_cpu::{self as cpu, Isa};
use tensorweld_driver::Target;
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;
use tensorweld_models::{DFlash, Extras, Model, VisionTower};

use super::gpu;
use super::projector::Projector;
use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, Result};

const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 16_384;
const DEFAULT_BATCH: usize = 512;
/// The default on one GPU that has room for it.
pub(crate) const GPU_BATCH: usize = 2048;

pub(crate) struct Blueprint {
    /// With the tensors of a DFlash drafter.
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub drafter: Option<DraftModel>,
    pub projector: Option<Projector>,
    passes: Passes,
}

/// A separate model that drafts.
pub(crate) struct DraftModel {
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub fused: Fused,
}

#[derive(Clone, Copy)]
pub(super) struct Passes {
    pub rounding: Rounding,
    pub rotates_cache: bool,
}

impl Passes {
    fn new(options: &LoadOptions) -> Self {
        let is_exact = options.devices == [Device::Reference] || options.activations == Activations::F32;
        let rounding = if is_exact { Rounding::None } else { Rounding::Int8 };
        Self { rounding, rotates_cache: cache_type(options.kv_dtype).is_quantised() }
    }

    fn rotate(self, graph: &Graph) -> Result<Graph> {
        if self.rotates_cache { rotate_cache(graph).map_err(Error::compiling) } else { Ok(graph.clone()) }
    }

    pub fn lower(self, graph: &Graph, checkpoint: &Checkpoint) -> Result<Graph> {
        lower(&self.rotate(graph)?, checkpoint.hadamard(), self.rounding).map_err(Error::compiling)
    }
}

/// What a backend is compiled with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    /// Its batch and cache type hold for GPUs too.
    pub cpu: cpu::Settings,
    pub context: usize,
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code, reason = "only GPUs read it"))]
    pub activations: Activations,
}

impl Blueprint {
    /// Reads headers only. A projector on its own gives its tower, to be looked at.
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        if VisionTower::is_alone_in(checkpoint) {
            return Ok(Self::of(
                checkpoint,
                VisionTower::build(checkpoint, None).map_err(Error::building)?.model,
                options,
            ));
        }
        let (families, passes) = (&options.registry.families, Passes::new(options));
        let projector = Projector::find(checkpoint, options, passes)?;
        let drafter = options.drafter.as_deref().filter(|_| !options.no_drafts).map(Checkpoint::open).transpose()?;
        let dflash = drafter.as_ref().filter(|it| DFlash::is_in(it));
        let extras =
            Extras { draft_block: !options.no_drafts && drafter.is_none(), dflash, images: projector.is_some() };
        let model = families.build_with(checkpoint, extras).or_else(|why| {
            let trunk =
                families.build_with(checkpoint, Extras { draft_block: false, ..extras }).map_err(Error::building);
            trunk.inspect(|_| tracing::warn!("the model's draft block is not used: {why}"))
        })?;
        if let Some(context) = options.context.filter(|&context| context > model.context_length) {
            tracing::warn!("the context is {} tokens, the model's own limit, not {context}", model.context_length);
        }
        let mut blueprint = Self { projector, ..Self::of(checkpoint, model, options) };
        if let Some(own) = dflash {
            blueprint.checkpoint = checkpoint.joined(DFlash::PREFIX, own)?;
        } else if let Some(checkpoint) = drafter {
            let model = families.build(&checkpoint).map_err(Error::building)?;
            let fused = fuse(passes.lower(&model.graph, &checkpoint)?);
            blueprint.drafter = Some(DraftModel { fused, checkpoint, model });
        }
        Ok(blueprint)
    }

    /// For a graph that is already built.
    pub fn of(checkpoint: &Checkpoint, model: Model, options: &LoadOptions) -> Self {
        Self { checkpoint: checkpoint.clone(), model, drafter: None, projector: None, passes: Passes::new(options) }
    }

    /// As they are before memory has a say.
    pub fn settings(&self, options: &LoadOptions) -> Result<Settings> {
        let limit = self.model.context_length;
        let context = count("the context", options.context, usize::MAX)?.unwrap_or(limit).min(limit);
        let cpu = cpu::Settings {
            isa: Isa::best(options.instruction_set.map(isa)),
            threads: count("threads", options.threads, MAX_THREADS)?.unwrap_or_else(default_threads),
            batch: count("the batch", options.batch, MAX_BATCH)?.unwrap_or(DEFAULT_BATCH).min(context),
            cache: cache_type(options.kv_dtype),
            mapped_experts: false,
        };
        Ok(Settings { cpu, context, activations: options.activations })
    }

    /// The graph with its cache rotated, if that is coded.
    pub fn rotated(&self) -> Result<Graph> {
        self.passes.rotate(&self.model.graph)
    }

    /// That with its weights lowered, before anything is shared.
    pub fn unshared(&self) -> Result<Graph> {
        lower_weights(&self.rotated()?, self.checkpoint.hadamard(), self.passes.rounding).map_err(Error::compiling)
    }

    pub fn lowered(&self) -> Result<Graph> {
        self.passes.lower(&self.model.graph, &self.checkpoint)
    }

    pub fn fused(&self) -> Result<Fused> {
        self.lowered().map(fuse)
    }
}

impl Settings {
    pub fn for_cpu(self, fused: Fused, checkpoint: &Checkpoint) -> Result<cpu::Compiled> {
        cpu::Compiled::new(fused, checkpoint, self.cpu).map_err(Error::compiling)
    }

    pub fn for_gpu(self, fused: Fused, target: Target) -> Result<gpu::Compiled> {
        gpu::compile(fused, target, self).map_err(Error::compiling)
    }
}

/// One for each physical core that the process may use.
pub(crate) fn default_threads() -> usize {
    num_cpus::get_physical().min(available_parallelism().map_or(1, usize::from))
}

pub(super) fn count(what: &str, given: Option<usize>, most: usize) -> Result<Option<usize>> {
    match given {
        Some(0) => Err(Error::InvalidOption(format!("{what} must be at least 1"))),
        Some(count) if count > most => Err(Error::InvalidOption(format!("{what} must be at most {most}, not {count}"))),
        _ => Ok(given),
    }
}

fn cache_type(dtype: KvDtype) -> KvCacheType {
    match dtype {
        KvDtype::F16 => KvCacheType::F16,
        KvDtype::F32 => KvCacheType::F32,
        KvDtype::Int8 => KvCacheType::Int8,
        KvDtype::Int4 => KvCacheType::Int4,
    }
}

fn isa(set: InstructionSet) -> Isa {
    match set {
        InstructionSet::Portable => Isa::Portable,
        InstructionSet::Neon => Isa::Neon,
        InstructionSet::Avx2 => Isa::Avx2,
        InstructionSet::AvxVnni => Isa::AvxVnni,
        InstructionSet::Avx512 => Isa::Avx512,
        InstructionSet::Avx512Vnni => Isa::Avx512Vnni,
    }
}
