use std::path::PathBuf;

use anyhow::Result;

use super::arrays::{ArrayWriter, read_ids};
use super::model::{ModelArgs, Source};
use super::progress;

/// Write the logits after each of some token ids to a .npy file
#[derive(clap::Args)]
pub struct Logits {
    #[command(flatten)]
    source: Source,
    /// Token ids, separated by white space
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Receives a float32 array with a row for each token and a column for each entry of the vocabulary
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// Write the logits of the model's own draft block, which has no row for the first token
    #[arg(long, conflicts_with_all = ["no_drafts", "drafter"])]
    mtp: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Logits {
    pub fn execute(self) -> Result<()> {
        let tokens = read_ids(&self.tokens)?;
        let model = self.model.load(self.model.open(&self.source)?, |load| load.no_drafts = !self.mtp)?;
        let (vocabulary, count) = (model.vocabulary(), tokens.len() - usize::from(self.mtp));
        let mut rows = if self.mtp { model.draft_logits(&tokens)? } else { model.logits(&tokens)? };

        let mut array = ArrayWriter::create(&self.out, &[count, vocabulary])?;
        let bar = progress::tokens("computing", count);
        while let Some(batch) = rows.next_batch()? {
            array.extend(batch.iter().copied())?;
            bar.inc((batch.len() / vocabulary) as u64);
        }
        array.finish()
    }
}
