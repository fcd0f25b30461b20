//! Works out a placement from the options and the machine. It reads no weight.

use std::collections::HashSet;
use std::ops::Range;

use tensorweld_codegen::offload::OffloadedStep;
use tensorweld_codegen::{CompiledModel, Fused, LayerBytes, Memory, Placed, Role, Step, place};
use tensorweld_cpu::CpuBackend;
use tensorweld_graph::PAGE_TOKENS;
use tensorweld_reference::host::StateLayout;

use super::budget::{Budget, Claim};
use super::concurrency::{cache_limits, default_parallel, max_default_parallel, slot_demand, wanted_slots};
use super::experts::{self, Contexts, RESIDENT_SHARE, offloaded_bytes};
use super::{GPU_BATCH, ModelSpec, Placement, Purpose, Settings};
use crate::device::{Machine, ResolvedDevice};
use crate::distributed::{DeviceAssignment, DeviceMemory, split_by_memory, split_by_shares};
use crate::runner::can_truncate;
use crate::{Activations, Device, Error, ExpertStreaming, LoadOptions, Result};

/// When no context is given, `auto` passes over a GPU, and experts stay in the file, to make room for this many tokens.
const PREFERRED_CONTEXT: usize = 4096;
/// A model is refused sooner than cut to fewer tokens.
const MIN_CONTEXT: usize = 256;
/// A large batch may take one part in this many of the room for the KV cache, if that cuts the context.
const KV_CACHE_PARTS: usize = 10;
/// The batches to try, in turn, on GPUs that stream experts. Every forward pass copies them all, however long it is.
const STREAMING_BATCHES: [usize; 3] = [4096, 2048, 1024];

impl Placement {
    /// The placement to load a model with. It is an error if a device is missing, or the model does not fit.
    pub fn for_loading(spec: &ModelSpec, options: &LoadOptions, machine: &Machine) -> Result<Self> {
        let mut placement = Planner::new(spec, machine, Purpose::Loading)?.plan(options)?;
        placement.refusal.take().map_or(Ok(placement), |refusal| Err(Error::Resources(refusal)))
    }

    /// The placement for `info` and `dump`. A typical GPU stands in for a missing one, and stated limits for real
    /// memory.
    pub fn for_inspection(spec: &ModelSpec, options: &LoadOptions, machine: &Machine) -> Result<Self> {
        Planner::new(spec, machine, Purpose::Inspection)?.plan(options)
    }
}

/// Tries one model on one machine, with any options.
pub(super) struct Planner<'a> {
    pub spec: &'a ModelSpec,
    pub machine: &'a Machine,
    pub purpose: Purpose,
    fused: Fused,
}

/// A placement before its context is cut. It may not fit.
pub(super) struct Candidate {
    pub placement: Placement,
    /// The context that it must have room for.
    pub min_context: usize,
    /// The context that it should have room for.
    pub preferred_context: usize,
    /// The number of layers that have routed experts.
    pub expert_layers: usize,
}

impl Candidate {
    /// The longest sequence that it has room for.
    pub fn max_tokens(&self) -> usize {
        self.placement.budget.tightest().map_or(usize::MAX, |pool| pool.max_tokens())
    }

    pub fn fits(&self) -> bool {
        self.max_tokens() >= self.min_context
    }

    pub fn has_preferred_context(&self) -> bool {
        self.max_tokens() >= self.preferred_context
    }

    /// Whether it has room for the preferred context, and for streaming any offloaded experts.
    pub fn suits_streaming(&self) -> bool {
        self.has_preferred_context() && experts::have_room_to_stream(&self.placement.assignments)
    }
}

/// The devices that take part in a placement.
struct Roster {
    devices: Vec<Device>,
    resolved: Vec<ResolvedDevice>,
    /// How many were named, and so own layers. The CPU may follow them, for experts and for ops without a GPU kernel.
    named: usize,
    budget: Budget,
}

impl<'a> Planner<'a> {
    pub fn new(spec: &'a ModelSpec, machine: &'a Machine, purpose: Purpose) -> Result<Self> {
        Ok(Self { spec, machine, purpose, fused: spec.fused()? })
    }

