//! `tensorweld dump`.
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tensorweld::{DumpFormat, DumpOptions, KernelLanguage, KernelSource, Stage, StepShape};

use super::model::{ModelArgs, Source};
use super::output::{self, Files};
use super::{profile, streams};

/// Print a model's graph after any compiler pass, or its compiled plan, or write its GPU kernels
///
/// In place of a model, a .json file shows a dump that was saved.
#[derive(clap::Args)]
pub struct Dump {
    #[command(flatten)]
    source: Source,
    /// graph, rotated, lowered, shared, fused or plan
    #[arg(long, default_value_t = DumpOptions::default().stage)]
    stage: Stage,
    /// prefill or decode [default: that of --profile, or else decode]
    #[arg(long)]
    shape: Option<StepShape>,
    /// text, json, dot or html [default: what the ending of --out says, or else text]
    #[arg(long)]
    format: Option<DumpFormat>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Lay the times of a profile that was saved over the HTML page
    #[arg(long, value_name = "FILE.json", conflicts_with = "emit")]
    profile: Option<PathBuf>,
    /// Write the source of every GPU kernel instead: cuda, msl or wgsl. This needs no GPU
    #[arg(long, value_name = "LANGUAGE", requires = "out", conflicts_with_all = ["stage", "shape", "format", "json"])]
    emit: Option<KernelLanguage>,
    /// The card that --emit cuda writes for, such as sm_80, sm_89 or sm_120 [default: sm_90]
    #[arg(long, value_name = "ARCHITECTURE", requires = "emit")]
    arch: Option<String>,
    /// A file to write in place of stdout or, for --emit, a folder, which is made if need be
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Dump {
    pub fn execute(self) -> Result<()> {
        if let Some((language, folder)) = self.emit.zip(self.out.as_deref()) {
            ensure!(self.arch.is_none() || language == KernelLanguage::Cuda, "--arch is only for --emit cuda");
            let file = self.model.open(&self.source)?;
            let options = self.model.options()?;
            let kernels = match &self.arch {
                Some(architecture) => file.cuda_kernels(&options, architecture),
                None => file.kernels(&options, language),
            };
            return write_kernels(&kernels?, folder, self.model.files(file.path())?);
        }
        let format = self.format()?;
        ensure!(self.profile.is_none() || format == DumpFormat::Html, "--profile is only for --format html");
        let profile = self.profile.as_deref().map(profile::read).transpose()?;
        let mut options = DumpOptions::default();
        options.stage = self.stage;
        options.shape = self.shape.or(profile.as_ref().map(|it| profile::shape_of(it.tokens))).unwrap_or_default();
        options.no_kernels = matches!(format, DumpFormat::Text | DumpFormat::Dot);
        let create = |input: &Path| {
            self.out.as_deref().map(|path| self.model.files(input)?.reading(&self.profile).create(path)).transpose()
        };
        let (output, mut dump) = if let Some(path) = self.source.stored() {
            let dump = tensorweld::Dump::from_json(&streams::read_text(path)?, &self.model.registry);
            (create(path)?, dump.with_context(|| path.display().to_string())?)
        } else {
            let file = self.model.open(&self.source)?;
            let mut load = self.model.options()?;
            // A profile is measured with no drafter, which would change the steps.
            load.no_drafts |= profile.is_some();
            (create(file.path())?, file.dump(&load, &options)?)
        };
        if let Some(profile) = &profile {
            dump = dump.with_profile(profile)?;
        }
        let text = dump.render(format);
        output.map_or_else(|| streams::print_line(&text), |output| output.finish(text.as_bytes()))
    }

    /// The format that was named, or else the one that the output's ending stands for.
    fn format(&self) -> Result<DumpFormat> {
        if let Some(format) = self.format.or(self.json.then_some(DumpFormat::Json)) {
            return Ok(format);
        }
        Ok(match self.out.as_deref().map(output::ending).unwrap_or_default().as_str() {
            "html" | "htm" => DumpFormat::Html,
            "json" => DumpFormat::Json,
            "dot" | "gv" => DumpFormat::Dot,
            picture @ ("svg" | "png" | "pdf") => {
                bail!("a dump cannot be written as .{picture}; write a .dot file, and draw it with Graphviz")
            }
            "" if self.profile.is_some() => DumpFormat::Html,
            _ => DumpFormat::Text,
        })
    }
}

/// Writes a file for each kernel, and then prints their paths.
fn write_kernels(kernels: &[KernelSource], folder: &Path, mut files: Files) -> Result<()> {
    streams::make_folder(folder)?;
    let mut paths = Vec::new();
    for kernel in kernels {
        let path = folder.join(&kernel.file_name);
        files.create(&path)?.finish(kernel.text.as_bytes())?;
        paths.push(path.display().to_string());
    }
    streams::print_line(paths.join("\n"))
}
