//! Finds a model's vision tower, which llama.cpp calls its projector, and settles how that runs.

use std::path::Path;

use tensorweld_codegen::{Fused, KvCacheType};
use tensorweld_formats::Checkpoint;
use tensorweld_models::VisionTower;

use super::passes::Passes;
use super::settings::{Settings, check_count};
use crate::{Error, LoadOptions, Result};

/// The tokens of an image that memory is set aside for. A GPU allocates that at once, so there it is also the default
/// limit.
const BUDGETED_IMAGE_TOKENS: usize = 4096;

/// A vision tower with its fused steps.
pub(crate) struct Projector {
    pub tower: VisionTower,
    pub fused: Fused,
    /// Whether it runs on the CPU even if a GPU has the model's head.
    pub is_on_cpu: bool,
    /// The user's limit on the tokens of an image.
    requested_max_tokens: Option<usize>,
}

impl Projector {
    /// The projector that the options name, or else the model's own, or else the first beside its file that fits it.
    pub(super) fn find(model: &Checkpoint, options: &LoadOptions, passes: Passes) -> Result<Option<Self>> {
        let projector = Self::search(model, options, passes)?;
        if let Some((projector, tokens)) = projector.as_ref().zip(options.image_tokens) {
            projector.tower.patching.within(tokens).map_err(|why| Error::InvalidOption(why.to_string()))?;
        }
        Ok(projector)
    }

    fn search(model: &Checkpoint, options: &LoadOptions, passes: Passes) -> Result<Option<Self>> {
        let requested_max_tokens = check_count("an image's tokens", options.image_tokens, usize::MAX)?;
        let build = |checkpoint: Checkpoint| -> Result<Self> {
            let path = checkpoint.path().display();
            let refuse = |why| Error::Model(format!("{path} cannot be this model's projector: {why}"));
            let tower = VisionTower::build(&checkpoint, Some(model)).map_err(refuse)?;
            let fused = Passes { rotates_kv_cache: false, ..passes }.fused(&tower.model.graph, &tower.checkpoint)?;
            Ok(Self { tower, fused, is_on_cpu: options.projector_on_cpu, requested_max_tokens })
        };
        let open = |path: &Path| build(Checkpoint::open(path)?);
        if options.no_images {
            return Ok(None);
        }
        if let Some(path) = &options.projector {
            return open(path).map(Some);
        }
        if !VisionTower::suits(model) {
            return Ok(None);
        }
        let own = VisionTower::is_in(model).then(|| build(model.clone()));
        let neighbours = model.projectors();
        for candidate in own.into_iter().chain(neighbours.iter().map(|path| open(path))) {
            match candidate {
                Ok(projector) => return Ok(Some(projector)),
                Err(why) => tracing::warn!("a projector is passed over: {why}"),
            }
        }
        Ok(None)
    }

    /// The most tokens that an image is scaled to.
    pub fn max_image_tokens(&self, is_on_gpu: bool) -> usize {
        let default = if is_on_gpu { BUDGETED_IMAGE_TOKENS } else { usize::MAX };
        self.requested_max_tokens.unwrap_or(default).min(self.tower.patching.max_tokens())
    }

    /// The tokens of the largest image that the memory budget allows for.
    pub fn budgeted_image_tokens(&self) -> usize {
        self.max_image_tokens(true)
    }

    /// The tower's settings for images of up to `tokens` tokens, given the model's own. An image is one forward pass,
    /// and its KV cache is never quantised.
    pub fn settings(&self, model: Settings, tokens: usize) -> Settings {
        let patches = tokens.min(model.context) * self.tower.patching.window();
        let kv_cache = if model.kv_cache == KvCacheType::F32 { KvCacheType::F32 } else { KvCacheType::F16 };
        Settings { batch: patches, context: patches, sequences: 1, kv_cache, ..model }
    }
}
