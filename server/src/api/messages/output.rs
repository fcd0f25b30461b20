//! Encodes a reply of Anthropic's Messages API, content block by content block.

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Finish, Generation, Reply, ToolCall};

use crate::api::{Encoder, SseFrames, extras, fresh_id, merged, signature};
use crate::api_error::{ApiError, Protocol};

/// Claude Code gives up after ten minutes of pings alone, but not on empty deltas. So after this many, a block is
/// opened before the model has written anything.
const PINGS_BEFORE_A_BLOCK: usize = 6;

#[derive(PartialEq)]
enum BlockKind {
    Thinking,
    Text,
    Call(ToolCall),
}

pub struct MessageEncoder {
    message: Value,
    /// The content blocks that are complete.
    blocks: Vec<Value>,
    /// The block that is being written, with its text so far.
    open: Option<(BlockKind, String)>,
    reply: Reply,
    /// Whether the reply is likely to begin with thinking.
    thinks: bool,
    /// Whether thinking goes into its block's signature, and not into its text.
    omits_thinking: bool,
    pings: usize,
}

impl MessageEncoder {
    pub fn new(model: &str, thinks: bool, omits_thinking: bool) -> Self {
        let message = json!({
            "id": fresh_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
        });
        Self { message, blocks: Vec::new(), open: None, reply: Reply::default(), thinks, omits_thinking, pings: 0 }
    }

    fn begin(&mut self, kind: BlockKind, frames: &mut SseFrames) {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.end(frames);
            let start = json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block(&kind, "", "")});
            frames.named(start);
            self.open = Some((kind, String::new()));
        }
    }

    fn extend(&mut self, more: &str, frames: &mut SseFrames) {
        let Some((kind, text)) = &mut self.open else { return };
        *text += more;
        let delta = match kind {
            BlockKind::Thinking if self.omits_thinking && !more.is_empty() => return,
            BlockKind::Thinking => json!({"type": "thinking_delta", "thinking": more}),
            BlockKind::Text => json!({"type": "text_delta", "text": more}),
            BlockKind::Call(_) => json!({"type": "input_json_delta", "partial_json": more}),
        };
        self.delta(delta, frames);
    }

    fn delta(&self, delta: Value, frames: &mut SseFrames) {
        frames.named(json!({"type": "content_block_delta", "index": self.blocks.len(), "delta": delta}));
    }

    fn end(&mut self, frames: &mut SseFrames) {
        let Some((kind, text)) = self.open.take() else { return };
        let is_omitted = kind == BlockKind::Thinking && self.omits_thinking;
        let shown = if is_omitted { "" } else { &text };
        let omitted = if is_omitted { &text } else { "" };
        let signature = signature::sign(omitted);
        if kind == BlockKind::Thinking {
            self.delta(json!({"type": "signature_delta", "signature": signature}), frames);
        }
        frames.named(json!({"type": "content_block_stop", "index": self.blocks.len()}));
        self.blocks.push(block(&kind, shown, &signature));
    }
}

fn block(kind: &BlockKind, text: &str, signature: &str) -> Value {
    match kind {
        BlockKind::Thinking => json!({"type": "thinking", "thinking": text, "signature": signature}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call(ToolCall { id, name, .. }) => {
            // A call that was cut off has no object yet.
            let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

/// The `usage` member. Its input fields add up to the prompt's tokens.
fn usage(prompt: usize, cached: usize, output: usize) -> Value {
    json!({"usage": {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }})
}

impl Encoder for MessageEncoder {
    fn open(&mut self, generations: &[Generation], frames: &mut SseFrames) {
        // What the cache has is not known yet, so the last event corrects this.
        let message = merged(self.message.clone(), usage(generations[0].prompt().len(), 0, 0));
        frames.named(json!({"type": "message_start", "message": message}));
    }

    fn event(&mut self, _: usize, event: Event, frames: &mut SseFrames) {
        let (kind, text) = match event {
            Event::Reasoning(text) => (BlockKind::Thinking, text),
            Event::Answer(text) => (BlockKind::Text, text),
            Event::Call(call) => return self.begin(BlockKind::Call(call), frames),
            Event::Arguments(json) => return self.extend(&json, frames),
            Event::Finished(reply) => return self.reply = *reply,
            _ => return,
        };
        self.begin(kind, frames);
        self.extend(&text, frames);
    }

    fn keep_alive(&mut self, frames: &mut SseFrames) {
        frames.named(json!({"type": "ping"}));
        self.pings += 1;
        if self.open.is_none() && self.pings >= PINGS_BEFORE_A_BLOCK {
            self.begin(if self.thinks { BlockKind::Thinking } else { BlockKind::Text }, frames);
        }
        self.extend("", frames);
    }

    fn close(&mut self, frames: &mut SseFrames) -> String {
        if self.open.is_none() && !self.reply.tokens.is_empty() {
            self.begin(BlockKind::Text, frames);
        }
        self.end(frames);
        let reply = &self.reply;
        let reason = match reply.finish {
            Finish::Stop if reply.stop_string.is_some() => "stop_sequence",
            Finish::Stop if reply.calls.is_empty() => "end_turn",
            Finish::Stop => "tool_use",
            Finish::Context => "model_context_window_exceeded",
            _ => "max_tokens",
        };
        let ending = json!({"stop_reason": reason, "stop_sequence": reply.stop_string});
        let totals = merged(usage(reply.prompt_tokens, reply.cached_tokens, reply.tokens.len()), extras(&[reply]));
        frames.named(merged(json!({"type": "message_delta", "delta": ending}), totals.clone()));
        frames.named(json!({"type": "message_stop"}));
        let message = merged(self.message.take(), json!({"content": self.blocks}));
        merged(merged(message, ending), totals).to_string()
    }

    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames) {
        frames.named(api_error.body(Protocol::Anthropic));
    }
}
