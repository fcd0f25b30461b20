//! Reads how a tower's images are resized, normalised and cut into patches: from a GGUF projector's keys, or from the
//! settings of a folder's image processor.

use tensorweld_formats::{FromValue, Metadata};
use tensorweld_graph::{Weights, ensure};
use tensorweld_images::{Fit, Patching, PixelOrder};

use crate::{Result, Source};

/// The maximum number of tokens in an image.
const MAX_TOKENS: usize = 1 << 16;
/// CLIP's normalisation, which transformers uses where a processor's settings have none.
pub(super) const CLIP_NORMALISATION: Normalisation =
    Normalisation { mean: [0.481_454_66, 0.457_827_5, 0.408_210_73], std: [0.268_629_54, 0.261_302_6, 0.275_777_1] };
/// The limits on an image's pixels, where the settings of Qwen's processor have none.
const QWEN_MIN_PIXELS: usize = 56 * 56;
const QWEN_MAX_PIXELS: usize = 28 * 28 * 1280;
/// Pillow's number for bicubic resampling.
const BICUBIC: usize = 3;

/// What a tower's image processor does, as its publisher configures it. A file without such settings gets these.
pub(super) struct ProcessorDefaults {
    pub fit: Fit,
    /// The minimum number of tokens in an image.
    pub min_tokens: usize,
    /// The maximum number of tokens in an image.
    pub max_tokens: usize,
    pub normalisation: Normalisation,
}

/// The mean and the standard deviation of red, green and blue, for levels from 0 to 1.
#[derive(Clone, Copy)]
pub(super) struct Normalisation {
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

/// `patch` is the number of pixels on a patch's side, and `merge` the number of patches on the side of a token's
/// window.
pub(super) fn read_patching(
    source: &Source<'_>,
    defaults: &ProcessorDefaults,
    patch: usize,
    merge: usize,
) -> Result<Patching> {
    let pixels_per_token = (patch * merge).pow(2);
    let pixel_limits;
    let Normalisation { mean, std } = if let Some(processor) = Processor::open(source)? {
        processor.check(patch, merge)?;
        pixel_limits = processor.pixel_limits(defaults, pixels_per_token)?;
        processor.normalisation()?
    } else {
        let min_pixels =
            source.get(("vision.image_min_pixels", &[]))?.unwrap_or(defaults.min_tokens * pixels_per_token);
        let max_pixels =
            source.get(("vision.image_max_pixels", &[]))?.unwrap_or(defaults.max_tokens * pixels_per_token);
        pixel_limits = [min_pixels, max_pixels];
        let levels = |key: &str, default| per_channel(key, source.get((&format!("vision.{key}"), &[]))?, default);
        Normalisation {
            mean: levels("image_mean", defaults.normalisation.mean)?,
            std: levels("image_std", defaults.normalisation.std)?,
        }
    };
    let is_valid = mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|&std| std > 0.0 && std.is_finite());
    ensure!(is_valid, "image_mean is {mean:?} and image_std {std:?}; expected numbers, the latter above zero");

    // The axes of the patch embedding's weight show the order in which it expects a patch's pixels.
    let patch_embedding = source.checkpoint.tensor(&source.find("v.patch_embd.weight")?.tensor);
    let order = match patch_embedding.map(|tensor| &tensor.shape[..]) {
        Some([_, _, _, _]) => PixelOrder::OneFrame,
        Some([_, 2, _, _, 3]) => PixelOrder::ColourLast,
        _ => PixelOrder::ColourFirst,
    };
    let pixels = pixel_limits.map(|pixels| pixels.clamp(1, MAX_TOKENS * pixels_per_token));
    Ok(Patching { patch, merge, fit: defaults.fit, pixels, mean, deviation: std, order })
}

/// The setting `key` as a value for each of red, green and blue.
fn per_channel(key: &str, given: Option<Vec<f32>>, default: [f32; 3]) -> Result<[f32; 3]> {
    let given = given.unwrap_or(default.into());
    ensure!(given.len() == 3, "{key} is {given:?}; expected a number for each of three colours");
    Ok([given[0], given[1], given[2]])
}

