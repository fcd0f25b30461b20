//! The settings that turn logits into a token, and where a model's own come from.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;
use tensorweld_formats::{Checkpoint, Container, Metadata, read_json};

use crate::{Error, Result};

/// How the next token is chosen. The settings apply in this order: penalties and biases, temperature, top-k, top-p,
/// min-p.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that together have this probability; 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens with at least this share of the likeliest one's probability; 0 keeps all.
    pub min_p: f32,
    /// Divides positive logits, and multiplies negative ones, of tokens in the repeat window; 1 does nothing.
    pub repeat_penalty: f32,
    /// How many of the latest tokens of prompt and reply the repeat penalty looks at.
    pub repeat_window: usize,
    /// What is subtracted from the logit of each token that is already in the reply.
    pub presence_penalty: f32,
    /// What is subtracted from a token's logit once for each time that the token is already in the reply.
    pub frequency_penalty: f32,
    /// What is added to the logit of each of these token ids.
    pub logit_bias: BTreeMap<u32, f32>,
}

impl Default for Sampling {
    /// Temperature 0.7 and min-p 0.05, which keep small models coherent, and nothing else.
    fn default() -> Self {
        Self {
            temperature: 0.7,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.05,
            repeat_penalty: 1.0,
            repeat_window: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: BTreeMap::new(),
        }
    }
}

impl Sampling {
    /// Refuses values outside their ranges. Generating checks this too.
    pub fn validate(&self) -> Result<()> {
        let rules = [
            ("temperature", self.temperature, self.temperature >= 0.0, "0 or more"),
            ("top-p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min-p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
            ("the repeat penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "above 0"),
            ("the presence penalty", self.presence_penalty, true, "finite"),
            ("the frequency penalty", self.frequency_penalty, true, "finite"),
        ];
        let biases = self.logit_bias.values().map(|&bias| ("a logit bias", bias, true, "finite"));
        match rules.into_iter().chain(biases).find(|&(_, value, allowed, _)| !(allowed && value.is_finite())) {
            Some((name, value, _, range)) => Err(Error::InvalidOption(format!("{name} must be {range}, not {value}"))),
            None => Ok(()),
        }
    }

    /// The sampling that a model's files recommend, with the defaults for what they leave open.
    pub(crate) fn recommended(checkpoint: &Checkpoint) -> Result<Self> {
        let config = checkpoint.path().join("generation_config.json");
        let stated = match checkpoint.container() {
            Container::Gguf => Stated::in_gguf(checkpoint.metadata())?,
            Container::Safetensors if config.exists() => read_json(&config)?,
            Container::Safetensors => Stated::default(),
        };
        if let Some(setting) = stated.unsupported() {
            let path = checkpoint.path().display();
            return Err(Error::Model(format!("{path} asks for {setting}, a way of sampling that is not supported")));
        }
        Ok(stated.over(Self::default()))
    }
}

/// What a publisher says about sampling, under the names of `generation_config.json`.
#[derive(Default, Deserialize)]
struct Stated {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    /// Negative means no limit.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    /// Negative means all of prompt and reply.
    #[serde(skip, default = "whole_sequence")]
    repeat_window: Option<i64>,
    #[serde(flatten)]
    others: BTreeMap<String, Json>,
}

/// Filters that are not implemented, each with the number that turns it off. They count unless `do_sample` is false.
const UNSUPPORTED_FILTERS: [(&str, f64); 6] = [
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("top_h", 1.0),
    ("general.sampling.mirostat", 0.0),
    ("general.sampling.xtc_probability", 0.0),
];
/// The same for searches and for changes to logits, which always count. Those with no such number are off when absent.
const UNSUPPORTED_SEARCHES: [(&str, Option<f64>); 13] = [
    ("num_beams", Some(1.0)),
    ("guidance_scale", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("dola_layers", None),
    ("constraints", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("exponential_decay_length_penalty", None),
    ("watermarking_config", None),
    ("token_healing", None),
];

/// The repetition penalty of `transformers` has no window.
fn whole_sequence() -> Option<i64> {
    Some(-1)
}

impl Stated {
    fn in_gguf(metadata: &Metadata) -> Result<Self> {
        let mut others = BTreeMap::new();
        for (key, _) in UNSUPPORTED_FILTERS {
            others.insert(key.to_owned(), metadata.get::<f64>(key)?.into());
        }
        Ok(Self {
            others,
            temperature: metadata.get("general.sampling.temp")?,
            top_k: metadata.get("general.sampling.top_k")?,
            top_p: metadata.get("general.sampling.top_p")?,
            min_p: metadata.get("general.sampling.min_p")?,
            repetition_penalty: metadata.get("general.sampling.penalty_repeat")?,
            repeat_window: metadata.get("general.sampling.penalty_last_n")?,
            ..Self::default()
        })
    }

    /// A setting that would change replies and is not implemented, with its value.
    fn unsupported(&self) -> Option<String> {
        let filters = UNSUPPORTED_FILTERS.into_iter().filter(|_| self.do_sample != Some(false));
        filters.map(|(name, off)| (name, Some(off))).chain(UNSUPPORTED_SEARCHES).find_map(|(name, off)| {
            let value = self.others.get(name).filter(|value| !matches!(value, Json::Null | Json::Bool(false)))?;
            (off.is_none() || value.as_f64() != off).then(|| format!("{name} = {value}"))
        })
    }

    fn over(self, base: Sampling) -> Sampling {
        let window = self.repetition_penalty.and(self.repeat_window);
        Sampling {
            temperature: if self.do_sample == Some(false) { 0.0 } else { self.temperature.unwrap_or(base.temperature) },
            top_k: self.top_k.map_or(base.top_k, |k| k.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            repeat_penalty: self.repetition_penalty.unwrap_or(base.repeat_penalty),
            repeat_window: window.map_or(base.repeat_window, |tokens| tokens.try_into().unwrap_or(usize::MAX)),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            logit_bias: base.logit_bias,
        }
    }
}
