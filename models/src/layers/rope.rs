//! Reads RoPE's settings: its base, the part of a head that it rotates, and the scaling (linear, Llama 3's, YaRN or
//! LongRoPE) that extends it to longer contexts.

use std::f32::consts::TAU;

use tensorweld_formats::FromValue;
use tensorweld_graph::{Scope, Weights, bail, ensure};
use tensorweld_ops::{Pairing, Rope};

use crate::{Key, Result, Source};

/// The base of RoPE in a file that gives none.
const DEFAULT_THETA: f32 = 10_000.0;

/// Builds the RoPE that the file describes, with any scaling, for heads of size `head_dim`.
///
/// Pair `i` follows the coordinate `axis(i)`, as in [`Rope::new`]. [`RopeSettings`] serves families with several RoPEs.
pub fn read_rope<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    head_dim: usize,
    pairing: Pairing,
    axis: impl Fn(usize) -> usize,
) -> Result<Rope<'g>> {
    let settings = RopeSettings::read(source)?;
    Ok(settings.frequencies(settings.rotary_dim(head_dim)?)?.build(s, pairing, axis))
}

/// Refuses a `rotary_dim` that is zero, odd or larger than a head.
pub fn check_rotary_dim(rotary_dim: usize, head_dim: usize) -> Result<()> {
    let fits = rotary_dim > 0 && rotary_dim.is_multiple_of(2) && rotary_dim <= head_dim;
    ensure!(fits, "RoPE cannot turn {rotary_dim} values in heads of {head_dim}");
    Ok(())
}

/// The frequencies of one RoPE, after any scaling. A family's config holds these, and builds a [`Rope`] from them.
#[derive(Debug, Clone)]
pub struct RopeFrequencies {
    /// Each pair's radians per position.
    inv_freq: Vec<f32>,
    /// The factor by which the rotated elements are multiplied.
    attention_factor: f32,
    /// The tensor by which `inv_freq` is still to be divided, if there is one.
    divisors: Option<&'static str>,
}

impl RopeFrequencies {
    /// The frequencies for rotating `rotary_dim` elements with the base `theta`, without scaling.
    pub fn unscaled(rotary_dim: usize, theta: f32) -> Self {
        Self { inv_freq: Rope::frequencies(rotary_dim, theta), attention_factor: 1.0, divisors: None }
    }

    /// Replaces the factor by which the rotated elements are multiplied.
    pub fn with_attention_factor(self, attention_factor: f32) -> Self {
        Self { attention_factor, ..self }
    }

    /// Builds the rotation in the outermost scope `s`. Pair `i` follows the coordinate `axis(i)`, as in [`Rope::new`].
    pub fn build<'g>(&self, s: Scope<'g>, pairing: Pairing, axis: impl Fn(usize) -> usize) -> Rope<'g> {
        let mut inv_freq = s.child("rope").constant(&self.inv_freq);
        if let Some(divisors) = self.divisors {
            inv_freq = inv_freq / s.weight(divisors).expect_shape(&[self.inv_freq.len()]);
        }
        Rope::new(s, inv_freq, axis, pairing).stretched(self.attention_factor)
    }
}

/// A reader of one RoPE's settings: GGUF's `rope.*` keys, or the object of `config.json` that transformers would use.
pub struct RopeSettings<'s, 'a> {
    source: &'s Source<'a>,
    /// The path of that object, such as `rope_parameters`.
    object: String,
    /// Whether the ends of YaRN's ramp are rounded to whole pairs, if the file does not say.
    truncates: bool,
}

impl<'s, 'a> RopeSettings<'s, 'a> {
    /// The settings of a family that has one RoPE. As in transformers, `rope_scaling` replaces all of
    /// `rope_parameters`.
    pub fn read(source: &'s Source<'a>) -> Result<Self> {
        if !source.has_object("rope_scaling") {
            return Ok(Self::in_object(source, "rope_parameters".into()));
        }
        let settings = Self::in_object(source, "rope_scaling".into());
        // Whoever adds the older `rope_scaling` to a newer file does not mean to reset these.
        for (field, default) in [("rope_theta", DEFAULT_THETA), ("partial_rotary_factor", 1.0)] {
            let replaced = source.get::<f32>(("", &[&format!("rope_parameters.{field}")]))?;
            let is_restated = source.get::<f32>(("", &[&format!("rope_scaling.{field}")]))?.is_some();
            let used = settings.positive("", field, Some(default))?;
            ensure!(
                is_restated || replaced.is_none_or(|replaced| replaced == used),
                "rope_scaling replaces rope_parameters, whose {field} would be lost; merge them as rope_parameters"
            );
        }
        Ok(settings)
    }

