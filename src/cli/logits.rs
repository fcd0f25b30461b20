//! `tensorweld logits`.
use std::path::PathBuf;

use anyhow::Result;
use tensorweld::Image;

use super::arrays::{ArrayWriter, read_ids};
use super::model::{ModelArgs, Source};
use super::progress;

/// Write the logits after each of some token ids to a .npy file
#[derive(clap::Args)]
pub struct Logits {
    #[command(flatten)]
    pub source: Source,
    /// Token ids, separated by white space
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Receives a float32 array with a row for each token and a column for each entry of the vocabulary
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// An image, which fills the next run of image pads among the ids; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "mtp")]
    image: Vec<PathBuf>,
    /// Write the logits of the MTP head or the drafter, which has no row for the first token; DFlash has a block of rows
    /// for each other
    #[arg(long, conflicts_with = "no_drafts")]
    mtp: bool,
    /// Receives a line for each token but the first: its position, and the greedy draft that follows it
    #[arg(long, value_name = "FILE", requires = "mtp")]
    drafts: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Logits {
    pub fn execute(self) -> Result<()> {
        let tokens = read_ids(&self.tokens)?;
        let images = self.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
        let file = self.model.open(&self.source)?;
        let mut files = self.model.files(file.path())?.reading([&self.tokens]).reading(&self.image);
        let output = files.create(&self.out)?;
        let drafts_output = self.drafts.as_deref().map(|path| files.create(path)).transpose()?;
        let model = self.model.load(file, !images.is_empty(), |load| load.no_drafts = !self.mtp)?;
        let mut rows =
            if self.mtp { model.draft_logits(&tokens)? } else { model.logits_with_images(&tokens, &images)? };

        let shape = rows.shape();
        let mut drafts = String::new();
        let mut array = ArrayWriter::new(output, &shape)?;
        let bar = progress::tokens("computing", shape[0]);
        for anchor in 1.. {
            let Some(batch) = rows.next_batch()? else { break };
            array.extend(batch.iter().copied())?;
            bar.inc((batch.len() / shape[1..].iter().product::<usize>()) as u64);
            if drafts_output.is_some() {
                drafts += &rows.greedy_draft()?.iter().fold(anchor.to_string(), |line, id| format!("{line} {id}"));
                drafts.push('\n');
            }
        }
        array.finish(&[])?;
        drafts_output.map_or(Ok(()), |output| output.finish(drafts.as_bytes()))
    }
}
