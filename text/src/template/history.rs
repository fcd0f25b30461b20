//! Turns a conversation into the `messages` and `tools` of one template.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::habits::Habits;
use super::images::Gallery;
use super::plain_tools::Link;
use super::python::dumps;
use super::round_trip::CallForm;
use super::shield::Shield;
use super::{plain_tools, turns};
use crate::markup::CallSyntax;
use crate::{Chat, Message, Role, ToolCall, ToolChoice};

/// A template's `messages` and `tools`.
pub(super) struct History {
    pub messages: Vec<Value>,
    pub tools: Value,
}

/// How far a conversation is reshaped for its template.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// Only where the template would lose some of it.
    AsSent,
    /// Also into the form that the strictest templates demand: the user speaks first, the speakers alternate, and every
    /// tool has a description and parameters.
    Strict,
}

impl History {
    /// Adding a message to `chat` changes none of those before it, so a prompt's beginning stays in the cache.
    pub fn new(chat: &Chat, habits: &Habits, shield: &Shield, gallery: &Gallery, shape: Shape) -> Self {
        let mut turns = shielded(chat, habits, shield, gallery);
        let opening = turns.iter().take_while(|turn| turn.role == Role::System).count();
        let mut instructions = Vec::from_iter(turns.drain(..opening));
        let mut tools = Vec::from_iter(chat.tools.iter().map(|tool| shield.json(&tool.to_json())));

        // Calls and results must agree with the instructions, so where those are ours, all three are.
        let is_described = !habits.tools.shows_tools && !tools.is_empty();
        let shows_calls = habits.tools.shows_calls && !is_described;
        let shows_results = habits.tools.shows_results && (shows_calls || habits.tools.shows_tools);
        if is_described {
            let is_offered = chat.tool_choice != ToolChoice::None;
            instructions.extend(is_offered.then(|| Message::system(plain_tools::describe(&tools))));
            tools.clear();
        }
        if !shows_calls {
            turns
                .iter_mut()
                .for_each(|turn| plain_tools::spell_calls(turn, habits.syntax.unwrap_or(CallSyntax::HERMES)));
        } else if !habits.tools.shows_parallel_calls {
            turns = turns::with_single_calls(turns);
        }
        let loosest = match shape {
            Shape::AsSent if habits.tools.shows_stray_results => Link::Stray,
            Shape::AsSent => Link::ByPlace,
            Shape::Strict => Link::ById,
        };
        turns = plain_tools::spell_results(turns, shows_results.then_some(loosest));

        let mut instructions = instructions.into_iter().reduce(turns::joined);
        if !habits.takes_instructions {
            turns.splice(..0, instructions.take());
        }
        if !habits.keeps_later_instructions || shape == Shape::Strict {
            turns = turns::without_instructions(turns);
        }
        if shape == Shape::Strict {
            turns = turns::alternating(turns);
            tools.iter_mut().for_each(complete);
        }
        let needs_user_first = shape == Shape::Strict || (habits.tools.needs_user_first && !tools.is_empty());
        if needs_user_first && turns.first().is_none_or(|first| first.role != Role::User) {
            turns.insert(0, Message::user(""));
        }
        Self {
            messages: instructions.iter().chain(&turns).map(|turn| to_json(turn, habits.tools.form)).collect(),
            tools: if tools.is_empty() { Value::Null } else { tools.into() },
        }
    }
}

