//! A reply, as it streams and when it is whole.

use std::time::Duration;

use tensorweld_text::{Message, ToolCall};

use crate::{Finish, Score};

/// What a [`Generation`](crate::Generation) yields. Text comes in whole characters and without its tags.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The request has left the queue, and the model is about to prefill the next chunk of the prompt.
    Prefill {
        /// The number of the prompt's tokens that are prefilled or were cached.
        done: usize,
        /// The number of tokens in the prompt.
        total: usize,
    },
    /// The log-probability of the prompt's next token, if those were asked for.
    PromptScore(Score),
    /// A token was generated. Its score, and any text that it completes, follow.
    Token(u32),
    /// The log-probability of the last token, if that was asked for.
    Score(Score),
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of the answer.
    Answer(String),
    /// A call to a declared tool begins. Its arguments are still empty.
    Call(ToolCall),
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
    /// The last event, which has the whole reply.
    Finished(Box<Reply>),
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
    /// The tool calls. Unless the reply [finished](Self::finish) with `Stop`, the last call may be incomplete.
    pub calls: Vec<ToolCall>,
    /// The generated ids, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// How many of the generated tokens went into reasoning.
    pub reasoning_tokens: usize,
    /// The log-probability of each generated token, if those were asked for.
    pub scores: Vec<Score>,
    /// The log-probability of each token of the prompt but the first, if those were asked for.
    pub prompt_scores: Vec<Score>,
    /// Why the reply ended.
    pub finish: Finish,
    /// The stop string that ended the reply, if one did.
    pub stop_string: Option<String>,
    /// The seed that reproduces the reply.
    pub seed: u64,
    /// The number of tokens in the prompt.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were in the prefix cache.
    pub cached_tokens: usize,
    /// The number of draft tokens that speculative decoding proposed. Unlike the reply, this may differ from run to
    /// run.
    pub drafted: usize,
    /// The number of draft tokens that were accepted.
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

    /// Tokens prefilled per second, not counting cached ones; `None` if the prefill did not finish.
    pub fn prefill_rate(&self) -> Option<f64> {
        let prefilled = self.prompt_tokens - self.cached_tokens;
        (!self.tokens.is_empty()).then(|| prefilled as f64 / self.prefill_time.as_secs_f64())
    }

    /// Tokens generated per second after the first, which comes with the prompt; `None` if there were none.
    pub fn decode_rate(&self) -> Option<f64> {
        (self.tokens.len() > 1).then(|| (self.tokens.len() - 1) as f64 / self.decode_time.as_secs_f64())
    }
}
