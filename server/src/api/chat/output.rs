//! Writes a chat completion.

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Generation, Reply, Score, Tokenizer, ToolCall};

use crate::api::choices::Choices;
use crate::api::{Encoder, Frames, list_text, merged, score_json, with_member};
use crate::refusal::Refusal;

pub struct Output {
    choices: Choices,
    tokenizer: Tokenizer,
    wants_scores: bool,
    /// For each choice, the calls that have begun and the scores that wait for the next delta.
    progress: Vec<(usize, Vec<Score>)>,
}

impl Output {
    pub fn new(choices: Choices, tokenizer: Tokenizer, wants_scores: bool) -> Self {
        Self { progress: vec![Default::default(); choices.len()], choices, tokenizer, wants_scores }
    }

    fn scores(&self, scores: &[Score]) -> impl Iterator<Item = Value> {
        let written = scores.iter().filter(|score| !self.tokenizer.is_end(score.token));
        written.map(|score| score_json(&self.tokenizer, score))
    }

    fn delta(&mut self, choice: usize, delta: Value) -> Value {
        let scores = std::mem::take(&mut self.progress[choice].1);
        let mut fields = json!({"delta": delta});
        if !scores.is_empty() {
            fields["logprobs"] = json!({"content": null, "refusal": null});
            fields["logprobs"]["content"] = self.scores(&scores).collect();
        }
        fields
    }

    fn whole(&self, reply: &Reply) -> (Value, String) {
        let content = (reply.calls.is_empty() || !reply.answer.is_empty()).then_some(&reply.answer);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reply.reasoning.is_empty() {
            message["reasoning_content"] = reply.reasoning.as_str().into();
        }
        if !reply.calls.is_empty() {
            message["tool_calls"] = reply.calls.iter().map(call_json).collect();
        }
        let logprobs = match self.wants_scores {
            true => with_member(&json!({"refusal": null}), "content", list_text(self.scores(&reply.scores))),
            false => Value::Null.to_string(),
        };
        (json!({"message": message}), logprobs)
    }
}

fn call_json(call: &ToolCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

impl Encoder for Output {
    fn open(&mut self, _: &[Generation], frames: &mut Frames) {
        for choice in 0..self.choices.len() {
            self.choices.chunk(choice, json!({"delta": {"role": "assistant", "content": ""}}), frames);
        }
    }

    fn event(&mut self, choice: usize, event: Event, frames: &mut Frames) {
        let (calls, scores) = &mut self.progress[choice];
        let delta = match event {
            Event::Score(_) if !frames.is_streamed() => return,
            Event::Score(score) => return scores.push(score),
            Event::Reasoning(text) => json!({"reasoning_content": text}),
            Event::Answer(text) => json!({"content": text}),
            Event::Call(call) => {
                *calls += 1;
                json!({"tool_calls": [merged(json!({"index": *calls - 1}), call_json(&call))]})
            }
            Event::Arguments(json) => json!({"tool_calls": [{"index": *calls - 1, "function": {"arguments": json}}]}),
            Event::Finished(reply) => {
                let last = self.delta(choice, json!({}));
                return self.choices.finish(choice, last, *reply, frames);
            }
            _ => return,
        };
        let delta = self.delta(choice, delta);
        self.choices.chunk(choice, delta, frames);
    }

    fn keep_alive(&mut self, frames: &mut Frames) {
        self.choices.chunk(self.choices.open_choice(), json!({"delta": {}}), frames);
    }

    fn close(&mut self, frames: &mut Frames) -> String {
        self.choices.close("chat.completion", |_, reply| self.whole(reply), frames)
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        Choices::fail(refusal, frames);
    }
}
