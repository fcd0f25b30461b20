//! The routes that use a model. Each one that generates has a reader for its body and an [`Encoder`] for its reply.

pub mod chat;
mod choices;
pub mod completions;
mod content;
mod image;
pub mod infill;
pub mod messages;
pub mod responses;
pub mod retrieval;
mod signature;
pub mod tokens;
mod toolbox;

use std::fmt::{Display, Write};

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Generation, Reply, Score, Tokenizer};

use crate::api_error::ApiError;

/// Writes a job's events in one protocol's shapes.
pub trait Encoder: Send {
    /// Opens the stream, before the model has done anything. There is a generation for each choice.
    fn open(&mut self, generations: &[Generation], frames: &mut SseFrames);

    /// Writes one event of the choice with this index.
    fn event(&mut self, choice: usize, event: Event, frames: &mut SseFrames);

    /// Writes an event that says nothing. It is not a comment, since clients' idle timers often ignore those.
    fn keep_alive(&mut self, frames: &mut SseFrames);

    /// Ends the stream after every choice has finished, and returns the reply as the text of one JSON object.
    /// If the reply is streamed, that is not used.
    fn close(&mut self, frames: &mut SseFrames) -> String;

    /// Ends the stream with an error.
    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames);

    /// Whether a streaming client wants a prompt that does not fit reported as an event, and not as an HTTP error.
    fn streams_overflow(&self) -> bool {
        false
    }

    /// The memory that this encoder takes for a token's log-probability, and for each alternative's, by the end of the
    /// reply.
    fn score_bytes(&self) -> usize {
        256
    }
}

/// Server-sent events that wait to be sent. If the reply is not streamed, they are dropped.
pub struct SseFrames(Option<String>);

impl SseFrames {
    pub fn new(is_streamed: bool) -> Self {
        Self(is_streamed.then(String::new))
    }

    fn is_streamed(&self) -> bool {
        self.0.is_some()
    }

    pub fn take(&mut self) -> Option<String> {
        self.0.as_mut().map(std::mem::take).filter(|text| !text.is_empty())
    }

    fn data(&mut self, data: impl Display) {
        self.write(format_args!("data: {data}\n\n"));
    }

    /// Writes an event that is named after its `type`.
    fn named(&mut self, event: Value) {
        self.write(format_args!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default()));
    }

    fn write(&mut self, frame: std::fmt::Arguments) {
        if let Some(text) = &mut self.0 {
            text.write_fmt(frame).expect("a string takes any text");
        }
    }
}

/// An id that nobody can guess, with 192 bits from the system's generator.
fn fresh_id(prefix: &str) -> String {
    let mut bytes = [0u8; 24];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes.iter().fold(prefix.to_owned(), |id, byte| id + &format!("{byte:02x}"))
}

/// Returns `object` with the members of `more` added.
fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(members), Value::Object(more)) = (&mut object, more) {
        members.extend(more);
    }
    object
}

/// Serialises a non-empty `object` with one more member, whose value is already JSON text. As parsed values, a long
/// list of log-probabilities would take ten times the memory.
fn with_member(object: &Value, key: &str, value: impl Display) -> String {
    let text = object.to_string();
    format!("{},\"{key}\":{value}}}", text.strip_suffix('}').expect("it is an object"))
}

/// Serialises a list, with only one of its items in memory at a time.
fn list_text(items: impl Iterator<Item = impl Display>) -> String {
    let mut text = String::from("[");
    for (nth, item) in items.enumerate() {
        write!(text, "{}{item}", if nth == 0 { "" } else { "," }).expect("a string takes any text");
    }
    text + "]"
}

/// The fields that every route reports beyond its protocol: the first reply's seed, and the draft tokens that were
/// proposed and accepted.
fn extras(replies: &[&Reply]) -> Value {
    let sum = |count: fn(&Reply) -> usize| replies.iter().copied().map(count).sum::<usize>();
    let seed = replies.first().map(|reply| reply.seed);
    json!({"seed": seed, "drafted": sum(|reply| reply.drafted), "accepted": sum(|reply| reply.accepted)})
}

/// A reply's speeds, under llama.cpp's names. A speed is `null` where there was nothing to time.
fn timings(reply: &Reply) -> Value {
    json!({
        "cache_n": reply.cached_tokens,
        "prompt_n": reply.prompt_tokens - reply.cached_tokens,
        "prompt_ms": reply.prefill_time.as_secs_f64() * 1e3,
        "prompt_per_second": reply.prefill_rate(),
        "predicted_n": reply.tokens.len(),
        "predicted_ms": reply.decode_time.as_secs_f64() * 1e3,
        "predicted_per_second": reply.decode_rate(),
    })
}

/// A token's log-probability and its top alternatives, as OpenAI's chat and Responses APIs write them.
fn score_json(tokenizer: &Tokenizer, score: &Score) -> Value {
    let entry = |&(token, log_probability): &(u32, f32)| {
        let bytes = tokenizer.spell(token);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": finite(log_probability), "bytes": bytes})
    };
    let alternatives = json!({"top_logprobs": Vec::from_iter(score.likeliest.iter().map(entry))});
    merged(entry(&(score.token, score.log_probability)), alternatives)
}

/// Clamps a log-probability, since JSON has no infinity.
fn finite(log_probability: f32) -> f32 {
    log_probability.max(-9999.0)
}
