//! `tensorweld embed` and `tensorweld rerank`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use tensorweld::{EmbedOptions, Model, ModelFile, RerankOptions};

use super::arrays::ArrayWriter;
use super::model::{ModelArgs, Source};
use super::streams;

/// The texts of a command, and what to do with those that are too long.
#[derive(clap::Args)]
struct Texts {
    /// The texts [default: each line of --file, or of the standard input]
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// A file with a text on each line
    #[arg(short, long, value_name = "FILE", conflicts_with = "texts")]
    file: Option<PathBuf>,
    /// Cut the end off a text that is longer than the context, which is otherwise an error
    #[arg(long)]
    truncate: bool,
}

impl Texts {
    fn read(&self) -> Result<Vec<String>> {
        if !self.texts.is_empty() {
            return Ok(self.texts.clone());
        }
        let lines = self.file.as_deref().map_or_else(streams::read_stdin, streams::read_text)?;
        ensure!(!lines.is_empty(), "there are no texts; give them as arguments, or one on each line of a file");
        Ok(lines.lines().map(String::from).collect())
    }
}

/// Loads a model with room for many texts in a forward pass.
fn load(model: &ModelArgs, file: ModelFile) -> Result<Model> {
    model.load(file, false, |options| options.parallel = None)
}

/// Print the embedding of each text, as a line of JSON
#[derive(clap::Args)]
pub struct Embed {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    texts: Texts,
    /// Write a float32 array with a row for each text, and print nothing
    #[arg(long, value_name = "FILE.npy")]
    out: Option<PathBuf>,
    /// Keep only this many leading values, for a model that was trained for that
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    /// Whether to scale each vector to unit length [default: the publisher's choice]
    #[arg(long, value_name = "true|false")]
    normalize: Option<bool>,
    /// Put the publisher's prompt of this name, such as query, in front of each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Embed {
    pub fn execute(self) -> Result<()> {
        let texts = self.texts.read()?;
        let file = self.model.open(&self.source)?;
        let mut files = self.model.files(file.path())?.reading(&self.texts.file);
        let output = self.out.as_deref().map(|path| files.create(path)).transpose()?;
        let mut options = EmbedOptions::default();
        options.dimensions = self.dimensions;
        options.normalize = self.normalize;
        options.truncate = self.texts.truncate;
        options.prompt_name = self.prompt_name;
        let vectors = load(&self.model, file)?.embed(texts.iter().map(String::as_str), &options)?.wait()?.vectors;

        let Some(output) = output else {
            return vectors.iter().try_for_each(|vector| streams::print_line(serde_json::to_string(vector)?));
        };
        let mut array = ArrayWriter::new(output, &[vectors.len(), vectors[0].len()])?;
        array.extend(vectors.into_iter().flatten())?;
        array.finish(&[])
    }
}

/// Print each text's relevance to a query and its index, best first
#[derive(clap::Args)]
pub struct Rerank {
    #[command(flatten)]
    pub source: Source,
    /// What the texts should answer
    query: String,
    #[command(flatten)]
    texts: Texts,
    /// What Qwen3-Reranker is to look for [default: passages that answer a web search]
    #[arg(long, value_name = "TEXT")]
    instruction: Option<String>,
    /// Print one JSON object, with the scores in the order of the texts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Rerank {
    pub fn execute(self) -> Result<()> {
        let texts = self.texts.read()?;
        let mut options = RerankOptions::default();
        options.truncate = self.texts.truncate;
        options.instruction = self.instruction;
        let ranking =
            load(&self.model, self.model.open(&self.source)?)?.rerank(&self.query, &texts, &options)?.wait()?;
        if self.json {
            return streams::print_line(
                json!({"scores": ranking.scores, "order": ranking.order(), "tokens": ranking.tokens}),
            );
        }
        let line = |index: usize| format!("{}\t{index}\t{}", ranking.scores[index], texts[index].replace('\n', " "));
        ranking.order().into_iter().try_for_each(|index| streams::print_line(line(index)))
    }
}
