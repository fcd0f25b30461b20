//! The settings that all vision towers have.

use tensorweld_graph::{Scope, Weights};
use tensorweld_images::{Patching, PixelOrder};

use super::processor::{Layout, ProcessorDefaults, read_patching};
use crate::source::MAX_LAYERS;
use crate::{Key, Result, Source};

const MAX_HIDDEN_SIZE: usize = 1 << 16;
const MAX_HEADS: usize = 1 << 10;
/// The maximum number of pixels on a patch's side.
const MAX_PATCH_SIZE: usize = 64;
/// The maximum number of patches on the side of a window that is merged into one token.
pub(super) const MAX_MERGE_SIZE: usize = 8;

pub(super) const INTERMEDIATE_SIZE: Key<'static> = ("vision.feed_forward_length", &["vision_config.intermediate_size"]);

/// A tower's settings, named as in transformers' `vision_config`.
pub(super) struct Config {
    /// The number of layers.
    pub depth: usize,
    pub hidden_size: usize,
    /// The size of an output embedding, which is the language model's hidden size.
    pub out_hidden_size: usize,
    /// The epsilon of the norms.
    pub eps: f32,
    pub patching: Patching,
    /// The layers whose output has a DeepStack merger, in the order of those mergers' numbers in a folder.
    pub deepstack_visual_indexes: Vec<usize>,
}

impl Config {
    /// Reads the settings of Qwen's or GLM's tower, which also take videos.
    pub fn read_with_frames(source: &Source<'_>, default_eps: f32, processor: &ProcessorDefaults) -> Result<Self> {
        source.require_if_present(("", &["vision_config.temporal_patch_size"]), 2usize)?;
        // The axes of the patch embedding's weight show the order in which it expects a patch's pixels.
        let order = match stored_shape(source, "v.patch_embd.weight")? {
            [_, _, _, _] => PixelOrder::OneFrame,
            [_, 2, _, _, 3] => PixelOrder::ColourLast,
            _ => PixelOrder::ColourFirst,
        };
        let merge = read_size(source, "spatial_merge_size", "spatial_merge_size", MAX_MERGE_SIZE)?;
        Ok(Self {
            depth: read_depth(source, "depth")?,
            hidden_size: read_hidden_size(source, "hidden_size")?,
            out_hidden_size: source.size(("vision.projection_dim", &["vision_config.out_hidden_size"]))?,
            eps: read_eps(source, "rms_norm_eps", default_eps)?,
            patching: read_patching(source, processor, Layout { patch: read_patch_size(source)?, merge, order })?,
            deepstack_visual_indexes: Vec::new(),
        })
    }

    /// The scope of each layer, in order.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.depth).map(move |layer| s.child(&format!("v.blk.{layer}")))
    }
}

/// A size from 1 to `max`, by its GGUF key after `clip.vision.` and its field in `vision_config`.
pub(super) fn read_size(source: &Source<'_>, gguf_key: &str, field: &str, max: usize) -> Result<usize> {
    source.size_up_to((&format!("vision.{gguf_key}"), &[&format!("vision_config.{field}")]), max)
}

pub(super) fn read_depth(source: &Source<'_>, field: &str) -> Result<usize> {
    read_size(source, "block_count", field, MAX_LAYERS)
}

pub(super) fn read_hidden_size(source: &Source<'_>, field: &str) -> Result<usize> {
    read_size(source, "embedding_length", field, MAX_HIDDEN_SIZE)
}

pub(super) fn read_heads(source: &Source<'_>, field: &str) -> Result<usize> {
    read_size(source, "attention.head_count", field, MAX_HEADS)
}

pub(super) fn read_patch_size(source: &Source<'_>) -> Result<usize> {
    read_size(source, "patch_size", "patch_size", MAX_PATCH_SIZE)
}

pub(super) fn read_eps(source: &Source<'_>, field: &str, default: f32) -> Result<f32> {
    source.positive(("vision.attention.layer_norm_epsilon", &[&format!("vision_config.{field}")]), Some(default))
}

/// The base of a RoPE that follows rows and columns, and has no scaling.
pub(super) fn read_axial_rope_theta(source: &Source<'_>, default: f32) -> Result<f32> {
    let rope_type: Key<'_> = ("", &["vision_config.rope_parameters.rope_type"]);
    if source.get(rope_type)? != Some("default") {
        source.require_if_present(rope_type, "axial")?;
    }
    source.positive(("", &["vision_config.rope_parameters.rope_theta", "vision_config.rope_theta"]), Some(default))
}

/// Refuses a file whose MLPs have another activation than GELU with tanh. `field` names it in `vision_config`.
pub(super) fn require_gelu(source: &Source<'_>, field: &str) -> Result<()> {
    source.require_if_present(("", &[&format!("vision_config.{field}")]), "gelu_pytorch_tanh")?;
    source.require_if_present(("use_gelu", &[]), true)?;
    source.require_if_present(("use_silu", &[]), false)
}

/// The length of the first axis of the tensor with this GGUF name: for a matrix, its outputs.
pub(super) fn leading_axis(source: &Source<'_>, name: &str) -> Result<usize> {
    Ok(source.find(name)?.shape.axes()[0])
}

/// The axes of a tensor in its file, where a convolution's are not yet flattened.
pub(super) fn stored_shape<'a>(source: &Source<'a>, name: &str) -> Result<&'a [usize]> {
    Ok(source.checkpoint.tensor(&source.find(name)?.tensor).map_or(&[], |tensor| &tensor.shape))
}
