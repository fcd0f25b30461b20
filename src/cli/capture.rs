//! `tensorweld capture`.

mod comparison;
mod folder;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tensorweld::{Model, ModelFile};

use self::comparison::Comparison;
use self::folder::{Array, Index, SavedRun};
use super::arrays::TextArgs;
use super::model::{ModelArgs, Source};
use super::streams;

/// Each layer's output, and the model's.
const DEFAULT_VALUES: [&str; 2] = ["blk.*.out", "logits"];

/// Write named activations of a model's graph, for a prompt, to .npy files, or compare them with an earlier run's
///
/// In place of a model, the capture.json of a run that was saved compares that run with --against.
#[derive(clap::Args)]
#[command(mut_group("TextArgs", |input| input.required(false)))]
pub struct Capture {
    #[command(flatten)]
    pub source: Source,
    /// A name from `tensorweld dump --stage shared`, such as blk.0.attn_q.linear, in which * and ? are wildcards;
    /// repeat it for more [default: the values of --against, or else blk.*.out,logits]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    value: Vec<String>,
    #[command(flatten)]
    text: TextArgs,
    /// The folder for NAME.npy and capture.json, which is made if need be
    #[arg(long, value_name = "DIR", required_unless_present = "against")]
    out: Option<PathBuf>,
    /// Print how far each value is from the one in this folder, whose tokens are then the default
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,
    /// Fail if a value's error is above this
    #[arg(long, value_name = "X", requires = "against", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Print the comparison as one JSON object
    #[arg(long, requires = "against")]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

fn tolerance(text: &str) -> Result<f64> {
    text.parse().ok().filter(|&tolerance: &f64| tolerance >= 0.0).context("expected a number, 0 or more")
}

impl Capture {
    pub fn execute(self) -> Result<()> {
        let earlier = self.against.as_deref().map(SavedRun::open).transpose()?;
        if let Some(path) = self.source.stored() {
            let asks_for_run = self.out.is_some() || self.text.is_given() || !self.value.is_empty();
            let earlier = earlier.filter(|_| !asks_for_run);
            let earlier = earlier.context("a saved run takes --against, and no --out, --value or prompt")?;
            let later = SavedRun::open(path)?;
            earlier.check_tokens(later.tokens().unwrap_or_default())?;
            return self.compare(later.names.iter().map(|name| Ok((name, later.read(name)?))), &earlier);
        }

        let file = self.model.open(&self.source)?;
        let tokens = self.tokens(&file, earlier.as_ref())?;
        let inputs = earlier.iter().flat_map(SavedRun::paths);
        let files = self.model.files(file.path())?.reading(self.text.path()).reading(inputs);
        let model = self.model.load(file, false, |load| load.no_drafts = true)?;
        let names = self.names(&model, earlier.as_ref())?;
        let arrays = Vec::from_iter(model.capture(&tokens, &names)?.into_iter().map(Array::from));
        let index = Index::new(tokens, names);
        let written = self.out.as_deref().map(|out| folder::write(out, &index, &arrays, files)).transpose()?;
        match earlier {
            Some(earlier) => self.compare(index.values.iter().zip(arrays).map(Ok), &earlier),
            None => written.iter().flatten().try_for_each(|path| streams::print_line(path.display())),
        }
    }

    fn tokens(&self, file: &ModelFile, earlier: Option<&SavedRun>) -> Result<Vec<u32>> {
        if !self.text.is_given() {
            let saved = earlier.and_then(SavedRun::tokens);
            return Ok(saved.context("there is no prompt: give -p TEXT, -f FILE or --tokens FILE")?.to_vec());
        }
        let tokens = self.text.read(file)?;
        earlier.map(|earlier| earlier.check_tokens(&tokens)).transpose()?;
        Ok(tokens)
    }

    /// The names of the values to capture.
    fn names(&self, model: &Model, earlier: Option<&SavedRun>) -> Result<Vec<String>> {
        if !self.value.is_empty() {
            return Ok(model.value_names(&self.value)?);
        }
        let Some(earlier) = earlier else {
            let names = DEFAULT_VALUES.iter().flat_map(|pattern| model.value_names(&[pattern]).unwrap_or_default());
            let names = Vec::from_iter(names);
            ensure!(!names.is_empty(), "this model has no {}; give --value", DEFAULT_VALUES.join(" or "));
            return Ok(names);
        };
        // The computed values come in the model's order, and then any weights and constants.
        let mut candidates = model.value_names(&["*"])?;
        candidates.retain(|name| earlier.has(name));
        let (known, unknown): (Vec<_>, Vec<_>) =
            earlier.names.iter().cloned().partition(|name| model.value_names(&[name]).is_ok());
        note_left_out(&unknown, "this model");
        candidates.extend(known);
        ensure!(!candidates.is_empty(), "this model has none of the values in {earlier}");
        Ok(model.value_names(&candidates)?)
    }

    /// Prints how far each value is from the earlier run's, and fails if one is beyond the tolerance.
    fn compare<'n>(&self, values: impl Iterator<Item = Result<(&'n String, Array)>>, earlier: &SavedRun) -> Result<()> {
        let mut comparison = Comparison::new(self.tolerance.unwrap_or(0.0));
        let mut missing = Vec::new();
        for value in values {
            match value? {
                (name, later) if earlier.has(name) => comparison.add(name, &later, &earlier.read(name)?)?,
                (name, _) => missing.push(name.clone()),
            }
        }
        ensure!(!comparison.is_empty(), "{earlier} has none of these values");
        note_left_out(&missing, earlier);
        streams::print_line(if self.json { comparison.to_json().to_string() } else { comparison.to_string() })?;
        ensure!(self.tolerance.is_none() || comparison.departure().is_none(), "{}", comparison.verdict());
        Ok(())
    }
}

fn note_left_out(names: &[String], lacking: impl std::fmt::Display) {
    match names {
        [] => {}
        [name] => streams::note(format_args!("{name} is left out, since {lacking} lacks it")),
        [name, rest @ ..] => {
            streams::note(format_args!("{name} and {} more are left out, since {lacking} lacks them", rest.len()));
        }
    }
}
