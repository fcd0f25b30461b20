//! `tensorweld rm`.
use anyhow::Result;
use indicatif::DecimalBytes;
use tensorweld::hub;

use super::streams;

/// Remove models from the cache of the Hugging Face hub, which Python's tools use too
#[derive(clap::Args)]
pub struct Rm {
    /// An id or a short name from `tensorweld models`. An id without :quant or @revision means the whole repository
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Rm {
    pub fn execute(self) -> Result<()> {
        for id in &self.ids {
            let freed = hub::remove(id)?;
            streams::print_line(format_args!("removed {id}, which freed {}", DecimalBytes(freed)))?;
        }
        Ok(())
    }
}
