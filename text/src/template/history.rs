//! Turns a conversation into the `messages` and `tools` of one template.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::capabilities::Capabilities;
use super::escape::Escaper;
use super::images::ImagePlaceholders;
use super::plain_tools::Link;
use super::python::dumps;
use super::tool_capabilities::CallForm;
use super::{plain_tools, turns};
use crate::tags::CallFormat;
use crate::{Chat, Message, Role, ToolCall, ToolChoice};

/// A template's `messages` and `tools`.
pub(super) struct History {
    pub messages: Vec<Value>,
    pub tools: Value,
}

/// How far a conversation is reshaped for its template.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reshaping {
    /// The conversation is reshaped only where the template would lose some of it.
    AsSent,
    /// The conversation is also put into the form that the strictest templates demand: the user speaks first, the
    /// speakers alternate, and every tool has a description and parameters.
    Strict,
}

impl History {
    /// Converts a conversation. Adding a message to `chat` changes none of those before it, so the beginning of its
    /// prompt stays in the prefix cache.
    pub fn new(
        chat: &Chat,
        capabilities: &Capabilities,
        escaper: &Escaper,
        placeholders: &ImagePlaceholders,
        reshaping: Reshaping,
    ) -> Self {
        let mut turns = escaped(chat, capabilities, escaper, placeholders);
        let opening = turns.iter().take_while(|turn| turn.role == Role::System).count();
        let mut system_messages = Vec::from_iter(turns.drain(..opening));
        let mut tools = Vec::from_iter(chat.tools.iter().map(|tool| escaper.json(&tool.to_json())));

        // Calls and results must match the description of the tools. If that is our fallback and it does not show the
        // template's own format, they are in the fallback's too.
        let uses_fallback_prompt = !capabilities.tools.shows_tools && !tools.is_empty();
        let example_call = capabilities.example_call.as_deref();
        let shows_calls = capabilities.tools.shows_calls && (!uses_fallback_prompt || example_call.is_some());
        let shows_results = capabilities.tools.shows_results && (shows_calls || capabilities.tools.shows_tools);
        if uses_fallback_prompt {
            let is_callable = chat.tool_choice != ToolChoice::None;
            system_messages.extend(is_callable.then(|| Message::system(plain_tools::describe(&tools, example_call))));
            tools.clear();
        }
        if !shows_calls {
            for turn in &mut turns {
                plain_tools::inline_calls(turn, capabilities.call_format.unwrap_or(CallFormat::HERMES));
            }
        } else if !capabilities.tools.shows_parallel_calls {
            turns = turns::with_single_calls(turns);
        }
        if reshaping == Reshaping::Strict {
            turns = turns::with_results_after_calls(turns);
        }
        let loosest = match reshaping {
            Reshaping::AsSent if capabilities.tools.shows_stray_results => Link::Stray,
            Reshaping::AsSent => Link::ByPlace,
            Reshaping::Strict => Link::ById,
        };
        turns = plain_tools::inline_results(turns, shows_results.then_some(loosest));

        let mut system_message = system_messages.into_iter().reduce(turns::joined);
        if !capabilities.supports_system_message {
            turns.splice(..0, system_message.take());
        }
        if !capabilities.supports_later_system_messages || reshaping == Reshaping::Strict {
            turns = turns::without_system_messages(turns);
        }
        if reshaping == Reshaping::Strict {
            turns = turns::alternating(turns);
            for tool in &mut tools {
                add_missing_fields(tool);
            }
        }
        let needs_user_first =
            reshaping == Reshaping::Strict || (capabilities.tools.needs_user_first && !tools.is_empty());
        if needs_user_first && turns.first().is_none_or(|first| first.role != Role::User) {
            turns.insert(0, Message::user(""));
        }
        if capabilities.shows_system_message_only_last && turns.last().is_none_or(|last| last.role != Role::User) {
            system_message.take().into_iter().for_each(|system| turns::prepend_to_last_user(&mut turns, system));
        }
        if capabilities.tools.refuses_text_with_reasoning {
            turns.iter_mut().filter(|turn| !turn.calls.is_empty()).for_each(turns::move_text_to_reasoning);
        }
        if capabilities.tools.form.has_numbered_ids {
            number_ids(&mut turns, capabilities.tools.restarts_call_numbers);
        }
        Self {
            messages: system_message.iter().chain(&turns).map(|turn| to_json(turn, capabilities.tools.form)).collect(),
            tools: if tools.is_empty() { Value::Null } else { tools.into() },
        }
    }
}

