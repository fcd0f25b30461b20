//! Writes a response, item by item.

use std::mem::take;
use std::sync::Arc;

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Finish, Generation, Reply, Tokenizer};

use super::tools::{Catalogue, Origin};
use crate::api::{Encoder, Frames, extras, fresh_id, merged, score_json};
use crate::refusal::{OVERFLOW, Refusal};
use crate::state::State;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Kind {
    /// The prefixes of its id and of its text's events.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Reasoning => ("rs_", "reasoning_text"),
            Self::Message => ("msg_", "output_text"),
            Self::Function => ("fc_", "function_call_arguments"),
            Self::Custom => ("ctc_", "custom_tool_call_input"),
        }
    }
}

/// The item that is being written.
struct Item {
    kind: Kind,
    /// As it was added.
    json: Value,
    text: String,
    scores: Vec<Value>,
}

pub struct Output {
    response: Value,
    catalogue: Catalogue,
    /// The items before this response's, if it is to be stored.
    history: Option<Vec<Value>>,
    state: Arc<State>,
    tokenizer: Tokenizer,
    sequence: usize,
    items: Vec<Value>,
    open: Option<Item>,
    /// Of the tokens since the last text.
    scores: Vec<Value>,
    reply: Reply,
}

impl Output {
    pub fn new(
        response: Value,
        catalogue: Catalogue,
        history: Option<Vec<Value>>,
        state: Arc<State>,
        tokenizer: Tokenizer,
    ) -> Self {
        let (sequence, items, open, scores, reply) = Default::default();
        Self { response, catalogue, history, state, tokenizer, sequence, items, open, scores, reply }
    }