    /// The settings for one type of layer, such as `sliding_attention`, where `rope_parameters` has an object for each.
    pub fn for_layer_type(source: &'s Source<'a>, layer_type: &str) -> Self {
        Self::in_object(source, format!("rope_parameters.{layer_type}"))
    }

    fn in_object(source: &'s Source<'a>, object: String) -> Self {
        Self { source, object, truncates: true }
    }

    /// For a family that is published with YaRN's `truncate` off. GGUF has no key for that.
    pub fn untruncated_in_gguf(self) -> Self {
        Self { truncates: !self.source.is_gguf(), ..self }
    }

    /// A setting, if it is present, by its GGUF key after `rope.` and its field in the object.
    pub fn get<T: FromValue<'a>>(&self, gguf_key: &str, field: &str) -> Result<Option<T>> {
        self.with_key(gguf_key, field, |key| self.source.get(key))
    }

    /// The base of the frequencies: transformers' `rope_theta`.
    pub fn theta(&self) -> Result<f32> {
        self.positive("freq_base", "rope_theta", Some(DEFAULT_THETA))
    }

    /// The number of elements that are rotated in a head of size `head_dim`.
    pub fn rotary_dim(&self, head_dim: usize) -> Result<usize> {
        // Proportional RoPE pairs up the whole head, and gives some pairs a frequency of zero.
        let fraction: f64 =
            if self.is_proportional()? { 1.0 } else { self.get("", "partial_rotary_factor")?.unwrap_or(1.0) };
        let rotary_dim = self.source.get(("rope.dimension_count", &[]))?;
        let rotary_dim = rotary_dim.unwrap_or((head_dim as f64 * fraction) as usize);
        check_rotary_dim(rotary_dim, head_dim)?;
        Ok(rotary_dim)
    }

    /// Refuses a `partial_rotary_factor`, for a family that rotates whole heads in transformers.
    pub fn require_whole_heads(&self) -> Result<()> {
        if self.is_proportional()? {
            return Ok(());
        }
        self.with_key("", "partial_rotary_factor", |key| self.source.require_if_present(key, 1f32))
    }

    /// Refuses any scaling, for a family whose attention would have to change with it.
    pub fn require_unscaled(&self) -> Result<()> {
        if self.rope_type()? == "linear" && self.source.is_gguf() {
            for key in ["rope.scaling.factor", "rope.scale_linear"] {
                let factor = self.source.get((key, &[]))?.unwrap_or(1f32);
                ensure!([0.0, 1.0].contains(&factor), "{key} is {factor}; this family's RoPE cannot be scaled");
            }
        } else {
            let unscaled = if self.source.is_gguf() { "none" } else { "default" };
            self.with_key("scaling.type", "rope_type", |key| self.source.require_if_present(key, unscaled))?;
        }
        self.source.require_if_present(("rope.scaling.attn_factor", &[]), 1f32)
    }

    /// The frequencies for rotating `rotary_dim` elements, with the file's base, its scaling and any tensor that
    /// holds a scaling.
    pub fn frequencies(&self, rotary_dim: usize) -> Result<RopeFrequencies> {
        check_rotary_dim(rotary_dim, rotary_dim)?;
        Ok(RopeFrequencies { divisors: self.divisors()?, ..self.frequencies_with_theta(rotary_dim, self.theta()?)? })
    }

    /// The tensor with a divisor for each pair, in which llama.cpp's converter stores LongRoPE's scaling, Llama 3's and
    /// Gemma 4's.
    fn divisors(&self) -> Result<Option<&'static str>> {
        let has = |name: &str| self.source.find(&format!("{name}.weight")).is_ok();
        let tables = ["rope_factors_short", "rope_factors_long"];
        if !self.source.is_gguf() || self.rope_type()? != "longrope" && !tables.into_iter().all(has) {
            return Ok(Some("rope_freqs").filter(|name| has(name)));
        }
        self.source.ignore("rope_factors_");
        Ok(Some(tables[usize::from(self.uses_long_factors()?)]))
    }

    /// The frequencies for rotating `rotary_dim` elements with the base `theta`, under the file's scaling.
    pub fn frequencies_with_theta(&self, rotary_dim: usize, theta: f32) -> Result<RopeFrequencies> {
        let mut inv_freq = Rope::frequencies(rotary_dim, theta);
        let mut attention_factor = self.attn_factor()?;
        match self.rope_type()? {
            "longrope" if self.source.is_gguf() => {}
            // Early Phi-3 files call it `su` or `yarn`.
            "longrope" | "su" => attention_factor *= self.scale_as_longrope(&mut inv_freq)?,
            "yarn" if self.get::<Vec<f32>>("", "long_factor")?.is_some() => {
                attention_factor *= self.scale_as_longrope(&mut inv_freq)?;
            }
            // Dynamic scaling begins only beyond the file's context length, where no sequence goes.
            "none" | "default" | "dynamic" => {}
            "linear" => interpolate(&mut inv_freq, self.factor(Some(1.0))?, |_, _| 1.0),
            "proportional" => {
                interpolate(&mut inv_freq, self.factor(Some(1.0))?, |_, _| 1.0);
                let fraction = self.positive("", "partial_rotary_factor", Some(1.0))?;
                let rotated_pairs = ((inv_freq.len() as f32 * fraction) as usize).min(inv_freq.len());
                inv_freq[rotated_pairs..].fill(0.0);
            }
            "llama3" => self.scale_as_llama3(&mut inv_freq)?,
            "yarn" => attention_factor *= self.scale_as_yarn(&mut inv_freq, theta)?,
            other => {
                let key = self.with_key("scaling.type", "rope_type", |key| self.source.spelling(key));
                bail!("{key} is {other:?}; the supported ones are linear, dynamic, llama3, yarn and longrope");
            }
        }
        Ok(RopeFrequencies { inv_freq, attention_factor, divisors: None })
    }

    /// GGUF's `rope.scaling.attn_factor`, which multiplies the rotated elements of every RoPE, whatever its scaling.
    pub fn attn_factor(&self) -> Result<f32> {
        self.source.positive(("rope.scaling.attn_factor", &[]), Some(1.0))
    }

    /// Interpolates the pairs that make few turns within the original context, and leaves those that make many.
    fn scale_as_llama3(&self, inv_freq: &mut [f32]) -> Result<()> {
        let low = self.positive("", "low_freq_factor", None)?;
        let high = self.positive("", "high_freq_factor", None)?;
        ensure!(low < high, "high_freq_factor is {high}; it must be above low_freq_factor, which is {low}");
        let original_context = self.original_context()?;
        let ramp = |_, frequency| (high - original_context * frequency / TAU) / (high - low);
        interpolate(inv_freq, self.factor(None)?, ramp);
        Ok(())
    }

    /// Divides each frequency by its factor in one of LongRoPE's two tables, and returns the attention factor.
    fn scale_as_longrope(&self, inv_freq: &mut [f32]) -> Result<f32> {
        let table = if self.uses_long_factors()? { "long_factor" } else { "short_factor" };
        let factors: Vec<f32> = self.with_key("", table, |key| self.source.require(key))?;
        let is_valid = factors.len() == inv_freq.len() && factors.iter().all(|&factor| factor > 0.0);
        ensure!(is_valid, "{table} must have {} positive numbers", inv_freq.len());
        for (frequency, factor) in inv_freq.iter_mut().zip(factors) {
            *frequency /= factor;
        }
        let original_context = self.original_context()?;
        let factor = self.factor(Some(self.source.max_position_embeddings()? as f32 / original_context))?;
        self.positive("", "attention_factor", Some((1.0 + factor.max(1.0).ln() / original_context.ln()).sqrt()))
    }

    /// Whether LongRoPE uses its long table. transformers changes tables once a sequence outgrows the original context,
    /// which would make a token's logits depend on the tokens after it. So the table follows the model's context.
    fn uses_long_factors(&self) -> Result<bool> {
        let is_long = self.source.may_outgrow(self.original_context()? as usize)?;
        self.source.has_long_rope.set(is_long);
        Ok(is_long)
    }

    /// YaRN's `1 + 0.1 · mscale · ln(factor)`. It is 1 under any other scaling.
    pub fn yarn_mscale(&self, mscale: f32) -> Result<f32> {
        if self.rope_type()? != "yarn" {
            return Ok(1.0);
        }
        Ok(1.0 + 0.1 * mscale * self.yarn_factor()?.max(1.0).ln())
    }

    fn yarn_factor(&self) -> Result<f32> {
        let implied = self.source.max_position_embeddings()? as f32 / self.original_context()?;
        self.factor(Some(if self.source.is_gguf() { 1.0 } else { implied }))
    }

    /// Applies YaRN's ramp over the pairs, and returns its attention factor.
    fn scale_as_yarn(&self, inv_freq: &mut [f32], theta: f32) -> Result<f32> {
        let pairs = inv_freq.len() as f32;
        let original_context = self.original_context()?;
        let factor = self.yarn_factor()?;

        // The index of the pair that makes this many turns within the original context.
        let pair_with = |turns: f32| pairs * (original_context / (turns * TAU)).ln() / theta.ln();
        let mut ramp_start = pair_with(self.nonzero("scaling.yarn_beta_fast", "beta_fast", Some(32.0))?);
        let mut ramp_end = pair_with(self.nonzero("scaling.yarn_beta_slow", "beta_slow", Some(1.0))?);
        if self.get("", "truncate")?.unwrap_or(self.truncates) {
            ramp_start = ramp_start.floor();
            ramp_end = ramp_end.ceil();
        }
        let ramp_start = ramp_start.max(0.0);
        let ramp_end = ramp_end.min(2.0 * pairs - 1.0);
        interpolate(inv_freq, factor, |pair, _| (pair - ramp_start) / (ramp_end - ramp_start).max(1e-3));

        self.source.require_if_present(("rope.scaling.yarn_ext_factor", &[]), 1f32)?;
        let default = match (self.get("", "mscale")?, self.get("", "mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) if mscale != 0.0 && all_dim != 0.0 => {
                self.yarn_mscale(mscale)? / self.yarn_mscale(all_dim)?
            }
            _ => self.yarn_mscale(1.0)?,
        };
        self.positive("scaling.yarn_attn_factor", "attention_factor", Some(default))
    }

    /// The name of the scaling. A GGUF file that gives only a factor means linear scaling.
    fn rope_type(&self) -> Result<&'a str> {
        Ok(self.get("scaling.type", "rope_type")?.unwrap_or(if self.source.is_gguf() { "linear" } else { "default" }))
    }

    fn is_proportional(&self) -> Result<bool> {
        Ok(self.rope_type()? == "proportional")
    }

    /// The factor by which the scaling extends the context.
    fn factor(&self, default: Option<f32>) -> Result<f32> {
        if !self.source.is_gguf() {
            return self.positive("", "factor", default);
        }
        let older_key = self.nonzero("scale_linear", "", default.or(Some(1.0)))?;
        self.nonzero("scaling.factor", "", Some(older_key))
    }

    /// The context length that the model had before it was extended.
    pub fn original_context(&self) -> Result<f32> {
        let context = self.source.max_position_embeddings().ok().map(|tokens| tokens as f32);
        self.nonzero("scaling.original_context_length", "original_max_position_embeddings", context)
    }

    fn positive(&self, gguf_key: &str, field: &str, default: Option<f32>) -> Result<f32> {
        self.with_key(gguf_key, field, |key| self.source.positive(key, default))
    }

    /// A positive number, for which a file may write zero to mean the default.
    fn nonzero(&self, gguf_key: &str, field: &str, default: Option<f32>) -> Result<f32> {
        match (self.get(gguf_key, field)?, default) {
            (Some(0f32), Some(default)) => Ok(default),
            _ => self.positive(gguf_key, field, default),
        }
    }

    /// Calls `read` with the [`Key`] of a setting. Some fields may also stand at the top level of `config.json`.
    fn with_key<T>(&self, gguf_key: &str, field: &str, read: impl FnOnce(Key<'_>) -> T) -> T {
        let in_object = |field: &str| format!("{}.{field}", self.object);
        let is_only_object = !self.object.contains('.');
        let fields = match field {
            "rope_type" => vec![in_object(field), in_object("type")],
            "rope_theta" | "partial_rotary_factor" => vec![in_object(field), field.into()],
            "original_max_position_embeddings" if is_only_object => vec![field.into(), in_object(field)],
            _ => vec![in_object(field)],
        };
        read((&format!("rope.{gguf_key}"), &Vec::from_iter(fields.iter().map(String::as_str))))
    }
}

/// Moves each frequency towards `frequency / factor`. `ramp` takes a pair's index and frequency, and says how far: 0
/// leaves the frequency as it is, and 1 divides it fully.
fn interpolate(inv_freq: &mut [f32], factor: f32, ramp: impl Fn(f32, f32) -> f32) {
    for (pair, frequency) in inv_freq.iter_mut().enumerate() {
        let share = ramp(pair as f32, *frequency).clamp(0.0, 1.0);
        *frequency = *frequency / factor * share + *frequency * (1.0 - share);
    }
}
