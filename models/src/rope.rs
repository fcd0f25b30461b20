//! RoPE's settings: its base, how much of a head turns, and the schemes that stretch it to longer contexts.

use std::f32::consts::TAU;

use tensorweld_formats::FromValue;
use tensorweld_graph::{Error, Scope, ensure};
use tensorweld_ops::{Pairing, Rope};

use crate::source::Key;
use crate::{Result, Source};

/// The file's RoPE for heads of this width. Pair `i` follows the coordinate `axis(i)`.
pub fn read<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    head_width: usize,
    pairing: Pairing,
    axis: impl Fn(usize) -> usize,
) -> Result<Rope<'g>> {
    Settings::of(source)?.rope(s, head_width, pairing, axis)
}

pub(crate) fn check_fits(dims: usize, head_width: usize) -> Result<()> {
    let fits = dims > 0 && dims.is_multiple_of(2) && dims <= head_width;
    ensure!(fits, "RoPE cannot turn {dims} values in heads of {head_width}");
    Ok(())
}

/// One RoPE's settings: GGUF's `rope.*` keys, or the object of `config.json` that transformers would read.
pub(crate) struct Settings<'s, 'a> {
    source: &'s Source<'a>,
    object: String,
}

/// Each pair's radians per position, and the gain on what they turn.
pub(crate) struct Scaled {
    pub frequencies: Vec<f32>,
    pub gain: f32,
}

impl<'s, 'a> Settings<'s, 'a> {
    /// Those of a family with one RoPE. To transformers, `rope_scaling` replaces all of `rope_parameters`.
    pub fn of(source: &'s Source<'a>) -> Result<Self> {
        let newer = Self { source, object: "rope_parameters".into() };
        if !source.has_object("rope_scaling") {
            return Ok(newer);
        }
        let older = Self { source, object: "rope_scaling".into() };
        // Whoever adds the older object to a newer file does not mean to reset these.
        for (field, usual) in [("rope_theta", 10_000.0), ("partial_rotary_factor", 1.0)] {
            let replaced = source.get::<f32>(("", &[&format!("rope_parameters.{field}")]))?;
            let is_restated = source.get::<f32>(("", &[&format!("rope_scaling.{field}")]))?.is_some();
            let used = older.positive("", field, Some(usual))?;
            ensure!(
                is_restated || replaced.is_none_or(|replaced| replaced == used),
                "rope_scaling replaces rope_parameters, whose {field} would be lost; merge them as rope_parameters"
            );
        }
        Ok(older)
    }

    /// Those of one of a family's kinds of layer, in a file that has an object for each.
    pub fn of_kind(source: &'s Source<'a>, kind: &str) -> Self {
        Self { source, object: format!("rope_parameters.{kind}") }
    }

    /// Calls `read` with the key of a setting, from its name after `rope.` in GGUF and its field in the object.
    pub fn with_key<T>(&self, gguf: &str, field: &str, read: impl FnOnce(Key<'_>) -> T) -> T {
        let own = |field: &str| format!("{}.{field}", self.object);
        let is_only_object = !self.object.contains('.');
        let spellings = match field {
            "rope_type" => vec![own(field), own("type")],
            "rope_theta" | "partial_rotary_factor" => vec![own(field), field.into()],
            "original_max_position_embeddings" if is_only_object => vec![field.into(), own(field)],
            _ => vec![own(field)],
        };
        read((&format!("rope.{gguf}"), &Vec::from_iter(spellings.iter().map(String::as_str))))
    }

    pub fn get<T: FromValue<'a>>(&self, gguf: &str, field: &str) -> Result<Option<T>> {
        self.with_key(gguf, field, |key| self.source.get(key))
    }

    fn positive(&self, gguf: &str, field: &str, default: Option<f32>) -> Result<f32> {
        self.with_key(gguf, field, |key| self.source.positive(key, default))
    }

    /// The same, where zero stands for the default.
    fn nonzero(&self, gguf: &str, field: &str, default: Option<f32>) -> Result<f32> {
        match (self.get(gguf, field)?, default) {
            (Some(0f32), Some(default)) => Ok(default),
            _ => self.positive(gguf, field, default),
        }
    }

    pub fn base(&self) -> Result<f32> {
        self.positive("freq_base", "rope_theta", Some(10_000.0))
    }

    /// How many values of a head the pairs span.
    pub fn dims(&self, head_width: usize) -> Result<usize> {
        let is_whole = self.scheme()? == "proportional";
        let part = if is_whole {
            1.0
        } else {
            self.with_key("", "partial_rotary_factor", |key| self.source.get(key))?.unwrap_or(1f64)
        };
        let dims = self.source.get(("rope.dimension_count", &[]))?.unwrap_or((head_width as f64 * part) as usize);
        check_fits(dims, head_width).map(|()| dims)
    }

    /// Refuses any scheme and gain, for a family whose attention would have to change with them.
    pub fn require_plain(&self) -> Result<()> {
        if self.scheme()? == "linear" && self.source.is_gguf() {
            for key in ["rope.scaling.factor", "rope.scale_linear"] {
                let factor = self.source.get((key, &[]))?.unwrap_or(1f32);
                ensure!([0.0, 1.0].contains(&factor), "{key} is {factor}; this family's RoPE cannot be scaled");
            }
        } else {
            let plain = if self.source.is_gguf() { "none" } else { "default" };
            self.with_key("scaling.type", "rope_type", |key| self.source.require_if_present(key, plain))?;
        }
        self.source.require_if_present(("rope.scaling.attn_factor", &[]), 1f32)
    }