    fn send(&mut self, name: &str, fields: Value, frames: &mut Frames) {
        frames.named(merged(json!({"type": format!("response.{name}"), "sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }

    fn send_response(&mut self, name: &str, frames: &mut Frames) {
        self.send(name, json!({"response": self.response}), frames);
    }

    fn send_inner(&mut self, item: &Item, name: &str, fields: Value, frames: &mut Frames) {
        let mut place = json!({"item_id": item.json["id"], "output_index": self.items.len()});
        if matches!(item.kind, Kind::Reasoning | Kind::Message) {
            place["content_index"] = 0.into();
        }
        self.send(name, merged(place, fields), frames);
    }

    fn begin(&mut self, kind: Kind, fields: Value, frames: &mut Frames) {
        self.end("completed", frames);
        let json = merged(json!({"id": fresh_id(kind.names().0), "status": "in_progress"}), fields);
        self.send("output_item.added", json!({"output_index": self.items.len(), "item": json}), frames);
        let item = Item { kind, json, text: String::new(), scores: Vec::new() };
        if kind == Kind::Message {
            self.send_inner(&item, "content_part.added", json!({"part": text_part(&item)}), frames);
        }
        self.open = Some(item);
    }

    fn extend(&mut self, more: &str, frames: &mut Frames) {
        let Some(mut item) = self.open.take() else { return };
        let (mut delta, scores) = (json!({"delta": more}), take(&mut self.scores));
        item.text += more;
        if item.kind == Kind::Message {
            delta["logprobs"] = scores.as_slice().into();
            item.scores.extend(scores);
        }
        // A custom tool's input is inside JSON until its call is whole.
        if item.kind != Kind::Custom {
            self.send_inner(&item, &format!("{}.delta", item.kind.names().1), delta, frames);
        }
        self.open = Some(item);
    }

    fn end(&mut self, status: &str, frames: &mut Frames) {
        let Some(item) = self.open.take() else { return };
        let (text, done) = (&item.text, format!("{}.done", item.kind.names().1));
        let content = match item.kind {
            Kind::Reasoning => {
                self.send_inner(&item, &done, json!({"text": text}), frames);
                json!({"content": [{"type": "reasoning_text", "text": text}]})
            }
            Kind::Message => {
                self.send_inner(&item, &done, json!({"text": text, "logprobs": item.scores}), frames);
                self.send_inner(&item, "content_part.done", json!({"part": text_part(&item)}), frames);
                json!({"content": [text_part(&item)]})
            }
            Kind::Function => {
                self.send_inner(&item, &done, json!({"name": item.json["name"], "arguments": text}), frames);
                json!({"arguments": text})
            }
            Kind::Custom => {
                let arguments: Value = serde_json::from_str(text).unwrap_or_default();
                let input = arguments["input"].as_str().unwrap_or_default();
                self.send_inner(&item, "custom_tool_call_input.delta", json!({"delta": input}), frames);
                self.send_inner(&item, &done, json!({"input": input}), frames);
                json!({"input": input})
            }
        };
        let json = merged(merged(item.json, content), json!({"status": status}));
        self.send("output_item.done", json!({"output_index": self.items.len(), "item": json}), frames);
        self.items.push(json);
    }

    fn write(&mut self, kind: Kind, text: &str, frames: &mut Frames) {
        if self.open.as_ref().is_none_or(|item| item.kind != kind) {
            let fields = match kind {
                Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
                _ => json!({"type": "message", "role": "assistant", "content": []}),
            };
            self.begin(kind, fields, frames);
        }
        self.extend(text, frames);
    }
}

fn text_part(item: &Item) -> Value {
    json!({"type": "output_text", "text": item.text, "annotations": [], "logprobs": item.scores})
}

impl Encoder for Output {
    fn open(&mut self, _: &[Generation], frames: &mut Frames) {
        self.send_response("created", frames);
        self.keep_alive(frames);
    }

    fn event(&mut self, _: usize, event: Event, frames: &mut Frames) {
        match event {
            Event::Score(score) => self.scores.push(score_json(&self.tokenizer, &score)),
            Event::Reasoning(text) => self.write(Kind::Reasoning, &text, frames),
            Event::Answer(text) => self.write(Kind::Message, &text, frames),
            Event::Call(call) => {
                let Origin { namespace, name, is_custom } = self.catalogue.get(&call.name).cloned().unwrap_or_default();
                let (kind, mut fields) = match is_custom {
                    true => (
                        Kind::Custom,
                        json!({"type": "custom_tool_call", "call_id": call.id, "name": name, "input": ""}),
                    ),
                    false => (
                        Kind::Function,
                        json!({"type": "function_call", "call_id": call.id, "name": name, "arguments": ""}),
                    ),
                };
                if let Some(namespace) = namespace {
                    fields["namespace"] = namespace.into();
                }
                self.begin(kind, fields, frames);
            }
            Event::Arguments(json) => self.extend(&json, frames),
            Event::Finished(reply) => self.reply = *reply,
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut Frames) {
        self.send_response("in_progress", frames);
    }

    fn close(&mut self, frames: &mut Frames) -> String {
        let reply = take(&mut self.reply);
        let status = if reply.finish == Finish::Stop { "completed" } else { "incomplete" };
        self.end(status, frames);
        let ending = json!({
            "status": status,
            "incomplete_details": (reply.finish != Finish::Stop).then(|| json!({"reason": "max_output_tokens"})),
            "output": self.items,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.tokens.len(),
                "total_tokens": reply.prompt_tokens + reply.tokens.len(),
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            },
        });
        self.response = merged(merged(self.response.take(), ending), extras(&[&reply]));
        if let Some(history) = self.history.take() {
            let items = history.into_iter().chain(take(&mut self.items)).collect();
            self.state.store.insert(self.response["id"].as_str().unwrap_or_default(), &items);
        }
        self.send_response(status, frames);
        self.response.take().to_string()
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        // Codex retries every code but these two.
        let code = match refusal.code {
            Some(OVERFLOW) => OVERFLOW,
            _ if refusal.status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        let ending =
            json!({"status": "failed", "output": self.items, "error": {"code": code, "message": refusal.message}});
        self.response = merged(self.response.take(), ending);
        self.send_response("failed", frames);
    }

    fn streams_overflow(&self) -> bool {
        true
    }

    /// They are kept as values, which the last events repeat.
    fn score_bytes(&self) -> usize {
        3 << 10
    }
}
