//! Writes a response, item by item.

use std::mem::take;

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Finish, Generation, Reply, Tokenizer};

use super::stored::Transcript;
use crate::api::toolbox::{self, CallKind, Catalogue, Origin};
use crate::api::{Encoder, Frames, extras, fresh_id, merged, score_json};
use crate::refusal::{OVERFLOW, Refusal};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Reasoning,
    Message,
    Call(CallKind),
}

impl Kind {
    fn id_prefix(self) -> &'static str {
        match self {
            Self::Reasoning => "rs_",
            Self::Message => "msg_",
            Self::Call(CallKind::Function) => "fc_",
            Self::Call(CallKind::Custom) => "ctc_",
            Self::Call(CallKind::Search) => "tsc_",
        }
    }

    /// What the names of the events that stream its text begin with. Other calls have JSON to parse first.
    fn text_events(self) -> Option<&'static str> {
        match self {
            Self::Reasoning => Some("reasoning_text"),
            Self::Message => Some("output_text"),
            Self::Call(CallKind::Function) => Some("function_call_arguments"),
            Self::Call(_) => None,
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

impl Item {
    /// The one part of its content, unless it is a call.
    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.scores}))
            }
            Kind::Call(_) => None,
        }
    }

    /// As a client that has followed the events so far has it.
    fn streamed(&self) -> Value {
        let mut json = self.json.clone();
        if let Some(part) = self.part() {
            json["content"] = json!([part]);
        } else if self.kind == Kind::Call(CallKind::Function) {
            json["arguments"] = self.text.as_str().into();
        }
        json
    }
}

pub struct Output {
    response: Value,
    catalogue: Catalogue,
    transcript: Transcript,
    tokenizer: Tokenizer,
    sequence: usize,
    items: Vec<Value>,
    open: Option<Item>,
    /// Of the tokens since the last text.
    scores: Vec<Value>,
    reply: Reply,
}

impl Output {
    pub fn new(response: Value, catalogue: Catalogue, transcript: Transcript, tokenizer: Tokenizer) -> Self {
        let (sequence, items, open, scores, reply) = Default::default();
        Self { response, catalogue, transcript, tokenizer, sequence, items, open, scores, reply }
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
        let json = merged(json!({"id": fresh_id(kind.id_prefix()), "status": "in_progress"}), fields);
        self.send("output_item.added", json!({"output_index": self.items.len(), "item": json}), frames);
        let item = Item { kind, json, text: String::new(), scores: Vec::new() };
        if let Some(part) = item.part() {
            self.send_inner(&item, "content_part.added", json!({"part": part}), frames);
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
        if let Some(events) = item.kind.text_events() {
            self.send_inner(&item, &format!("{events}.delta"), delta, frames);
        }
        self.open = Some(item);
    }

    fn end(&mut self, status: &str, frames: &mut Frames) {
        let Some(item) = self.open.take() else { return };
        let text = &item.text;
        let mut json = item.streamed();
        json["status"] = status.into();
        match item.kind {
            Kind::Reasoning => self.send_inner(&item, "reasoning_text.done", json!({"text": text}), frames),
            Kind::Message => {
                self.send_inner(&item, "output_text.done", json!({"text": text, "logprobs": item.scores}), frames);
            }
            Kind::Call(CallKind::Function) => {
                let done = json!({"name": item.json["name"], "arguments": text});
                self.send_inner(&item, "function_call_arguments.done", done, frames);
            }
            Kind::Call(CallKind::Custom) => {
                json["input"] = toolbox::free_text(text).into();
                self.send_inner(&item, "custom_tool_call_input.delta", json!({"delta": json["input"]}), frames);
                self.send_inner(&item, "custom_tool_call_input.done", json!({"input": json["input"]}), frames);
            }
            Kind::Call(CallKind::Search) => {
                json["arguments"] = serde_json::from_str(text).unwrap_or_else(|_| json!({}))
            }
        }
        if let Some(part) = item.part() {
            self.send_inner(&item, "content_part.done", json!({"part": part}), frames);
        }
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
                let Origin { namespace, name, kind } = self.catalogue.origin(&call.name);
                let mut fields = match kind {
                    CallKind::Function => json!({"type": "function_call", "name": name, "arguments": ""}),
                    CallKind::Custom => json!({"type": "custom_tool_call", "name": name, "input": ""}),
                    CallKind::Search => json!({"type": "tool_search_call", "execution": "client", "arguments": {}}),
                };
                fields["call_id"] = call.id.into();
                if let Some(namespace) = namespace {
                    fields["namespace"] = namespace.into();
                }
                self.begin(Kind::Call(kind), fields, frames);
            }
            Event::Arguments(json) => self.extend(&json, frames),
            Event::Finished(reply) => self.reply = *reply,
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut Frames) {
        // OpenAI's SDKs replace what they have gathered with the response in this event.
        self.response["output"] = self.items.iter().cloned().chain(self.open.as_ref().map(Item::streamed)).collect();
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
        self.transcript.keep(&self.response);
        self.send_response(status, frames);
        self.response.take().to_string()
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        // Codex retries every code but these two.
        let code = match refusal.code {
            Some(OVERFLOW) => OVERFLOW,
            Some(code @ "rate_limit_exceeded") => code,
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
