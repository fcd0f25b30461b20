//! Loads each device's part of a model, and joins them into one engine.

use std::collections::HashSet;
use std::ops::ControlFlow;

use tensorweld_codegen::{Executor, Fused, Pipeline, ProgressFn, place};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{MIN_RING_BATCH, NodeId};
use tensorweld_models::Families;
use tensorweld_reference::Reference;

use super::row_check::RowCheck;
use super::{Blueprint, Encoder, Engine, Layout, Projector, Settings, gpu};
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
    /// All that decides the bits and the layout of its state, apart from its files.
    pub numerics: String,
    /// The other files that leave their mark on its state.
    pub companions: Vec<Checkpoint>,
    pub has_experts: bool,
    pub layout: Layout,
}

impl Loaded {
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions, machine: &Machine, progress: Progress) -> Result<Self> {
        Families::check_is_model(checkpoint).map_err(Error::building)?;
        let blueprint = Blueprint::new(checkpoint, options)?;
        let mut placement = Placement::for_loading(&blueprint, options, machine)?;
        placement.notes().iter().for_each(|note| tracing::info!("{note}"));
        let Placement { settings, capacity, .. } = placement;
        let kernels = |done, total| progress(LoadProgress::Kernels { done, total });
        let progress: [ProgressFn; 2] = [&kernels, &|done, total| progress(LoadProgress::Weights { done, total })];
        let mut kernels_used = Vec::new();
        let mut unquantised = HashSet::new();
        let mut row_check = RowCheck::begin(&mut placement, &blueprint.checkpoint)?;
        let mut engine = loop {
            kernels_used.clear();
            for seat in &mut placement.seats {
                seat.compiled =
                    checked(&seat.backend, &seat.fused, seat.compiled.take(), &blueprint.checkpoint, settings)?;
                if let Some(compiled) = &seat.compiled {
                    seat.fused = compiled.fused().clone();
                    kernels_used.push(compiled.arithmetic());
                    unquantised.extend(compiled.unquantised());
                }
            }
            let mut engine =
                Engine::new(&blueprint.model, executor(&blueprint, &mut placement, progress)?, settings, capacity);
            if row_check.passes(&mut engine, &mut placement)? {
                break engine;
            }
        };
        let head = &placement.head().backend;
        if let Some(projector) = &blueprint.projector {
            engine.encoder = Some(encoder(projector, head, settings, progress, &mut kernels_used)?);
        }

        let mut drafter = None;
        if let Some(own) = &blueprint.drafter {
            let compiled = checked(head, &own.fused, None, &own.checkpoint, settings)?;
            let executor = member(head, &own.fused, compiled, &own.checkpoint, (settings, capacity.pages), progress)?;
            drafter =
                Some(Engine::new(&own.model, executor, settings, Capacity { slots: 2 * capacity.slots, ..capacity }));
        }
        let (activations, cache, block) = (options.activations, options.kv_dtype, engine.has_draft_block);
        let mut numerics =
            format!("{activations} activations, {cache} cache, draft block {block}, {}", placement.arithmetic());
        numerics.extend(kernels_used.iter().map(|kernels| format!("; {kernels}")));
        let has_windows = blueprint.model.graph.states().any(|(_, state)| state.extent().is_window());
        if has_windows && settings.cpu.batch > MIN_RING_BATCH {
            numerics += &format!("; rings for steps of {}", settings.cpu.batch);
        }
        let mut companions = Vec::new();
        if let Some((projector, sight)) = blueprint.projector.as_ref().zip(engine.sight()) {
            numerics += &format!("; {:?}, on the CPU {}", sight.patching, projector.is_on_cpu);
            companions.push(projector.checkpoint.clone());
        }
        if let Some(path) = options.drafter.as_ref().filter(|_| engine.dflash.is_some()) {
            companions.push(Checkpoint::open(path)?);
        }
        let (device, has_experts) = (placement.label(), placement.has_experts);
        let layout = layout(&blueprint, &placement, unquantised)?;
        Ok(Self { engine, drafter, device, device_reason: placement.reason, numerics, companions, has_experts, layout })
    }
}

