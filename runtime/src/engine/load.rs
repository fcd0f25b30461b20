//! Loads each device's part of a model, and joins them into one engine.

use tensorweld_codegen::{Executor, Fused, Member, Pipeline, Reference};
use tensorweld_cube::Progress;
use tensorweld_formats::Checkpoint;

use super::{Blueprint, Engine};
use crate::device::{Backend, Machine};
use crate::placement::{Capacity, Placement};
use crate::{Error, LoadOptions, LoadProgress, Result};

type Report<'a> = &'a (dyn Fn(LoadProgress) + Sync);

/// A model on its devices.
pub(crate) struct Loaded {
    pub engine: Engine,
    /// A separate draft model, on the device of the head.
    pub drafter: Option<Engine>,
    pub device: String,
    pub device_reason: Option<String>,
    /// All that decides the bits and the layout of its state, apart from its file.
    pub numerics: String,
    pub has_experts: bool,
}

impl Loaded {
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions, machine: &Machine, progress: Report) -> Result<Self> {
        let blueprint = Blueprint::new(checkpoint, options)?;
        let placement = Placement::for_loading(&blueprint, options, machine)?;
        placement.notes().iter().for_each(|note| tracing::info!("{note}"));
        let Placement { settings, capacity, .. } = placement;
        let engine = Engine::new(&blueprint.model, executor(&blueprint, &placement, progress)?, settings, capacity);

        let mut drafter = None;
        if let Some(own) = &blueprint.drafter {
            let executor = member(&placement.head().backend, &own.fused, &own.checkpoint, &placement, progress)?;
            drafter =
                Some(Engine::new(&own.model, executor, settings, Capacity { slots: 2 * capacity.slots, ..capacity }));
        }
        let (activations, cache, block) = (options.activations, options.kv_dtype, engine.has_draft_block);
        let numerics =
            format!("{activations} activations, {cache} cache, draft block {block}, {}", placement.arithmetic());
        let (device, has_experts) = (placement.label(), placement.has_experts);
        Ok(Self { engine, drafter, device, device_reason: placement.reason, numerics, has_experts })
    }
}

fn executor(blueprint: &Blueprint, placement: &Placement, progress: Report) -> Result<Box<dyn Executor>> {
    let (checkpoint, cpu) = (blueprint.checkpoint, placement.settings.cpu);
    if let Backend::Reference = placement.head().backend {
        return Ok(Box::new(Reference::load(blueprint.lowered()?, checkpoint, cpu.cache).map_err(Error::compiling)?));
    }
    let members =
        placement.seats.iter().map(|seat| member(&seat.backend, &seat.fused, checkpoint, placement, progress));
    let mut members = members.collect::<Result<Vec<_>>>()?;
    if members.len() == 1 {
        return Ok(members.remove(0));
    }
    Ok(Box::new(Pipeline::new(members, placement.route.clone(), cpu.batch).map_err(Error::compiling)?))
}

fn member(
    backend: &Backend,
    fused: &Fused,
    checkpoint: &Checkpoint,
    Placement { settings, capacity, .. }: &Placement,
    progress: Report,
) -> Result<Box<dyn Member>> {
    let weights = |done, total| progress(LoadProgress::Weights { done, total });
    let Backend::Gpu(adapter) = backend else {
        let compiled = settings.for_cpu(fused.clone(), checkpoint)?;
        return Ok(Box::new(compiled.load(checkpoint, &weights).map_err(Error::compiling)?));
    };
    let report = |so_far| match so_far {
        Progress::Kernels { done, total } => progress(LoadProgress::Kernels { done, total }),
        Progress::Weights { done, total } => weights(done, total),
    };
    let compiled = settings.for_gpu(fused.clone(), adapter.target)?;
    let driver = adapter.open().map_err(|error| Error::Device(error.to_string()))?;
    Ok(Box::new(compiled.load(driver, checkpoint, &report).map_err(Error::compiling)?.within(capacity.pages)))
}
