//! A model's graphs, built from headers alone: all that loading, `info` and `dump` start from.

use tensorweld_codegen::Fused;
use tensorweld_formats::Checkpoint;
use tensorweld_models::{DFlash, Extras, Model, VisionTower};

use super::Settings;
use super::passes::Passes;
use super::projector::Projector;
use crate::{Error, LoadOptions, Result};

/// A model with its drafter and its vision tower, before any device is chosen.
pub(crate) struct ModelSpec {
    /// The model's tensors, joined with those of a DFlash drafter.
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub draft_model: Option<DraftModelSpec>,
    pub projector: Option<Projector>,
    pub passes: Passes,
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
            let tower = VisionTower::build(checkpoint, None).map_err(Error::from_family)?;
            return Ok(Self::from_graph(&tower.checkpoint, tower.model, options));
        }
        let families = &options.registry.families;
        let passes = Passes::new(options);
        let projector = Projector::find(checkpoint, options, passes)?;
        let drafter = options.drafter.as_deref().filter(|_| !options.no_drafts).map(Checkpoint::open).transpose()?;
        let dflash = drafter.as_ref().filter(|drafter| DFlash::is_in(drafter));
        let extras = Extras {
            mtp_head: !options.no_drafts && drafter.is_none(),
            dflash,
            image_width: projector.as_ref().map(|projector| projector.tower.model.vocabulary),
            context: options.context,
        };
        let model = families.build_with(checkpoint, extras).or_else(|why| {
            let without_mtp =
                families.build_with(checkpoint, Extras { mtp_head: false, ..extras }).map_err(Error::from_family);
            without_mtp.inspect(|_| tracing::warn!("the model's MTP head is not used: {why}"))
        })?;
        if let Some(context) = options.context.filter(|&context| context > model.context_length) {
            tracing::warn!("the context is {} tokens, the model's own limit, not {context}", model.context_length);
        }

        let mut spec = Self { projector, ..Self::from_graph(checkpoint, model, options) };
        if let Some(dflash) = dflash {
            spec.checkpoint = checkpoint.joined(DFlash::PREFIX, dflash)?;
        } else if let Some(checkpoint) = drafter {
            let model = families.build(&checkpoint).map_err(Error::from_family)?;
            let fused = passes.fused(&model.graph, &checkpoint)?;
            spec.draft_model = Some(DraftModelSpec { checkpoint, model, fused });
        }
        Ok(spec)
    }

    /// The spec of a graph that is already built, with no drafter and no vision tower.
    pub fn from_graph(checkpoint: &Checkpoint, model: Model, options: &LoadOptions) -> Self {
        Self { checkpoint: checkpoint.clone(), model, draft_model: None, projector: None, passes: Passes::new(options) }
    }

    /// The settings that the options ask for, before memory has a say.
    pub fn settings(&self, options: &LoadOptions) -> Result<Settings> {
        let mut settings = Settings::new(options, self.model.context_length)?;
        // An image that cannot be split needs room in one batch, beside the requests that decode.
        if let Some(projector) = self.projector.as_ref().filter(|_| self.model.sees_whole_images()) {
            let needed = projector.max_image_tokens(false) + settings.sequences;
            settings.batch = settings.batch.max(needed).min(settings.context);
        }
        Ok(settings)
    }

    /// The model's steps, after every pass.
    pub fn fused(&self) -> Result<Fused> {
        self.passes.fused(&self.model.graph, &self.checkpoint)
    }
}
