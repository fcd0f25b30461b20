//! Works out a placement from the options and the machine.

use std::ops::Range;

use tensorweld_codegen::{Fused, LayerBytes, Memory, Placed, Role, place};
use tensorweld_graph::PAGE_TOKENS;

use super::split::{self, Room};
use super::{Budget, Placement, Seat};
use crate::device::{Backend, Machine, automatic};
use crate::engine::{Blueprint, GPU_BATCH, Projector, Settings, gpu};
use crate::{Activations, Device, Error, LoadOptions, Result};

/// When no context is given, `auto` passes over a GPU, and experts stay in the file, to make room for this many tokens.
const USUAL_CONTEXT: usize = 4096;
/// A model is refused sooner than cut to fewer tokens.
const MIN_CONTEXT: usize = 256;
/// Long steps may take one part in this many of the room for the KV cache, if that cuts the context.
const CACHE_PARTS: usize = 10;
/// The slots for cached recurrent state, besides those of running requests.
const SNAPSHOTS: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Loading,
    Inspection,
}

pub(super) struct Planner<'a> {
    pub blueprint: &'a Blueprint,
    pub machine: &'a Machine,
    pub purpose: Purpose,
    fused: Fused,
}

/// A placement before its context is cut.
pub(super) struct Trial {
    pub placement: Placement,
    /// The context that it must have room for.
    pub least: usize,
    /// The context that it should have room for.
    usual: usize,
    /// The layers that have routed experts.
    pub expert_layers: usize,
}

impl Trial {
    /// The longest sequence that it has room for.
    pub fn tokens(&self) -> usize {
        self.placement.budget.tightest().map_or(usize::MAX, |pool| pool.tokens())
    }

    pub fn fits(&self) -> bool {
        self.tokens() >= self.least
    }
}

impl<'a> Planner<'a> {
    pub fn new(blueprint: &'a Blueprint, machine: &'a Machine, purpose: Purpose) -> Result<Self> {
        Ok(Self { blueprint, machine, purpose, fused: blueprint.fused()? })
    }

    pub fn plan(&self, options: &LoadOptions) -> Result<Placement> {
        let (mut options, mut reason) = (options.clone(), None);
        let mut accepted = None;
        if let [] | [Device::Auto] = options.devices[..] {
            let on = |device| LoadOptions { devices: vec![device], ..options.clone() };
            let judge = |device| {
                let (trial, why) = self.judge(&on(device))?;
                accepted = Some(trial);
                Ok(why)
            };
            let (device, why) = automatic(self.machine, judge);
            (options, reason) = (on(device), Some(why));
        }
        let trial = accepted.map_or_else(|| self.try_out(&options), Ok)?;
        let refusal = (!trial.fits()).then(|| self.refusal(&trial, &options));
        let (tokens, mut placement) =
            (trial.placement.capacity.pages.saturating_mul(PAGE_TOKENS).max(trial.least), trial.placement);

        let Placement { seats, settings: Settings { context, .. }, budget, cut, .. } = &mut placement;
        if let Some(pool) = budget.tightest().filter(|_| tokens < *context) {
            let (device, supply) = (seats[pool.seats[0]].device, &pool.supply);
            *cut = Some(format!("the context is cut from {context} to {tokens} tokens to fit {device}: {supply}"));
            *context = tokens;
            seats.iter_mut().for_each(|seat| seat.compiled = None);
        }
        let warning = seats.iter().find_map(|seat| seat.backend.warning()).map(str::to_owned);
        Ok(Placement { reason: reason.or(warning), refusal, ..placement })
    }

