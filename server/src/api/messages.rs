//! `POST /v1/messages` and `/v1/messages/count_tokens`.

mod output;

use std::sync::Arc;

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, Effort, Message, Role, ToolCall, ToolChoice};

use super::{Encoder, content};
use crate::field::Field;
use crate::job::{self, Input, Job};
use crate::keys::Caller;
use crate::refusal::{Refusal, Result};
use crate::state::State;

const BETWEEN_BLOCKS: &str = "\n\n";
/// A system block that begins so may change with every request, which would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn read(body: &Field, state: &Arc<State>, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    body.get("mcp_servers").refuse("this server calls no other")?;
    let chat = conversation(body, state)?;
    let thinks = chat.variables.get("enable_thinking").map_or(chat.effort != Some(Effort::None), |flag| flag == true);
    let encoder = output::Output::new(state.name(body.get("model").text()?), thinks);
    let mut job = Job::new(body, state, "messages", vec![Input::Chat(chat.into())])?;
    job.limit(body.get("max_tokens").required()?, 1)?;
    job.options.stop_strings = body.get("stop_sequences").texts()?;
    job.options.json = job::json_format(&body.get("output_config").get("format").or(body.get("output_format")))?;
    Ok((job, Box::new(encoder)))
}

pub fn count(body: &Field, state: &Arc<State>) -> Result<Value> {
    let tokens = state.ready()?.count_tokens(&conversation(body, state)?);
    Ok(json!({"input_tokens": tokens.map_err(|error| Refusal::from_model(&error, "messages"))?}))
}

fn conversation(body: &Field, state: &State) -> Result<Chat> {
    let mut chat = thinking(body, state)?;
    let system = body.get("system");
    let blocks = if system.value.is_string() { vec![system] } else { system.items()?.collect() };
    for block in blocks {
        let text = content::part_text(&block, state)?.unwrap_or_default();
        let text =
            if text.starts_with(BILLING_HEADER) { text.split_once('\n').map_or("", |(_, rest)| rest) } else { text };
        chat.messages.extend((!text.is_empty()).then(|| Message::system(text)));
    }
    let messages = body.get("messages").required()?;
    for message in messages.items()? {
        add_message(&mut chat.messages, &message, state)?;
    }
    chat.messages.pop_if(|last| *last == Message::assistant(""));
    if messages.items()?.next().is_none() || chat.messages.is_empty() {
        return Err(messages.invalid("expected at least one message"));
    }
    chat.continues = chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    tools(&mut chat, body, state)?;
    Ok(chat)
}

/// In this protocol a model does not think unless it is asked to. A server may have been told otherwise.
fn thinking(body: &Field, state: &State) -> Result<Chat> {
    let (kind, effort) = (body.get("thinking").get("type"), job::effort(&body.get("output_config").get("effort"))?);
    let mut chat = job::conversation(body, state, if kind.value == "disabled" { Some(Effort::None) } else { effort })?;
    match kind.text()? {
        Some("enabled" | "adaptive") if effort.is_none() => {
            chat.effort = chat.effort.filter(|&effort| effort != Effort::None);
            chat.variables.insert("enable_thinking".into(), true.into());
        }
        None | Some("enabled" | "adaptive" | "disabled") => _ = chat.effort.get_or_insert(Effort::None),
        Some(_) => return Err(kind.invalid("expected enabled, adaptive or disabled")),
    }
    Ok(chat)
}

/// A user's message becomes its tools' results, and then its text.
fn add_message(messages: &mut Vec<Message>, item: &Field, state: &State) -> Result<()> {
    let (mut message, blocks) = (Message::new(content::role(item, state)?, ""), item.get("content").required()?);
    let (mut gap, mut thoughts, mut has_results) = ("", Vec::new(), false);
    for block in if blocks.value.is_string() { vec![blocks] } else { blocks.items()?.collect() } {
        match block.value["type"].as_str() {
            Some("thinking") => thoughts.extend(block.get("thinking").text()?.filter(|text| !text.is_empty())),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let (id, name) = (block.get("id").required_text()?, block.get("name").required_text()?);
                message.calls.push(ToolCall::new(id, name, content::arguments(&block.get("input"))));
            }
            Some("tool_result") => {
                let label = if block.get("is_error").is_set()? { "Error: " } else { "" };
                let mut result = Message::tool("", label);
                content::add(&mut result, &block.get("content"), BETWEEN_BLOCKS, state)?;
                result.call_id = Some(block.get("tool_use_id").required_text()?.to_owned());
                messages.push(result);
                has_results = true;
            }
            _ if content::add_image(&mut message, &block, state)? => gap = "",
            _ => {
                if let Some(text) = content::part_text(&block, state)?.filter(|text| !text.is_empty()) {
                    message.content.extend([std::mem::replace(&mut gap, BETWEEN_BLOCKS), text]);
                }
            }
        }
    }
    message.reasoning = (!thoughts.is_empty()).then(|| thoughts.join(BETWEEN_BLOCKS));
    messages.extend((!has_results || !message.content.is_empty() || !message.images.is_empty()).then_some(message));
    Ok(())
}

fn tools(chat: &mut Chat, body: &Field, state: &State) -> Result<()> {
    let mut left_out = Vec::new();
    for tool in body.get("tools").items()? {
        match tool.get("type").text()?.unwrap_or("custom") {
            "custom" => {
                let [name, description, parameters, strict] =
                    ["name", "description", "input_schema", "strict"].map(|key| &tool.value[key]);
                let definition =
                    json!({"name": name, "description": description, "parameters": parameters, "strict": strict});
                content::add_tool(chat, &tool, definition)?;
            }
            kind => {
                state.warn("a tool of type", kind, content::LEFT_OUT);
                left_out.push(&tool.value["name"]);
            }
        }
    }
    let field = body.get("tool_choice");
    field.object()?;
    chat.single_call = field.get("disable_parallel_tool_use").is_set()?;
    let choice = match field.get("type").text()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        // A tool that was left out must not fail the request.
        Some("any") if chat.tools.is_empty() && !left_out.is_empty() => ToolChoice::Auto,
        Some("tool") if left_out.contains(&&field.value["name"]) => ToolChoice::Auto,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(field.get("name").required_text()?.to_owned()),
        Some(_) => return Err(field.get("type").invalid("expected auto, any, tool or none")),
    };
    content::set_choice(chat, choice, &field)
}
