//! `tensorweld check`.
use anyhow::{Result, ensure};
use tensorweld::CheckOptions;

use super::arrays::TextArgs;
use super::model::{ModelArgs, Source};
use super::streams;

/// Check a model on a device against the reference, and name the first fused step that departs from it
#[derive(clap::Args)]
#[command(mut_arg("prompt", |prompt| prompt.short(None)))]
#[command(mut_group("TextArgs", |input| input.required(false).args(["count_or_prompt", "prompt_tokens"])))]
pub struct Check {
    #[command(flatten)]
    pub source: Source,
    /// A number is --prompt-tokens, and any other text is --prompt
    #[arg(short = 'p', value_name = "N|TEXT", allow_hyphen_values = true)]
    count_or_prompt: Option<String>,
    /// The number of random tokens [default: 72, if the context holds that]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    #[command(flatten)]
    text: TextArgs,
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
    pub fn execute(mut self) -> Result<()> {
        if let Some(given) = &self.count_or_prompt {
            match given.parse() {
                Ok(count) => self.prompt_tokens = Some(count),
                Err(_) => self.text = TextArgs::prompt(given),
            }
        }
        let file = self.model.open(&self.source)?;
        let mut options = CheckOptions::default();
        options.prompt = self.text.is_given().then(|| self.text.read(&file)).transpose()?;
        let model = self.model.load(file, false, |load| load.no_drafts = true)?;
        let length = options.prompt.as_ref().map(Vec::len).or(self.prompt_tokens);
        options.tokens = length.unwrap_or(options.tokens.min(model.context()));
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
