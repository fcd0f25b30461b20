//! The kinds of tool in OpenAI's Responses API.

use serde_json::{Value, json};

use crate::api::toolbox::{self, CallKind, Toolbox};
use crate::api_error::Result;
use crate::field::Field;
use crate::target::Target;

/// What the model calls a client's tool that searches for further tools.
pub const SEARCH: &str = "tool_search";

/// The kinds that a client asks for on purpose, and that this server can neither run nor offer as a function.
const REFUSED: [&str; 11] = [
    "file_search",
    "code_interpreter",
    "mcp",
    "computer",
    "computer_use_preview",
    "local_shell",
    "shell",
    "apply_patch",
    "clock",
    "programmatic_tool_calling",
    "video_read",
];

/// Adds a list of tools, and returns the names that the model sees.
pub fn add(toolbox: &mut Toolbox, tools: &Field, target: &Target) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for tool in tools.items()? {
        if tool.get("type").required_text()? != "namespace" {
            names.extend(add_one(toolbox, &tool, None, &Value::Null, target)?);
            continue;
        }
        let namespace = Some(tool.get("name").required_text()?);
        // The namespace is described once, with its first tool.
        let mut about = Value::from(tool.get("description").text()?.filter(|text| !text.is_empty()));
        for inner in tool.get("tools").items()? {
            names.extend(add_one(toolbox, &inner, namespace, &about.take(), target)?);
        }
    }
    Ok(names)
}

fn add_one(
    toolbox: &mut Toolbox,
    tool: &Field,
    namespace: Option<&str>,
    about_namespace: &Value,
    target: &Target,
) -> Result<Option<String>> {
    let (kind, parameters) = match tool.get("type").required_text()? {
        "function" => (CallKind::Function, tool.value["parameters"].clone()),
        "custom" => (CallKind::Custom, toolbox::free_text_parameters(&tool.get("format"))?),
        SEARCH if tool.value["execution"] == "client" => (CallKind::Search, tool.value["parameters"].clone()),
        kind if REFUSED.contains(&kind) || namespace.is_some() => {
            let why = format!("a tool of type {kind:.64} is not supported here; declare a function in its place");
            return Err(tool.invalid(why));
        }
        kind => {
            toolbox::leave_out(kind, target);
            return Ok(None);
        }
    };
    toolbox::check_callers(tool)?;
    let name = if kind == CallKind::Search { SEARCH } else { tool.get("name").required_text()? };
    let name = toolbox::flat_name(namespace, name);
    let group = format!("About all the tools whose names begin with {:.128}", toolbox::flat_name(namespace, ""));
    let notes = [("The schema of its result", &tool.value["output_schema"]), (group.as_str(), about_namespace)];
    let definition = json!({
        "name": name,
        "description": toolbox::described(tool.get("description").text()?, &notes),
        "parameters": parameters,
        "strict": tool.get("strict").is_set()?.then_some(true),
    });
    toolbox.add(tool, definition, namespace, kind)?;
    Ok(Some(name))
}
