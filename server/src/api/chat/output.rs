//! Encodes a chat completion, as a stream of chunks or as one object.

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Generation, Reply, Score, Tokenizer, ToolCall};

use crate::api::choices::{ChoiceBody, Choices};
use crate::api::toolbox::{self, CallKind, ToolOrigins};
use crate::api::{Encoder, SseFrames, list_text, merged, score_json, with_member};
use crate::api_error::ApiError;

pub struct ChatEncoder {
    choices: Choices,
    tool_origins: ToolOrigins,
    tokenizer: Tokenizer,
    wants_logprobs: bool,
    /// The streaming state of each choice.
    states: Vec<ChoiceState>,
}

#[derive(Clone, Default)]
struct ChoiceState {
    /// How many calls have begun.
    calls: usize,
    /// The arguments so far, if the last call is to a custom tool. Its input is inside JSON until the call is whole.
    custom_arguments: Option<String>,
    /// The log-probabilities that wait for the next delta.
    scores: Vec<Score>,
}

impl ChatEncoder {
    pub fn new(choices: Choices, tool_origins: ToolOrigins, tokenizer: Tokenizer, wants_logprobs: bool) -> Self {
        Self { states: vec![Default::default(); choices.len()], choices, tool_origins, tokenizer, wants_logprobs }
    }

    fn scores(&self, scores: &[Score]) -> impl Iterator<Item = Value> {
        let written = scores.iter().filter(|score| !self.tokenizer.is_end(score.token));
        written.map(|score| score_json(&self.tokenizer, score))
    }

    /// Wraps a delta, together with the log-probabilities of the tokens since the last one.
    fn delta(&mut self, choice: usize, delta: Value) -> Value {
        let scores = std::mem::take(&mut self.states[choice].scores);
        let mut fields = json!({"delta": delta});
        if !scores.is_empty() {
            fields["logprobs"] = json!({"content": null, "refusal": null});
            fields["logprobs"]["content"] = self.scores(&scores).collect();
        }
        fields
    }

    fn choice_body(&self, reply: &Reply) -> ChoiceBody {
        let content = (reply.calls.is_empty() || !reply.answer.is_empty()).then_some(&reply.answer);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reply.reasoning.is_empty() {
            message["reasoning_content"] = reply.reasoning.as_str().into();
        }
        if !reply.calls.is_empty() {
            message["tool_calls"] = reply.calls.iter().map(|call| self.call_json(call)).collect();
        }
        let logprobs = match self.wants_logprobs {
            true => with_member(&json!({"refusal": null}), "content", list_text(self.scores(&reply.scores))),
            false => Value::Null.to_string(),
        };
        ChoiceBody { fields: json!({"message": message}), logprobs }
    }

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.tool_origins.origin(&call.name).kind == CallKind::Custom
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
    fn end_call(&mut self, choice: usize, frames: &mut SseFrames) {
        let ChoiceState { calls, custom_arguments, .. } = &mut self.states[choice];
        if let Some(arguments) = custom_arguments.take() {
            let call = json!({"index": *calls - 1, "custom": {"input": toolbox::free_text(&arguments)}});
            self.choices.chunk(choice, json!({"delta": {"tool_calls": [call]}}), frames);
        }
    }
}

impl Encoder for ChatEncoder {
    fn open(&mut self, _: &[Generation], frames: &mut SseFrames) {
        for choice in 0..self.choices.len() {
            self.choices.chunk(choice, json!({"delta": {"role": "assistant", "content": ""}}), frames);
        }
    }

    fn event(&mut self, choice: usize, event: Event, frames: &mut SseFrames) {
        if matches!(event, Event::Call(_) | Event::Finished(_)) {
            self.end_call(choice, frames);
        }
        let calls = self.states[choice].calls;
        let delta = match event {
            Event::Score(score) => return self.states[choice].scores.push(score),
            Event::Reasoning(text) => json!({"reasoning_content": text}),
            Event::Answer(text) => json!({"content": text}),
            Event::Call(call) => {
                self.states[choice].calls += 1;
                self.states[choice].custom_arguments = self.is_custom(&call).then(String::new);
                json!({"tool_calls": [merged(json!({"index": calls}), self.call_json(&call))]})
            }
            Event::Arguments(json) => match &mut self.states[choice].custom_arguments {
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

    fn keep_alive(&mut self, frames: &mut SseFrames) {
        self.choices.chunk(self.choices.open_choice(), json!({"delta": {}}), frames);
    }

    fn close(&mut self, frames: &mut SseFrames) -> String {
        self.choices.close("chat.completion", |_, reply| self.choice_body(reply), frames)
    }

    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames) {
        Choices::fail(api_error, frames);
    }
}
