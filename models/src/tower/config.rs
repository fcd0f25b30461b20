//! The settings that all vision towers have.

use tensorweld_graph::{Scope, ensure};
use tensorweld_images::Patching;

use super::processor::{ProcessorDefaults, read_patching};
use crate::source::MAX_LAYERS;
use crate::{Key, Result, Source};

const MAX_HIDDEN_SIZE: usize = 1 << 16;
const MAX_HEADS: usize = 1 << 10;
/// The maximum number of pixels on a patch's side.
const MAX_PATCH_SIZE: usize = 64;
/// The maximum number of patches on the side of a window that is merged into one token.
const MAX_MERGE_SIZE: usize = 4;

/// A tower's settings, named as in transformers' `vision_config`.
pub(super) struct Config {
    /// The number of layers.
    pub depth: usize,
    pub hidden_size: usize,
    pub num_heads: usize,
    /// The size of an output embedding, which is the language model's hidden size.
    pub out_hidden_size: usize,
    /// The epsilon of the norms.
    pub eps: f32,
    pub rope_theta: f32,
    pub patching: Patching,
}

impl Config {
    pub fn read(source: &Source<'_>, default_eps: f32, processor: &ProcessorDefaults) -> Result<Self> {
        let size_up_to = |gguf_key: &str, field: &str, max: usize| {
            source.size_up_to((&format!("vision.{gguf_key}"), &[&format!("vision_config.{field}")]), max)
        };
        let hidden_size = size_up_to("embedding_length", "hidden_size", MAX_HIDDEN_SIZE)?;
        let num_heads = size_up_to("attention.head_count", "num_heads", MAX_HEADS)?;
        ensure!(
            hidden_size.is_multiple_of(4 * num_heads),
            "{num_heads} heads in a width of {hidden_size} cannot turn with rows and columns"
        );
        source.require_if_present(("", &["vision_config.temporal_patch_size"]), 2usize)?;
        let rope_type: Key<'_> = ("", &["vision_config.rope_parameters.rope_type"]);
        if source.get(rope_type)? != Some("default") {
            source.require_if_present(rope_type, "axial")?;
        }
        let patch_size = size_up_to("patch_size", "patch_size", MAX_PATCH_SIZE)?;
        let merge_size = size_up_to("spatial_merge_size", "spatial_merge_size", MAX_MERGE_SIZE)?;
        let eps: Key<'_> = ("vision.attention.layer_norm_epsilon", &["vision_config.rms_norm_eps"]);
        let rope_theta: Key<'_> = ("", &["vision_config.rope_parameters.rope_theta", "vision_config.rope_theta"]);
        Ok(Self {
            depth: size_up_to("block_count", "depth", MAX_LAYERS)?,
            hidden_size,
            num_heads,
            out_hidden_size: source.size(("vision.projection_dim", &["vision_config.out_hidden_size"]))?,
            eps: source.positive(eps, Some(default_eps))?,
            rope_theta: source.positive(rope_theta, Some(10_000.0))?,
            patching: read_patching(source, processor, patch_size, merge_size)?,
        })
    }

    /// The scope of each layer, in order.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.depth).map(move |layer| s.child(&format!("v.blk.{layer}")))
    }
}
