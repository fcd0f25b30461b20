//! Chat templates: finding a model's, and turning a conversation into its prompt.

mod jinja;
mod python;

use std::collections::HashSet;
use std::path::Path;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};
use tensorweld_formats::{Checkpoint, Container, read_text};

use crate::tokenizer::{CONFIG, read_optional};
use crate::{Chat, Error, Message, Result, Role, Tokenizer, reasoning};

/// A compiled Jinja chat template, which renders as it does in `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

/// A conversation as the model reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// The rendered conversation, up to where the model's reply begins.
    pub tokens: Vec<u32>,
    /// The template has opened `<think>`, so the reply begins with reasoning.
    pub opens_reasoning: bool,
    /// Where other prompts are likely to part from this one, in tokens: after the instructions that open it, and after
    /// its last message.
    pub boundaries: [usize; 2],
}

impl ChatTemplate {
    /// Compiles a template from its source.
    pub fn new(source: &str) -> Result<Self> {
        Ok(Self { environment: jinja::compile(source).map_err(jinja::explain)? })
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

    /// The prompt that asks for the next reply in `chat`.
    ///
    /// The text of a special token stays text in every message but the system's, so that nobody can forge a turn. A
    /// conversation without such text gives exactly the tokens of the rendered string.
    pub fn prompt(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<ChatPrompt> {
        let mut variables = tokenizer.named_tokens().clone();
        variables.extend([("tools", Value::Null), ("documents", Value::Null)].map(|(name, none)| (name.into(), none)));
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(chat.variables.clone());
        variables.insert("messages".into(), json!(chat.messages));
        let mut text = self.render(&variables)?;

        let shield = absent_character(&text)?;
        let mut messages = chat.messages.clone();
        for message in messages.iter_mut().filter(|message| message.role != Role::System) {
            message.content = tokenizer.shield(&message.content, shield);
            message.reasoning = message.reasoning.as_ref().map(|reasoning| tokenizer.shield(reasoning, shield));
        }
        if messages != chat.messages {
            variables.insert("messages".into(), json!(messages));
            text = self.render(&variables)?;
        }
        let tokens = tokenizer.encode_shielded(&text, Some(shield))?;

        // A template that refuses either of these variants only loses a chance of reuse.
        let mut variant = |name: &str, value| {
            variables.insert(name.into(), value);
            self.render(&variables).unwrap_or_default()
        };
        let unprompted = variant("add_generation_prompt", false.into());
        let common = text.char_indices().zip(unprompted.chars()).take_while(|((_, a), b)| a == b).last();
        let header = common.map_or("", |((at, last), _)| &text[at + last.len_utf8()..]);
        let messages_end = tokens.len().saturating_sub(tokenizer.encode(header)?.len());
        messages.truncate(messages.iter().take_while(|message| message.role == Role::System).count());
        messages.push(Message::user(""));
        let opening = tokenizer.encode(&variant("messages", json!(messages)))?;
        let instructions_end = opening.iter().zip(&tokens).take_while(|(a, b)| a == b).count().min(messages_end);
        let boundaries = [instructions_end, messages_end];
        Ok(ChatPrompt { tokens, opens_reasoning: reasoning::is_opened_by(&text), boundaries })
    }
}

/// The `chat_template` setting is one template, or a list of named ones.
fn default_template(setting: &Value) -> Option<&str> {
    match setting.as_array() {
        Some(list) => list.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => setting.as_str(),
    }
}

/// A private-use character that `text` does not contain. Normalisers and templates pass those through untouched.
fn absent_character(text: &str) -> Result<char> {
    let mut private = '\u{F0000}'..='\u{10FFFD}';
    let used: HashSet<char> = text.chars().filter(|character| private.contains(character)).collect();
    let absent = private.find(|character| !used.contains(character));
    absent.ok_or_else(|| Error::Template("the conversation holds every private-use character".into()))
}
