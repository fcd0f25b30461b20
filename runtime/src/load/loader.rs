//! Loads each device's part of a model, and joins the parts into one model runner.

use std::collections::HashSet;
use std::sync::Arc;

use tensorweld_codegen::offload::ExpertCounters;
use tensorweld_codegen::{LoadSettings, PipelineSchedule};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{MIN_RING_BATCH, NodeId};
use tensorweld_models::{Families, Model, Pooler};

use super::batch_invariance::InvarianceCheck;
use super::executor::{KernelChoices, load_executor, self_checked};
use super::handshake::Shard;
use super::projector::Projector;
use super::ranks::Ranks;
use super::spec::DraftModelSpec;
use super::{LoadProgress, ModelSpec, Placement, ProgressListener, Settings};
use crate::adapters::AdapterChoices;
use crate::device::{Machine, ResolvedDevice};
use crate::kv_cache::{CacheLimits, Capacity};
use crate::runner::{DevicePart, ModelRunner, StepLayout};
use crate::vision::{VisionConfig, VisionEncoder};
use crate::{Error, LoadOptions, Result};

/// A model on its devices.
pub(crate) struct Loaded {
    pub runner: ModelRunner,
    /// A separate draft model, on the device of the head.
    pub draft_model: Option<ModelRunner>,
    /// The devices, in words.
    pub device: String,
    /// Why those devices, where that is more than the user's word.
    pub device_reason: Option<String>,
    /// A description of all that decides the bits and the layout of the KV cache, apart from the model's files.
    pub numerics: String,
    /// The files besides the model's own that affect the KV cache: a vision tower and a drafter in the model's graph.
    pub companions: Vec<Checkpoint>,
    pub adapters: AdapterChoices,
    /// See [`Placement::parallel`].
    pub parallel: usize,
    pub cache_limits: CacheLimits,
    pub has_experts: bool,
    pub family: &'static str,
    pub pooler: Option<Pooler>,
    pub expert_counters: Vec<Arc<ExpertCounters>>,
    pub layout: StepLayout,
}

impl Loaded {
    pub fn new(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        machine: &Machine,
        progress: ProgressListener,
    ) -> Result<Self> {
        Families::check_is_model(checkpoint).map_err(Error::from_family)?;
        let Some(ranks) = Ranks::start(checkpoint, options, machine)? else {
            return Self::of_spec(&ModelSpec::new(checkpoint, options)?, options, machine, None, progress);
        };
        let load =
            |shard: Shard| Self::of_spec(&shard.spec, &shard.options, &shard.machine, Some((&ranks, &shard)), progress);
        ranks.agree(checkpoint, options).and_then(load).inspect_err(|cause| ranks.abort(cause))
    }

    /// Loads a whole model, or rank 0's shard while the other ranks load theirs.
    fn of_spec(
        spec: &ModelSpec,
        options: &LoadOptions,
        machine: &Machine,
        ranks: Option<(&Arc<Ranks>, &Shard)>,
        progress: ProgressListener,
    ) -> Result<Self> {
        let mut placement = Placement::for_loading(spec, options, machine)?;
        for note in placement.notes().iter().filter(|_| ranks.is_none()) {
            tracing::info!("{note}");
        }
        let Placement { settings, capacity, .. } = placement;
        let load = LoadSettings {
            max_slots: capacity.slots,
            max_pages: capacity.pages,
            on_kernels: &|done, total| progress(LoadProgress::Kernels { done, total }),
            on_weights: &|done, total| progress(LoadProgress::Weights { done, total }),
            rank: None,
        };

        let mut invariance = InvarianceCheck::begin(&mut placement, &spec.checkpoint)?;
        let (mut runner, mut kernels, device) = loop {
            let (executor, kernels, device) = match ranks {
                Some((ranks, shard)) => ranks.load(shard, &mut placement, &invariance.mismatches, load)?,
                None => {
                    let (executor, kernels) = load_executor(spec, &mut placement, load)?;
                    (executor, kernels, placement.label())
                }
            };
            let mut runner =
                ModelRunner::new(&spec.model, executor, placement.settings.compile_options(), placement.capacity);
            if invariance.passes(&mut runner, &mut placement)? {
                break (runner, kernels, device);
            }
        };

        let head = &placement.head().resolved;
        let mut companions = Vec::new();
        if let Some(projector) = &spec.projector {
            let encoder = load_vision_tower(projector, &spec.model, head, settings, load, &mut kernels)?;
            check_images_fit(encoder.config, &runner)?;
            runner.vision = Some(encoder);
            companions.push(projector.tower.checkpoint.clone());
        }
        companions.extend(spec.drafter.clone());
        let draft_model = spec.draft_model.as_ref().map(|own| load_draft_model(own, &placement, load)).transpose()?;
        Ok(Self {
            numerics: numerics(spec, options, &placement, &runner, &kernels),
            layout: step_layout(spec, &placement, kernels.unquantised),
            expert_counters: placement.expert_counters(),
            runner,
            draft_model,
            device,
            device_reason: placement.reason,
            companions,
            adapters: spec.adapters.choices(),
            parallel: placement.parallel,
            cache_limits: placement.cache_limits,
            has_experts: placement.has_experts,
            family: spec.model.family,
            pooler: spec.model.pooler.clone(),
        })
    }
}