    /// Why `auto` should take a GPU, or why not.
    fn judge(&self, options: &LoadOptions) -> std::result::Result<(Trial, String), String> {
        let trial = self.try_out(options).map_err(|why| format!("cannot run this model: {why}"))?;
        let reason = match trial.placement.budget.pools_of(0).min_by_key(|pool| pool.tokens()) {
            Some(pool) if pool.tokens() < trial.usual => {
                Err(format!("has too little memory: {}", pool.compare(trial.usual)))
            }
            Some(pool) => Ok(pool.compare(trial.usual)),
            None => Ok("the GPU does not tell its memory".to_owned()),
        };
        Ok((trial, reason?))
    }

    /// Places the model on the devices that `options` names, whether or not it fits.
    pub fn try_out(&self, options: &LoadOptions) -> Result<Trial> {
        let long_steps = LoadOptions { batch: Some(GPU_BATCH), ..options.clone() };
        let long = self.may_take_long_steps(options).then(|| self.try_as_given(&long_steps).ok()).flatten();
        let Some(long) = long.filter(|long| long.placement.seats.len() == 1) else {
            return self.try_as_given(options);
        };
        let Placement { capacity, settings, .. } = long.placement;
        let has_whole_context = capacity.pages >= settings.context.div_ceil(PAGE_TOKENS);
        if has_whole_context && capacity.slots == options.policy()?.parallel + SNAPSHOTS {
            return Ok(long);
        }
        let short = self.try_as_given(options)?;
        let other = short.placement.capacity;
        let keeps_pages = has_whole_context || capacity.pages >= other.pages - other.pages / CACHE_PARTS;
        Ok(if long.tokens() >= long.usual && keeps_pages && capacity.slots >= other.slots { long } else { short })
    }

    /// Whether the batch is left open, on one GPU whose memory is known. Several devices work on a prompt together only
    /// if it has several steps.
    fn may_take_long_steps(&self, options: &LoadOptions) -> bool {
        let [device] = &options.devices[..] else { return false };
        let backend = Backend::named(*device, self.machine);
        let hides_memory = matches!(&backend, Backend::Gpu(gpu) if gpu.free_bytes.or(gpu.total_bytes).is_none());
        options.batch.is_none() && backend.suits_long_steps() && !(hides_memory && options.memory_limits.is_empty())
    }

