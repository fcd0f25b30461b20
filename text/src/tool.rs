//! Tool calling: the definitions of tools, and the calls that a model makes to them.

use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// The maximum length of a tool's name.
pub(crate) const MAX_NAME_BYTES: usize = 128;

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    /// The tool's JSON as it was given. Templates print it whole, so its keys keep their order.
    definition: Value,
}

impl Tool {
    /// The maximum number of tools in a conversation.
    pub const MAX_COUNT: usize = 1024;

    /// A tool with this name and description. `parameters` is the JSON Schema of the object that holds its arguments.
    pub fn new(name: &str, description: &str, parameters: Value) -> Result<Self> {
        Self::from_json(json!({"name": name, "description": description, "parameters": parameters}))
    }

    /// A tool from an object with a `name`, and optionally `description`, `parameters` and `strict`.
    ///
    /// If a strict tool's schema cannot be enforced, starting a reply is an error. In any other tool, only the keywords
    /// that cannot be enforced are left out.
    pub fn from_json(mut definition: Value) -> Result<Self> {
        let refuse = |cause: &str| Err(Error::Invalid(cause.to_owned()));
        let Some(fields) = definition.as_object_mut() else { return refuse("a tool must be an object") };
        // Some templates leave a deferred tool out, for a search that only its vendor's server has.
        fields.retain(|key, value| !value.is_null() && key != "defer_loading");
        let is_plain = |c: char| !c.is_whitespace() && !c.is_control() && !"<>{}\"\\·…".contains(c);
        match definition["name"].as_str() {
            Some(name) if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain) => {}
            _ => return refuse("a tool needs a name of 1 to 128 bytes, without spaces, quotes or brackets"),
        }
        match definition["parameters"] {
            Value::Null | Value::Object(_) => Ok(Self { definition }),
            _ => refuse("a tool's parameters must be a JSON Schema object"),
        }
    }

    /// The name that calls use.
    pub fn name(&self) -> &str {
        self.definition["name"].as_str().unwrap_or_default()
    }

    /// The JSON Schema of the tool's arguments, or `null` if it has none.
    pub(crate) fn parameters(&self) -> &Value {
        &self.definition["parameters"]
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.definition["strict"] == true
    }

    /// The tool as an entry of a template's `tools`.
    pub(crate) fn to_json(&self) -> Value {
        json!({"type": "function", "function": self.definition})
    }
}

/// Whether a reply may or must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides whether to call a tool.
    #[default]
    Auto,
    /// The model may not call a tool.
    None,
    /// The model must call at least one tool, and say nothing else.
    Required,
    /// The model must call the tool of this name, once.
    Named(String),
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that links the call to its result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments as the text of a JSON object, which is incomplete if the reply was cut off inside it.
    pub arguments: String,
}

impl ToolCall {
    /// A call from an earlier turn.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// A call with a fresh id, and no arguments yet.
    pub(crate) fn opening(name: &str) -> Self {
        let id: String = std::iter::repeat_with(fastrand::alphanumeric).take(24).collect();
        Self::new(format!("call_{id}"), name, "")
    }

    /// The arguments as the object that templates need. Text that is not an object becomes the value of the key
    /// `arguments`, so that the conversation still renders.
    pub(crate) fn argument_object(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if self.arguments.trim().is_empty() => Map::new().into(),
            _ => json!({"arguments": self.arguments}),
        }
    }
}
