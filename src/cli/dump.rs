use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tensorweld::{DumpFormat, DumpOptions, KernelLanguage, KernelSource, Stage, StepShape};

use super::model::{ModelArgs, Source};
use super::streams;

/// Print a model's graph before or after fusion, or its compiled plan, or write its GPU kernels
#[derive(clap::Args)]
pub struct Dump {
    #[command(flatten)]
    source: Source,
    /// graph, fused or plan
    #[arg(long, default_value_t = DumpOptions::default().stage)]
    stage: Stage,
    /// prefill or decode
    #[arg(long, default_value_t = DumpOptions::default().shape)]
    shape: StepShape,
    /// text or json
    #[arg(long, default_value_t = DumpOptions::default().format)]
    format: DumpFormat,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write the source of every GPU kernel instead: cuda, msl or wgsl. This needs no GPU
    #[arg(long, value_name = "LANGUAGE", requires = "out", conflicts_with_all = ["stage", "shape", "format", "json"])]
    emit: Option<KernelLanguage>,
    /// The folder for --emit, which is made if need be
    #[arg(long, value_name = "DIR", requires = "emit")]
    out: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

impl Dump {
    pub fn execute(self) -> Result<()> {
        let file = self.model.open(&self.source)?;
        if let Some((language, folder)) = self.emit.zip(self.out) {
            return write_kernels(&file.kernels(&self.model.options()?, language)?, &folder);
        }
        let mut options = DumpOptions::default();
        options.stage = self.stage;
        options.shape = self.shape;
        options.format = if self.json { DumpFormat::Json } else { self.format };
        streams::print_line(file.dump(&self.model.options()?, &options)?)
    }
}

/// Writes a file for each kernel, and then prints their paths.
fn write_kernels(kernels: &[KernelSource], folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let mut paths = Vec::new();
    for kernel in kernels {
        let path = folder.join(&kernel.file_name);
        fs::write(&path, &kernel.text).with_context(|| format!("cannot write {}", path.display()))?;
        paths.push(path.display().to_string());
    }
    streams::print_line(paths.join("\n"))
}
