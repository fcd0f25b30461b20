//! The tools of a request. Every kind that a client runs is offered to the model as a plain function.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, Tool, ToolChoice};

use super::content;
use crate::api_error::Result;
use crate::field::Field;
use crate::target::Target;

/// How a client wants to hear of a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CallKind {
    #[default]
    Function,
    /// The tool takes free text, which the model gives as the argument `input`.
    Custom,
    /// The client searches for further tools.
    Search,
}

/// A tool as the client knows it, which may differ from the function that the model sees.
#[derive(Clone, PartialEq, Eq)]
pub struct ToolOrigin {
    pub namespace: Option<String>,
    pub name: String,
    pub kind: CallKind,
}

impl ToolOrigin {
    pub fn new(namespace: Option<&str>, name: &str, kind: CallKind) -> Self {
        Self { namespace: namespace.map(String::from), name: name.to_owned(), kind }
    }
}

/// The origins of tools, by the names that the model sees.
#[derive(Default)]
pub struct ToolOrigins(HashMap<String, ToolOrigin>);

impl ToolOrigins {
    /// The tool behind a function's name. One that was not declared is a plain function of that name.
    pub fn origin(&self, name: &str) -> ToolOrigin {
        self.0.get(name).cloned().unwrap_or_else(|| ToolOrigin::new(None, name, CallKind::Function))
    }
}

/// Collects the tools that a request offers to the model.
#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    /// The index of the last tool of each name.
    index_by_name: HashMap<String, usize>,
    tool_origins: ToolOrigins,
    withdrawn: HashSet<String>,
    /// Whether a tool replaces an earlier one of its name, as those do that the conversation itself brings.
    pub replaces: bool,
}

impl Toolbox {
    /// Offers a tool. `definition` is a function's, under the name that the model sees.
    pub fn add(&mut self, field: &Field, definition: Value, namespace: Option<&str>, kind: CallKind) -> Result<()> {
        let tool = Tool::from_json(definition).map_err(|why| field.invalid(why))?;
        let name = tool.name().to_owned();
        let origin = ToolOrigin::new(namespace, &name[flat_name(namespace, "").len()..], kind);
        if self.tool_origins.0.insert(name.clone(), origin.clone()).is_some_and(|other| other != origin) {
            return Err(field.invalid(format!("another tool is offered to the model as {name} too")));
        }
        self.withdrawn.remove(&name);
        match self.index_by_name.get(&name) {
            Some(&index) if self.replaces => self.tools[index] = tool,
            _ if self.tools.len() == Tool::MAX_COUNT => {
                return Err(field.invalid(format!("there may be {} tools", Tool::MAX_COUNT)));
            }
            _ => {
                self.index_by_name.insert(name, self.tools.len());
                self.tools.push(tool);
            }
        }
        Ok(())
    }

    /// Withdraws the tool that `name` names, or offers it again.
    pub fn offer(&mut self, name: &Field, is_offered: bool) -> Result<()> {
        let text = name.required_text()?;
        if is_offered && !self.index_by_name.contains_key(text) {
            return Err(name.invalid(format!("no tool is named {text:.128}")));
        }
        if is_offered {
            self.withdrawn.remove(text);
        } else {
            self.withdrawn.insert(text.to_owned());
        }
        Ok(())
    }

    /// Gives `chat` the tools that are on offer.
    pub fn fill(mut self, chat: &mut Chat) -> ToolOrigins {
        self.tools.retain(|tool| !self.withdrawn.contains(tool.name()));
        chat.tools = self.tools;
        self.tool_origins
    }
}

/// The name that the model sees.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// Warns about a tool that only its vendor's server can run. Agents offer these unasked, so the offer must not fail the
/// request.
pub fn leave_out(kind: &str, target: &Target) {
    target.state.warn("a tool of type", kind, "is not supported, and is left out");
}

/// Refuses a tool that only a program may call, since the model writes none.
pub fn check_callers(tool: &Field) -> Result<()> {
    let callers = tool.get("allowed_callers");
    if callers.is_absent() || callers.texts()?.iter().any(|caller| caller == "direct") {
        return Ok(());
    }
    Err(callers.invalid("this server runs no programs, so a tool must allow direct calls"))
}

