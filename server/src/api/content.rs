//! Reads what the three conversational routes have in common: roles, and the content parts of a message.

use serde_json::Value;
use tensorweld_runtime::{Chat, Message, Role};

use super::{image, signature};
use crate::api_error::Result;
use crate::field::Field;
use crate::job::format;
use crate::surrogates;
use crate::target::Target;

/// What separates two text parts of a message.
pub const BETWEEN_PARTS: &str = "\n\n";

/// The types of the blocks that tell what Anthropic's own tools did.
const RECORDS: [&str; 12] = [
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "advisor_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "mcp_tool_use",
    "mcp_tool_result",
    "mcp_tool_listing",
    "browser_state",
];

/// Builds a message from content parts. It refuses any part that it cannot show to the model.
pub struct MessageBuilder<'a> {
    pub message: Message,
    separator: &'a str,
    /// Whether the last part was text, so that the next text needs the separator.
    follows_text: bool,
    target: &'a Target,
}

impl<'a> MessageBuilder<'a> {
    pub fn new(message: Message, separator: &'a str, target: &'a Target) -> Self {
        Self { message, separator, follows_text: false, target }
    }

    /// Adds `content`, and returns the message.
    pub fn finish(mut self, content: &Field) -> Result<Message> {
        self.content(content).map(|()| self.message)
    }

    /// Adds a string, or a list of parts.
    pub fn content(&mut self, content: &Field) -> Result<()> {
        parts(content)?.try_for_each(|part| self.part(&part))
    }

    pub fn part(&mut self, part: &Field) -> Result<()> {
        if let Value::String(text) = part.value {
            self.text(text);
            return Ok(());
        }
        match part.get("type").required_text()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.text(part.get("text").required_text()?);
            }
            "refusal" => self.text(part.get("refusal").required_text()?),
            "tool_reference" => self.text(part.get("tool_name").required_text()?),
            "search_result" => self.source(part, &[("title", "Title"), ("source", "Source")], &part.get("content"))?,
            "document" => self.document(part)?,
            "thinking" => self.thinking(part)?,
            // Neither is for the model to read: one is another model's, encrypted, and one marks a change of model.
            "redacted_thinking" | "fallback" => {}
            _ if image::is_image(part) => self.image(part)?,
            kind if RECORDS.contains(&kind) => self.text(&record(part)?),
            kind => return Err(part.invalid(format!("this model cannot read a part of type {kind:.64} here"))),
        }
        Ok(())
    }

    pub fn text(&mut self, text: &str) {
        if !text.is_empty() {
            self.message.content.extend([if self.follows_text { self.separator } else { "" }, text]);
            self.follows_text = true;
        }
    }

    fn image(&mut self, part: &Field) -> Result<()> {
        if !matches!(self.message.role, Role::User | Role::Tool) {
            return Err(part.invalid("only a user's message or a tool's result can hold an image"));
        }
        let oversized = part.get("transformations").get("oversized_image");
        oversized.refuse_unless(&["downsize"], "a large image is always made smaller")?;
        self.message.images.push((self.message.content.len(), image::read(part, self.target)?));
        self.follows_text = false;
        Ok(())
    }

    fn document(&mut self, part: &Field) -> Result<()> {
        let source = part.get("source");
        let content = match source.get("type").text()? {
            Some("text") => source.get("data"),
            Some("content") => source.get("content"),
            _ => return Err(source.invalid("this model can read a document only as text, or as blocks of content")),
        };
        self.source(part, &[("title", "Title"), ("context", "Context")], &content.required()?)
    }

    /// Adds `content` under a heading, which has a line for each of these keys of `part` and their labels.
    fn source(&mut self, part: &Field, labels: &[(&str, &str)], content: &Field) -> Result<()> {
        part.get("citations").get("enabled").refuse("this server makes no citations")?;
        let mut heading = String::new();
        for (key, label) in labels {
            heading.extend(part.get(key).text()?.map(|text| format!("{label}: {text}\n")));
        }
        if !heading.is_empty() {
            self.text(&(heading + "\n"));
            self.follows_text = false;
        }
        self.content(content)
    }

    fn thinking(&mut self, part: &Field) -> Result<()> {
        if self.message.role != Role::Assistant {
            return Err(part.invalid("only a message of the assistant can hold thinking"));
        }
        let shown = part.get("thinking").text()?.filter(|text| !text.is_empty()).map(String::from);
        let thinking = shown.or(part.get("signature").text()?.and_then(signature::omitted_thinking));
        if let Some(thinking) = thinking {
            append(self.message.reasoning.get_or_insert_default(), &thinking);
        }
        Ok(())
    }
}