    /// Chooses the device if that is left open, places the model, and cuts the context to what fits.
    fn plan(&self, options: &LoadOptions) -> Result<Placement> {
        let mut options = options.clone();
        let mut reason = None;
        let mut accepted = None;
        if let [] | [Device::Auto] = options.devices[..] {
            let choice = self.choose_devices(&options);
            options = choice.options;
            accepted = choice.candidate;
            reason = Some(choice.reason);
        }
        let candidate = accepted.map_or_else(|| self.try_options(&options), Ok)?;
        let refusal = (!candidate.fits()).then(|| self.refusal(&candidate, &options));

        let Candidate { mut placement, min_context, .. } = candidate;
        let max_tokens = placement.capacity.pages.saturating_mul(PAGE_TOKENS).max(min_context);
        let context = placement.settings.context;
        if let Some(pool) = placement.budget.tightest().filter(|_| max_tokens < context) {
            let device = placement.devices().nth(pool.devices[0]).expect("a pool has a device").device;
            let note =
                format!("the context is cut from {context} to {max_tokens} tokens to fit {device}: {}", pool.supply);
            placement.context_note = Some(note);
            placement.settings.context = max_tokens;
            for assignment in &mut placement.assignments {
                assignment.compiled = None;
            }
        }
        let warning =
            placement.assignments.iter().find_map(|assignment| assignment.resolved.warning()).map(str::to_owned);
        Ok(Placement { reason: reason.or(warning), refusal, ..placement })
    }

    /// Places the model on the devices that `options` names, whether or not it fits. If the batch is left open, one GPU
    /// gets a large one, unless that costs too much of the KV cache. GPUs that stream experts get the largest that fits.
    pub fn try_options(&self, options: &LoadOptions) -> Result<Candidate> {
        if self.may_stream_large_batches(options) {
            let with_batch = |batch| self.try_as_given(&LoadOptions { batch: Some(batch), ..options.clone() }).ok();
            let largest = STREAMING_BATCHES.into_iter().filter_map(with_batch).find(Candidate::suits_streaming);
            return largest.map_or_else(|| self.try_as_given(options), Ok);
        }
        let large_batch = LoadOptions { batch: Some(GPU_BATCH), ..options.clone() };
        let large = self.may_take_large_batch(options).then(|| self.try_as_given(&large_batch).ok()).flatten();
        let Some(large) = large.filter(|large| large.placement.devices().count() == 1) else {
            return self.try_as_given(options);
        };
        let Placement { capacity, settings, .. } = large.placement;
        let has_whole_context = capacity.pages >= settings.context.div_ceil(PAGE_TOKENS);
        let wanted_slots = wanted_slots(options.parallel);
        if has_whole_context && capacity.slots >= wanted_slots {
            return Ok(large);
        }
        let small = self.try_as_given(options)?;
        let other = small.placement.capacity;
        let keeps_pages = has_whole_context || capacity.pages >= other.pages - other.pages / KV_CACHE_PARTS;
        let is_affordable =
            large.has_preferred_context() && keeps_pages && capacity.slots >= other.slots.min(wanted_slots);
        Ok(if is_affordable { large } else { small })
    }

    /// Whether the batch is left open, on one GPU whose memory is known. Several devices work on a prompt together only
    /// if it has several chunks.
    fn may_take_large_batch(&self, options: &LoadOptions) -> bool {
        matches!(options.devices[..], [device] if self.suits_large_batches(device, options))
    }

    /// Whether the batch is left open, on GPUs whose memory is known and that will stream experts.
    fn may_stream_large_batches(&self, options: &LoadOptions) -> bool {
        let has_experts = self.fused.steps.iter().any(|step| step.chosen_experts().is_some());
        let streams = has_experts && options.cpu_experts > 0 && options.stream_experts != ExpertStreaming::Never;
        streams && options.devices.iter().all(|&device| self.suits_large_batches(device, options))
    }

