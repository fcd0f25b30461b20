//! `tensorweld perplexity`.
mod baseline;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::arrays::{ArrayWriter, TextArgs, read_floats};
use super::model::{ModelArgs, Source};
use super::{progress, streams};

/// Measure how well a model predicts a text, and how far it is from logits that were saved
#[derive(clap::Args)]
pub struct Perplexity {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    text: TextArgs,
    /// The text is cut into windows of this many tokens, which are evaluated separately; a shorter one at its end is
    /// dropped
    #[arg(long, value_name = "N", default_value_t = 512)]
    window: usize,
    /// Evaluate only this many windows [default: all]
    #[arg(long, value_name = "N")]
    windows: Option<usize>,
    /// The tokens at the start of each window that are not scored [default: half, as in llama-perplexity]
    #[arg(long, value_name = "N")]
    skip: Option<usize>,
    /// Save the logits of every token that is evaluated, as `logits` does
    #[arg(long, value_name = "FILE.npy", conflicts_with = "against")]
    out: Option<PathBuf>,
    /// Report the KL divergence from such logits of the same text and windows
    #[arg(long, value_name = "FILE.npy")]
    against: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

/// Measurements, with an entry for each token that is scored.
#[derive(Default)]
struct Scores {
    /// The negative log-likelihood of the next token.
    losses: Vec<f64>,
    /// The negative log-likelihood of the next token under the saved logits.
    saved_losses: Vec<f64>,
    /// The KL divergence from the saved logits.
    divergences: Vec<f64>,
    /// The KL divergence from the saved logits of the token before. Only saved logits without a label need it.
    shifted_divergences: Vec<f64>,
    /// 1 where the model and the saved logits find the same token likeliest, and otherwise 0.
    agreements: Vec<f64>,
}

impl Perplexity {
    pub fn execute(self) -> Result<()> {
        let file = self.model.open(&self.source)?;
        let mut tokens = self.text.read(&file)?;
        let window = self.window.min(tokens.len());
        let skip = self.skip.unwrap_or(window / 2);
        ensure!(
            skip < window.saturating_sub(1) && self.windows != Some(0),
            "no token is left to score in windows of {window}, after skipping {skip}"
        );
        tokens.truncate(window * (tokens.len() / window).min(self.windows.unwrap_or(usize::MAX)));

        let mut files = self.model.files(file.path())?.reading(self.text.path());
        let output = self.out.as_deref().map(|path| files.create(path)).transpose()?;
        let model = self.model.load(file, false, |load| load.no_drafts = true)?;
        let shape @ [_, vocabulary] = [tokens.len(), model.vocabulary()];
        let mut scores = Scores::default();
        let mut saved = self.against.as_deref().map(|path| read_floats(path, shape)).transpose()?;
        let is_labelled =
            self.against.as_deref().map(|path| baseline::check_label(path, &tokens, window)).transpose()?;
        let unlabelled = self.against.as_deref().filter(|_| is_labelled == Some(false));
        let mut out = output.map(|output| ArrayWriter::new(output, &shape)).transpose()?;
        let mut row_before = None;
        let bar = progress::tokens("evaluating", tokens.len());
        for sequence in tokens.chunks(window) {
            let mut rows = model.logits(sequence)?;
            let mut position = 0;
            while let Some(batch) = rows.next_batch()? {
                if let Some(out) = &mut out {
                    out.extend(batch.iter().copied())?;
                }
                for row in batch.chunks(vocabulary) {
                    let saved_row = saved.as_mut().map(|saved| saved.take(vocabulary).collect::<Result<Vec<f32>, _>>());
                    let saved_row = saved_row.transpose().context("cannot read the saved logits")?;
                    position += 1;
                    if let Some(&next) = sequence.get(position).filter(|_| position > skip) {
                        scores.add(row, saved_row.as_deref(), row_before.as_deref(), next as usize);
                    }
                    row_before = saved_row.filter(|_| unlabelled.is_some());
                    bar.inc(1);
                }
            }
        }
        bar.finish_and_clear();
        ensure!(
            scores.losses.iter().chain(&scores.divergences).all(|score| !score.is_nan()),
            "some logits are not numbers"
        );
        if let Some(path) = unlabelled.filter(|_| !scores.shifted_divergences.is_empty()) {
            baseline::check_alignment(path, mean(&scores.divergences), mean(&scores.shifted_divergences))?;
        }
        out.map(|out| out.finish(&baseline::label(&tokens, window))).transpose()?;
        scores.print(self.json)
    }
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let row_max = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let total = row_max + logits.iter().map(|&logit| (f64::from(logit) - row_max).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}

/// Computes KL(p ‖ q) from log-probabilities.
fn divergence(p: &[f64], q: &[f64]) -> f64 {
    p.iter().zip(q).filter(|(p, _)| **p != f64::NEG_INFINITY).map(|(p, q)| p.exp() * (p - q)).sum()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The standard error of the mean of `values`.
fn standard_error(values: &[f64]) -> f64 {
    let count = values.len() as f64;
    let mean = mean(values);
    let squared_deviations: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (squared_deviations / (count - 1.0).max(1.0) / count).sqrt()
}

impl Scores {
    fn add(&mut self, logits: &[f32], saved: Option<&[f32]>, saved_before: Option<&[f32]>, next: usize) {
        let log_probabilities = log_softmax(logits);
        self.losses.push(-log_probabilities[next]);
        if let Some(saved) = saved.map(log_softmax) {
            let likeliest = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            self.divergences.push(divergence(&saved, &log_probabilities));
            self.shifted_divergences
                .extend(saved_before.map(|before| divergence(&log_softmax(before), &log_probabilities)));
            self.agreements.push(f64::from(likeliest(&saved) == likeliest(&log_probabilities)));
            self.saved_losses.push(-saved[next]);
        }
    }

    fn print(mut self, as_json: bool) -> Result<()> {
        let scored = self.losses.len();
        let perplexity = mean(&self.losses).exp();
        let error = perplexity * standard_error(&self.losses);
        let mut json = json!({"perplexity": perplexity, "perplexity_error": error, "scored_tokens": scored});
        let mut text = format!("perplexity {perplexity:.4} ± {error:.4} over {scored} tokens");
        if !self.divergences.is_empty() {
            self.divergences.sort_by(f64::total_cmp);
            let [median, p99, max] = [50, 99, 100].map(|percent| self.divergences[(scored - 1) * percent / 100]);
            let kl = mean(&self.divergences);
            let error = standard_error(&self.divergences);
            let saved = mean(&self.saved_losses).exp();
            let same = mean(&self.agreements);
            json["saved_perplexity"] = saved.into();
            json["kl"] = json!({"mean": kl, "error": error, "median": median, "p99": p99, "max": max});
            json["same_top_token"] = same.into();
            text += &format!(
                "\nthe saved logits have {saved:.4}, and the same likeliest token at {:.1}% of the places",
                100.0 * same
            );
            text += &format!(
                "\nKL from them: mean {kl:.3e} ± {error:.1e}, median {median:.3e}, 99% {p99:.3e}, most {max:.3e}"
            );
        }
        streams::print_line(if as_json { json.to_string() } else { text })
    }
}
