//! The flags that override a model's own sampling.

use anyhow::{Context, Result};
use tensorweld::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own)")]
pub struct SamplingArgs {
    /// The same seed and prompt give the same reply [default: random]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// 0 always takes the likeliest token
    #[arg(long, alias = "temp", value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest tokens that together have probability P; 1 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest; 0 keeps all
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Scale down the logits of recent tokens; 1 does nothing
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repeat_penalty: Option<f32>,
    /// How many tokens count as recent
    #[arg(long, value_name = "N")]
    repeat_window: Option<usize>,
    /// Subtract X from the logits of tokens that are in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract X for each time that a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
}

/// Parses the most tokens in a reply. As in llama.cpp, -1 and -2 leave only the limit of the context.
pub fn token_limit(text: &str) -> Result<usize> {
    if matches!(text, "-1" | "-2") {
        Ok(usize::MAX)
    } else {
        text.parse().context("expected a count, or -1 for no limit")
    }
}

impl SamplingArgs {
    /// Returns `sampling` with the values that the user gave applied over it.
    pub fn over(&self, mut sampling: Sampling) -> Result<Sampling> {
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repeat_penalty = self.repeat_penalty.unwrap_or(sampling.repeat_penalty);
        sampling.repeat_window = self.repeat_window.unwrap_or(sampling.repeat_window);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.validate()?;
        Ok(sampling)
    }
}