/// A tool's description, followed by each note that has a value.
pub fn described(description: Option<&str>, notes: &[(&str, &Value)]) -> Value {
    let mut text = description.map(String::from);
    for (label, value) in notes.iter().filter(|(_, value)| !value.is_null()) {
        let value = value.as_str().map_or_else(|| value.to_string(), String::from);
        content::append(text.get_or_insert_default(), &format!("{label}: {value}"));
    }
    text.into()
}

/// The parameters of a custom tool, whose input has this `format`.
pub fn free_text_parameters(format: &Field) -> Result<Value> {
    let grammar = format.get("grammar").or(format.clone());
    let mut input = json!({"type": "string", "description": "The tool's whole input."});
    if let Some(definition) = grammar.get("definition").text()? {
        input["description"] = format!("The tool's whole input, in this grammar:\n{definition}").into();
        if grammar.value["syntax"] == "regex" {
            input["pattern"] = format!("^(?:{definition})$").into();
        }
    }
    Ok(json!({"type": "object", "properties": {"input": input}, "required": ["input"]}))
}

/// The arguments of a call to a custom tool in history.
pub fn free_text_arguments(input: &Field) -> Result<String> {
    Ok(json!({"input": input.text()?.unwrap_or_default()}).to_string())
}

/// The input in the arguments of a call to a custom tool, even if it was cut off. Other arguments are given as they
/// are.
pub fn free_text(arguments: &str) -> String {
    let input = |json: &str| Some(serde_json::from_str::<Value>(json).ok()?["input"].as_str()?.to_owned());
    input(arguments).or_else(|| input(&format!("{arguments}\"}}"))).unwrap_or_else(|| arguments.to_owned())
}

/// Applies OpenAI's `tool_choice` and `parallel_tool_calls`, once the tools are known.
pub fn choose(chat: &mut Chat, body: &Field, tool_origins: &ToolOrigins) -> Result<()> {
    let field = body.get("tool_choice");
    chat.single_call = body.get("parallel_tool_calls").flag()? == Some(false);
    let mut mode = field.clone();
    if field.value["type"] == "allowed_tools" {
        let allowed = field.get("allowed_tools").or(field.clone());
        let names = allowed.get("tools").items()?.map(|tool| chosen_name(&tool)).collect::<Result<HashSet<_>>>()?;
        chat.tools.retain(|tool| {
            let ToolOrigin { namespace, name, .. } = tool_origins.origin(tool.name());
            [Some(tool.name().to_owned()), Some(name), namespace]
                .iter()
                .any(|spelling| spelling.is_some() && names.contains(spelling))
        });
        mode = allowed.get("mode");
    }
    let choice = match (mode.value.as_str(), chosen_name(&mode)?) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) if mode.value["type"] != "mcp" => {
            // A choice need not say which namespace its tool is in.
            let mut offered = chat.tools.iter().map(Tool::name);
            let inner =
                offered.find(|flat| !tool_origins.0.contains_key(&name) && tool_origins.origin(flat).name == name);
            ToolChoice::Named(inner.map_or(name, String::from))
        }
        _ if mode.is_absent() => ToolChoice::Auto,
        _ => return Err(field.invalid("expected auto, none, required, or the name of a function or a custom tool")),
    };
    set_choice(chat, choice, &field)
}

fn chosen_name(choice: &Field) -> Result<Option<String>> {
    let named = choice.get("function").or(choice.get("custom")).or(choice.clone());
    let namespace = named.get("namespace").text()?;
    Ok(named.get("name").text()?.map(|name| flat_name(namespace, name)))
}

pub fn set_choice(chat: &mut Chat, choice: ToolChoice, field: &Field) -> Result<()> {
    match &choice {
        ToolChoice::Required if chat.tools.is_empty() => {
            return Err(field.invalid("a call is required, but there is no tool that this server can offer"));
        }
        ToolChoice::Named(name) if chat.tools.iter().all(|tool| tool.name() != name) => {
            return Err(field.invalid(format!("no tool that this server can offer is named {name:.128}")));
        }
        _ => chat.tool_choice = choice,
    }
    Ok(())
}
