//! A model's graphs, built from headers alone: all that loading, `info` and `dump` start from.

use tensorweld_codegen::{Fused, fuse};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;
use tensorweld_models::{Extras, Model, VisionTower};

use super::Settings;
use super::drafter::{WithDrafter, is_built_in};
use super::passes::Passes;
use super::projector::Projector;
use super::settings::MAX_BATCH;
use crate::adapters::AdapterFiles;
use crate::{Error, LoadOptions, Result};

/// A model with its drafter and its vision tower, before any device is chosen.
pub(crate) struct ModelSpec {
    /// The model's tensors, joined with those of [`drafter`](Self::drafter) and of the adapters.
    pub checkpoint: Checkpoint,
    /// The model's own file.
    pub file: Checkpoint,
    pub model: Model,
    /// The second file from which a drafter is built into the model's graph.
    pub drafter: Option<Checkpoint>,
    pub draft_model: Option<DraftModelSpec>,
    pub projector: Option<Projector>,
    pub adapters: AdapterFiles,
    pub passes: Passes,
    /// This rank's part of the lowered graph, if the model is sharded.
    pub shard: Option<Graph>,
}

/// A separate, smaller model that drafts.
pub(crate) struct DraftModelSpec {
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub fused: Fused,
}

impl ModelSpec {
    /// Builds the graphs that the options ask for. A vision projector on its own gives its tower, to be inspected.
    pub fn new(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        if VisionTower::is_alone_in(checkpoint) {
            if !options.lora.is_empty() || !options.adapters.is_empty() {
                return Err(Error::InvalidOption("a vision projector takes no adapters".into()));
            }
            let tower = VisionTower::build(checkpoint, None).map_err(Error::from_family)?;
            return Ok(Self::from_graph(&tower.checkpoint, tower.model, options));
        }
        let adapters = AdapterFiles::open(options)?;
        let spec = Self::of_model(checkpoint, options, &adapters)?;
        let checkpoint = spec.checkpoint.with_tensors(spec.model.adapter_tensors.iter().cloned())?;
        Ok(Self { checkpoint, adapters, ..spec })
    }

    /// The spec of a model whose checkpoint does not yet have the tensors of its adapters.
    fn of_model(checkpoint: &Checkpoint, options: &LoadOptions, adapters: &AdapterFiles) -> Result<Self> {
        let families = &options.registry.families;
        let passes = Passes::new(options);
        let projector = Projector::find(checkpoint, options, passes)?;
        let drafter = options.drafter.as_deref().filter(|_| !options.no_drafts);
        let drafter = drafter.map(Checkpoint::open_drafter).transpose()?;
        let extras = Extras {
            mtp_head: !options.no_drafts && drafter.is_none(),
            drafter: None,
            image_width: projector.as_ref().map(|projector| projector.tower.model.vocabulary),
            projector_type: projector.as_ref().map(|projector| projector.tower.model.family),
            context: options.context,
            lora: &adapters.constant,
            adapters: &adapters.optional,
        };
        let model = families.build_with(checkpoint, extras).or_else(|why| {
            let without_mtp =
                families.build_with(checkpoint, Extras { mtp_head: false, ..extras }).map_err(Error::from_family);
            without_mtp.inspect(|_| tracing::warn!("the model's MTP head is not used: {why}"))
        })?;
        if let Some(context) = options.context.filter(|&context| context > model.context_length) {
            tracing::warn!("the context is {} tokens, the model's own limit, not {context}", model.context_length);
        }

        if model.pooler.is_some() {
            if drafter.is_some() {
                return Err(Error::InvalidOption("an embedding model or a reranker takes no drafter".into()));
            }
            return Ok(Self { projector, ..Self::from_graph(checkpoint, model, options) });
        }

        let mut spec = Self { projector, ..Self::from_graph(checkpoint, model, options) };
        let with_drafter = match drafter {
            Some(drafter) if is_built_in(&drafter) => Some(WithDrafter::new(families, checkpoint, extras, drafter)?),
            Some(checkpoint) => {
                let model = families.build(&checkpoint).map_err(Error::from_family)?;
                let fused = passes.fused(&model.graph, &checkpoint)?;
                spec.draft_model = Some(DraftModelSpec { checkpoint, model, fused });
                None
            }
            None if options.no_drafts || spec.model.has_built_in_drafter() => None,
            None => WithDrafter::find(families, checkpoint, extras),
        };
        if let Some(WithDrafter { checkpoint, model, drafter }) = with_drafter {
            spec = Self { checkpoint, model, drafter: Some(drafter), ..spec };
        }
        Ok(spec)
    }

    /// The spec of a graph that is already built, with no drafter and no vision tower.
    pub fn from_graph(checkpoint: &Checkpoint, model: Model, options: &LoadOptions) -> Self {
        Self {
            checkpoint: checkpoint.clone(),
            file: checkpoint.clone(),
            model,
            drafter: None,
            draft_model: None,
            projector: None,
            adapters: AdapterFiles::default(),
            passes: Passes::new(options),
            shard: None,
        }
    }

    /// The settings that the options ask for, before memory has a say.
    pub fn settings(&self, options: &LoadOptions) -> Result<Settings> {
        let mut settings = Settings::new(options, self.model.context_length)?;
        // An image that cannot be split needs room in one batch, beside the requests that decode.
        if let Some(projector) = self.projector.as_ref().filter(|_| self.model.sees_whole_images()) {
            let needed = projector.max_image_tokens(false) + settings.sequences;
            settings.batch = settings.batch.max(needed).min(settings.context);
        }
        if self.model.is_bidirectional() {
            settings.context = settings.context.min(MAX_BATCH);
            settings.batch = settings.batch.max(settings.context);
        }
        Ok(settings)
    }

    /// The steps of the model or of its shard, after every pass.
    pub fn fused(&self) -> Result<Fused> {
        match &self.shard {
            Some(graph) => Ok(fuse(graph.clone())),
            None => self.passes.fused(&self.model.graph, &self.checkpoint),
        }
    }
}
