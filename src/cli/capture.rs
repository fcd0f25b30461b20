//! `tensorweld capture`.
use std::path::PathBuf;

use anyhow::Result;

use super::arrays::{ArrayWriter, TextArgs};
use super::model::{ModelArgs, Source};
use super::streams;

/// Write named activations of a model's graph, for a prompt, to .npy files
#[derive(clap::Args)]
pub struct Capture {
    #[command(flatten)]
    pub source: Source,
    /// A name from `tensorweld dump --stage shared`, such as blk.0.attn_q.linear; repeat it for more
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',')]
    value: Vec<String>,
    #[command(flatten)]
    text: TextArgs,
    /// The folder for NAME.npy, which is made if need be
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Capture {
    pub fn execute(self) -> Result<()> {
        let file = self.model.open(&self.source)?;
        let tokens = self.text.read(&file)?;
        let mut files = self.model.files(file.path())?.reading(self.text.path());
        let captured = self.model.load(file, false, |load| load.no_drafts = true)?.capture(&tokens, &self.value)?;
        streams::make_folder(&self.out)?;
        for (name, captured) in self.value.iter().zip(captured) {
            let path = self.out.join(format!("{}.npy", name.replace(['/', '\\', ':'], "_")));
            let output = files.create(&path)?;
            if captured.is_indices {
                let mut array = ArrayWriter::new(output, &captured.shape)?;
                array.extend(captured.values.into_iter().map(f32::to_bits)).and_then(|()| array.finish(&[]))?;
            } else {
                let mut array = ArrayWriter::new(output, &captured.shape)?;
                array.extend(captured.values).and_then(|()| array.finish(&[]))?;
            }
            streams::print_line(path.display())?;
        }
        Ok(())
    }
}
