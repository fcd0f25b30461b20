//! `tensorweld run`.
mod chat;
mod input;
mod interrupt;
mod reply;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use same_file::Handle;
use serde_json::Value;
use tensorweld::{Chat, Error, Finish, GenerateOptions, Image, JsonFormat, Message, ModelFile, Prompt, TextError};

use self::interrupt::Interrupt;
pub use self::interrupt::Interrupted;
use self::reply::Responder;
use super::model::{ModelArgs, Source};
use super::sampling::{SamplingArgs, token_limit};
use super::{output, streams};

/// Chat with a model, or stream its reply to one prompt
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub source: Source,
    /// The prompt, as with -p; several words are joined by spaces
    #[arg(value_name = "PROMPT", group = "input")]
    words: Vec<String>,
    /// Answer this and exit; any piped text comes in front of it
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Answer the text in this file and exit
    #[arg(short = 'f', long, value_name = "FILE", group = "input")]
    prompt_file: Option<PathBuf>,
    /// Take each piped line as a message of one conversation, and not the whole pipe as one message
    #[arg(long, conflicts_with_all = ["input", "raw"])]
    lines: bool,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, conflicts_with_all = ["system", "think", "no_think", "template_var"])]
    raw: bool,
    /// A PNG, JPEG or WebP image, in front of the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Ask a reasoning model to think before it answers
    #[arg(long, overrides_with = "no_think")]
    think: bool,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_think: bool,
    /// Set a variable of the chat template, such as reasoning_effort=low; the value is JSON, or else text
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    template_var: Vec<(String, Value)>,
    /// Let --system and --template-var spell special tokens
    #[arg(long, conflicts_with = "raw")]
    parse_special: bool,
    /// Most tokens in a reply [default: as many as fit]
    #[arg(short = 'n', long, aliases = ["predict", "n-predict"], value_name = "N", value_parser = token_limit, allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// End the answer in front of this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the answer to a JSON Schema, given as JSON or as a file; the prompt should ask for JSON too
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// Go on past the tokens that end a reply
    #[arg(long)]
    ignore_eos: bool,
    /// Print each reply as one JSON object when it is complete
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let text = self.prompt_text()?;
        let images = self.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
        let mut options = GenerateOptions::default();
        options.json = self.json_schema.as_deref().map(read_schema).transpose().context("--json-schema")?;
        let file = self.model.open(&self.source)?;
        options.stop_strings = self.stop.clone();
        options.max_tokens = self.max_tokens;
        options.ignore_eos = self.ignore_eos;
        options.seed = self.sampling.seed;
        options.sampling = Some(self.sampling.over(file.sampling()?)?);

        // Whatever the headers can show to be wrong should not wait for the weights.
        let mut chat = self.opening();
        file.tokenizer()?;
        if !self.raw {
            check_template(&file, &chat)?;
        }

        let model = self.model.load(file, !images.is_empty(), |_| {})?;
        ensure!(images.is_empty() || model.sees_images(), "this model has no vision projector; name one with --mmproj");
        options.images = if self.raw { images.clone() } else { Vec::new() };
        let mut responder = Responder { model, options, json: self.json, interrupt: Interrupt::install()? };
        let first = images.into_iter().fold(Message::user(""), Message::with_image);
        let Some(text) = text else { return chat::converse(&mut responder, chat, first) };
        chat.messages.push(first.with_text(&text));
        let reply = responder.respond(if self.raw { Prompt::Raw(&text) } else { Prompt::Chat(&chat) })?;
        if reply.finish == Finish::Cancelled { Err(Interrupted.into()) } else { Ok(()) }
    }

    /// The piped text and then the prompt, or `None` for a conversation.
    fn prompt_text(&self) -> Result<Option<String>> {
        // A raw prompt is taken byte for byte. A message should not depend on the line ends of the user's editor.
        let tidied = |text: String| if self.raw { text } else { text.trim_end().replace("\r\n", "\n") };
        let mut prompt = self.prompt.clone().or_else(|| (!self.words.is_empty()).then(|| self.words.join(" ")));
        if let Some(path) = &self.prompt_file {
            let text = streams::read_text(path)?;
            ensure!(!text.is_empty(), "{} is empty", path.display());
            prompt = Some(tidied(text));
        }
        let file_is_stdin =
            self.prompt_file.as_ref().is_some_and(|path| path.is_file() && output::is_same(path, Handle::stdin()));
        if self.lines || file_is_stdin || io::stdin().is_terminal() {
            ensure!(prompt.is_some() || !self.raw, "--raw needs a prompt: give -p TEXT, -f FILE or a pipe");
            return Ok(prompt);
        }
        let piped = tidied(streams::read_stdin()?);
        ensure!(prompt.is_some() || !piped.is_empty(), "stdin is empty; pipe a message, or give -p TEXT or -f FILE");
        let parts = Vec::from_iter([piped].into_iter().chain(prompt).filter(|part| !part.is_empty()));
        Ok(Some(parts.join(if self.raw { "" } else { "\n\n" })))
    }

    /// The conversation before the user's first message.
    fn opening(&self) -> Chat {
        let mut chat = Chat::new(self.system.as_ref().map(Message::system));
        if self.think || self.no_think {
            chat = chat.with_variable("enable_thinking", self.think);
        }
        chat.variables.extend(self.template_var.clone());
        chat.parses_special_tokens = self.parse_special;
        chat
    }
}

/// Reads a JSON Schema from the argument itself or, unless that is an object, from the file that it names.
fn read_schema(argument: &str) -> Result<JsonFormat> {
    let text = if argument.trim_start().starts_with('{') {
        argument.to_owned()
    } else {
        streams::read_text(argument.as_ref())?
    };
    Ok(JsonFormat::new(serde_json::from_str(&text)?))
}

/// Fails if the chat template is missing, or cannot render a first message.
fn check_template(file: &ModelFile, opening: &Chat) -> Result<()> {
    let template = match file.chat_template() {
        Err(error @ Error::Text(TextError::NoTemplate)) => {
            bail!(
                "{error}; continue a prompt with --raw -p TEXT, or give one with --chat-template FILE. An embedding model \
                 or a reranker is for `embed` or `rerank`"
            )
        }
        template => template?,
    };
    let mut chat = opening.clone();
    chat.messages.push(Message::user("Hello"));
    ensure!(!template.prompt(&chat, file.tokenizer()?)?.tokens.is_empty(), "the chat template renders nothing");
    Ok(())
}

/// Parses the `NAME=VALUE` of a template variable.
pub fn parse_variable(argument: &str) -> Result<(String, Value)> {
    let (name, value) = argument.split_once('=').ok_or_else(|| anyhow!("expected NAME=VALUE"))?;
    let value = match value.trim() {
        // As text, Python's `False` would count as true.
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        value => serde_json::from_str(value).unwrap_or_else(|_| value.into()),
    };
    Ok((name.trim().to_owned(), value))
}
