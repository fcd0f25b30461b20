use anyhow::Result;
use tensorweld::{DumpFormat, DumpOptions, Stage, StepShape};

use super::model::{ModelArgs, Source};
use super::streams;

/// Print a model's graph before or after fusion, or its compiled plan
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
    #[command(flatten)]
    model: ModelArgs,
}

impl Dump {
    pub fn execute(self) -> Result<()> {
        let mut options = DumpOptions::default();
        options.stage = self.stage;
        options.shape = self.shape;
        options.format = if self.json { DumpFormat::Json } else { self.format };
        streams::print_line(self.model.open(&self.source)?.dump(&self.model.options(), &options)?)
    }
}
