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
    source: Source,
    #[command(flatten)]
    text: TextArgs,
    /// The text is cut into windows of this many tokens, which are read apart; a shorter one at its end is dropped
    #[arg(long, value_name = "N", default_value_t = 512)]
    window: usize,
    /// Read only this many [default: all]
    #[arg(long, value_name = "N")]
    windows: Option<usize>,
    /// The rows at the start of each that are not scored [default: half, as in llama-perplexity]
    #[arg(long, value_name = "N")]
    skip: Option<usize>,
    /// Save the logits of every token that is read, as `logits` does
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

/// For each token that is scored.
#[derive(Default)]
struct Scores {
    surprises: Vec<f64>,
    /// Under the saved logits.
    saved_surprises: Vec<f64>,
    divergences: Vec<f64>,
    /// From the saved row before. Only saved logits without a label need these.
    shifted_divergences: Vec<f64>,
    /// 1 where both find the same token likeliest.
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
        let (shape @ [_, vocabulary], mut scores) = ([tokens.len(), model.vocabulary()], Scores::default());
        let mut saved = self.against.as_deref().map(|path| read_floats(path, shape)).transpose()?;
        let is_labelled =
            self.against.as_deref().map(|path| baseline::check_label(path, &tokens, window)).transpose()?;
        let unlabelled = self.against.as_deref().filter(|_| is_labelled == Some(false));
        let mut out = output.map(|output| ArrayWriter::new(output, &shape)).transpose()?;
        let mut row_before = None;
        let bar = progress::tokens("reading", tokens.len());
        for text in tokens.chunks(window) {
            let (mut rows, mut position) = (model.logits(text)?, 0);
            while let Some(batch) = rows.next_batch()? {
                out.iter_mut().try_for_each(|out| out.extend(batch.iter().copied()))?;
                for row in batch.chunks(vocabulary) {
                    let other = saved.as_mut().map(|saved| saved.take(vocabulary).collect::<Result<Vec<f32>, _>>());
                    let other = other.transpose().context("cannot read the saved logits")?;
                    position += 1;
                    if let Some(&next) = text.get(position).filter(|_| position > skip) {
                        scores.add(row, other.as_deref(), row_before.as_deref(), next as usize);
                    }
                    row_before = other.filter(|_| unlabelled.is_some());
                    bar.inc(1);
                }
            }
        }
        bar.finish_and_clear();
        ensure!(
            scores.surprises.iter().chain(&scores.divergences).all(|score| !score.is_nan()),
            "some logits are not numbers"
        );
        if let Some(path) = unlabelled.filter(|_| !scores.shifted_divergences.is_empty()) {
            baseline::check_alignment(path, mean(&scores.divergences).0, mean(&scores.shifted_divergences).0)?;
        }
        out.map(|out| out.finish(&baseline::label(&tokens, window))).transpose()?;
        scores.print(self.json)
    }
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let highest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let total = highest + logits.iter().map(|&logit| (f64::from(logit) - highest).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}

/// KL(p ‖ q), of log-probabilities.
fn divergence(p: &[f64], q: &[f64]) -> f64 {
    p.iter().zip(q).filter(|(p, _)| **p != f64::NEG_INFINITY).map(|(p, q)| p.exp() * (p - q)).sum()
}

/// With its standard error.
fn mean(values: &[f64]) -> (f64, f64) {
    let (count, mean) = (values.len() as f64, values.iter().sum::<f64>() / values.len() as f64);
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0) / count).sqrt())
}

impl Scores {
    fn add(&mut self, logits: &[f32], saved: Option<&[f32]>, saved_before: Option<&[f32]>, next: usize) {
        let own = log_softmax(logits);
        self.surprises.push(-own[next]);
        if let Some(saved) = saved.map(log_softmax) {
            let likeliest = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            self.divergences.push(divergence(&saved, &own));
            self.shifted_divergences.extend(saved_before.map(|before| divergence(&log_softmax(before), &own)));
            self.agreements.push(f64::from(likeliest(&saved) == likeliest(&own)));
            self.saved_surprises.push(-saved[next]);
        }
    }

    fn print(mut self, as_json: bool) -> Result<()> {
        let ((surprise, error), scored) = (mean(&self.surprises), self.surprises.len());
        let (perplexity, error) = (surprise.exp(), surprise.exp() * error);
        let mut json = json!({"perplexity": perplexity, "perplexity_error": error, "scored_tokens": scored});
        let mut text = format!("perplexity {perplexity:.4} ± {error:.4} over {scored} tokens");
        if !self.divergences.is_empty() {
            self.divergences.sort_by(f64::total_cmp);
            let [median, tail, most] = [50, 99, 100].map(|percent| self.divergences[(scored - 1) * percent / 100]);
            let ((kl, error), saved, same) =
                (mean(&self.divergences), mean(&self.saved_surprises).0.exp(), mean(&self.agreements).0);
            json["saved_perplexity"] = saved.into();
            json["kl"] = json!({"mean": kl, "error": error, "median": median, "p99": tail, "max": most});
            json["same_top_token"] = same.into();
            text += &format!(
                "\nthe saved logits have {saved:.4}, and the same likeliest token at {:.1}% of the places",
                100.0 * same
            );
            text += &format!(
                "\nKL from them: mean {kl:.3e} ± {error:.1e}, median {median:.3e}, 99% {tail:.3e}, most {most:.3e}"
            );
        }
        streams::print_line(if as_json { json.to_string() } else { text })
    }
}