    fn suits_large_batches(&self, device: Device, options: &LoadOptions) -> bool {
        let resolved = ResolvedDevice::new(device, self.machine);
        let hides_memory =
            matches!(&resolved, ResolvedDevice::Gpu(gpu) if gpu.free_bytes.or(gpu.total_bytes).is_none());
        options.batch.is_none() && resolved.suits_large_batches() && !(hides_memory && options.memory_limits.is_empty())
    }

    /// Places the model with the default batch, unless `options` has another.
    pub fn try_as_given(&self, options: &LoadOptions) -> Result<Candidate> {
        let mut settings = self.spec.settings(options)?;
        let min_context = options.context.unwrap_or(MIN_CONTEXT).min(settings.context);
        let preferred_context = options.context.unwrap_or(PREFERRED_CONTEXT).min(settings.context);
        let layers = self.layer_bytes(settings, preferred_context);
        let expert_layers = layers.iter().filter(|layer| layer.experts > 0).count();
        let roster = self.roster(options, settings, &layers)?;
        settings.sequences = options.parallel.unwrap_or_else(|| max_default_parallel(&roster.resolved, &roster.budget));
        let (mut assignments, schedule) = self.assign(options, settings, &layers, &roster)?;
        let uses_fp8 = |assignment: &DeviceAssignment| assignment.compiled.as_ref().is_some_and(|own| own.uses_fp8());
        if options.activations == Activations::Fp8 && !assignments.iter().any(uses_fp8) {
            return Err(fp8_refusal(&assignments));
        }

        let mut budget = roster.budget;
        experts::take_stated_caches(options, &mut assignments);
        budget.charge(&assignments);
        if expert_layers > 0 {
            self.leave_experts_in_file(&mut settings, preferred_context, &mut assignments, &mut budget)?;
        }
        let contexts = Contexts { preferred: preferred_context, longest: settings.context };
        experts::take_spare_memory(options, contexts, &mut assignments, &mut budget);
        // These were compiled before their experts' memory was settled.
        for assignment in assignments.iter_mut().filter(|assignment| assignment.offload.is_some()) {
            assignment.compiled = None;
        }
        let needs_snapshots = !can_truncate(&self.fused.graph);
        let demand = slot_demand(options.parallel, settings.sequences, needs_snapshots, &assignments, &budget);
        let capacity = budget.capacity(demand, preferred_context, settings.context);
        let placement = Placement {
            parallel: options.parallel.unwrap_or_else(|| default_parallel(capacity, settings.sequences)),
            cache_limits: cache_limits(&assignments, &budget, capacity, self.machine.memory),
            expert_host: assignments.pop_if(|last| last.fused.steps.is_empty()),
            assignments,
            schedule,
            settings,
            capacity,
            budget,
            has_experts: expert_layers > 0,
            reason: None,
            context_note: None,
            refusal: None,
        };
        Ok(Candidate { placement, min_context, preferred_context, expert_layers })
    }

    /// If the CPU has too little memory for a sequence of `context` tokens, leaves as many experts in the file as that
    /// takes. Each device keeps the same share of its experts in memory.
    fn leave_experts_in_file(
        &self,
        settings: &mut Settings,
        context: usize,
        assignments: &mut [DeviceAssignment],
        budget: &mut Budget,
    ) -> Result<()> {
        let cpus = Vec::from_iter((0..assignments.len()).filter(|&index| assignments[index].device == Device::Cpu));
        if !cpus.iter().any(|&cpu| budget.pools_of(cpu).any(|pool| pool.max_tokens() < context)) {
            return Ok(());
        }
        let all_weights = Vec::from_iter(cpus.iter().map(|&cpu| assignments[cpu].memory.weights));
        let offloaded: usize = assignments.iter().flat_map(|assignment| &assignment.offload).map(offloaded_bytes).sum();
        // Keeps this share of all experts, of which the CPU's own steps have `own` bytes. Returns the bytes that are
        // left out.
        let mut keep = |share: f64, own: usize, budget: &mut Budget| -> Result<usize> {
            let part = |bytes: usize| (share * bytes as f64) as usize;
            for assignment in assignments.iter_mut() {
                let Some(offload) = &mut assignment.offload else { continue };
                let cpu = CpuBackend { resident_expert_bytes: part(offloaded_bytes(offload)), ..settings.cpu };
                offload.host =
                    cpu.host_experts(&assignment.fused, &self.spec.checkpoint).map_err(Error::from_backend)?;
            }
            settings.cpu.resident_expert_bytes = part(own) / cpus.len();
            for &cpu in &cpus {
                self.compile(&mut assignments[cpu], *settings)?;
            }
            charge_offloaded_experts(assignments, settings.batch);
            for (&cpu, all) in cpus.iter().zip(&all_weights) {
                assignments[cpu].mapped_bytes = (all - assignments[cpu].memory.weights) as u64;
            }
            budget.charge(assignments);
            Ok(cpus.iter().map(|&cpu| assignments[cpu].mapped_bytes as usize).sum())
        };
        let experts = keep(0.0, 0, budget)?;
        let spare = cpus.iter().filter_map(|&cpu| budget.spare_beside(cpu, context)).min().unwrap_or(0);
        keep(RESIDENT_SHARE * spare as f64 / experts.max(1) as f64, experts - offloaded, budget).map(drop)
    }

