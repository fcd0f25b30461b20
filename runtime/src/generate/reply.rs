//! A reply, as it streams and when it is whole.

use std::time::Duration;

use serde::Serialize;
use tensorweld_text::{Message, ToolCall};

use crate::Score;

/// What a [`Generation`](crate::Generation) yields. Text comes in whole characters and without its tags.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The request has left the queue, and the model is about to read the next chunk of the prompt.
    Prefill {
        /// Tokens of the prompt that it has read or still knew.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// The score of the prompt's next token, if those were asked for.
    PromptScore(Score),
    /// A token was generated. Its score, and any text that it completes, follow.
    Token(u32),
    /// That token's score, if it was asked for.
    Score(Score),
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of the answer.
    Answer(String),
    /// A call to a declared tool begins. Its arguments are still empty.
    Call(ToolCall),
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
    /// The last event.
    Finished(Box<Reply>),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or it reached a stop string.
    #[default]
    Stop,
    /// It reached [`max_tokens`](crate::GenerateOptions::max_tokens).
    Length,
    /// Prompt and reply filled the context.
    Context,
    /// It was cancelled.
    Cancelled,
}

/// A finished reply.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// Everything that was generated, tags included.
    pub text: String,
    /// The reasoning alone; empty if there was none.
    pub reasoning: String,
    /// The answer alone.
    pub answer: String,
    /// The tools that it calls. Unless it [finished](Self::finish) with `Stop`, the last call may be incomplete.
    pub calls: Vec<ToolCall>,
    /// The generated ids, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// How many of them went into reasoning.
    pub reasoning_tokens: usize,
    /// One for each, if they were asked for.
    pub scores: Vec<Score>,
    /// One for each token of the prompt but the first, if they were asked for.
    pub prompt_scores: Vec<Score>,
    /// Why it ended.
    pub finish: Finish,
    /// The stop string that ended it.
    pub stop_string: Option<String>,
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
    /// The reply as a turn of the conversation, for the next prompt.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.answer);
        message.reasoning = Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        message.calls = self.calls.clone();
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
