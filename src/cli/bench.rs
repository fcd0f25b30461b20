//! `tensorweld bench`.
use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use tensorweld::{BenchOptions, ExpertUsage};

use super::model::{ModelArgs, Source};
use super::streams;

/// Measure prefill and decode speed on random tokens, as llama-bench does
#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    pub source: Source,
    /// Tokens in the timed prompt; 0 skips that test
    #[arg(short = 'p', long, value_name = "N", default_value_t = BenchOptions::default().prompt_tokens)]
    prompt_tokens: usize,
    /// Tokens to decode and time; 0 skips that test
    #[arg(short = 'n', long, value_name = "N", default_value_t = BenchOptions::default().new_tokens)]
    new_tokens: usize,
    /// Runs of each test, of which the median is reported
    #[arg(short = 'r', long, value_name = "N", default_value_t = BenchOptions::default().repeats)]
    repeats: usize,
    /// Tokens already in the context when the clock starts
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().depth)]
    depth: usize,
    /// Sequences that decode together; their speeds are summed
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().parallel)]
    parallel: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let Self { prompt_tokens, new_tokens, repeats, depth, parallel, .. } = self;
        let mut options = BenchOptions::default();
        options.prompt_tokens = prompt_tokens;
        options.new_tokens = new_tokens;
        options.repeats = repeats;
        options.depth = depth;
        options.parallel = parallel;

        let file = self.model.open(&self.source)?;
        let model = self.model.load(file, false, |load| {
            load.no_drafts = true;
            load.parallel = Some(parallel);
        })?;
        streams::note(format_args!("timing on {} at depth {depth}, median of {repeats}", model.device()));
        let report = model.bench(&options)?;

        if self.json {
            return streams::print_line(json!({
                "prefill_tok_s": report.prefill_tok_s,
                "decode_tok_s": report.decode_tok_s,
                "device": model.device(),
                "prompt_tokens": prompt_tokens,
                "new_tokens": new_tokens,
                "repeats": repeats,
                "depth": depth,
                "parallel": parallel,
                "offloaded_experts": model.expert_usage(),
            }));
        }
        if let Some(rate) = report.prefill_tok_s {
            streams::print_line(format_args!("prefill {rate:10.2} tok/s  ({prompt_tokens} tokens)"))?;
        }
        if let Some(rate) = report.decode_tok_s {
            streams::print_line(format_args!("decode  {rate:10.2} tok/s  ({parallel} x {new_tokens} tokens)"))?;
        }
        if let Some(ExpertUsage { hits, misses, streamed_bytes, .. }) = model.expert_usage() {
            let streamed = ByteSize(streamed_bytes).display().si();
            streams::note(format_args!("offloaded experts: {hits} cache hits, {misses} misses, {streamed} streamed"));
        }
        Ok(())
    }
}
