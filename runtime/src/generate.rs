//! From a prompt to a streamed reply.

mod requests;
mod stream;

use std::time::Duration;

use serde::Serialize;
pub(crate) use stream::Stream;
use tensorweld_text::{Chat, Message};

use crate::Sampling;

/// Names a request to the model that it was [submitted](crate::Model::submit) to. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// What the model is asked to continue. Made from a `&str` or a `&Chat`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Plain text, with no template around it. The text of a special token becomes that token.
    Raw(&'a str),
    /// A conversation, which goes through the chat template.
    Chat(&'a Chat),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Raw(text)
    }
}

impl<'a> From<&'a Chat> for Prompt<'a> {
    fn from(chat: &'a Chat) -> Self {
        Self::Chat(chat)
    }
}

/// How to generate one reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. Without a limit, the reply may fill the context.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen. The default is the model's own [`sampling`](crate::ModelFile::sampling).
    pub sampling: Option<Sampling>,
    /// The same seed, prompt and sampling give the same reply. The default is a random one.
    pub seed: Option<u64>,
    /// Go on past the tokens that end a reply.
    pub ignore_eos: bool,
    /// Decode one token at a time. The reply is the same either way.
    pub no_drafts: bool,
    /// Fill [`Reply::log_probabilities`]. On a GPU, that reads the logits back.
    pub log_probabilities: bool,
}

/// What [`generate`](crate::Model::generate) reports while it works. There is an event after each step that a request
/// has a part in, and each is a chance to cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The model is about to read the next chunk of the prompt.
    Prefill {
        /// Tokens of the prompt that it has read or still knew.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// A token was generated. Any text that it completes follows.
    Token(u32),
    /// More of the model's reasoning, in whole characters and without its tags.
    Reasoning(&'a str),
    /// More of the answer, in whole characters.
    Answer(&'a str),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    Stop,
    /// It reached [`GenerateOptions::max_tokens`].
    Length,
    /// Prompt and reply filled the context.
    Context,
    /// It was cancelled.
    Cancelled,
}

/// A finished reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// Everything that was generated, reasoning and its tags included.
    pub text: String,
    /// The reasoning alone; empty if there was none.
    pub reasoning: String,
    /// The answer alone.
    pub answer: String,
    /// The generated ids, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// If they were asked for, each token's natural log-probability, before any penalty, temperature or filter.
    pub log_probabilities: Vec<f32>,
    /// Why it ended.
    pub finish: Finish,
    /// The seed that reproduces it.
    pub seed: u64,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was in the cache.
    pub cached_tokens: usize,
    /// Tokens that were guessed ahead. Unlike the reply, this may differ from run to run.
    pub drafted: usize,
    /// Those of them that were right.
    pub accepted: usize,
    /// The time from leaving the queue to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
}

impl Reply {
    fn new(seed: u64, prompt_tokens: usize) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            answer: String::new(),
            tokens: Vec::new(),
            finish: Finish::Cancelled,
            seed,
            prompt_tokens,
            log_probabilities: Vec::new(),
            cached_tokens: 0,
            drafted: 0,
            accepted: 0,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }

    /// The reply as a turn of the conversation, for the next prompt.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.answer);
        message.reasoning = Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        message
    }

    /// Prompt tokens read per second, not counting cached ones; `None` if the prompt was not read to its end.
    pub fn prefill_rate(&self) -> Option<f64> {
        let read = self.prompt_tokens - self.cached_tokens;
        (!self.tokens.is_empty()).then(|| read as f64 / self.prefill_time.as_secs_f64())
    }

    /// Tokens generated per second after the first, which comes with the prompt; `None` if there were none.
    pub fn decode_rate(&self) -> Option<f64> {
        (self.tokens.len() > 1).then(|| (self.tokens.len() - 1) as f64 / self.decode_time.as_secs_f64())
    }
}
