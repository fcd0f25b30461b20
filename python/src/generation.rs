//! A reply that is under way.

use pyo3::prelude::*;
use tensorweld::{Canceller, Event, Score};

use crate::errors::exception;
use crate::owned::Owned;
use crate::waiting::wait;

/// The fields of the `Reply` of `_reply.py`.
#[derive(IntoPyObject)]
struct Reply {
    answer: String,
    reasoning: String,
    text: String,
    /// The id, the name and the arguments of each call.
    calls: Vec<(String, String, String)>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    top_logprobs: Vec<Vec<(u32, f32)>>,
    finish: String,
    seed: u64,
    prompt_tokens: usize,
    cached_tokens: usize,
    prefill_rate: Option<f64>,
    decode_rate: Option<f64>,
}

impl From<tensorweld::Reply> for Reply {
    fn from(reply: tensorweld::Reply) -> Self {
        Self {
            prefill_rate: reply.prefill_rate(),
            decode_rate: reply.decode_rate(),
            answer: reply.answer,
            reasoning: reply.reasoning,
            text: reply.text,
            calls: reply.calls.into_iter().map(|call| (call.id, call.name, call.arguments)).collect(),
            tokens: reply.tokens,
            logprobs: reply.scores.iter().map(|score| score.log_probability).collect(),
            top_logprobs: reply.scores.into_iter().map(|Score { likeliest, .. }| likeliest).collect(),
            finish: format!("{:?}", reply.finish).to_lowercase(),
            seed: reply.seed,
            prompt_tokens: reply.prompt_tokens,
            cached_tokens: reply.cached_tokens,
        }
    }
}

/// What Python hears of: a kind of text with more of it, or at last the whole reply.
#[derive(IntoPyObject)]
#[allow(clippy::large_enum_variant, reason = "PyO3 converts no box")]
enum Update {
    Piece(&'static str, String),
    Finished(Reply),
}

/// The next update, or `None` after the last.
async fn next_update(
    generation: &mut tensorweld::Generation,
    skips_pieces: bool,
) -> tensorweld::Result<Option<Update>> {
    while let Some(event) = generation.next_event().await {
        return Ok(Some(match event? {
            Event::Finished(reply) => Update::Finished(Reply::from(*reply)),
            _ if skips_pieces => continue,
            Event::Reasoning(text) => Update::Piece("reasoning", text),
            Event::Answer(text) => Update::Piece("answer", text),
            Event::Call(call) => Update::Piece("call", call.name),
            Event::Arguments(text) => Update::Piece("arguments", text),
            _ => continue,
        }));
    }
    Ok(None)
}

/// A reply that is under way. Dropping it cancels it.
#[pyclass(frozen, module = "tensorweld._native")]
pub struct Generation {
    generation: Owned<tensorweld::Generation>,
    canceller: Canceller,
}

impl Generation {
    pub fn new(generation: tensorweld::Generation) -> Self {
        Self { canceller: generation.canceller(), generation: Owned::new(generation) }
    }
}

#[pymethods]
impl Generation {
    /// Waits for the next update. An interrupt cancels the reply.
    fn next(&self, py: Python<'_>, skips_pieces: bool) -> PyResult<Option<Update>> {
        let mut generation = self.generation.get("stream")?;
        let update = wait(py, next_update(&mut generation, skips_pieces));
        update.inspect_err(|_| self.cancel())?.map_err(exception)
    }

    /// Ends the reply after the forward pass that is running.
    fn cancel(&self) {
        self.canceller.cancel();
    }
}
