//! Chat templates: finding a model's, and turning a conversation into its prompt.

mod habits;
mod history;
mod images;
mod jinja;
mod mend;
mod prompt;
mod python;

use std::path::Path;
use std::sync::OnceLock;

use habits::Habits;
use minijinja::Environment;
use minijinja::value::Serde;
pub use prompt::ChatPrompt;
use serde_json::{Map, Value};
use tensorweld_formats::{Checkpoint, Container, read_text};

use crate::tokenizer::{CONFIG, read_optional};
use crate::{Error, Result};

/// A compiled Jinja chat template, which renders as it does in `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    habits: OnceLock<Habits>,
}

impl ChatTemplate {
    /// Compiles a template from its source.
    pub fn new(source: &str) -> Result<Self> {
        let environment = jinja::compile(source).map_err(jinja::explain)?;
        Ok(Self { environment, source: source.to_owned(), habits: OnceLock::new() })
    }

    /// Compiles the template in a file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(&read_text(path.as_ref())?)
    }

    /// Compiles the template that came with a model.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let file = checkpoint.path().join("chat_template.jinja");
        match checkpoint.container() {
            Container::Gguf => {
                Self::new(checkpoint.metadata().get("tokenizer.chat_template")?.ok_or(Error::NoTemplate)?)
            }
            Container::Safetensors if file.exists() => Self::from_file(file),
            Container::Safetensors => {
                let config = read_optional(checkpoint.path(), CONFIG)?;
                Self::new(default_template(&config["chat_template"]).ok_or(Error::NoTemplate)?)
            }
        }
    }

    /// Renders with exactly these variables.
    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let template = self.environment.get_template(jinja::NAME);
        template.and_then(|template| template.render(Serde(variables))).map_err(jinja::explain)
    }

    /// Whether it shows tools in a format that replies can be parsed in. If not, they are described in the system
    /// message, and called as JSON between `<tool_call>` tags.
    pub fn knows_tools(&self) -> bool {
        self.habits().syntax.is_some()
    }

    fn habits(&self) -> &Habits {
        self.habits.get_or_init(|| Habits::of(self, &self.source))
    }
}

/// The `chat_template` setting is one template, or a list of named ones.
fn default_template(setting: &Value) -> Option<&str> {
    match setting.as_array() {
        Some(list) => list.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => setting.as_str(),
    }
}
