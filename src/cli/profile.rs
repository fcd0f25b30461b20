//! `tensorweld profile`.
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tensorweld::{DumpFormat, DumpOptions, ModelFile, ProfileOptions, StepShape};

use super::model::{ModelArgs, Source};
use super::output::{self, Output};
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
    /// Save the profile: as JSON, or by its ending as the plan's page with times (.html), a roofline (.svg) or the
    /// tables (.txt); may be repeated
    #[arg(long, value_name = "FILE")]
    out: Vec<PathBuf>,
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

/// Reads a profile that was saved.
pub fn read(path: &Path) -> Result<tensorweld::Profile> {
    tensorweld::Profile::from_json(&streams::read_text(path)?).with_context(|| path.display().to_string())
}

/// The plan to show with a profile of this many tokens.
pub fn shape_of(tokens: usize) -> StepShape {
    if tokens == 1 { StepShape::Decode } else { StepShape::Prefill }
}

/// What a file that `profile` writes holds.
#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Text,
    Page,
    Trace,
    Roofline,
}

impl Format {
    fn of(path: &Path) -> Self {
        match output::ending(path).as_str() {
            "html" | "htm" => Self::Page,
            "svg" => Self::Roofline,
            "txt" => Self::Text,
            _ => Self::Json,
        }
    }
}

impl Profile {
    pub fn execute(self) -> Result<()> {
        let earlier = self.against.as_deref().map(read).transpose()?;
        let wants_page = self.targets().any(|(format, _)| format == Format::Page);
        let mut page = String::new();
        let (outputs, profile) = if let Some(path) = self.source.stored() {
            ensure!(!wants_page, "a page needs the model too: use tensorweld dump MODEL --profile {}", path.display());
            (self.create_outputs(path)?, read(path)?)
        } else {
            let file = self.model.open(&self.source)?;
            let outputs = self.create_outputs(file.path())?;
            // The plan comes first, since the choice of devices depends on the memory that is free.
            let plan = wants_page.then(|| self.plan(&file)).transpose()?;
            let profile = self.measure(file)?;
            if let Some(plan) = plan {
                page = plan.with_profile(&profile)?.render(DumpFormat::Html);
            }
            (outputs, profile)
        };
        let json = serde_json::to_string(&profile)?;
        let table = earlier.map_or_else(|| profile.to_string(), |earlier| profile.against(&earlier));
        let printed = streams::print_line(if self.json { &json } else { &table });
        for (format, output) in outputs {
            let text = match format {
                Format::Json => &json,
                Format::Text => &table,
                Format::Page => &page,
                Format::Trace => &profile.trace(),
                Format::Roofline => &profile.roofline(),
            };
            output.finish(text.as_bytes())?;
        }
        printed
    }

    fn plan(&self, file: &ModelFile) -> Result<tensorweld::Dump> {
        let mut load = self.model.options()?;
        load.no_drafts = true;
        let mut options = DumpOptions::default();
        options.shape = self.prompt_tokens.map_or(self.shape, shape_of);
        Ok(file.dump(&load, &options)?)
    }

    fn measure(&self, file: ModelFile) -> Result<tensorweld::Profile> {
        let mut options = ProfileOptions::default();
        options.shape = self.shape;
        options.tokens = self.prompt_tokens;
        options.depth = self.depth;
        options.repeats = self.repeats;
        Ok(self.model.load(file, false, |load| load.no_drafts = true)?.profile(&options)?)
    }

    /// The files to write, each with its format.
    fn targets(&self) -> impl Iterator<Item = (Format, &PathBuf)> {
        (self.out.iter().map(|path| (Format::of(path), path)))
            .chain(self.trace.iter().map(|path| (Format::Trace, path)))
            .chain(self.roofline.iter().map(|path| (Format::Roofline, path)))
    }

    fn create_outputs(&self, input: &Path) -> Result<Vec<(Format, Output)>> {
        let mut files = self.model.files(input)?.reading(&self.against);
        self.targets().map(|(format, path)| Ok((format, files.create(path)?))).collect()
    }
}