    /// The size of each layer, and then of the head, with the state of one sequence of `context` tokens.
    fn layer_bytes(&self, settings: Settings, context: usize) -> Vec<LayerBytes> {
        self.fused.layer_bytes(|id, state| {
            let layout =
                StateLayout::of(&self.fused.graph, std::iter::once((id, state)), settings.kv_cache, settings.batch);
            layout.page_bytes.saturating_mul(context.div_ceil(PAGE_TOKENS)).saturating_add(layout.slot_bytes)
        })
    }

    /// Checks the devices that the options name, and adds the CPU if GPUs leave work to it.
    fn roster(&self, options: &LoadOptions, settings: Settings, layers: &[LayerBytes]) -> Result<Roster> {
        check_device_list(options, layers.len() - 1)?;
        let mut devices = options.devices.clone();
        let named = devices.len();
        let mut resolved: Vec<_> = devices.iter().map(|&device| ResolvedDevice::new(device, self.machine)).collect();
        let mut needs_cpu = options.cpu_experts > 0 && layers.iter().any(|layer| layer.experts > 0);
        for device in &resolved {
            if let (ResolvedDevice::TypicalGpu { why_unusable, .. }, Purpose::Loading) = (device, self.purpose) {
                return Err(Error::Device(why_unusable.clone()));
            }
            let backend = settings.backend(device)?;
            needs_cpu |= !self.fused.steps.iter().all(|step| backend.supports(&self.fused.graph, step));
        }
        if needs_cpu && resolved.iter().all(ResolvedDevice::is_gpu) {
            devices.push(Device::Cpu);
            resolved.push(ResolvedDevice::Cpu);
        }

        let stated = &options.memory_limits;
        let limits = stated
            .iter()
            .cycle()
            .take(named)
            .chain(stated.get(named))
            .copied()
            .map(Some)
            .chain(std::iter::repeat(None));
        let claims = resolved.iter().zip(limits).map(|(device, stated_limit)| Claim { device, stated_limit });
        let budget = Budget::new(&Vec::from_iter(claims), self.machine.memory, self.purpose);
        Ok(Roster { devices, resolved, named, budget })
    }

