//! The one request that every route reads its body into, and the fields that they all share.

pub mod format;
mod sampling;

use tensorweld_runtime::{Chat, Effort, GenerateOptions, Generation, Model, Prompt};

use crate::api_error::{ApiError, Result};
use crate::field::Field;
use crate::target::Target;

/// The largest `n`.
pub const MAX_CHOICES: usize = 128;
/// The largest `top_logprobs`.
pub const MAX_ALTERNATIVES: usize = 20;

/// One prompt, in any of the forms that the routes take.
pub enum Input {
    Chat(Box<Chat>),
    Text(String),
    Tokens(Vec<u32>),
    /// The text before and the text after a gap to fill in.
    Infill(String, String),
}

/// What a request asks the model to generate, whatever its protocol.
pub struct Job {
    pub inputs: Vec<Input>,
    /// The name of the field that the inputs came in, for errors.
    pub field: &'static str,
    /// The number of replies to each input.
    pub choices: usize,
    pub options: GenerateOptions,
    pub is_streamed: bool,
}

impl Job {
    /// Starts from the server's defaults, and reads over them what every route takes: sampling, `seed`, `draft` and the
    /// like.
    pub fn new(body: &Field, target: &Target, field: &'static str, inputs: Vec<Input>) -> Result<Self> {
        let mut options = target.defaults();
        sampling::refuse_unsupported(body)?;
        options.sampling = Some(sampling::read(body, options.sampling.take().unwrap_or_default(), target.model())?);
        options.seed = match body.get("seed").integer()? {
            Some(-1) => None,
            seed => seed.map(|seed| seed as u64).or(options.seed),
        };
        options.no_drafts = body.get("draft").flag()? == Some(false);
        options.cache_salt = body.get("cache_salt").text()?.unwrap_or_default().to_owned();
        options.no_cache = body.get("cache_prompt").flag()? == Some(false);
        options.ignore_eos = body.get("ignore_eos").is_set()?;
        let budget = body.get("thinking_budget").or(body.get("thinking").get("budget_tokens"));
        let budget = budget.or(body.get("thinking_token_budget")).or(body.get("reasoning").get("max_tokens"));
        let budget = budget.or(body.get("reasoning_budget_tokens")).or(body.get("thinking_budget_tokens"));
        if let Some(tokens) = budget.integer()? {
            // A negative budget lifts the server's.
            options.thinking_budget = usize::try_from(tokens).ok();
        }
        options.stop_strings = body.get("stop").texts()?;
        for id in body.get("stop_token_ids").items()? {
            let last = target.model().vocabulary() - 1;
            options.stop_tokens.extend(id.required()?.count(0, last)?.map(|id| id as u32));
        }
        Ok(Self { inputs, field, choices: 1, options, is_streamed: body.get("stream").is_set()? })
    }

    /// Sets the most tokens in a reply to the lower of the route's own `field` and llama.cpp's `n_predict`. In either,
    /// -1 leaves only the server's limit.
    pub fn limit(&mut self, body: &Field, field: Field, target: &Target) -> Result<()> {
        let mut limits = Vec::new();
        for field in [field, body.get("n_predict")] {
            limits.extend(match field.integer()? {
                Some(-1) => target.state.settings.defaults.max_tokens.or(Some(usize::MAX)),
                _ => field.count(0, usize::MAX)?,
            });
        }
        self.options.max_tokens = limits.into_iter().min().or(self.options.max_tokens);
        Ok(())
    }

    /// Submits every reply to the model, or none. The replies to one prompt have consecutive seeds.
    pub fn start(&self, model: &Model) -> Result<Vec<Generation>> {
        check_replies(self.inputs.len() * self.choices, "n", model)?;
        let prompts = self.inputs.iter().map(|input| match input {
            Input::Chat(chat) => Prompt::Chat(chat),
            Input::Text(text) => Prompt::Raw(text),
            Input::Tokens(tokens) => Prompt::Tokens(tokens),
            Input::Infill(before, after) => Prompt::Infill(before, after),
        });
        let generations = model.generate_batch(&Vec::from_iter(prompts), self.choices, &self.options);
        generations.map_err(|error| ApiError::from_model(&error, self.field))
    }
}

/// Refuses more replies than could ever be in the model's queue together.
pub fn check_replies(count: usize, param: &str, model: &Model) -> Result<()> {
    let status = model.status();
    let capacity = status.parallel.saturating_add(status.queue);
    if count > capacity {
        return Err(ApiError::invalid(format!("this asks for {count} replies, and the server holds {capacity}"))
            .with_param(param));
    }
    Ok(())
}

pub fn effort(field: &Field) -> Result<Option<Effort>> {
    field.text()?.map(|text| text.parse().map_err(|why| field.invalid(why))).transpose()
}

/// Makes a conversation without messages. If the request gives a reasoning effort, that replaces all of the server's
/// settings about thinking.
pub fn conversation(body: &Field, target: &Target, effort: Option<Effort>) -> Result<Chat> {
    let mut chat = Chat::default();
    chat.effort = effort.or(target.state.settings.effort);
    chat.variables = target.state.settings.variables.clone();
    if effort.is_some() {
        chat.variables.retain(|name, _| !matches!(name.as_str(), "enable_thinking" | "thinking" | "reasoning_effort"));
    }
    let variables = body.get("chat_template_kwargs");
    for name in ["messages", "tools"] {
        variables.get(name).refuse("give this in the request itself")?;
    }
    chat.variables.extend(variables.object()?.cloned().unwrap_or_default());
    chat.parses_special_tokens = target.state.settings.parses_special_tokens;
    Ok(chat)
}
