//! Writes a chat completion.

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Generation, Reply, Score, Tokenizer, ToolCall};

use crate::api::choices::Choices;
use crate::api::toolbox::{self, CallKind, Catalogue};
use crate::api::{Encoder, Frames, list_text, merged, score_json, with_member};
use crate::refusal::Refusal;

pub struct Output {
    choices: Choices,
    catalogue: Catalogue,
    tokenizer: Tokenizer,
    wants_scores: bool,
    /// One for each choice.
    progress: Vec<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    /// How many calls have begun.
    calls: usize,
    /// The arguments so far, if the last call is to a custom tool. Its input is inside JSON until the call is whole.
    custom_arguments: Option<String>,
    /// The scores that wait for the next delta.
    scores: Vec<Score>,
}

impl Output {
    pub fn new(choices: Choices, catalogue: Catalogue, tokenizer: Tokenizer, wants_scores: bool) -> Self {
        Self { progress: vec![Default::default(); choices.len()], choices, catalogue, tokenizer, wants_scores }
    }

    fn scores(&self, scores: &[Score]) -> impl Iterator<Item = Value> {
        let written = scores.iter().filter(|score| !self.tokenizer.is_end(score.token));
        written.map(|score| score_json(&self.tokenizer, score))
    }

    fn delta(&mut self, choice: usize, delta: Value) -> Value {
        let scores = std::mem::take(&mut self.progress[choice].scores);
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
            message["tool_calls"] = reply.calls.iter().map(|call| self.call_json(call)).collect();
        }
        let logprobs = match self.wants_scores {
            true => with_member(&json!({"refusal": null}), "content", list_text(self.scores(&reply.scores))),
            false => Value::Null.to_string(),
        };
        (json!({"message": message}), logprobs)
    }

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.catalogue.origin(&call.name).kind == CallKind::Custom
    }

    fn call_json(&self, call: &ToolCall) -> Value {
        let ToolCall { id, name, arguments, .. } = call;
        if self.is_custom(call) {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": toolbox::free_text(arguments)}})
        } else {
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        }
    }

    /// Sends the input of the last call, if that was held back.
    fn end_call(&mut self, choice: usize, frames: &mut Frames) {
        let Progress { calls, custom_arguments, .. } = &mut self.progress[choice];
        if let Some(arguments) = custom_arguments.take() {
            let call = json!({"index": *calls - 1, "custom": {"input": toolbox::free_text(&arguments)}});
            self.choices.chunk(choice, json!({"delta": {"tool_calls": [call]}}), frames);
        }
    }
}

impl Encoder for Output {
    fn open(&mut self, _: &[Generation], frames: &mut Frames) {
        for choice in 0..self.choices.len() {
            self.choices.chunk(choice, json!({"delta": {"role": "assistant", "content": ""}}), frames);
        }
    }

    fn event(&mut self, choice: usize, event: Event, frames: &mut Frames) {
        if matches!(event, Event::Call(_) | Event::Finished(_)) {
            self.end_call(choice, frames);
        }
        let calls = self.progress[choice].calls;
        let delta = match event {
            Event::Score(score) => return self.progress[choice].scores.push(score),
            Event::Reasoning(text) => json!({"reasoning_content": text}),
            Event::Answer(text) => json!({"content": text}),
            Event::Call(call) => {
                self.progress[choice].calls += 1;
                self.progress[choice].custom_arguments = self.is_custom(&call).then(String::new);
                json!({"tool_calls": [merged(json!({"index": calls}), self.call_json(&call))]})
            }
            Event::Arguments(json) => match &mut self.progress[choice].custom_arguments {
                Some(arguments) => return arguments.push_str(&json),
                None => json!({"tool_calls": [{"index": calls - 1, "function": {"arguments": json}}]}),
            },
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