    /// For a family whose pairs span whole heads, and follow one coordinate. transformers gives it no other choice.
    pub fn whole_rope<'g>(&self, s: Scope<'g>, head_width: usize, pairing: Pairing) -> Result<Rope<'g>> {
        if self.scheme()? != "proportional" {
            self.with_key("", "partial_rotary_factor", |key| self.source.require_if_present(key, 1f32))?;
        }
        self.rope(s, head_width, pairing, |_| 0)
    }

    fn rope<'g>(
        &self,
        s: Scope<'g>,
        head_width: usize,
        pairing: Pairing,
        axis: impl Fn(usize) -> usize,
    ) -> Result<Rope<'g>> {
        let dims = self.dims(head_width)?;
        let Scaled { frequencies, gain } = self.scaled(dims, self.base()?)?;
        let mut frequencies = s.child("rope").constant(&frequencies);
        // GGUF's converter stores Llama 3's scaling as a divisor per pair.
        if s.has("rope_freqs.weight") {
            frequencies = frequencies / s.weight("rope_freqs").expect_shape(&[dims / 2]);
        }
        Ok(Rope::new(s, frequencies, axis, pairing).stretched(gain))
    }

    /// The frequencies of `dims` values under the file's scheme.
    pub fn scaled(&self, dims: usize, base: f32) -> Result<Scaled> {
        let mut frequencies = Rope::frequencies(dims, base);
        let mut gain = self.gain()?;
        let pairs = frequencies.len() as f32;
        // `share` says how much of the full slowdown a pair takes, from its index and frequency.
        let mut slow = |factor: f32, share: &dyn Fn(f32, f32) -> f32| {
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                let share = share(pair as f32, *frequency).clamp(0.0, 1.0);
                *frequency = *frequency / factor * share + *frequency * (1.0 - share);
            }
        };
        match self.scheme()? {
            // Dynamic scaling begins only beyond the file's context, where no sequence goes.
            "none" | "default" | "dynamic" => {}
            "linear" => slow(self.factor(Some(1.0))?, &|_, _| 1.0),
            // The pairs keep the frequencies of a whole head, and the slowest stop.
            "proportional" => {
                slow(self.factor(Some(1.0))?, &|_, _| 1.0);
                let turning = (pairs * self.positive("", "partial_rotary_factor", Some(1.0))?) as usize;
                frequencies.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
            }
            "llama3" => {
                let low = self.positive("", "low_freq_factor", None)?;
                let high = self.positive("", "high_freq_factor", None)?;
                ensure!(low < high, "high_freq_factor is {high}; it must be above low_freq_factor, which is {low}");
                let trained = self.trained_length()?;
                slow(self.factor(None)?, &|_, frequency| (high - trained * frequency / TAU) / (high - low));
            }
            "yarn" => {
                let trained = self.trained_length()?;
                let implied = if self.source.is_gguf() { 1.0 } else { self.source.stated_context()? as f32 / trained };
                let factor = self.factor(Some(implied))?;
                let pair_turning = |turns: f32| pairs * (trained / (turns * TAU)).ln() / base.ln();
                let mut first = pair_turning(self.nonzero("scaling.yarn_beta_fast", "beta_fast", Some(32.0))?);
                let mut last = pair_turning(self.nonzero("scaling.yarn_beta_slow", "beta_slow", Some(1.0))?);
                if self.get("", "truncate")?.unwrap_or(true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
                slow(factor, &|pair, _| (pair - first) / (last - first).max(1e-3));
                gain *= self.yarn_gain(factor)?;
            }
            other => {
                let key = self.with_key("scaling.type", "rope_type", |key| self.source.spelling(key));
                let why = format!("{key} is {other:?}; the supported ones are linear, dynamic, llama3 and yarn");
                return Err(Error(why).into());
            }
        }
        Ok(Scaled { frequencies, gain })
    }

    /// The gain that GGUF puts on every RoPE of a model, whatever its scheme.
    pub fn gain(&self) -> Result<f32> {
        self.source.positive(("rope.scaling.attn_factor", &[]), Some(1.0))
    }

    /// A GGUF file that gives a factor alone means linear scaling.
    pub fn scheme(&self) -> Result<&'a str> {
        Ok(self.get("scaling.type", "rope_type")?.unwrap_or(if self.source.is_gguf() { "linear" } else { "default" }))
    }

    fn factor(&self, default: Option<f32>) -> Result<f32> {
        if !self.source.is_gguf() {
            return self.positive("", "factor", default);
        }
        self.nonzero("scaling.factor", "", Some(self.nonzero("scale_linear", "", default.or(Some(1.0)))?))
    }

    /// The context that the model had before it was stretched.
    fn trained_length(&self) -> Result<f32> {
        let context = self.source.stated_context().ok().map(|tokens| tokens as f32);
        self.nonzero("scaling.original_context_length", "original_max_position_embeddings", context)
    }

    fn yarn_gain(&self, factor: f32) -> Result<f32> {
        self.source.require_if_present(("rope.scaling.yarn_ext_factor", &[]), 1f32)?;
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match (self.get("", "mscale")?, self.get("", "mscale_all_dim")?) {
            (Some(over), Some(under)) if over != 0.0 && under != 0.0 => gain(over) / gain(under),
            _ => gain(1.0),
        };
        self.positive("scaling.yarn_attn_factor", "attention_factor", Some(usual))
    }
}
