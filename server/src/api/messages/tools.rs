//! Anthropic's kinds of tool. Those that Anthropic defines and a client runs come without a schema, so their schemas
//! are here.

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, ToolChoice};

use crate::api::toolbox::{self, CallKind, Toolbox};
use crate::api_error::Result;
use crate::field::Field;
use crate::target::Target;

/// Offers one of a request's tools to the model.
pub fn add(toolbox: &mut Toolbox, tool: &Field, target: &Target) -> Result<()> {
    let kind = tool.get("type").text()?.unwrap_or("custom");
    let family = kind.trim_end_matches(|character: char| character.is_ascii_digit() || character == '_');
    let (description, parameters) = match family {
        "custom" => (tool.get("description").text()?, tool.value["input_schema"].clone()),
        "bash" => (Some("Runs a command in a bash session that lasts between calls."), shell_parameters()),
        "text_editor" => (Some("Views, creates and edits text files."), editor_parameters(kind)),
        "memory" => {
            (Some("Keeps notes between conversations, in files under /memories. View it first."), memory_parameters())
        }
        "computer" | "computer_toolset" | "browser_toolset" | "mcp_toolset" | "wait" => {
            let why = format!("a tool of type {kind:.64} is not supported; declare it with an input_schema");
            return Err(tool.invalid(why));
        }
        _ => {
            toolbox::leave_out(kind, target);
            return Ok(());
        }
    };
    toolbox::check_callers(tool)?;
    let notes = [
        ("Examples of its input", &tool.value["input_examples"]),
        ("The most characters that it shows of a file", &tool.value["max_characters"]),
    ];
    let definition = json!({
        "name": tool.value["name"],
        "description": toolbox::described(description, &notes),
        "parameters": parameters,
        "strict": tool.get("strict").flag()?,
    });
    toolbox.add(tool, definition, None, CallKind::Function)
}

/// Applies a `tool_addition` or a `tool_removal` block.
pub fn change(toolbox: &mut Toolbox, block: &Field, target: &Target) -> Result<()> {
    let tool = block.get("tool");
    let is_added = block.value["type"] == "tool_addition";
    match tool.get("type").required_text()? {
        "tool_reference" => toolbox.offer(&tool.get("name"), is_added),
        "tool_definition" if is_added => add(toolbox, &tool.get("definition"), target),
        _ => Err(tool.invalid("expected a tool_reference or a tool_definition, since this server calls no MCP server")),
    }
}

/// Applies Anthropic's `tool_choice`.
pub fn choose(chat: &mut Chat, field: &Field) -> Result<()> {
    field.object()?;
    chat.single_call = field.get("disable_parallel_tool_use").is_set()?;
    let choice = match field.get("type").text()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(field.get("name").required_text()?.to_owned()),
        Some(_) => return Err(field.get("type").invalid("expected auto, any, tool or none")),
    };
    toolbox::set_choice(chat, choice, field)
}

fn property(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn shell_parameters() -> Value {
    let properties = json!({
        "command": property("string", "The command. It is required unless the session is restarted."),
        "restart": property("boolean", "Starts a new session."),
    });
    json!({"type": "object", "properties": properties})
}

/// The parameters of a tool that has the editor's commands and `more_commands`.
fn file_parameters(more_commands: &[&str], inserted_key: &str) -> Value {
    let commands = [&["view", "create", "str_replace", "insert"], more_commands].concat();
    let lines = "For view: the first and the last line, from 1. A last line of -1 is the end of the file.";
    let mut properties = json!({
        "command": {"type": "string", "enum": commands},
        "path": property("string", "The path of the file or the folder."),
        "view_range": {"type": "array", "items": {"type": "integer"}, "description": lines},
        "file_text": property("string", "For create: the whole text of the file."),
        "old_str": property("string", "For str_replace: the text to replace, which must occur exactly once."),
        "insert_line": property("integer", "For insert: the line after which the text goes. With 0, it goes first."),
    });
    properties[inserted_key] = property("string", "For insert: the text to add.");
    let uses = if inserted_key == "new_str" { "For str_replace and insert" } else { "For str_replace" };
    properties["new_str"] = property("string", &format!("{uses}: the new text."));
    json!({"type": "object", "properties": properties, "required": ["command", "path"]})
}

/// The parameters of the text editor, whose `kind` ends with the date of its version.
fn editor_parameters(kind: &str) -> Value {
    let more_commands: &[&str] = if kind < "text_editor_20250429" { &["undo_edit"] } else { &[] };
    file_parameters(more_commands, if kind < "text_editor_20250728" { "new_str" } else { "insert_text" })
}

fn memory_parameters() -> Value {
    let mut parameters = file_parameters(&["delete", "rename"], "insert_text");
    parameters["properties"]["old_path"] = property("string", "For rename: the present path.");
    parameters["properties"]["new_path"] = property("string", "For rename: the new path.");
    parameters["required"] = json!(["command"]);
    parameters
}
