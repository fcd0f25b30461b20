//! What the three conversational routes read alike: content, roles, tools and the choice among them.

use serde_json::Value;
use tensorweld_runtime::{Chat, Message, Role, Tool, ToolChoice};

use super::image;
use crate::field::Field;
use crate::refusal::Result;
use crate::state::State;

pub const LEFT_OUT: &str = "is not supported, and is left out";

/// Adds a string to a message, or a list of parts with `separator` between their texts.
pub fn add(message: &mut Message, content: &Field, separator: &str, state: &State) -> Result<()> {
    match content.value {
        Value::String(text) => message.content += text,
        Value::Null | Value::Array(_) => {
            let mut gap = "";
            for part in content.items()? {
                if add_image(message, &part, state)? {
                    gap = "";
                } else if let Some(text) = part_text(&part, state)? {
                    message.content.extend([std::mem::replace(&mut gap, separator), text]);
                }
            }
        }
        _ => return Err(content.invalid("expected a string or a list of parts")),
    }
    Ok(())
}

/// The same for what can hold no image.
pub fn text(content: &Field, separator: &str, state: &State) -> Result<String> {
    let mut message = Message::assistant("");
    add(&mut message, content, separator, state).map(|()| message.content)
}

/// False if the part is no image, or the message cannot hold one.
pub fn add_image(message: &mut Message, part: &Field, state: &State) -> Result<bool> {
    let is_taken = image::is_image(part) && matches!(message.role, Role::User | Role::Tool);
    if is_taken {
        message.images.push((message.content.len(), image::read(part, state)?));
    }
    Ok(is_taken)
}

/// `None` for a part that means nothing to the model.
pub fn part_text<'a>(part: &Field<'a>, state: &State) -> Result<Option<&'a str>> {
    if let Value::String(text) = part.value {
        return Ok(Some(text));
    }
    match part.get("type").required_text()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            part.get("text").required_text().map(Some)
        }
        "refusal" => part.get("refusal").text(),
        "tool_reference" => part.get("tool_name").text(),
        "document" if part.value["source"]["type"] == "text" => part.get("source").get("data").text(),
        _ if image::is_image(part) => Err(part.invalid("only a user's message or a tool's result can hold an image")),
        kind @ ("input_audio" | "audio_url" | "video_url" | "file" | "input_file" | "document") => {
            Err(part.invalid(format!("this model cannot read a part of type {kind}")))
        }
        kind => {
            state.warn("content of type", kind, LEFT_OUT);
            Ok(None)
        }
    }
}

pub fn role(message: &Field, state: &State) -> Result<Role> {
    Ok(match message.get("role").required_text()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" | "model" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        other => {
            state.warn("the role", other, "is unknown, and is read as the user");
            Role::User
        }
    })
}

/// A call's arguments in history, which some clients send as an object.
pub fn arguments(field: &Field) -> String {
    match field.value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn add_tool(chat: &mut Chat, field: &Field, definition: Value) -> Result<()> {
    chat.tools.push(Tool::from_json(definition).map_err(|why| field.invalid(why))?);
    Ok(())
}

/// OpenAI's `tool_choice` and `parallel_tool_calls`, once the tools are known.
pub fn choose_tools(chat: &mut Chat, body: &Field) -> Result<()> {
    let field = body.get("tool_choice");
    chat.single_call = body.get("parallel_tool_calls").flag()? == Some(false);
    let name = |choice: &Field<'_>| {
        choice.get("function").get("name").or(choice.get("name")).text().map(|it| it.map(String::from))
    };
    let mut mode = field.clone();
    if field.value["type"] == "allowed_tools" {
        let allowed = field.get("allowed_tools").or(field.clone());
        let names = allowed.get("tools").items()?.map(|tool| name(&tool)).collect::<Result<Vec<_>>>()?;
        chat.tools.retain(|tool| names.iter().flatten().any(|name| name == tool.name()));
        mode = allowed.get("mode");
    }
    let choice = match (mode.value.as_str(), name(&mode)?) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name),
        _ if mode.is_absent() => ToolChoice::Auto,
        _ => return Err(field.invalid("expected auto, none, required or a function's name")),
    };
    set_choice(chat, choice, &field)
}

pub fn set_choice(chat: &mut Chat, choice: ToolChoice, field: &Field) -> Result<()> {
    match &choice {
        ToolChoice::Required if chat.tools.is_empty() => {
            return Err(field.invalid("a call is required, but there are no tools"));
        }
        ToolChoice::Named(name) if chat.tools.iter().all(|tool| tool.name() != name) => {
            return Err(field.invalid(format!("no tool is named {name:.128}")));
        }
        _ => chat.tool_choice = choice,
    }
    Ok(())
}
