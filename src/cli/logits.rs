use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use npyz::{WriteOptions, WriterBuilder};

use super::model::{ModelArgs, Source};
use super::{progress, streams};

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
    model: ModelArgs,
}

impl Logits {
    pub fn execute(self) -> Result<()> {
        let tokens = read_ids(&self.tokens)?;
        let model = self.model.load(self.model.open(&self.source)?, |load| load.no_drafts = !self.mtp)?;
        let (vocabulary, count) = (model.vocabulary(), tokens.len() - usize::from(self.mtp));
        let mut rows = if self.mtp { model.draft_logits(&tokens)? } else { model.logits(&tokens)? };

        let cannot_write = || format!("cannot write {}", self.out.display());
        let file = BufWriter::new(File::create(&self.out).with_context(cannot_write)?);
        let array = WriteOptions::<f32>::new().default_dtype().shape(&[count as u64, vocabulary as u64]);
        let mut array = array.writer(file).begin_nd().with_context(cannot_write)?;
        let bar = progress::tokens("computing", count);
        while let Some(batch) = rows.next_batch()? {
            array.extend(batch.iter().copied()).with_context(cannot_write)?;
            bar.inc((batch.len() / vocabulary) as u64);
        }
        array.finish().with_context(cannot_write)
    }
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for (line, text) in (1..).zip(streams::read_text(path)?.lines()) {
        for word in text.split_whitespace() {
            ids.push(word.parse().map_err(|_| {
                anyhow!(
                    "{}, line {line}: expected token ids separated by white space, but found `{word:.40}`",
                    path.display()
                )
            })?);
        }
    }
    ensure!(!ids.is_empty(), "{} holds no token ids", path.display());
    Ok(ids)
}
