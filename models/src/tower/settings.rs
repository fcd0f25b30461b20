//! What all towers have among their settings, and in those of their processor.

use tensorweld_formats::Metadata;
use tensorweld_graph::{Scope, Weights, ensure};
use tensorweld_images::{Patching, PixelOrder};

use super::Kind;
use crate::source::MAX_LAYERS;
use crate::{Result, Source};

/// The most pixels on a patch's side, patches on a window's, and tokens in an image.
const MOST_PATCH: usize = 64;
const MOST_MERGE: usize = 4;
const MOST_TOKENS: usize = 1 << 16;

pub(super) struct Config {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub output_width: usize,
    pub eps: f32,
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
        let sides = [
            up_to("patch_size", "patch_size", MOST_PATCH)?,
            up_to("spatial_merge_size", "spatial_merge_size", MOST_MERGE)?,
        ];
        Ok(Self {
            layers: up_to("block_count", "depth", MAX_LAYERS)?,
            width,
            heads,
            output_width: source.size(("vision.projection_dim", &["vision_config.out_hidden_size"]))?,
            eps: source
                .positive(("vision.attention.layer_norm_epsilon", &["vision_config.rms_norm_eps"]), Some(kind.eps))?,
            patching: patching(source, kind, sides)?,
        })
    }

    /// The scope of each layer, in order.
    pub fn blocks<'g>(&self, s: Scope<'g>) -> impl Iterator<Item = Scope<'g>> {
        (0..self.layers).map(move |layer| s.child(&format!("v.blk.{layer}")))
    }
}

/// A folder has these settings in a file of their own.
fn patching(source: &Source<'_>, kind: &Kind, [patch, merge]: [usize; 2]) -> Result<Patching> {
    let file = source.checkpoint.path().join("preprocessor_config.json");
    let own = file.is_file().then(|| Metadata::open(&file)).transpose()?;
    let (settings, token) = (own.as_ref().unwrap_or(source.checkpoint.metadata()), (patch * merge).pow(2));
    let held =
        |keys: &[&str]| keys.iter().map(|key| key.to_string()).find(|key| settings.contains(key)).unwrap_or_default();

    let limit = |end: &str, edge: &str, usual: usize| -> Result<usize> {
        let tokens = settings.get::<usize>(&format!("{end}_image_tokens"))?.map(|tokens| tokens.saturating_mul(token));
        let keys = [format!("clip.vision.image_{end}_pixels"), format!("{end}_pixels"), format!("size.{edge}_edge")];
        let pixels = tokens.or(settings.get(&held(&keys.each_ref().map(String::as_str)))?);
        Ok(pixels.unwrap_or(usual * token).clamp(1, MOST_TOKENS * token))
    };
    let colours = |key: &str, usual: [f32; 3]| -> Result<[f32; 3]> {
        let given: Vec<f32> = settings.get(&held(&[&format!("clip.vision.{key}"), key]))?.unwrap_or(usual.into());
        let is_sound =
            given.len() == 3 && given.iter().all(|level| level.is_finite() && (*level > 0.0 || key == "image_mean"));
        ensure!(is_sound, "{key} is {given:?}; expected a number for each of three colours");
        Ok([given[0], given[1], given[2]])
    };
    let first = source.checkpoint.tensor(&source.find("v.patch_embd.weight")?.tensor).map(|tensor| &tensor.shape[..]);
    let order = match first {
        Some([_, _, _, _]) => PixelOrder::OneFrame,
        Some([_, 2, _, _, 3]) => PixelOrder::ColourLast,
        _ => PixelOrder::ColourFirst,
    };
    let pixels = [limit("min", "shortest", kind.tokens[0])?, limit("max", "longest", kind.tokens[1])?];
    let (mean, deviation) = (colours("image_mean", kind.colours[0])?, colours("image_std", kind.colours[1])?);
    Ok(Patching { patch, merge, fit: kind.fit, pixels, mean, deviation, order })
}
