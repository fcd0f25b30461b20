//! `tensorweld profile`.
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tensorweld::{ModelFile, ProfileOptions, StepShape};

use super::model::{ModelArgs, Source};
use super::output::Output;
use super::streams;

/// Time each fused step of a model against its device's measured roofline, worst loss first
///
/// In place of a model, a .json file shows a profile that was saved.
#[derive(clap::Args)]
pub struct Profile {
    #[command(flatten)]
    pub source: Source,
    /// decode for one token, or prefill for a whole batch
    #[arg(long, default_value_t = ProfileOptions::default().shape)]
    shape: StepShape,
    /// Tokens in the forward pass, in place of a shape
    #[arg(short = 'p', long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// Tokens already in the context
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Timed runs, of which the quicker half are averaged [default: as many as take two seconds]
    #[arg(short = 'r', long, value_name = "N")]
    repeats: Option<usize>,
    /// Save the profile as JSON
    #[arg(long, value_name = "FILE.json")]
    out: Option<PathBuf>,
    /// Write a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write a roofline chart
    #[arg(long, value_name = "FILE.svg")]
    roofline: Option<PathBuf>,
    /// Print the difference from a profile that was saved
    #[arg(long, value_name = "FILE.json", conflicts_with = "json")]
    against: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

fn read(path: &Path) -> Result<tensorweld::Profile> {
    tensorweld::Profile::from_json(&streams::read_text(path)?).with_context(|| path.display().to_string())
}

impl Profile {
    pub fn execute(self) -> Result<()> {
        let earlier = self.against.as_deref().map(read).transpose()?;
        let (outputs, profile) = if let Some(path) = self.source.stored() {
            (self.create_outputs(path)?, read(path)?)
        } else {
            let file = self.model.open(&self.source)?;
            (self.create_outputs(file.path())?, self.measure(file)?)
        };
        let json = serde_json::to_string(&profile)?;
        let printed = streams::print_line(match earlier {
            Some(earlier) => profile.against(&earlier),
            None if self.json => json.clone(),
            None => profile.to_string(),
        });
        for (output, text) in outputs.into_iter().zip([json, profile.trace(), profile.roofline()]) {
            output.map(|output| output.finish(text.as_bytes())).transpose()?;
        }
        printed
    }

    fn measure(&self, file: ModelFile) -> Result<tensorweld::Profile> {
        let mut options = ProfileOptions::default();
        options.shape = self.shape;
        options.tokens = self.prompt_tokens;
        options.depth = self.depth;
        options.repeats = self.repeats;
        Ok(self.model.load(file, false, |load| load.no_drafts = true)?.profile(&options)?)
    }

    /// Begins the files for the profile, its trace and its roofline, in that order.
    fn create_outputs(&self, input: &Path) -> Result<Vec<Option<Output>>> {
        let mut files = self.model.files(input)?.reading(&self.against);
        let paths = [&self.out, &self.trace, &self.roofline];
        paths.into_iter().map(|path| path.as_deref().map(|path| files.create(path)).transpose()).collect()
    }
}
