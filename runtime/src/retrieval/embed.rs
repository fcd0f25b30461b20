//! Texts to vectors.

use tensorweld_models::{EmbeddingConfig, Pooler, Pooling, Purpose};

use super::Pending;
use crate::scheduler::{PoolingRequest, Readout};
use crate::{Error, Model, Prompt, Result};

/// The token whose hidden state is Qwen3-Embedding's result. Some of its files forget to ask for it.
const QWEN_CLOSING: &str = "<|endoftext|>";

/// How to embed texts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Keeps only this many leading values of each vector, before it is normalised. Only a model that was trained for
    /// that (Matryoshka) stays good.
    pub dimensions: Option<usize>,
    /// Whether to scale each vector to unit length. The default is the publisher's choice, or true if there is none.
    pub normalize: Option<bool>,
    /// Cuts the end off an input that is too long for the model, which is otherwise an error.
    pub truncate: bool,
    /// Cuts every input to this many tokens, special ones included.
    pub max_tokens: Option<usize>,
    /// The name of one of the publisher's prompts, such as `query`, to put in front of each text.
    pub prompt_name: Option<String>,
    /// The [name](crate::adapter_name) of one of the model's [adapters](crate::LoadOptions::adapters), to act on these
    /// texts.
    pub adapter: Option<String>,
}

/// The vectors of some inputs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embeddings {
    /// One vector for each input, in their order.
    pub vectors: Vec<Vec<f32>>,
    /// The number of tokens in all inputs, special ones included.
    pub tokens: usize,
}

impl Model {
    /// The number of values in an embedding, if this is an embedding model.
    pub fn embedding_size(&self) -> Option<usize> {
        self.pooler.as_ref().filter(|pooler| !pooler.is_reranker()).map(|_| self.output_width)
    }

    /// Starts to embed texts, or token ids that have the model's special tokens around them. Each vector is the one that
    /// its input would get alone.
    ///
    /// If an input cannot be used, none is, and the error is [`Error::Input`].
    pub fn embed<'p>(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Prompt<'p>>>,
        options: &EmbedOptions,
    ) -> Result<Pending<Embeddings>> {
        let Some(Pooler { pooling, purpose: Purpose::Embedding(config) }) = self.pooler.as_deref() else {
            return Err(self.cannot("give embeddings"));
        };
        let dimensions = options.dimensions.unwrap_or(self.output_width);
        if !(1..=self.output_width).contains(&dimensions) {
            let why = format!("dimensions must be from 1 to the model's {}, not {dimensions}", self.output_width);
            return Err(Error::InvalidOption(why));
        }
        let prompt = named_prompt(config, options.prompt_name.as_deref())?;
        let (mut framer, limit) = self.framer(options.truncate, options.max_tokens)?;
        if *pooling == Pooling::Last && self.family == "qwen3" {
            framer = framer.closing_with(QWEN_CLOSING);
        }

        let inputs = Vec::from_iter(inputs.into_iter().map(Into::into));
        let inputs = self.frame_all(&inputs, limit, |input| match *input {
            Prompt::Raw(text) if config.lowercases => Ok(framer.text(&[prompt, text].concat().to_lowercase())?),
            Prompt::Raw(text) => Ok(framer.text(&[prompt, text].concat())?),
            Prompt::Tokens(tokens) if options.prompt_name.is_none() => Ok(framer.tokens(tokens)?),
            _ => Err(Error::InvalidOption("only text can be embedded, or token ids without a prompt".into())),
        })?;
        let normalises = options.normalize.unwrap_or(config.normalises);
        let adapter = self.adapters.choose(options.adapter.as_deref())?.index;
        let request = PoolingRequest { inputs, pooling: *pooling, readout: Readout::Leading(dimensions), adapter };
        self.start_pooling(request, move |mut vectors, tokens| {
            if normalises {
                vectors.iter_mut().for_each(|vector| normalise(vector));
            }
            Embeddings { vectors, tokens }
        })
    }
}

/// The publisher's prompt of this name, or else the default one, which is usually empty.
fn named_prompt<'c>(config: &'c EmbeddingConfig, name: Option<&str>) -> Result<&'c str> {
    let Some(name) = name.or(config.default_prompt.as_deref()) else { return Ok("") };
    config.prompts.get(name).map(String::as_str).ok_or_else(|| {
        let known = Vec::from_iter(config.prompts.keys());
        Error::InvalidOption(format!("the model has no prompt named {name:?}; its prompts are {known:?}"))
    })
}

/// Scales a vector to unit length, unless it is all zeros.
fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}
