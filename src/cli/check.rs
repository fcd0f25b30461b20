//! `tensorweld check`.
use anyhow::{Result, ensure};
use tensorweld::CheckOptions;

use super::model::{ModelArgs, Source};
use super::streams;

/// Check a model on a device against the reference, and name the first fused step that departs from it
#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    pub source: Source,
    /// The number of random tokens [default: 72, if the context holds that]
    #[arg(short = 'p', long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// The largest error of a step, as a share of its largest result
    #[arg(long, value_name = "X", default_value_t = CheckOptions::default().tolerance)]
    tolerance: f32,
    /// Print one JSON object, with every step's error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Check {
    pub fn execute(self) -> Result<()> {
        let model = self.model.load(self.model.open(&self.source)?, false, |load| load.no_drafts = true)?;
        let mut options = CheckOptions::default();
        options.tokens = self.prompt_tokens.unwrap_or(options.tokens.min(model.context()));
        options.tolerance = self.tolerance;
        streams::note(format_args!("checking {} tokens on {}", options.tokens, model.device()));
        let report = model.check(&options)?;
        if self.json {
            streams::print_line(serde_json::to_string(&report)?)?;
        }
        ensure!(report.ok, "{report}");
        if self.json { Ok(()) } else { streams::print_line(report) }
    }
}