    /// Deals the layers out to the devices, and compiles each one's part to learn its memory.
    fn assign(
        &self,
        options: &LoadOptions,
        settings: Settings,
        layers: &[LayerBytes],
        roster: &Roster,
    ) -> Result<(Vec<DeviceAssignment>, tensorweld_codegen::PipelineSchedule)> {
        let Roster { devices, resolved, .. } = roster;
        let ranges = layer_ranges(options, layers, roster)?;
        let owner = |layer: usize| ranges.partition_point(|range| range.end <= layer);
        let has_gpu_experts = |&layer: &usize| layers[layer].experts > 0 && resolved[owner(layer)].is_gpu();
        let offloaded: Vec<usize> = (0..layers.len()).filter(has_gpu_experts).take(options.cpu_experts).collect();

        let graph = &self.fused.graph;
        let backends = resolved.iter().map(|device| settings.backend(device)).collect::<Result<Vec<_>>>()?;
        let cpu = devices.iter().position(|&device| device == Device::Cpu);
        let device_of = |step: &Step, role: Role| {
            let owner = owner(role.layer);
            cpu.filter(|_| !backends[owner].supports(graph, step)).unwrap_or(owner)
        };
        let Placed { parts, schedule } = place(&self.fused, devices.len(), device_of).map_err(Error::from_backend)?;
        let offloaded_steps = self.fused.roles().filter(|(_, role)| role.is_routed && offloaded.contains(&role.layer));
        let offloaded_nodes: HashSet<_> = offloaded_steps.map(|(step, _)| step.nodes[0]).collect();

        // An embedding model's head has no step, so its outputs come from the last layer's device.
        let last_role = self.fused.roles().map(|(_, role)| role.layer).max().unwrap_or(0);

        let mut assignments = Vec::new();
        for (index, mut fused) in parts.into_iter().enumerate() {
            fused.offload(|step| offloaded_nodes.contains(&step.nodes[0]));
            let Range { start, end } = ranges.get(index).cloned().unwrap_or(0..0);
            let lacks_gpu_kernel = |step: &&Step| !backends.iter().all(|backend| backend.supports(graph, step));
            let mut assignment = DeviceAssignment {
                device: devices[index],
                resolved: resolved[index].clone(),
                label: resolved[index].label(devices[index], settings.cpu),
                layers: start..end.min(layers.len() - 1),
                has_head: (start..end).contains(&last_role),
                expert_layers: if cpu == Some(index) { offloaded.len() } else { 0 },
                offload: settings.offload(&fused, &self.spec.checkpoint, options)?,
                fallback_ops: fused.steps.iter().filter(lacks_gpu_kernel).map(|step| step.op(graph)).collect(),
                mapped_bytes: 0,
                memory: Memory::default(),
                compiled: None,
                fused,
            };
            self.compile(&mut assignment, settings)?;
            assignments.push(assignment);
        }
        charge_offloaded_experts(&mut assignments, settings.batch);
        Ok((assignments, schedule))
    }

    /// Compiles a device's part, and notes the memory that it takes with whatever else runs there.
    fn compile(&self, assignment: &mut DeviceAssignment, settings: Settings) -> Result<()> {
        if assignment.fused.steps.is_empty() {
            assignment.memory = Memory::default();
            return Ok(());
        }
        let compiled = settings.compile_part(assignment, &self.spec.checkpoint)?;
        assignment.memory = match assignment.has_head {
            true => self.memory_beside_head(&*compiled, &assignment.resolved, settings)?,
            false => compiled.memory(),
        };
        assignment.compiled = Some(compiled);
        Ok(())
    }

    /// The memory of the part that has the head, with the vision tower and the draft model that share its device.
    fn memory_beside_head(
        &self,
        part: &dyn CompiledModel,
        device: &ResolvedDevice,
        settings: Settings,
    ) -> Result<Memory> {
        let mut memory = part.memory();
        if let Some(projector) =
            self.spec.projector.as_ref().filter(|projector| !(projector.is_on_cpu && device.is_gpu()))
        {
            let settings = projector.settings(settings, projector.budgeted_image_tokens());
            let tower = settings.compile(device, projector.fused.clone(), &projector.tower.checkpoint)?.memory();
            memory.weights += tower.weights;
            memory.working += tower.working + (tower.page + tower.page_extra) * settings.context.div_ceil(PAGE_TOKENS);
        }
        if let Some(draft_model) = &self.spec.draft_model {
            let drafter = settings.compile(device, draft_model.fused.clone(), &draft_model.checkpoint)?.memory();
            memory.weights += drafter.weights;
            memory.working += drafter.working;
            // It drafts on a fork of each sequence.
            memory.slot += 2 * drafter.slot;
            memory.page += drafter.page;
            memory.draft_page += drafter.page;
            memory.page_extra += drafter.page_extra;
        }
        Ok(memory)
    }
}