/// The parts of `content`. A string is one part.
pub fn parts<'a>(content: &Field<'a>) -> Result<impl Iterator<Item = Field<'a>> + use<'a>> {
    let (only, list) = match content.value {
        Value::String(_) => (Some(content.clone()), None),
        Value::Null | Value::Array(_) => (None, Some(content.items()?)),
        _ => return Err(content.invalid("expected a string or a list of parts")),
    };
    Ok(only.into_iter().chain(list.into_iter().flatten()))
}

/// The text of content that can hold no image.
pub fn text(content: &Field, target: &Target) -> Result<String> {
    Ok(MessageBuilder::new(Message::system(""), BETWEEN_PARTS, target).finish(content)?.content)
}

/// Adds a paragraph to `text`.
pub fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { BETWEEN_PARTS }, more]);
}

/// Renders the record of another server's hosted tool as JSON text, without the members that only that server can read.
pub fn record(field: &Field) -> Result<String> {
    fn readable(value: &Value) -> Option<Value> {
        match value {
            Value::Object(_) if value["type"] == "base64" => None,
            Value::Object(members) => {
                let kept = members.iter().filter(|(key, _)| !key.starts_with("encrypted_") && *key != "cache_control");
                kept.map(|(key, value)| Some((key, readable(value)?))).collect()
            }
            Value::Array(items) => items.iter().map(readable).collect(),
            scalar => Some(scalar.clone()),
        }
    }
    let json = readable(field.value).ok_or_else(|| field.invalid("this model cannot read the file in this record"))?;
    Ok(json.to_string())
}

pub fn role(message: &Field, target: &Target) -> Result<Role> {
    Ok(match message.get("role").required_text()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" | "model" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        other => {
            target.state.warn("the role", other, "is unknown, and is read as the user");
            Role::User
        }
    })
}

/// The JSON text of a tool call's arguments in the history, which some clients send as an object.
pub fn arguments(field: &Field) -> String {
    match field.value {
        Value::String(text) => {
            let mut json = text.clone().into_bytes();
            surrogates::replace_lone(&mut json);
            String::from_utf8(json).expect("only ASCII has changed")
        }
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Tells the model, after the conversation's opening instructions, how long to answer and what its format is for.
pub fn add_style_instructions(chat: &mut Chat, verbosity: &Field, format: &Field) -> Result<()> {
    let length = match verbosity.text()? {
        Some("low") => Some("Keep your answers brief."),
        None | Some("medium") => None,
        Some("high") => Some("Give full and detailed answers."),
        Some(_) => return Err(verbosity.invalid("expected low, medium or high")),
    };
    let purpose = format::details(format).get("description").text()?.filter(|text| !text.is_empty());
    let purpose = purpose.map(|text| format!("Answer in JSON, in the format that this describes: {text}"));
    let opening = opening_length(chat);
    chat.messages.splice(opening..opening, length.map(String::from).into_iter().chain(purpose).map(Message::system));
    Ok(())
}

/// The number of system messages that open a conversation.
pub fn opening_length(chat: &Chat) -> usize {
    chat.messages.iter().take_while(|message| message.role == Role::System).count()
}

/// Leaves reasoning only in the last `turns` turns of the model. Each user's message begins a turn.
pub fn keep_reasoning(chat: &mut Chat, turns: usize) {
    let mut later_turns = 0;
    let mut has_replied = false;
    for message in chat.messages.iter_mut().rev() {
        match message.role {
            Role::User => later_turns += usize::from(std::mem::take(&mut has_replied)),
            Role::Assistant => has_replied = true,
            _ => {}
        }
        message.reasoning.take_if(|_| later_turns >= turns);
    }
}