/// The messages with their text escaped, their images as placeholders, and each name where the template will show it.
fn escaped(
    chat: &Chat,
    capabilities: &Capabilities,
    escaper: &Escaper,
    placeholders: &ImagePlaceholders,
) -> Vec<Message> {
    let opening = chat.messages.iter().take_while(|message| message.role == Role::System).count();
    let mut image_numbers = 0..;
    let mut tool_of_call = HashMap::new();
    let mut turns = Vec::with_capacity(chat.messages.len());
    for (index, message) in chat.messages.iter().enumerate() {
        let (reasoning_block, content) = match message.role {
            Role::System if index < opening && chat.parses_special_tokens => (String::new(), message.content.clone()),
            Role::Assistant if message.reasoning.is_none() => {
                let is_continued = chat.continues && index + 1 == chat.messages.len();
                let (block, answer) =
                    escaper.reasoning_block(&message.content, capabilities.reasoning_tags, is_continued);
                (block, escaper.text(answer))
            }
            _ => (String::new(), placeholders.content(message, &mut image_numbers, |text| escaper.text(text))),
        };
        let mut turn = Message::new(message.role, content);
        turn.reasoning = message.reasoning.as_deref().map(|text| escaper.text(text));
        turn.call_id = message.call_id.as_deref().map(|id| escaper.text(id));
        turn.calls = message.calls.iter().map(|call| escaped_call(call, escaper)).collect();
        tool_of_call.extend(message.calls.iter().map(|call| (call.id.as_str(), call.name.as_str())));

        let name = message.name.as_deref().filter(|name| !name.is_empty());
        let tool = message.call_id.as_deref().and_then(|id| tool_of_call.get(id).copied());
        let is_named_result = message.role == Role::Tool && capabilities.tools.form.has_named_results;
        turn.name = name.or(tool.filter(|_| is_named_result)).map(|name| escaper.text(name));
        // A result's call has already said whose it is.
        let is_shown = is_named_result || capabilities.named_roles.contains(&message.role) || name == tool;
        if !is_shown {
            turns::inline_name(&mut turn);
        }
        turn.content.insert_str(0, &reasoning_block);
        turns.push(turn);
    }
    turns
}

/// A call with its text escaped. Its arguments become the text of an object, which is the text that was sent if that
/// needs no change.
fn escaped_call(call: &ToolCall, escaper: &Escaper) -> ToolCall {
    let arguments = escaper.json(&call.argument_object());
    let is_unchanged = serde_json::from_str::<Value>(&call.arguments).is_ok_and(|sent| sent == arguments);
    // The text may hold more than its value does, since a key can be repeated.
    let is_unchanged = is_unchanged && escaper.text(&call.arguments) == call.arguments;
    let text = if is_unchanged { call.arguments.clone() } else { dumps(&arguments) };
    ToolCall::new(escaper.text(&call.id), escaper.text(&call.name), text)
}

/// Gives a tool the fields that it may leave out.
fn add_missing_fields(tool: &mut Value) {
    let defaults = [("description", json!("")), ("parameters", json!({"type": "object"}))];
    if let Some(function) = tool["function"].as_object_mut() {
        for (key, default) in defaults {
            function.entry(key).or_insert(default);
        }
    }
    if let Some(parameters) = tool["function"]["parameters"].as_object_mut() {
        parameters.entry("properties").or_insert(json!({}));
    }
}

/// A message as an entry of a template's `messages`.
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
        if form.has_null_content && message.content.is_empty() {
            json["content"] = Value::Null;
        }
    }
    if message.role == Role::Tool {
        json["tool_call_id"] = id(message.call_id.as_deref().unwrap_or_default()).into();
    }
    json
}

/// Gives each call and its result the id `functions.NAME:N`, where N counts from 0 the calls of the conversation, or with
/// `restarts` those of the message.
fn number_ids(turns: &mut [Message], restarts: bool) {
    let mut numbers = 0..;
    let mut new_ids = HashMap::new();
    for turn in turns {
        if restarts {
            numbers = 0..;
        }
        for (call, number) in turn.calls.iter_mut().zip(&mut numbers) {
            let id = format!("functions.{}:{number}", call.name);
            new_ids.insert(std::mem::replace(&mut call.id, id.clone()), id);
        }
        if let Some(id) = turn.call_id.as_ref().and_then(|id| new_ids.get(id)) {
            turn.call_id = Some(id.clone());
        }
    }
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
