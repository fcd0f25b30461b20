//! Finds a model's vision tower, and settles how it runs.

use std::path::Path;

use tensorweld_codegen::{Fused, KvCacheType, fuse};
use tensorweld_cpu as cpu;
use tensorweld_formats::Checkpoint;
use tensorweld_models::VisionTower;

use super::blueprint::{Passes, Settings, count};
use crate::{Error, LoadOptions, Result};

/// The tokens of an image that memory is set aside for. A GPU takes it at once, so there this is also the default limit.
const USUAL_TOKENS: usize = 4096;

pub(crate) struct Projector {
    pub checkpoint: Checkpoint,
    pub tower: VisionTower,
    pub fused: Fused,
    /// Whether it stays off the GPU that has the head.
    pub is_on_cpu: bool,
    most_tokens: Option<usize>,
}

impl Projector {
    /// The one that is named, or else the model's own, or else the first beside it that fits.
    pub(super) fn find(model: &Checkpoint, options: &LoadOptions, passes: Passes) -> Result<Option<Self>> {
        let most_tokens = count("an image's tokens", options.image_tokens, usize::MAX)?;
        let build = |checkpoint: Checkpoint| -> Result<Self> {
            let path = checkpoint.path().display();
            let refuse = |why| Error::Model(format!("{path} cannot be this model's projector: {why}"));
            let tower = VisionTower::build(&checkpoint, Some(model)).map_err(refuse)?;
            let fused = fuse(Passes { rotates_cache: false, ..passes }.lower(&tower.model.graph, &checkpoint)?);
            Ok(Self { checkpoint, tower, fused, is_on_cpu: options.projector_on_cpu, most_tokens })
        };
        let open = |path: &Path| build(Checkpoint::open(path)?);
        match &options.projector {
            _ if options.no_images => Ok(None),
            Some(path) => open(path).map(Some),
            None if !VisionTower::suits(model) => Ok(None),
            None => {
                let (own, beside) = (VisionTower::is_in(model).then(|| build(model.clone())), model.projectors());
                let mut candidates = own.into_iter().chain(beside.iter().map(|path| open(path)));
                Ok(candidates
                    .find_map(|it| it.inspect_err(|why| tracing::warn!("a projector is passed over: {why}")).ok()))
            }
        }
    }

    /// The most tokens that an image is scaled to.
    pub fn most_tokens(&self, is_on_gpu: bool) -> usize {
        let usual = if is_on_gpu { USUAL_TOKENS } else { usize::MAX };
        self.most_tokens.unwrap_or(usual).min(self.tower.patching.most_tokens())
    }

    /// Those that the memory budget counts.
    pub fn budgeted_tokens(&self) -> usize {
        self.most_tokens(true)
    }

    /// For images of up to `tokens`, given the model's own settings.
    pub fn settings(&self, Settings { cpu, context, activations }: Settings, tokens: usize) -> Settings {
        let patches = tokens.min(context) * self.tower.patching.window();
        let cache = if cpu.cache == KvCacheType::F32 { KvCacheType::F32 } else { KvCacheType::F16 };
        Settings { cpu: cpu::Settings { batch: patches, cache, ..cpu }, context: patches, activations }
    }
}
