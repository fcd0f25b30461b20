use std::path::PathBuf;

use anyhow::{Context, Result};
use tensorweld::Image;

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
    /// An image, which fills the next run of image pads among the ids; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "mtp")]
    image: Vec<PathBuf>,
    /// Write the logits of the draft block, which has no row for the first token; DFlash has a block of rows for each other
    #[arg(long, conflicts_with = "no_drafts")]
    mtp: bool,
    /// Receives a line for each of DFlash's blocks: the position of its anchor, and the greedy draft
    #[arg(long, value_name = "FILE", requires_all = ["mtp", "drafter"])]
    drafts: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Logits {
    pub fn execute(self) -> Result<()> {
        let (tokens, images) =
            (read_ids(&self.tokens)?, self.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?);
        let model =
            self.model.load(self.model.open(&self.source)?, !images.is_empty(), |load| load.no_drafts = !self.mtp)?;
        let mut rows =
            if self.mtp { model.draft_logits(&tokens)? } else { model.logits_with_images(&tokens, &images)? };

        let (shape, mut drafts) = (rows.shape(), String::new());
        let (mut array, bar) = (ArrayWriter::create(&self.out, &shape)?, progress::tokens("computing", shape[0]));
        for anchor in 1.. {
            let Some(batch) = rows.next_batch()? else { break };
            array.extend(batch.iter().copied())?;
            bar.inc((batch.len() / shape[1..].iter().product::<usize>()) as u64);
            drafts += &rows.greedy_draft()?.iter().fold(anchor.to_string(), |line, id| format!("{line} {id}"));
            drafts.push('\n');
        }
        self.drafts
            .iter()
            .try_for_each(|path| std::fs::write(path, &drafts).with_context(|| path.display().to_string()))?;
        array.finish()
    }
}
