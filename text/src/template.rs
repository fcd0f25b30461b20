//! Chat templates: finds a model's Jinja template, and applies it to a conversation to give a prompt.

mod apply;
mod built_in;
mod capabilities;
pub(crate) mod escape;
mod fixups;
mod history;
mod images;
mod jinja;
mod loops;
mod plain_tools;
mod python;
mod rewrite;
mod tool_capabilities;
mod turns;

use std::path::Path;
use std::sync::OnceLock;

use capabilities::Capabilities;
use minijinja::Environment;
use serde_json::{Map, Value};
use tensorweld_formats::{Checkpoint, Container, read_text};

use crate::tokenizer::{CONFIG, read_optional};
use crate::{Error, Result};

/// A compiled Jinja chat template, which renders as it does in `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// What the template can do, which is found on first use.
    capabilities: OnceLock<Capabilities>,
    /// The model's template named `tool_use`, which renders the conversations that have tools.
    for_tools: Option<Box<Self>>,
}

impl ChatTemplate {
    /// Compiles a template from its source.
    pub fn new(source: &str) -> Result<Self> {
        let environment = jinja::compile(source).map_err(jinja::explain)?;
        Ok(Self { environment, source: source.to_owned(), capabilities: OnceLock::new(), for_tools: None })
    }

    /// Compiles the template in a file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(&read_text(path.as_ref())?)
    }

    /// Compiles the template that came with a model, and the one for tools if it has a second. DeepSeek V3.2 and V4
    /// are published without one, and get ours.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let source = named_source(checkpoint, "default")?.or_else(|| built_in::source(checkpoint.architecture()));
        let template = Self::new(&source.ok_or(Error::NoTemplate)?)?;
        let for_tools = named_source(checkpoint, "tool_use")?.map(|source| Self::new(&source)).transpose()?;
        Ok(Self { for_tools: for_tools.map(Box::new), ..template })
    }

    /// Renders the template with exactly these variables.
    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        jinja::render(&self.environment, variables).map_err(jinja::explain)
    }

    /// Whether the template has a prompt of its own for tools. If not, tools are described in the system message, and
    /// are called in the format in which the template writes calls, or else as JSON between `<tool_call>` tags.
    pub fn shows_tools(&self) -> bool {
        self.for_tools.as_deref().unwrap_or(self).capabilities().tools.shows_tools
    }

    /// Whether the template [shows tools](Self::shows_tools), and asks for calls in a format that has a parser. If it
    /// asks for another format, a request that allows tool calls is refused.
    pub fn knows_tools(&self) -> bool {
        self.shows_tools() && self.for_tools.as_deref().unwrap_or(self).capabilities().call_format.is_some()
    }

    fn capabilities(&self) -> &Capabilities {
        self.capabilities.get_or_init(|| Capabilities::of(|variables| self.render(variables), &self.source))
    }
}

/// The source of the model's template with this name. A template that has no name is the `default`.
fn named_source(checkpoint: &Checkpoint, name: &str) -> Result<Option<String>> {
    let is_default = name == "default";
    if checkpoint.container() == Container::Gguf {
        let key = if is_default { "tokenizer.chat_template".into() } else { format!("tokenizer.chat_template.{name}") };
        return Ok(checkpoint.metadata().get::<&str>(&key)?.map(String::from));
    }
    let default_file = checkpoint.path().join("chat_template.jinja");
    let named_file = checkpoint.path().join(format!("additional_chat_templates/{name}.jinja"));
    if named_file.exists() {
        return Ok(Some(read_text(&named_file)?));
    } else if default_file.exists() {
        return Ok(is_default.then(|| read_text(&default_file)).transpose()?);
    }
    // The setting is one template, or a list of named ones.
    let config = read_optional(checkpoint.path(), CONFIG)?;
    let source = match &config["chat_template"] {
        Value::Array(list) => list.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"]),
        only => is_default.then_some(only),
    };
    Ok(source.and_then(Value::as_str).map(String::from))
}