/// The messages with their text shielded, their images as numbers, and each name where the template will show it.
fn shielded(chat: &Chat, habits: &Habits, shield: &Shield, gallery: &Gallery) -> Vec<Message> {
    let opening = chat.messages.iter().take_while(|message| message.role == Role::System).count();
    let mut image_numbers = 0..;
    let mut called = HashMap::new();
    let mut turns = Vec::with_capacity(chat.messages.len());
    for (index, message) in chat.messages.iter().enumerate() {
        let (reasoning_block, content) = match message.role {
            Role::System if index < opening && chat.parses_special_tokens => (String::new(), message.content.clone()),
            Role::Assistant if message.reasoning.is_none() => {
                let is_continued = chat.continues && index + 1 == chat.messages.len();
                let (block, answer) = shield.reasoning_block(&message.content, habits.thought, is_continued);
                (block, shield.text(answer))
            }
            _ => (String::new(), gallery.content(message, &mut image_numbers, |text| shield.text(text))),
        };
        let mut turn = Message::new(message.role, content);
        turn.reasoning = message.reasoning.as_deref().map(|text| shield.text(text));
        turn.call_id = message.call_id.as_deref().map(|id| shield.text(id));
        turn.calls = message.calls.iter().map(|call| shielded_call(call, shield)).collect();
        called.extend(message.calls.iter().map(|call| (call.id.as_str(), call.name.as_str())));

        let name = message.name.as_deref().filter(|name| !name.is_empty());
        let tool = message.call_id.as_deref().and_then(|id| called.get(id).copied());
        let is_named_result = message.role == Role::Tool && habits.tools.form.has_named_results;
        turn.name = name.or(tool.filter(|_| is_named_result)).map(|name| shield.text(name));
        // A result's call has already said whose it is.
        let is_shown = is_named_result || habits.named_roles.contains(&message.role) || name == tool;
        if !is_shown {
            turns::spell_name(&mut turn);
        }
        turn.content.insert_str(0, &reasoning_block);
        turns.push(turn);
    }
    turns
}

/// Its arguments become the text of an object, which is the text that was sent if that needs no change.
fn shielded_call(call: &ToolCall, shield: &Shield) -> ToolCall {
    let arguments = shield.json(&call.argument_object());
    let is_unchanged = serde_json::from_str::<Value>(&call.arguments).is_ok_and(|sent| sent == arguments);
    // The text may hold more than its value does, since a key can be repeated.
    let is_unchanged = is_unchanged && shield.text(&call.arguments) == call.arguments;
    let text = if is_unchanged { call.arguments.clone() } else { dumps(&arguments) };
    ToolCall::new(shield.text(&call.id), shield.text(&call.name), text)
}

/// Gives a tool the fields that it may leave out.
fn complete(tool: &mut Value) {
    let defaults = [("description", json!("")), ("parameters", json!({"type": "object"}))];
    if let Some(function) = tool["function"].as_object_mut() {
        defaults.into_iter().for_each(|(key, default)| _ = function.entry(key).or_insert(default));
    }
    if let Some(parameters) = tool["function"]["parameters"].as_object_mut() {
        parameters.entry("properties").or_insert(json!({}));
    }
}

fn to_json(message: &Message, form: CallForm) -> Value {
    let id = |id: &str| if form.has_short_ids { short_id(id) } else { id.to_owned() };
    let mut json = json!({"role": message.role.name(), "content": message.content});
    if let Some(name) = &message.name {
        json["name"] = name.as_str().into();
    }
    if let Some(reasoning) = &message.reasoning {
        // `transformers` gives it under both names.
        json["thinking"] = reasoning.as_str().into();
        json["reasoning_content"] = reasoning.as_str().into();
    }
    if !message.calls.is_empty() {
        let call = |call: &ToolCall| {
            let arguments =
                if form.has_text_arguments { call.arguments.as_str().into() } else { call.argument_object() };
            json!({"id": id(&call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}})
        };
        json["tool_calls"] = message.calls.iter().map(call).collect();
    }
    if message.role == Role::Tool {
        json["tool_call_id"] = id(message.call_id.as_deref().unwrap_or_default()).into();
    }
    json
}

/// `id` if it is nine letters or digits, and otherwise nine that its FNV-1a hash picks.
fn short_id(id: &str) -> String {
    const LENGTH: usize = 9;
    if id.len() == LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    let hash =
        id.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (0..LENGTH as u32).filter_map(|place| char::from_digit((hash / 36u64.pow(place) % 36) as u32, 36)).collect()
}
