//! `tensorweld devices`.
use anyhow::Result;

use super::streams;

/// List the CPU and the GPUs, and say why any cannot be used
#[derive(clap::Args)]
pub struct Devices {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn execute(self) -> Result<()> {
        let devices = tensorweld::devices();
        streams::print_line(if self.json { serde_json::to_string(&devices)? } else { devices.to_string() })
    }
}
