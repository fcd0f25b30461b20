//! RoPE's settings: its base, how much of a head turns, and the schemes that stretch it to longer contexts.

use std::f32::consts::TAU;

use tensorweld_graph::{Error, Scope, ensure};
use tensorweld_ops::{Pairing, Rope};

use crate::source::Key;
use crate::{Result, Source};

const BASE: Key = ("rope.freq_base", &["rope_parameters.rope_theta", "rope_theta"]);
const PART: Key = ("", &["rope_parameters.partial_rotary_factor", "partial_rotary_factor"]);
pub(crate) const SCHEME: Key =
    ("rope.scaling.type", &["rope_parameters.rope_type", "rope_scaling.rope_type", "rope_scaling.type"]);

/// The file's RoPE for heads of this width. Pair `i` follows the coordinate `axis(i)`.
pub fn read<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    head_width: usize,
    pairing: Pairing,
    axis: impl Fn(usize) -> usize,
) -> Result<Rope<'g>> {
    let dims = source
        .size_or(("rope.dimension_count", &[]), (head_width as f32 * source.positive(PART, Some(1.0))?) as usize)?;
    check_fits(dims, head_width)?;
    let (frequencies, magnitude) = scaled_frequencies(source, dims, base(source)?)?;

    let mut frequencies = s.child("rope").constant(&frequencies);
    // GGUF's converter stores Llama 3's scaling as a divisor per pair.
    if s.has("rope_freqs.weight") {
        frequencies = frequencies / s.weight("rope_freqs").expect_shape(&[dims / 2]);
    }
    let rope = Rope::new(s, frequencies, axis, pairing);
    Ok(magnitude.map_or(rope, |magnitude| rope.stretched(magnitude)))
}

pub(crate) fn check_fits(dims: usize, head_width: usize) -> Result<()> {
    ensure!(dims.is_multiple_of(2) && dims <= head_width, "RoPE cannot turn {dims} values in heads of {head_width}");
    Ok(())
}

pub(crate) fn base(source: &Source<'_>) -> Result<f32> {
    source.positive(BASE, Some(10_000.0))
}

/// Each pair's frequency under the file's scheme, and the scheme's gain on queries and keys, if it has one.
pub(crate) fn scaled_frequencies(source: &Source<'_>, dims: usize, base: f32) -> Result<(Vec<f32>, Option<f32>)> {
    let mut frequencies = Rope::frequencies(dims, base);
    let magnitude = Scaling { source }.apply(&mut frequencies, base)?;
    Ok((frequencies, magnitude))
}

struct Scaling<'s, 'a> {
    source: &'s Source<'a>,
}

impl Scaling<'_, '_> {
    /// Slows the frequencies as the file's scheme says. Returns the scheme's gain on queries and keys, if it has one.
    fn apply(&self, frequencies: &mut [f32], base: f32) -> Result<Option<f32>> {
        for unsupported in ["rope.scale_linear", "rope.scaling.attn_factor"] {
            self.source.require_if_present((unsupported, &[]), 1.0f32)?;
        }
        let pairs = frequencies.len() as f32;
        let factor = |default| self.setting("factor", "factor", default);
        let trained = || self.setting("original_context_length", "original_max_position_embeddings", None);
        // `share` says how much of the full slowdown a pair takes, from its index and frequency.
        let mut slow = |factor: f32, share: &dyn Fn(f32, f32) -> f32| {
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
                *frequency = *frequency / factor * share + *frequency * (1.0 - share);
            }
        };
        match self.source.get::<&str>(SCHEME)? {
            Some("none" | "default") => {}
            // Older GGUF files give a factor alone, and mean linear scaling.
            None | Some("linear") => slow(factor(Some(1.0))?, &|_, _| 1.0),
            // The pairs keep the frequencies of a whole head, and the slowest stop.
            Some("proportional") => {
                slow(factor(Some(1.0))?, &|_, _| 1.0);
                let turning = (pairs * self.setting("turning", "partial_rotary_factor", Some(1.0))?) as usize;
                frequencies.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
            }
            Some("llama3") => {
                let (low, high) =
                    (self.setting("", "low_freq_factor", None)?, self.setting("", "high_freq_factor", None)?);
                let trained = trained()?;
                slow(factor(None)?, &|_, frequency| (high - trained * frequency / TAU) / (high - low));
            }
            Some("yarn") => {
                self.source.require_if_present(("", &["rope_parameters.truncate", "rope_scaling.truncate"]), true)?;
                self.source.require_if_present(("", &["rope_parameters.mscale", "rope_scaling.mscale"]), 0.0f32)?;
                let (factor, trained) = (factor(None)?, trained()?);
                let pair_turning = |turns: f32| pairs * (trained / (turns * TAU)).ln() / base.ln();
                let first = pair_turning(self.setting("yarn_beta_fast", "beta_fast", Some(32.0))?).floor().max(0.0);
                let last =
                    pair_turning(self.setting("yarn_beta_slow", "beta_slow", Some(1.0))?).ceil().min(2.0 * pairs - 1.0);
                slow(factor, &|pair, _| (pair - first) / (last - first).max(1e-3));
                let usual = 1.0 + 0.1 * factor.max(1.0).ln();
                return self.setting("yarn_attn_factor", "attention_factor", Some(usual)).map(Some);
            }
            Some(other) => {
                let key = self.source.spelling(SCHEME);
                return Err(Error(format!("{key} is {other:?}; the supported ones are linear, llama3 and yarn")).into());
            }
        }
        Ok(None)
    }

    fn setting(&self, gguf: &str, json: &str, default: Option<f32>) -> Result<f32> {
        let json = [format!("rope_parameters.{json}"), format!("rope_scaling.{json}")];
        self.source.positive((&format!("rope.scaling.{gguf}"), &[&json[0], &json[1]]), default)
    }
}