/// The settings of a folder's image processor.
struct Processor {
    metadata: Metadata,
    /// The prefix of the processor's fields in `metadata`.
    prefix: &'static str,
}

impl Processor {
    /// Opens the folder's settings, if it has any. As in transformers, those inside `processor_config.json` take
    /// precedence over `preprocessor_config.json`.
    fn open(source: &Source<'_>) -> Result<Option<Self>> {
        for (file, prefix) in [("processor_config.json", "image_processor."), ("preprocessor_config.json", "")] {
            let path = source.checkpoint.path().join(file);
            let metadata = path.is_file().then(|| Metadata::open(&path)).transpose()?;
            if let Some(metadata) = metadata.filter(|metadata| metadata.keys().any(|key| key.starts_with(prefix))) {
                return Ok(Some(Self { metadata, prefix }));
            }
        }
        Ok(None)
    }

    fn get<'a, T: FromValue<'a>>(&'a self, field: &str) -> Result<Option<T>> {
        Ok(self.metadata.get(&format!("{}{field}", self.prefix))?)
    }

    /// Refuses settings that would resize an image or cut it into patches in another way than the tower expects.
    fn check(&self, patch: usize, merge: usize) -> Result<()> {
        let sizes = [("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", 2)];
        for (field, supported) in sizes.into_iter().chain([("patch_expand_factor", 1), ("resample", BICUBIC)]) {
            let found = self.get(field)?.unwrap_or(supported);
            ensure!(found == supported, "the image processor's {field} is {found}; only {supported} is supported");
        }
        ensure!(
            self.get("do_resize")? != Some(false),
            "the image processor's do_resize is false; only true is supported"
        );
        Ok(())
    }

    /// The minimum and the maximum number of pixels in an image. GLM's processor counts tokens, and Qwen's counts
    /// pixels.
    fn pixel_limits(&self, defaults: &ProcessorDefaults, pixels_per_token: usize) -> Result<[usize; 2]> {
        if defaults.fit == Fit::Pad {
            let min_tokens = self.get("min_image_tokens")?.unwrap_or(defaults.min_tokens);
            let max_tokens = self.get("max_image_tokens")?.unwrap_or(defaults.max_tokens);
            return Ok([min_tokens, max_tokens].map(|tokens| tokens.saturating_mul(pixels_per_token)));
        }
        let first_present = |fields: [&str; 3]| fields.iter().find_map(|field| self.get(field).transpose()).transpose();
        Ok([
            first_present(["min_pixels", "size.shortest_edge", "size.min_pixels"])?.unwrap_or(QWEN_MIN_PIXELS),
            first_present(["max_pixels", "size.longest_edge", "size.max_pixels"])?.unwrap_or(QWEN_MAX_PIXELS),
        ])
    }

    /// The one normalisation that has the effect of the processor's two stages, rescaling and normalising.
    fn normalisation(&self) -> Result<Normalisation> {
        let levels = |field: &str, default| match self.get::<f32>(field) {
            Ok(Some(level)) => Ok([level; 3]),
            _ => per_channel(field, self.get(field)?, default),
        };
        let Normalisation { mean, std } = match self.get("do_normalize")? {
            Some(false) => Normalisation { mean: [0.0; 3], std: [1.0; 3] },
            _ => Normalisation {
                mean: levels("image_mean", CLIP_NORMALISATION.mean)?,
                std: levels("image_std", CLIP_NORMALISATION.std)?,
            },
        };
        let rescale_factor =
            if self.get("do_rescale")? == Some(false) { Some(1.0) } else { self.get::<f64>("rescale_factor")? };
        let brightest = rescale_factor.map_or(1.0, |factor| (255.0 * factor) as f32);
        Ok(Normalisation { mean: mean.map(|level| level / brightest), std: std.map(|level| level / brightest) })
    }
}
