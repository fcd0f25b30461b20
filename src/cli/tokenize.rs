//! `tensorweld tokenize`.
use std::io;

use anyhow::{Context, Result};

use super::model::Source;
use super::streams;

/// Print the token ids of the text on stdin
///
/// The text of a special token becomes that token, and no BOS is added.
#[derive(clap::Args)]
pub struct Tokenize {
    #[command(flatten)]
    source: Source,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let file = self.source.open()?;
        let tokenizer = file.tokenizer()?;
        let text = io::read_to_string(io::stdin()).context("cannot read stdin")?;
        let ids: Vec<String> = tokenizer.encode(&text)?.iter().map(u32::to_string).collect();
        streams::print_line(ids.join(" "))
    }
}
