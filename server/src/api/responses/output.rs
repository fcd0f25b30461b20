//! Encodes a reply of OpenAI's Responses API, item by item.

use std::mem::take;

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Finish, Generation, Reply, Tokenizer};

use super::transcript::Transcript;
use crate::api::toolbox::{self, CallKind, ToolOrigin, ToolOrigins};
use crate::api::{Encoder, SseFrames, extras, fresh_id, merged, score_json};
use crate::api_error::{ApiError, CONTEXT_OVERFLOW};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ItemKind {
    Reasoning,
    Message,
    Call(CallKind),
}

impl ItemKind {
    fn id_prefix(self) -> &'static str {
        match self {
            Self::Reasoning => "rs_",
            Self::Message => "msg_",
            Self::Call(CallKind::Function) => "fc_",
            Self::Call(CallKind::Custom) => "ctc_",
            Self::Call(CallKind::Search) => "tsc_",
        }
    }

    /// The prefix of the names of the events that stream this item's text. Other calls have none, since their JSON must
    /// be parsed first.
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
    kind: ItemKind,
    /// The item as it was when it was added.
    json: Value,
    text: String,
    scores: Vec<Value>,
}

impl Item {
    /// The one part of its content, unless it is a call.
    fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            ItemKind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.scores}))
            }
            ItemKind::Call(_) => None,
        }
    }

    /// The item as a client has it that has followed the events so far.
    fn streamed(&self) -> Value {
        let mut json = self.json.clone();
        if let Some(part) = self.part() {
            json["content"] = json!([part]);
        } else if self.kind == ItemKind::Call(CallKind::Function) {
            json["arguments"] = self.text.as_str().into();
        }
        json
    }
}

pub struct ResponseEncoder {
    response: Value,
    tool_origins: ToolOrigins,
    transcript: Transcript,
    tokenizer: Tokenizer,
    /// The `sequence_number` of the next event.
    sequence: usize,
    items: Vec<Value>,
    open: Option<Item>,
    /// The log-probabilities of the tokens since the last text.
    scores: Vec<Value>,
    reply: Reply,
}

impl ResponseEncoder {
    pub fn new(response: Value, tool_origins: ToolOrigins, transcript: Transcript, tokenizer: Tokenizer) -> Self {
        Self {
            response,
            tool_origins,
            transcript,
            tokenizer,
            sequence: 0,
            items: Vec::new(),
            open: None,
            scores: Vec::new(),
            reply: Reply::default(),
        }
    }