fn load_vision_tower(
    projector: &Projector,
    model: &Model,
    head: &ResolvedDevice,
    model_settings: Settings,
    load: LoadSettings<'_>,
    kernels: &mut KernelChoices,
) -> Result<VisionEncoder> {
    let Projector { tower, fused, .. } = projector;
    let checkpoint = &tower.checkpoint;
    tracing::info!("images are read by the tower in {}", checkpoint.path().display());
    let device = if projector.is_on_cpu && head.is_gpu() { &ResolvedDevice::Cpu } else { head };
    let max_tokens = projector.max_image_tokens(device.is_gpu());
    let compiled = projector.settings(model_settings, max_tokens).compile(device, fused.clone(), checkpoint)?;
    let compiled = self_checked(compiled, checkpoint)?;
    kernels.descriptions.extend(compiled.arithmetic());
    let steps = compiled.fused().steps.len();
    let executor =
        compiled.load(checkpoint, LoadSettings { max_pages: usize::MAX, ..load }).map_err(Error::from_backend)?;
    VisionEncoder::new(tower, executor, steps, max_tokens, model_settings.context, model.sees_whole_images())
}

/// Refuses a device whose forward passes are too small for an image that cannot be split.
fn check_images_fit(config: VisionConfig, runner: &ModelRunner) -> Result<()> {
    let tokens = config.patching.max_tokens().min(runner.context);
    let limit = runner.max_batch_tokens();
    if config.is_bidirectional && tokens > limit {
        return Err(Error::Device(format!(
            "an image's {tokens} tokens need one forward pass, and this device takes {limit}; pass --no-mmproj"
        )));
    }
    Ok(())
}

fn load_draft_model(spec: &DraftModelSpec, placement: &Placement, load: LoadSettings<'_>) -> Result<ModelRunner> {
    let DraftModelSpec { checkpoint, model, fused } = spec;
    let compiled = placement.settings.compile(&placement.head().resolved, fused.clone(), checkpoint)?;
    let executor = self_checked(compiled, checkpoint)?.load(checkpoint, load).map_err(Error::from_backend)?;
    // It drafts on a fork of each sequence.
    let capacity = Capacity { slots: 2 * placement.capacity.slots, ..placement.capacity };
    Ok(ModelRunner::new(model, executor, placement.settings.compile_options(), capacity))
}

/// See [`Loaded::numerics`].
fn numerics(
    spec: &ModelSpec,
    options: &LoadOptions,
    placement: &Placement,
    runner: &ModelRunner,
    kernels: &KernelChoices,
) -> String {
    let mut facts = vec![
        format!("{} activations", options.activations),
        format!("{} KV cache", options.kv_dtype),
        format!("built-in drafter {}", runner.has_builtin_drafter()),
        placement.arithmetic(),
    ];
    facts.extend(kernels.descriptions.iter().cloned());
    facts.extend(spec.adapters.describe_constant());
    facts.extend(spec.model.has_long_rope.then(|| "LongRoPE's long table".to_owned()));
    let has_windows = spec.model.graph.states().any(|(_, state)| state.extent().is_window());
    if has_windows && placement.settings.batch > MIN_RING_BATCH {
        facts.push(format!("ring buffers for batches of {}", placement.settings.batch));
    }
    if let Some((projector, config)) = spec.projector.as_ref().zip(runner.vision_config()) {
        facts.push(format!("{:?}, on the CPU {}", config.patching, projector.is_on_cpu));
    }
    facts.join("; ")
}

fn step_layout(spec: &ModelSpec, placement: &Placement, unquantised: HashSet<NodeId>) -> StepLayout {
    let assignments = &placement.assignments;
    let schedule = match &assignments[..] {
        // The reference has steps of its own, and so other stages than fusion made.
        [only] => PipelineSchedule::single_device(&only.fused),
        _ => placement.schedule.clone(),
    };
    StepLayout {
        parts: assignments
            .iter()
            .map(|own| DevicePart { label: own.label.clone(), fused: own.fused.clone() })
            .collect(),
        schedule,
        head_device: assignments.iter().position(|own| own.has_head).unwrap_or(0),
        unquantised,
        is_sharded: spec.shard.is_some(),
        kv_cache: placement.settings.kv_cache,
        checkpoint: spec.checkpoint.clone(),
    }
}
