//! What all towers have among their settings.

use tensorweld_graph::{Scope, ensure};
use tensorweld_images::Patching;

use super::Kind;
use super::processor::patching;
use crate::source::MAX_LAYERS;
use crate::{Result, Source};

/// The most pixels on a patch's side, and patches on a window's.
const MAX_PATCH: usize = 64;
const MAX_MERGE: usize = 4;

pub(super) struct Config {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub output_width: usize,
    pub eps: f32,
    pub rope_base: f32,
    pub patching: Patching,
}

impl Config {
    pub fn read(source: &Source<'_>, kind: &Kind) -> Result<Self> {
        let up_to = |gguf: &str, json: &str, most: usize| {
            source.size_up_to((&format!("vision.{gguf}"), &[&format!("vision_config.{json}")]), most)
        };
        let (width, heads) =
            (up_to("embedding_length", "hidden_size", 1 << 16)?, up_to("attention.head_count", "num_heads", 1 << 10)?);
        ensure!(
            width.is_multiple_of(4 * heads),
            "{heads} heads in a width of {width} cannot turn with rows and columns"
        );
        source.require_if_present(("", &["vision_config.temporal_patch_size"]), 2usize)?;
        let scheme = ("", &["vision_config.rope_parameters.rope_type"][..]);
        if source.get(scheme)? != Some("default") {
            source.require_if_present(scheme, "axial")?;
        }
        let sides = [
            up_to("patch_size", "patch_size", MAX_PATCH)?,
            up_to("spatial_merge_size", "spatial_merge_size", MAX_MERGE)?,
        ];
        Ok(Self {
            layers: up_to("block_count", "depth", MAX_LAYERS)?,
            width,
            heads,
            output_width: source.size(("vision.projection_dim", &["vision_config.out_hidden_size"]))?,
            eps: source
                .positive(("vision.attention.layer_norm_epsilon", &["vision_config.rms_norm_eps"]), Some(kind.eps))?,
            rope_base: source.positive(
                ("", &["vision_config.rope_parameters.rope_theta", "vision_config.rope_theta"]),
                Some(10_000.0),
            )?,
            patching: patching(source, kind, sides)?,
        })
    }

    /// The scope of each layer, in order.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.layers).map(move |layer| s.child(&format!("v.blk.{layer}")))
    }
}