    fn try_as_given(&self, options: &LoadOptions) -> Result<Trial> {
        let mut settings = self.blueprint.settings(options)?;
        let [least, usual] = [MIN_CONTEXT, USUAL_CONTEXT].map(|it| options.context.unwrap_or(it).min(settings.context));
        let stages = self.fused.layer_bytes(|id, state| {
            let declaration = std::iter::once((id, state));
            let layout = tensorweld_reference::host::StateLayout::of(
                &self.fused.graph,
                declaration,
                settings.cpu.cache,
                settings.cpu.batch,
            );
            layout.page_bytes.saturating_mul(usual.div_ceil(PAGE_TOKENS)).saturating_add(layout.slot_bytes)
        });
        let Roster { devices, backends, owners, mut budget } = self.roster(options, &stages)?;
        let cpu = devices.iter().position(|&device| device == Device::Cpu);

        // Which layers lie on GPUs is not yet known, so the split assumes that the first ones with experts do.
        let with_experts = || (0..stages.len()).filter(|&stage| stages[stage].experts > 0);
        let runs = if options.split.is_empty() {
            let mut sizes: Vec<f64> = stages.iter().map(|stage| stage.experts as f64 + stage.rest as f64).collect();
            with_experts().take(options.cpu_experts).for_each(|stage| sizes[stage] = stages[stage].rest as f64);
            split::by_memory(&sizes, &rooms(&devices[..owners], &budget))
        } else {
            split::as_told(stages.len() - 1, &options.split, owners)?
        };
        let owner = |stage: usize| runs.partition_point(|run| run.end <= stage);
        let on_gpus = with_experts().filter(|&stage| backends[owner(stage)].target().is_some());
        let moved: Vec<usize> = on_gpus.take(options.cpu_experts).collect();
        let lacks_kernel = |role: Role| role.needs_cpu && backends[owner(role.stage)].target().is_some();
        let seat_of = |role: Role| {
            cpu.filter(|_| lacks_kernel(role) || role.is_routed && moved.contains(&role.stage))
                .unwrap_or(owner(role.stage))
        };
        let Placed { parts, route } = place(&self.fused, devices.len(), seat_of).map_err(Error::compiling)?;

        let mut seats = Vec::new();
        for (at, ((device, backend), fused)) in devices.into_iter().zip(backends).zip(parts).enumerate() {
            let Range { start, end } = runs.get(at).cloned().unwrap_or(0..0);
            let compiled = backend.target().map(|target| settings.for_gpu(fused.clone(), target)).transpose()?;
            seats.push(Seat {
                device,
                label: backend.label(device, settings.cpu),
                layers: start..end.min(stages.len() - 1),
                has_head: end == stages.len(),
                expert_layers: if cpu == Some(at) { moved.len() } else { 0 },
                mapped_bytes: 0,
                memory: self.memory(&backend, &fused, compiled.as_ref(), end == stages.len(), settings)?,
                compiled,
                backend,
                fused,
            });
        }
        if options.activations == Activations::Fp8
            && !seats.iter().flat_map(|it| &it.compiled).any(gpu::Compiled::uses_fp8)
        {
            return Err(fp8_refusal(&seats));
        }
        let charge =
            |budget: &mut Budget, seats: &[Seat]| budget.charge(&Vec::from_iter(seats.iter().map(|it| it.memory)));
        charge(&mut budget, &seats);
        if cpu.is_some_and(|cpu| budget.pools_of(cpu).any(|pool| pool.tokens() < usual)) && with_experts().count() > 0 {
            settings.cpu.mapped_experts = true;
            for seat in seats.iter_mut().filter(|seat| seat.device == Device::Cpu) {
                let memory = self.memory(&seat.backend, &seat.fused, None, seat.has_head, settings)?;
                (seat.mapped_bytes, seat.memory) = ((seat.memory.weights - memory.weights) as u64, memory);
            }
            charge(&mut budget, &seats);
        }
        let (capacity, has_experts) =
            (budget.capacity(options.policy()?.parallel + SNAPSHOTS, usual), with_experts().count() > 0);
        let (reason, cut, refusal) = Default::default();
        let placement = Placement { seats, route, settings, budget, capacity, has_experts, reason, cut, refusal };
        Ok(Trial { placement, least, usual, expert_layers: with_experts().count() })
    }

    /// `compiled` is `fused` on this backend, if that is at hand.
    fn memory(
        &self,
        backend: &Backend,
        fused: &Fused,
        compiled: Option<&gpu::Compiled>,
        has_head: bool,
        settings: Settings,
    ) -> Result<Memory> {
        let of = |fused: &Fused, checkpoint, settings: Settings| -> Result<Memory> {
            Ok(match backend.target() {
                Some(target) => settings.for_gpu(fused.clone(), target)?.memory(),
                None => settings.for_cpu(fused.clone(), checkpoint)?.memory(),
            })
        };
        let mut own = compiled.map_or_else(|| of(fused, &self.blueprint.checkpoint, settings), |it| Ok(it.memory()))?;
        let is_here = |it: &&Projector| has_head && !(it.is_on_cpu && backend.target().is_some());
        if let Some(projector) = self.blueprint.projector.as_ref().filter(is_here) {
            let settings = projector.settings(settings, projector.budgeted_tokens());
            let tower = of(&projector.fused, &projector.checkpoint, settings)?;
            own.weights += tower.weights;
            own.working += tower.working + (tower.page + tower.page_extra) * settings.context.div_ceil(PAGE_TOKENS);
        }
        let Some(drafter) = self.blueprint.drafter.as_ref().filter(|_| has_head) else { return Ok(own) };
        let other = of(&drafter.fused, &drafter.checkpoint, settings)?;
        Ok(Memory {
            weights: own.weights + other.weights,
            working: own.working + other.working,
            // It guesses on a fork of each sequence.
            slot: own.slot + 2 * other.slot,
            page: own.page + other.page,
            draft_page: own.draft_page + other.page,
            page_extra: own.page_extra + other.page_extra,
        })
    }

