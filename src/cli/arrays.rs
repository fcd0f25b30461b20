//! Reads token ids, and reads and writes NumPy's .npy files.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use npyz::{AutoSerialize, NpyFile, NpyReader, NpyWriter, Order, WriteOptions, WriterBuilder};
use tensorweld::ModelFile;

use super::output::Output;
use super::streams;

/// The input of a command, as text or as token ids.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct TextArgs {
    /// Plain text, without the chat template
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file of such text
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A file of token ids, separated by white space
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
}

impl TextArgs {
    pub fn path(&self) -> Option<&Path> {
        self.file.as_deref().or(self.tokens.as_deref())
    }

    /// This text, as if it had followed `--prompt`.
    pub fn prompt(text: &str) -> Self {
        Self { prompt: Some(text.to_owned()), file: None, tokens: None }
    }

    /// Whether there is an input, for the commands that can do without.
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.path().is_some()
    }

    pub fn read(&self, model: &ModelFile) -> Result<Vec<u32>> {
        if let Some(path) = &self.tokens {
            return read_ids(path);
        }
        let text = self.file.as_deref().map(streams::read_text).transpose()?.or(self.prompt.clone());
        Ok(model.tokenizer()?.encode_with_bos(&text.unwrap_or_default())?)
    }
}

pub fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for (line, text) in (1..).zip(streams::read_text(path)?.lines()) {
        for word in text.split_whitespace() {
            let not_an_id = |_| {
                anyhow!(
                    "{}, line {line}: expected token ids separated by white space, but found `{word:.40}`",
                    path.display()
                )
            };
            ids.push(word.parse().map_err(not_an_id)?);
        }
    }
    ensure!(!ids.is_empty(), "{} holds no token ids", path.display());
    Ok(ids)
}

/// An array that is written a part at a time.
pub struct ArrayWriter<T: AutoSerialize> {
    writer: NpyWriter<T, BufWriter<File>>,
    output: Output,
}

impl<T: AutoSerialize> ArrayWriter<T> {
    pub fn new(output: Output, shape: &[usize]) -> Result<Self> {
        let shape = Vec::from_iter(shape.iter().map(|&axis| axis as u64));
        let begin =
            |file| WriteOptions::<T>::new().default_dtype().shape(&shape).writer(BufWriter::new(file)).begin_nd();
        Ok(Self { writer: output.file().and_then(begin).with_context(|| output.failure.clone())?, output })
    }

    /// Writes a whole array at once.
    pub fn write_all(output: Output, shape: &[usize], values: &[T]) -> Result<()>
    where
        T: Copy,
    {
        let mut array = Self::new(output, shape)?;
        array.extend(values.iter().copied())?;
        array.finish(&[])
    }

    pub fn extend(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        self.writer.extend(values).with_context(|| self.output.failure.clone())
    }

    /// Completes the file, with `trailer` after the array.
    pub fn finish(self, trailer: &[u8]) -> Result<()> {
        self.writer.finish().with_context(|| self.output.failure.clone())?;
        self.output.finish(trailer)
    }
}

/// Reads the header of an array.
pub fn open(path: &Path) -> Result<NpyFile<BufReader<File>>> {
    let array = File::open(path).map(BufReader::new).and_then(NpyFile::new);
    array.with_context(|| format!("cannot read {}", path.display()))
}

/// The floats of a file that must have this shape, in order.
pub fn read_floats(path: &Path, shape: [usize; 2]) -> Result<NpyReader<f32, BufReader<File>>> {
    let array = open(path)?;
    let found = array.shape();
    let is_by_rows = array.order() == Order::C;
    ensure!(
        found == shape.map(|axis| axis as u64) && is_by_rows,
        "{} is {found:?}; expected {shape:?}, row after row",
        path.display()
    );
    array.data().with_context(|| format!("{} must hold float32", path.display()))
}
