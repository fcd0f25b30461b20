//! `tensorweld pull`.
use anyhow::Result;
use tensorweld::hub;

use super::{progress, streams};

/// Download or update a model from the Hugging Face hub, and print its path
#[derive(clap::Args)]
pub struct Pull {
    /// A hub id like owner/repo[@revision][:quant], its URL, or the short name of a cached model
    id: String,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        streams::print_line(hub::pull(&self.id, progress::downloads())?.display())
    }
}