    fn roster(&self, options: &LoadOptions, stages: &[LayerBytes]) -> Result<Roster> {
        let LoadOptions { devices, memory_limits, .. } = options;
        let refuse = |message: String| Err(Error::InvalidOption(message));
        let alone = devices.iter().find(|device| matches!(device, Device::Auto | Device::Reference));
        if let Some(device) = alone.filter(|_| devices.len() > 1) {
            return refuse(format!("{device} cannot be one of several devices; list cpu, cuda[:N] and wgpu[:N]"));
        } else if devices.len() > stages.len() {
            let (named, layers) = (devices.len(), stages.len() - 1);
            return refuse(format!("{named} devices are too many for a model of {layers} layers and a head"));
        } else if ![0, 1, devices.len()].contains(&memory_limits.len()) {
            let (sizes, example) = (memory_limits.len(), (0..memory_limits.len()).map(Device::Cuda));
            let example = example.map(|device| device.to_string()).collect::<Vec<_>>().join(",");
            return refuse(format!("--memory-limit has {sizes} sizes; name as many devices, as in --device {example}"));
        }

        let (owners, mut devices) = (devices.len(), devices.clone());
        let has_only_gpus = devices.iter().all(|device| matches!(device, Device::Cuda(_) | Device::Wgpu(_)));
        let moves_experts = options.cpu_experts > 0 && stages.iter().any(|stage| stage.experts > 0);
        if has_only_gpus && (moves_experts || !self.fused.cpu_ops().is_empty()) {
            devices.push(Device::Cpu);
        }
        let backends: Vec<_> = devices.iter().map(|&device| Backend::named(device, self.machine)).collect();
        for backend in &backends {
            if let (Backend::Typical(_, why), Purpose::Loading) = (backend, self.purpose) {
                return Err(Error::Device(why.clone()));
            }
        }
        let limits = memory_limits.iter().cycle().take(owners).copied().map(Some).chain(std::iter::repeat(None));
        let budget = Budget::new(&Vec::from_iter(backends.iter().zip(limits)), self.machine.memory, self.purpose);
        Ok(Roster { devices, backends, owners, budget })
    }
}

/// Why no product would take FP8 activations.
fn fp8_refusal(seats: &[Seat]) -> Error {
    let has_fp8 = |seat: &Seat| seat.backend.target().and_then(|target| target.card).is_some_and(|card| card.has_fp8());
    let why = match seats.iter().find(|seat| has_fp8(seat)) {
        None => format!("needs an NVIDIA card of compute capability 8.9 or later through CUDA, not {}", seats[0].label),
        Some(seat) => {
            format!("needs FP8 weights, on data-centre cards with a scale for each 128, and {} has none", seat.label)
        }
    };
    Error::InvalidOption(format!("--activations fp8 {why}; use --activations auto"))
}

/// The devices that take part.
struct Roster {
    devices: Vec<Device>,
    backends: Vec<Backend>,
    /// How many were named, and own layers. The CPU may follow them, for experts and for ops without a GPU kernel.
    owners: usize,
    budget: Budget,
}

/// A device that does not tell its memory is taken to be like the others.
fn rooms(devices: &[Device], budget: &Budget) -> Vec<Room> {
    let shares: Vec<Option<u64>> = (0..devices.len()).map(|seat| budget.fair_share(seat)).collect();
    let usual = shares.iter().flatten().copied().min().unwrap_or(u64::MAX);
    let room = |(share, &device): (Option<u64>, &Device)| Room {
        bytes: share.unwrap_or(usual).max(1) as f64,
        stretches: device == Device::Cpu,
    };
    shares.into_iter().zip(devices).map(room).collect()
}