    fn send(&mut self, name: &str, fields: Value, frames: &mut SseFrames) {
        frames.named(merged(json!({"type": format!("response.{name}"), "sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }

    fn send_response(&mut self, name: &str, frames: &mut SseFrames) {
        self.send(name, json!({"response": self.response}), frames);
    }

    fn send_item_event(&mut self, item: &Item, name: &str, fields: Value, frames: &mut SseFrames) {
        let mut place = json!({"item_id": item.json["id"], "output_index": self.items.len()});
        if matches!(item.kind, ItemKind::Reasoning | ItemKind::Message) {
            place["content_index"] = 0.into();
        }
        self.send(name, merged(place, fields), frames);
    }

    fn begin(&mut self, kind: ItemKind, fields: Value, frames: &mut SseFrames) {
        self.end("completed", frames);
        let json = merged(json!({"id": fresh_id(kind.id_prefix()), "status": "in_progress"}), fields);
        self.send("output_item.added", json!({"output_index": self.items.len(), "item": json}), frames);
        let item = Item { kind, json, text: String::new(), scores: Vec::new() };
        if let Some(part) = item.part() {
            self.send_item_event(&item, "content_part.added", json!({"part": part}), frames);
        }
        self.open = Some(item);
    }

    fn extend(&mut self, more: &str, frames: &mut SseFrames) {
        let Some(mut item) = self.open.take() else { return };
        let mut delta = json!({"delta": more});
        let scores = take(&mut self.scores);
        item.text += more;
        if item.kind == ItemKind::Message {
            delta["logprobs"] = scores.as_slice().into();
            item.scores.extend(scores);
        }
        if let Some(events) = item.kind.text_events() {
            self.send_item_event(&item, &format!("{events}.delta"), delta, frames);
        }
        self.open = Some(item);
    }

    fn end(&mut self, status: &str, frames: &mut SseFrames) {
        let Some(item) = self.open.take() else { return };
        let text = &item.text;
        let mut json = item.streamed();
        json["status"] = status.into();
        match item.kind {
            ItemKind::Reasoning => self.send_item_event(&item, "reasoning_text.done", json!({"text": text}), frames),
            ItemKind::Message => {
                self.send_item_event(&item, "output_text.done", json!({"text": text, "logprobs": item.scores}), frames);
            }
            ItemKind::Call(CallKind::Function) => {
                let done = json!({"name": item.json["name"], "arguments": text});
                self.send_item_event(&item, "function_call_arguments.done", done, frames);
            }
            ItemKind::Call(CallKind::Custom) => {
                json["input"] = toolbox::free_text(text).into();
                self.send_item_event(&item, "custom_tool_call_input.delta", json!({"delta": json["input"]}), frames);
                self.send_item_event(&item, "custom_tool_call_input.done", json!({"input": json["input"]}), frames);
            }
            ItemKind::Call(CallKind::Search) => {
                json["arguments"] = serde_json::from_str(text).unwrap_or_else(|_| json!({}))
            }
        }
        if let Some(part) = item.part() {
            self.send_item_event(&item, "content_part.done", json!({"part": part}), frames);
        }
        self.send("output_item.done", json!({"output_index": self.items.len(), "item": json}), frames);
        self.items.push(json);
    }

    fn write(&mut self, kind: ItemKind, text: &str, frames: &mut SseFrames) {
        if self.open.as_ref().is_none_or(|item| item.kind != kind) {
            let fields = match kind {
                ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
                _ => json!({"type": "message", "role": "assistant", "content": []}),
            };
            self.begin(kind, fields, frames);
        }
        self.extend(text, frames);
    }
}

impl Encoder for ResponseEncoder {
    fn open(&mut self, _: &[Generation], frames: &mut SseFrames) {
        self.send_response("created", frames);
        self.keep_alive(frames);
    }

    fn event(&mut self, _: usize, event: Event, frames: &mut SseFrames) {
        match event {
            Event::Score(score) => self.scores.push(score_json(&self.tokenizer, &score)),
            Event::Reasoning(text) => self.write(ItemKind::Reasoning, &text, frames),
            Event::Answer(text) => self.write(ItemKind::Message, &text, frames),
            Event::Call(call) => {
                let ToolOrigin { namespace, name, kind } = self.tool_origins.origin(&call.name);
                let mut fields = match kind {
                    CallKind::Function => json!({"type": "function_call", "name": name, "arguments": ""}),
                    CallKind::Custom => json!({"type": "custom_tool_call", "name": name, "input": ""}),
                    CallKind::Search => json!({"type": "tool_search_call", "execution": "client", "arguments": {}}),
                };
                fields["call_id"] = call.id.into();
                if let Some(namespace) = namespace {
                    fields["namespace"] = namespace.into();
                }
                self.begin(ItemKind::Call(kind), fields, frames);
            }
            Event::Arguments(json) => self.extend(&json, frames),
            Event::Finished(reply) => self.reply = *reply,
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut SseFrames) {
        // OpenAI's SDKs replace what they have gathered with the response in this event.
        self.response["output"] = self.items.iter().cloned().chain(self.open.as_ref().map(Item::streamed)).collect();
        self.send_response("in_progress", frames);
    }

    fn close(&mut self, frames: &mut SseFrames) -> String {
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

    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames) {
        // Codex retries every code but these two.
        let code = match api_error.code {
            Some(CONTEXT_OVERFLOW) => CONTEXT_OVERFLOW,
            Some(code @ "rate_limit_exceeded") => code,
            _ if api_error.status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        let ending =
            json!({"status": "failed", "output": self.items, "error": {"code": code, "message": api_error.message}});
        self.response = merged(self.response.take(), ending);
        self.send_response("failed", frames);
    }

    fn streams_overflow(&self) -> bool {
        true
    }

    /// This encoder keeps log-probabilities as parsed values, which its last events repeat.
    fn score_bytes(&self) -> usize {
        3 << 10
    }
}
