//! A prompt and the options for its reply, as Python gives them.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use serde_json::Value;
use tensorweld::{
    Chat, GenerateOptions, Grammar, Image, JsonFormat, Message, Model, Prompt, Role, Sampling, Tool, ToolCall,
    ToolChoice,
};

use crate::errors::{exception, invalid};
use crate::keywords::{self, json, one_or_more, word};

/// Plain text, or token ids.
pub enum Plain {
    Text(String),
    Tokens(Vec<u32>),
}

// A derived one would hide why a text cannot be encoded.
impl<'py> FromPyObject<'_, 'py> for Plain {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            value.extract().map(Self::Text)
        } else {
            value.extract().map(Self::Tokens)
        }
    }
}

impl Plain {
    pub fn prompt(&self) -> Prompt<'_> {
        match self {
            Self::Text(text) => Prompt::Raw(text),
            Self::Tokens(tokens) => Prompt::Tokens(tokens),
        }
    }
}

/// The `Turn` of `_messages.py`.
#[derive(FromPyObject)]
struct Turn<'py> {
    role: String,
    /// Texts, and images as paths or bytes.
    parts: Vec<Bound<'py, PyAny>>,
    name: Option<String>,
    reasoning: Option<String>,
    /// The id, the name and the arguments of each call.
    calls: Vec<(String, String, String)>,
    call_id: Option<String>,
}

impl Turn<'_> {
    fn into_message(self) -> PyResult<Message> {
        let role = match self.role.as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            other => return Err(invalid(format!("role {other:?} is not system, user, assistant or tool"))),
        };
        let mut message = Message::new(role, "");
        for part in &self.parts {
            message = if part.is_instance_of::<PyString>() {
                message.with_text(&part.extract::<String>()?)
            } else {
                message.with_image(image(part)?)
            };
        }
        message.name = self.name;
        message.reasoning = self.reasoning;
        message.calls =
            self.calls.into_iter().map(|(id, name, arguments)| ToolCall::new(id, name, arguments)).collect();
        message.call_id = self.call_id;
        Ok(message)
    }
}

/// Reads an image from the bytes of a file, or from its path.
pub fn image(value: &Bound<'_, PyAny>) -> PyResult<Image> {
    match value.cast::<PyBytes>() {
        Ok(bytes) => Image::from_bytes(bytes.as_bytes()),
        Err(_) => Image::open(value.extract::<PathBuf>()?),
    }
    .map_err(exception)
}

/// A request that needs Python no longer.
pub struct Request {
    /// The prompt, unless it is the conversation.
    plain: Option<Plain>,
    chat: Chat,
    options: GenerateOptions,
}

impl Request {
    /// Reads a request. Its prompt is `plain`, or else `turns`.
    pub fn new(
        model: &Model,
        plain: Option<Plain>,
        turns: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let messages = turns.extract::<Vec<Turn>>()?.into_iter().map(Turn::into_message);
        let chat = Chat::new(messages.collect::<PyResult<Vec<_>>>()?);
        let mut request = Self { plain, chat, options: GenerateOptions::default() };
        let mut sampling = model.file().sampling().map_err(exception)?;
        keywords::for_each(options, |name, value| {
            if set_sampling(&mut sampling, name, value)? || set_option(&mut request.options, name, value)? {
                Ok(())
            } else if !set_chat(&mut request.chat, name, value)? {
                Err(keywords::unknown())
            } else if request.plain.is_some() {
                Err(invalid("this needs a list of messages as the prompt"))
            } else {
                Ok(())
            }
        })?;
        request.options.sampling = Some(sampling);
        Ok(request)
    }

    /// Queues the request.
    pub fn start(&self, model: &Model) -> tensorweld::Result<tensorweld::Generation> {
        model.generate(self.plain.as_ref().map_or(Prompt::Chat(&self.chat), Plain::prompt), &self.options)
    }
}

/// Sets the sampling parameter of this name, and returns whether there is one.
fn set_sampling(sampling: &mut Sampling, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    match name {
        "temperature" => sampling.temperature = value.extract()?,
        "top_k" => sampling.top_k = value.extract()?,
        "top_p" => sampling.top_p = value.extract()?,
        "min_p" => sampling.min_p = value.extract()?,
        "repeat_penalty" => sampling.repeat_penalty = value.extract()?,
        "repeat_window" => sampling.repeat_window = value.extract()?,
        "presence_penalty" => sampling.presence_penalty = value.extract()?,
        "frequency_penalty" => sampling.frequency_penalty = value.extract()?,
        "logit_bias" => sampling.logit_bias = value.extract()?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// Sets the reply's option of this name, and returns whether there is one.
fn set_option(options: &mut GenerateOptions, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let text = |value: &Bound<'_, PyAny>| value.extract::<String>();
    let is_constrained = options.json.is_some() || options.grammar.is_some();
    match name {
        "max_tokens" => options.max_tokens = value.extract()?,
        "seed" => options.seed = value.extract()?,
        "stop" => options.stop_strings = one_or_more(value, text)?,
        "stop_tokens" => options.stop_tokens = value.extract()?,
        "ignore_eos" => options.ignore_eos = value.extract()?,
        "thinking_budget" => options.thinking_budget = value.extract()?,
        "logprobs" => options.scores = value.extract()?,
        "no_drafts" => options.no_drafts = value.extract()?,
        "no_cache" => options.no_cache = value.extract()?,
        "adapter" => options.adapter = value.extract()?,
        "cache_salt" => options.cache_salt = text(value)?,
        "json_schema" | "regex" | "choices" | "grammar" if is_constrained => {
            return Err(invalid("give only one of json_schema, regex, choices and grammar"));
        }
        "json_schema" => options.json = Some(JsonFormat::new(json(value)?)),
        "regex" => options.grammar = Some(Grammar::regex(&text(value)?).map_err(exception)?),
        "choices" => options.grammar = Some(Grammar::choice(one_or_more(value, text)?).map_err(exception)?),
        "grammar" => options.grammar = Some(Grammar::parse(&text(value)?).map_err(exception)?),
        _ => return Ok(false),
    }
    Ok(true)
}

/// Sets the conversation's option of this name, and returns whether there is one.
fn set_chat(chat: &mut Chat, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    match name {
        "tools" => chat.tools = one_or_more(value, tool)?,
        "tool_choice" => {
            chat.tool_choice = match value.extract::<String>()?.as_str() {
                "auto" => ToolChoice::Auto,
                "none" => ToolChoice::None,
                "required" => ToolChoice::Required,
                tool => ToolChoice::Named(tool.to_owned()),
            }
        }
        "reasoning_effort" => chat.effort = Some(word(value)?),
        "continue_final_message" => chat.continues = value.extract()?,
        "template_variables" => match json(value)? {
            Value::Object(variables) => chat.variables = variables,
            _ => return Err(PyTypeError::new_err("expected a dict")),
        },
        _ => return Ok(false),
    }
    Ok(true)
}

/// Reads a tool's definition, with or without OpenAI's `function` around it.
fn tool(value: &Bound<'_, PyAny>) -> PyResult<Tool> {
    let definition = json(value)?;
    Tool::from_json(definition.get("function").cloned().unwrap_or(definition)).map_err(exception)
}