/// Adds the experts that GPUs have offloaded to the memory of the CPU, which has just been compiled.
fn charge_offloaded_experts(assignments: &mut [DeviceAssignment], batch: usize) {
    let hosts = || assignments.iter().flat_map(|assignment| &assignment.offload).map(|offload| &offload.host);
    let weights: usize = hosts().flat_map(|host| host.steps()).map(OffloadedStep::resident_bytes).sum();
    let working: usize = hosts().map(|host| host.working_bytes(batch)).sum();
    if let Some(cpu) = assignments.iter_mut().find(|assignment| assignment.device == Device::Cpu) {
        cpu.memory.weights += weights;
        cpu.memory.working += working;
    }
}

/// Refuses a list of devices that cannot share a model of this many layers, or that does not match the memory limits.
fn check_device_list(options: &LoadOptions, layers: usize) -> Result<()> {
    let LoadOptions { devices, memory_limits, .. } = options;
    let refuse = |message: String| Err(Error::InvalidOption(message));
    let named = devices.len();
    let must_be_alone = devices.iter().find(|device| matches!(device, Device::Auto | Device::Reference));
    if let Some(device) = must_be_alone.filter(|_| named > 1) {
        return refuse(format!("{device} cannot be one of several devices; list cpu, cuda[:N] and wgpu[:N]"));
    }
    if named > layers + 1 {
        return refuse(format!("{named} devices are too many for a model of {layers} layers and a head"));
    }
    let sizes = memory_limits.len();
    let has_host_size = sizes == named + 1 && options.cpu_experts > 0 && !devices.contains(&Device::Cpu);
    if ![0, 1, named].contains(&sizes) && !has_host_size {
        let example = (0..sizes).map(|index| Device::Cuda(index).to_string()).collect::<Vec<_>>().join(",");
        return refuse(format!("--memory-limit has {sizes} sizes; name as many devices, as in --device {example}"));
    }
    Ok(())
}

/// The layers of each named device, where the head counts as one more: as `--split` says, or else by the devices'
/// memory.
fn layer_ranges(options: &LoadOptions, layers: &[LayerBytes], roster: &Roster) -> Result<Vec<Range<usize>>> {
    if !options.split.is_empty() {
        return split_by_shares(layers.len() - 1, &options.split, roster.named);
    }
    // Which layers lie on GPUs is not yet known, so this assumes that the first ones with experts do.
    let mut sizes: Vec<f64> = layers.iter().map(|layer| layer.experts as f64 + layer.rest as f64).collect();
    for (size, layer) in sizes.iter_mut().zip(layers).filter(|(_, layer)| layer.experts > 0).take(options.cpu_experts) {
        *size = layer.rest as f64;
    }
    // A device that does not tell its memory is taken to be like the smallest of the others.
    let shares: Vec<Option<u64>> = (0..roster.named).map(|device| roster.budget.fair_share(device)).collect();
    let smallest = shares.iter().flatten().copied().min().unwrap_or(u64::MAX);
    let memory = |(share, &device): (Option<u64>, &Device)| DeviceMemory {
        bytes: share.unwrap_or(smallest).max(1) as f64,
        can_overflow: device == Device::Cpu,
    };
    Ok(split_by_memory(&sizes, &Vec::from_iter(shares.into_iter().zip(&roster.devices).map(memory))))
}

/// The error for `--activations fp8` when no matmul would take FP8 activations.
fn fp8_refusal(assignments: &[DeviceAssignment]) -> Error {
    let has_fp8 = |assignment: &&DeviceAssignment| {
        assignment.resolved.target().and_then(|target| target.card).is_some_and(|card| card.has_fp8())
    };
    let why = match assignments.iter().find(has_fp8) {
        None => format!(
            "needs an NVIDIA card of compute capability 8.9 or later through CUDA, not {}",
            assignments[0].label
        ),
        Some(DeviceAssignment { label, .. }) => {
            format!("needs FP8 weights, on data-centre cards with a scale for each 128, and {label} has none")
        }
    };
    Error::InvalidOption(format!("--activations fp8 {why}; use --activations auto"))
}
