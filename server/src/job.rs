//! The one request that every route reads its body into, and the fields that they all share.

use serde_json::Value;
use tensorweld_runtime::{Chat, Effort, GenerateOptions, Generation, JsonFormat, Model, Prompt, Sampling};

use crate::field::Field;
use crate::refusal::{Refusal, Result};
use crate::state::State;

pub const MOST_CHOICES: usize = 128;
pub const MOST_ALTERNATIVES: usize = 20;

pub enum Input {
    Chat(Box<Chat>),
    Text(String),
    Tokens(Vec<u32>),
    Infill(String, String),
}

pub struct Job {
    pub inputs: Vec<Input>,
    /// The field that they came in.
    pub field: &'static str,
    /// Replies to each.
    pub choices: usize,
    pub options: GenerateOptions,
    pub is_streamed: bool,
}

impl Job {
    /// With the server's defaults, and over them what every route takes: sampling, `seed`, `draft` and the like.
    pub fn new(body: &Field, state: &State, field: &'static str, inputs: Vec<Input>) -> Result<Self> {
        let mut options = state.settings.defaults.clone();
        options.sampling = Some(sampling(body, options.sampling.take().unwrap_or_default(), state.ready()?)?);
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
        if let Some(tokens) = budget.integer()? {
            // A negative budget lifts the server's.
            options.thinking_budget = usize::try_from(tokens).ok();
        }
        body.get("grammar").refuse("grammars are not supported; give a JSON schema")?;
        Ok(Self { inputs, field, choices: 1, options, is_streamed: body.get("stream").is_set()? })
    }

    pub fn limit(&mut self, field: Field, least: usize) -> Result<()> {
        self.options.max_tokens = field.count(least, usize::MAX)?.or(self.options.max_tokens);
        Ok(())
    }

    /// Starts every reply, or none. Those to one prompt have consecutive seeds.
    pub fn start(&self, model: &Model) -> Result<Vec<Generation>> {
        check_replies(self.inputs.len() * self.choices, "n", model)?;
        let (mut options, mut generations) = (self.options.clone(), Vec::new());
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        for input in &self.inputs {
            let prompt = match input {
                Input::Chat(chat) => Prompt::Chat(chat),
                Input::Text(text) => Prompt::Raw(text),
                Input::Tokens(tokens) => Prompt::Tokens(tokens),
                Input::Infill(before, after) => Prompt::Infill(before, after),
            };
            for choice in 0..self.choices {
                options.seed = Some(seed.wrapping_add(choice as u64));
                generations
                    .push(model.generate(prompt, &options).map_err(|error| Refusal::from_model(&error, self.field))?);
            }
        }
        Ok(generations)
    }
}

/// Refuses more replies than could ever be in the model's queue together.
pub fn check_replies(count: usize, param: &str, model: &Model) -> Result<()> {
    let status = model.status();
    let most = status.parallel.saturating_add(status.queue);
    if count > most {
        return Err(
            Refusal::invalid(format!("this asks for {count} replies, and the server holds {most}")).with_param(param)
        );
    }
    Ok(())
}

fn sampling(body: &Field, mut sampling: Sampling, model: &Model) -> Result<Sampling> {
    type Place = fn(&mut Sampling) -> &mut f32;
    let numbers: [(&str, Place); 7] = [
        ("temperature", |it| &mut it.temperature),
        ("top_p", |it| &mut it.top_p),
        ("min_p", |it| &mut it.min_p),
        ("presence_penalty", |it| &mut it.presence_penalty),
        ("frequency_penalty", |it| &mut it.frequency_penalty),
        ("repetition_penalty", |it| &mut it.repeat_penalty),
        ("repeat_penalty", |it| &mut it.repeat_penalty),
    ];
    for (name, place) in numbers {
        if let Some(number) = body.get(name).number()? {
            *place(&mut sampling) = number;
            sampling.validate().map_err(|why| body.get(name).invalid(why))?;
        }
    }
    // Other servers write "no limit" as -1.
    let count =
        |name: &str, unlimited| Ok(body.get(name).integer()?.map(|count| count.try_into().unwrap_or(unlimited)));
    sampling.top_k = count("top_k", 0)?.unwrap_or(sampling.top_k);
    sampling.repeat_window = count("repeat_last_n", usize::MAX)?.unwrap_or(sampling.repeat_window);

    let biases = body.get("logit_bias");
    for (id, bias) in biases.object()?.into_iter().flatten() {
        let id = id.parse::<u32>().ok().filter(|&id| (id as usize) < model.vocabulary());
        let entry = id.zip(bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32));
        let expected = || format!("expected token ids below {}, each with a bias from -100 to 100", model.vocabulary());
        sampling.logit_bias.extend([entry.ok_or_else(|| biases.invalid(expected()))?]);
    }
    Ok(sampling)
}

pub fn effort(field: &Field) -> Result<Option<Effort>> {
    field.text()?.map(|text| text.parse().map_err(|why| field.invalid(why))).transpose()
}

/// A conversation without messages. What the request says about thinking replaces all that the server does.
pub fn conversation(body: &Field, state: &State, effort: Option<Effort>) -> Result<Chat> {
    let mut chat = Chat::default();
    (chat.effort, chat.variables) = (effort.or(state.settings.effort), state.settings.variables.clone());
    chat.variables
        .retain(|name, _| effort.is_none() || !matches!(name.as_str(), "enable_thinking" | "reasoning_effort"));
    chat.variables.extend(body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default());
    Ok(chat)
}

/// `format` has a `type`. The schema is beside that, or under `json_schema`.
pub fn json_format(format: &Field) -> Result<Option<JsonFormat>> {
    if format.object()?.is_none() {
        return Ok(None);
    }
    let (kind, holder) = (format.get("type"), format.get("json_schema").or(format.clone()));
    let schema = holder.get("schema");
    match kind.required_text()? {
        "text" => Ok(None),
        "json_object" if schema.is_absent() => Ok(Some(JsonFormat::object())),
        "json_object" | "json_schema" => {
            let schema = schema.required()?.object()?.cloned().map_or(Value::Null, Value::Object);
            let mut json = JsonFormat::new(schema);
            json.strict = holder.get("strict").is_set()?;
            Ok(Some(json))
        }
        _ => Err(kind.invalid("expected text, json_object or json_schema")),
    }
}
