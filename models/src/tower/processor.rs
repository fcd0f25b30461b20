//! Reads how a tower's images are resized, normalised and cut into patches: from a GGUF projector's keys, or from the
//! settings of a folder's image processor.

use std::fmt::Display;

use tensorweld_formats::{FromValue, Metadata};
use tensorweld_graph::ensure;
use tensorweld_images::{Filter, Fit, Patching, PixelOrder};

use crate::{Result, Source};

/// The maximum number of tokens in an image.
const MAX_TOKENS: usize = 1 << 16;
/// The normalisation that takes levels to the range from −1 to 1.
pub(super) const SYMMETRIC_NORMALISATION: Normalisation = Normalisation { mean: [0.5; 3], std: [0.5; 3] };
/// The normalisation that leaves levels in the range from 0 to 1.
pub(super) const NO_NORMALISATION: Normalisation = Normalisation { mean: [0.0; 3], std: [1.0; 3] };
/// CLIP's normalisation, which Qwen's and GLM's processors use where their settings have none.
pub(super) const CLIP_NORMALISATION: Normalisation =
    Normalisation { mean: [0.481_454_66, 0.457_827_5, 0.408_210_73], std: [0.268_629_54, 0.261_302_6, 0.275_777_1] };
/// The limits on an image's pixels, where the settings of Qwen's processor have none.
const QWEN_MIN_PIXELS: usize = 56 * 56;
const QWEN_MAX_PIXELS: usize = 28 * 28 * 1280;

/// What a tower's image processor does, as its publisher configures it. A file without such settings gets these.
pub(super) struct ProcessorDefaults {
    pub fit: Fit,
    pub filter: Filter,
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

/// How a tower takes an image's pixels.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The number of pixels on a patch's side.
    pub patch: usize,
    /// The number of patches on the side of a token's window.
    pub merge: usize,
    pub order: PixelOrder,
}

pub(super) fn read_patching(source: &Source<'_>, defaults: &ProcessorDefaults, layout: Layout) -> Result<Patching> {
    let Layout { patch, merge, order } = layout;
    let pixels_per_token = (patch * merge).pow(2);
    let pixel_limits;
    let Normalisation { mean, std } = if let Some(processor) = Processor::open(source)? {
        processor.check(defaults, layout)?;
        pixel_limits = processor.pixel_limits(defaults, pixels_per_token)?;
        processor.normalisation(defaults)?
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

    let pixels = pixel_limits.map(|pixels| pixels.clamp(1, MAX_TOKENS * pixels_per_token));
    Ok(Patching { patch, merge, fit: defaults.fit, filter: defaults.filter, pixels, mean, deviation: std, order })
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
    fn check(&self, defaults: &ProcessorDefaults, Layout { patch, merge, .. }: Layout) -> Result<()> {
        let image_size = defaults.max_tokens.isqrt() * merge * patch;
        let sizes: &[(&str, usize)] = match defaults.fit {
            Fit::Stretch | Fit::Pad => {
                &[("patch_size", patch), ("merge_size", merge), ("temporal_patch_size", 2), ("patch_expand_factor", 1)]
            }
            Fit::Square => &[("size.height", image_size), ("size.width", image_size)],
            Fit::Fill => &[("patch_size", patch), ("pooling_kernel_size", merge)],
        };
        // These are Pillow's numbers.
        let resample = match defaults.filter {
            Filter::Bilinear => 2,
            Filter::Bicubic => 3,
        };
        for &(field, supported) in sizes.iter().chain(&[("resample", resample)]) {
            self.require_if_present(field, supported)?;
        }
        self.require_if_present("do_resize", true)?;
        self.require_if_present("do_pan_and_scan", false)
    }

    fn require_if_present<T: for<'a> FromValue<'a> + PartialEq + Display>(
        &self,
        field: &str,
        supported: T,
    ) -> Result<()> {
        if let Some(found) = self.get::<T>(field)? {
            ensure!(found == supported, "the image processor's {field} is {found}; only {supported} is supported");
        }
        Ok(())
    }

    /// The minimum and the maximum number of pixels in an image. Only Qwen's processor counts those, and not tokens.
    fn pixel_limits(&self, defaults: &ProcessorDefaults, pixels_per_token: usize) -> Result<[usize; 2]> {
        let tokens = match defaults.fit {
            Fit::Stretch => return self.qwen_pixel_limits(),
            Fit::Pad => [
                self.get("min_image_tokens")?.unwrap_or(defaults.min_tokens),
                self.get("max_image_tokens")?.unwrap_or(defaults.max_tokens),
            ],
            Fit::Square => [defaults.max_tokens; 2],
            Fit::Fill => [self.get("max_soft_tokens")?.unwrap_or(defaults.max_tokens); 2],
        };
        Ok(tokens.map(|tokens| tokens.saturating_mul(pixels_per_token)))
    }

    fn qwen_pixel_limits(&self) -> Result<[usize; 2]> {
        let first_present = |fields: [&str; 3]| fields.iter().find_map(|field| self.get(field).transpose()).transpose();
        Ok([
            first_present(["min_pixels", "size.shortest_edge", "size.min_pixels"])?.unwrap_or(QWEN_MIN_PIXELS),
            first_present(["max_pixels", "size.longest_edge", "size.max_pixels"])?.unwrap_or(QWEN_MAX_PIXELS),
        ])
    }

    /// The one normalisation that has the effect of the processor's two stages, rescaling and normalising.
    fn normalisation(&self, defaults: &ProcessorDefaults) -> Result<Normalisation> {
        let levels = |field: &str, default| match self.get::<f32>(field) {
            Ok(Some(level)) => Ok([level; 3]),
            _ => per_channel(field, self.get(field)?, default),
        };
        // Qwen's published settings are not the defaults of its processor's class.
        let usual = if defaults.fit == Fit::Stretch { CLIP_NORMALISATION } else { defaults.normalisation };
        let normalises_by_default = defaults.fit != Fit::Fill;
        let Normalisation { mean, std } = match self.get("do_normalize")?.unwrap_or(normalises_by_default) {
            true => Normalisation { mean: levels("image_mean", usual.mean)?, std: levels("image_std", usual.std)? },
            false => NO_NORMALISATION,
        };
        let rescale_factor =
            if self.get("do_rescale")? == Some(false) { Some(1.0) } else { self.get::<f64>("rescale_factor")? };
        let brightest = rescale_factor.map_or(1.0, |factor| (255.0 * factor) as f32);
        Ok(Normalisation { mean: mean.map(|level| level / brightest), std: std.map(|level| level / brightest) })
    }
}
