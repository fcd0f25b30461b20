//! How a tower's images are prepared: from a projector's keys, or from the settings of a folder's processor.

use tensorweld_formats::{FromValue, Metadata};
use tensorweld_graph::{Weights, ensure};
use tensorweld_images::{Fit, Patching, PixelOrder};

use super::Kind;
use crate::{Result, Source};

/// The most tokens in an image.
const MAX_TOKENS: usize = 1 << 16;
/// The mean and the deviation of each colour, where a processor's settings have none.
pub(super) const CLIP_COLOURS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];
/// The least and the most pixels, where the settings of Qwen's processor have none.
const QWEN_PIXELS: [usize; 2] = [56 * 56, 28 * 28 * 1280];
/// Pillow's number for bicubic resampling.
const BICUBIC: usize = 3;

/// `patch` is the pixels on a patch's side, and `merge` the patches on a window's.
pub(super) fn patching(source: &Source<'_>, kind: &Kind, [patch, merge]: [usize; 2]) -> Result<Patching> {
    let token = (patch * merge).pow(2);
    let usual_pixels = kind.tokens.map(|tokens| tokens * token);
    let (pixels, colours) = match Processor::open(source)? {
        Some(processor) => {
            processor.check(patch, merge)?;
            (processor.pixels(kind, token)?, processor.colours()?)
        }
        None => {
            let limit = |end: &str| source.get((&format!("vision.image_{end}_pixels"), &[]));
            let levels = |key: &str, usual| three(key, source.get((&format!("vision.{key}"), &[]))?, usual);
            let pixels = [limit("min")?.unwrap_or(usual_pixels[0]), limit("max")?.unwrap_or(usual_pixels[1])];
            (pixels, [levels("image_mean", kind.colours[0])?, levels("image_std", kind.colours[1])?])
        }
    };
    let [mean, deviation] = colours;
    let is_sound = mean.iter().all(|it| it.is_finite()) && deviation.iter().all(|&it| it > 0.0 && it.is_finite());
    ensure!(is_sound, "image_mean is {mean:?} and image_std {deviation:?}; expected numbers, the latter above zero");

    let first = source.checkpoint.tensor(&source.find("v.patch_embd.weight")?.tensor).map(|tensor| &tensor.shape[..]);
    let order = match first {
        Some([_, _, _, _]) => PixelOrder::OneFrame,
        Some([_, 2, _, _, 3]) => PixelOrder::ColourLast,
        _ => PixelOrder::ColourFirst,
    };
    let pixels = pixels.map(|pixels| pixels.clamp(1, MAX_TOKENS * token));
    Ok(Patching { patch, merge, fit: kind.fit, pixels, mean, deviation, order })
}

/// A value for each colour.
fn three(key: &str, given: Option<Vec<f32>>, usual: [f32; 3]) -> Result<[f32; 3]> {
    let given = given.unwrap_or(usual.into());
    ensure!(given.len() == 3, "{key} is {given:?}; expected a number for each of three colours");
    Ok([given[0], given[1], given[2]])
}

/// The settings of a folder's image processor.
struct Processor {
    metadata: Metadata,
    /// What they lie under.
    prefix: &'static str,
}

impl Processor {
    /// As in transformers, those inside `processor_config.json` come before `preprocessor_config.json`.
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

    /// Refuses settings that would cut or resize an image otherwise than the tower expects.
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

    /// The least and the most in an image. Qwen's processor counts pixels, and GLM's counts tokens.
    fn pixels(&self, kind: &Kind, token: usize) -> Result<[usize; 2]> {
        let limit = |at: usize, end: &str, edge: &str| -> Result<usize> {
            if kind.fit == Fit::Pad {
                return Ok(self.get(&format!("{end}_image_tokens"))?.unwrap_or(kind.tokens[at]).saturating_mul(token));
            }
            let fields = [format!("{end}_pixels"), format!("size.{edge}_edge"), format!("size.{end}_pixels")];
            let stated = fields.iter().find_map(|field| self.get(field).transpose()).transpose()?;
            Ok(stated.unwrap_or(QWEN_PIXELS[at]))
        };
        Ok([limit(0, "min", "shortest")?, limit(1, "max", "longest")?])
    }

    /// The mean and the deviation of levels from 0 to 1 that give what the processor's two steps do.
    fn colours(&self) -> Result<[[f32; 3]; 2]> {
        let levels = |field: &str, usual| match self.get::<f32>(field) {
            Ok(Some(level)) => Ok([level; 3]),
            _ => three(field, self.get(field)?, usual),
        };
        let colours = match self.get("do_normalize")? {
            Some(false) => [[0.0; 3], [1.0; 3]],
            _ => [levels("image_mean", CLIP_COLOURS[0])?, levels("image_std", CLIP_COLOURS[1])?],
        };
        let factor =
            if self.get("do_rescale")? == Some(false) { Some(1.0) } else { self.get::<f64>("rescale_factor")? };
        let brightest = factor.map_or(1.0, |factor| (255.0 * factor) as f32);
        Ok(colours.map(|levels| levels.map(|level| level / brightest)))
    }
}
