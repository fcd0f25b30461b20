//! `tensorweld info`.
use anyhow::Result;

use super::model::{ModelArgs, Source};
use super::streams;

/// Describe a model and the memory it needs, from its headers alone
#[derive(clap::Args)]
pub struct Info {
    #[command(flatten)]
    source: Source,
    /// Describe a cluster of this many machines, each with these devices
    #[arg(long, value_name = "N")]
    machines: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Info {
    pub fn execute(self) -> Result<()> {
        let mut options = self.model.options()?;
        options.machines = self.machines;
        let info = self.source.info(&options)?;
        streams::print_line(if self.json { serde_json::to_string(&info)? } else { info.to_string() })
    }
}
