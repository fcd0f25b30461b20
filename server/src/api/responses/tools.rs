//! Offers this protocol's kinds of tool to the model as plain functions.

use std::collections::HashMap;

use serde_json::{Value, json};
use tensorweld_runtime::Chat;

use crate::api::content;
use crate::field::Field;
use crate::refusal::Result;
use crate::state::State;

/// What the client calls a tool.
#[derive(Clone, Default)]
pub struct Origin {
    pub namespace: Option<String>,
    pub name: String,
    /// It takes free text, which the model gives as the argument `input`.
    pub is_custom: bool,
}

/// By the names that the model sees.
pub type Catalogue = HashMap<String, Origin>;

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

pub fn read(chat: &mut Chat, body: &Field, state: &State) -> Result<Catalogue> {
    let mut catalogue = Catalogue::new();
    add(chat, &mut catalogue, &body.get("tools"), None, state)?;
    content::choose_tools(chat, body)?;
    Ok(catalogue)
}

fn add(
    chat: &mut Chat,
    catalogue: &mut Catalogue,
    tools: &Field,
    namespace: Option<&str>,
    state: &State,
) -> Result<()> {
    for tool in tools.items()? {
        let kind = tool.get("type").required_text()?;
        let (description, parameters) = match kind {
            "function" => (tool.value["description"].clone(), tool.value["parameters"].clone()),
            "custom" => free_text(&tool)?,
            "namespace" => {
                add(chat, catalogue, &tool.get("tools"), Some(tool.get("name").required_text()?), state)?;
                continue;
            }
            _ => {
                state.warn("a tool of type", kind, content::LEFT_OUT);
                continue;
            }
        };
        let name = tool.get("name").required_text()?;
        let flat = flat_name(namespace, name);
        let strict = tool.get("strict").is_set()?.then_some(true);
        content::add_tool(
            chat,
            &tool,
            json!({"name": flat, "description": description, "parameters": parameters, "strict": strict}),
        )?;
        catalogue.insert(
            flat,
            Origin { namespace: namespace.map(String::from), name: name.to_owned(), is_custom: kind == "custom" },
        );
    }
    Ok(())
}

/// The description and the parameters of a custom tool.
fn free_text(tool: &Field) -> Result<(Value, Value)> {
    let grammar = tool.get("format").get("definition").text()?;
    let about = grammar.map_or_else(
        || "The tool's whole input.".to_owned(),
        |grammar| format!("The tool's whole input, in this grammar:\n{grammar}"),
    );
    let parameters = json!({"type": "object", "properties": {"input": {"type": "string", "description": about}}, "required": ["input"]});
    Ok((tool.value["description"].clone(), parameters))
}
