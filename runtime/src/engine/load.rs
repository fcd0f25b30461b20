//! Loads each device's part of a model, and joins them into one engine.

use std::ops::ControlFlow;

use tensorweld_codegen::{Executor, Fused, Member, Pipeline, Reference, Report, place};
use tensorweld_formats::Checkpoint;

use super::{Blueprint, Engine, Layout, gpu};
use crate::device::{Backend, Machine};
use crate::placement::{Capacity, Placement};
use crate::{Error, LoadOptions, LoadProgress, Result};

pub(crate) type Progress<'a> = &'a (dyn Fn(LoadProgress) -> ControlFlow<()> + Sync);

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
    pub layout: Layout,
}

impl Loaded {
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions, machine: &Machine, progress: Progress) -> Result<Self> {
        let blueprint = Blueprint::new(checkpoint, options)?;
        let placement = Placement::for_loading(&blueprint, options, machine)?;
        placement.notes().iter().for_each(|note| tracing::info!("{note}"));
        let Placement { settings, capacity, .. } = placement;
        let kernels = |done, total| progress(LoadProgress::Kernels { done, total });
        let progress: [Report; 2] = [&kernels, &|done, total| progress(LoadProgress::Weights { done, total })];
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
        let layout = layout(&blueprint, &placement)?;
        Ok(Self { engine, drafter, device, device_reason: placement.reason, numerics, has_experts, layout })
    }
}

fn layout(blueprint: &Blueprint, Placement { seats, route, settings, .. }: &Placement) -> Result<Layout> {
    let mut parts = Vec::from_iter(seats.iter().map(|seat| (seat.label.clone(), seat.fused.clone())));
    let (mut route, head) = (route.clone(), seats.iter().position(|seat| seat.has_head).unwrap_or(0));
    if let Backend::Reference = seats[head].backend {
        parts[0].1 = Fused::node_by_node(blueprint.lowered()?);
        route = place(&parts[0].1, 1, |_| 0).map_err(Error::compiling)?.route;
    }
    Ok(Layout { parts, route, head, cache: settings.cpu.cache })
}

/// `progress` hears of kernels, and then of bytes.
pub(crate) fn executor(
    blueprint: &Blueprint,
    placement: &Placement,
    progress: [Report; 2],
) -> Result<Box<dyn Executor>> {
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
    progress: [Report; 2],
) -> Result<Box<dyn Member>> {
    let Backend::Gpu(adapter) = backend else {
        let compiled = settings.for_cpu(fused.clone(), checkpoint)?;
        return Ok(Box::new(compiled.load(checkpoint, progress[1]).map_err(Error::compiling)?));
    };
    let compiled = settings.for_gpu(fused.clone(), adapter.target)?;
    let driver = adapter.open().map_err(|error| Error::Device(error.to_string()))?;
    gpu::load(compiled, driver, checkpoint, progress, capacity.pages).map_err(Error::compiling)
}