fn layout(
    blueprint: &Blueprint,
    Placement { seats, route, settings, .. }: &Placement,
    unquantised: HashSet<NodeId>,
) -> Result<Layout> {
    let mut parts = Vec::from_iter(seats.iter().map(|seat| (seat.label.clone(), seat.fused.clone())));
    let (mut route, head) = (route.clone(), seats.iter().position(|seat| seat.has_head).unwrap_or(0));
    if let Backend::Reference = seats[head].backend {
        parts[0].1 = Fused::node_by_node(blueprint.lowered()?);
        route = place(&parts[0].1, 1, |_| 0).map_err(Error::compiling)?.route;
    }
    Ok(Layout { parts, route, head, unquantised, cache: settings.cpu.cache, checkpoint: blueprint.checkpoint.clone() })
}

/// `progress` hears of kernels, and then of bytes.
pub(crate) fn executor(
    blueprint: &Blueprint,
    placement: &mut Placement,
    progress: [ProgressFn; 2],
) -> Result<Box<dyn Executor>> {
    let (checkpoint, cpu) = (&blueprint.checkpoint, placement.settings.cpu);
    if let Backend::Reference = placement.head().backend {
        return Ok(Box::new(
            Reference::load(blueprint.lowered()?, checkpoint, cpu.cache, cpu.batch).map_err(Error::compiling)?,
        ));
    }
    let room = (placement.settings, placement.capacity.pages);
    let members = placement
        .seats
        .iter_mut()
        .map(|seat| member(&seat.backend, &seat.fused, seat.compiled.take(), checkpoint, room, progress));
    let mut members = members.collect::<Result<Vec<_>>>()?;
    if members.len() == 1 {
        return Ok(members.remove(0));
    }
    Ok(Box::new(Pipeline::new(members, placement.route.clone(), cpu.batch).map_err(Error::compiling)?))
}

/// On a GPU, it adds its arithmetic to `kernels_used`.
fn encoder(
    projector: &Projector,
    head: &Backend,
    model: Settings,
    progress: [ProgressFn; 2],
    kernels_used: &mut Vec<String>,
) -> Result<Encoder> {
    let (Projector { checkpoint, tower, fused, .. }, path) = (projector, projector.checkpoint.path().display());
    let backend = if projector.is_on_cpu && head.target().is_some() { &Backend::Cpu } else { head };
    tracing::info!("images are read by the tower in {path}");
    let tokens = projector.most_tokens(backend.target().is_some());
    let settings = projector.settings(model, tokens);
    let executor: Box<dyn Executor> = if let Backend::Reference = backend {
        Box::new(
            Reference::load((*fused.graph).clone(), checkpoint, settings.cpu.cache, settings.cpu.batch)
                .map_err(Error::compiling)?,
        )
    } else {
        let compiled = checked(backend, fused, None, checkpoint, settings)?;
        kernels_used.extend(compiled.as_ref().map(gpu::Compiled::arithmetic));
        member(backend, fused, compiled, checkpoint, (settings, usize::MAX), progress)?
    };
    Encoder::new(tower, executor, tokens, model.context)
}

/// A GPU's part, compiled for those of its pipelines that pass their check on it. `compiled` is reused if all do.
fn checked(
    backend: &Backend,
    fused: &Fused,
    compiled: Option<gpu::Compiled>,
    checkpoint: &Checkpoint,
    settings: Settings,
) -> Result<Option<gpu::Compiled>> {
    let Backend::Gpu(adapter) = backend else { return Ok(None) };
    let compiled = compiled.map_or_else(|| settings.for_gpu(fused.clone(), adapter.target), Ok)?;
    let target = compiled.checked_target(adapter, checkpoint).map_err(Error::compiling)?;
    Ok(Some(if target == compiled.target() { compiled } else { settings.for_gpu(fused.clone(), target)? }))
}

/// A GPU takes no more than `pages` ahead of need. Its part is compiled here, unless it is given as `compiled`.
fn member(
    backend: &Backend,
    fused: &Fused,
    compiled: Option<gpu::Compiled>,
    checkpoint: &Checkpoint,
    (settings, pages): (Settings, usize),
    progress: [ProgressFn; 2],
) -> Result<Box<dyn Executor>> {
    let Backend::Gpu(adapter) = backend else {
        let compiled = settings.for_cpu(fused.clone(), checkpoint)?;
        return Ok(Box::new(compiled.load(checkpoint, progress[1]).map_err(Error::compiling)?));
    };
    let compiled = compiled.map_or_else(|| settings.for_gpu(fused.clone(), adapter.target), Ok)?;
    let driver = adapter.open().map_err(|error| Error::Device(error.to_string()))?;
    gpu::load(compiled, driver, checkpoint, progress, pages).map_err(Error::compiling)
}
