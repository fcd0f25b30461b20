//! `POST /v1/completions`: plain text, with no template and no parsing.

use serde_json::{Map, Value, json};
use tensorweld_runtime::{Event, Generation, Score, Tokenizer};

use super::choices::{ChoiceBody, Choices};
use super::tokens::spell;
use super::{Encoder, SseFrames, finite};
use crate::api_error::{ApiError, Result};
use crate::field::Field;
use crate::job::{Input, Job, MAX_ALTERNATIVES, check_replies};
use crate::keys::Caller;
use crate::target::Target;

/// The default limit on a reply, as at OpenAI. A base model seldom stops by itself.
const DEFAULT_MAX_TOKENS: usize = 16;
/// The limit on the copies that a request makes the server keep: of `suffix` for each prompt, and of an echo for each
/// reply.
const MAX_COPIED_BYTES: usize = 64 << 20;

/// Reads a completion request into a job, and makes the encoder for its reply.
pub fn read(body: &Field, target: &Target, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let prompt = body.get("prompt").required()?;
    let suffix = body.get("suffix");
    let tokenizer = target.tokenizer()?;
    let is_batch = prompt.value.as_array().and_then(|items| items.first()).is_some_and(|first| !first.is_number());
    let count = if is_batch { prompt.value.as_array().map_or(0, Vec::len) } else { 1 };
    check_replies(count, "prompt", target.model())?;
    check_copies(&suffix, count * suffix.text()?.map_or(0, str::len))?;
    let prompts = if is_batch { prompt.items()?.collect() } else { vec![prompt] };
    let inputs = prompts.iter().map(|prompt| input(prompt, &suffix)).collect::<Result<Vec<_>>>()?;
    if matches!(inputs[0], Input::Infill(..)) {
        tokenizer.encode_infill("", "").map_err(|why| suffix.invalid(why))?;
    }
    let has_text = inputs.iter().any(|input| !matches!(input, Input::Tokens(_)));
    if has_text && tokenizer.encode_with_bos("").is_ok_and(|tokens| !tokens.is_empty()) {
        let why = "this model's texts begin with a special token; to leave it out, send token ids";
        body.get("add_special_tokens").refuse_unless(&[true], why)?;
    }

    let mut job = Job::new(body, target, "prompt", inputs)?;
    job.options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let choices = Choices::new(body, target, &mut job, "cmpl-", "text_completion")?;
    let echoes = body.get("echo").is_set()?;
    job.options.scores = body.get("logprobs").count(0, MAX_ALTERNATIVES)?;
    job.options.score_prompt = echoes && job.options.scores.is_some();
    // A longer prompt is about to be refused.
    let context = target.model().context();
    let echo = |input: &Input| match input {
        Input::Text(text) | Input::Infill(text, _) if echoes => text.clone(),
        Input::Tokens(tokens) if echoes => spell(&tokenizer, &tokens[..context.min(tokens.len())]),
        _ => String::new(),
    };
    let mut completions = Vec::new();
    let mut echoed_bytes = 0;
    for text in job.inputs.iter().map(echo) {
        echoed_bytes += job.choices * text.len();
        check_copies(&body.get("echo"), echoed_bytes)?;
        completions.extend(std::iter::repeat_n(Completion { text, ..Completion::default() }, job.choices));
    }
    let wants_logprobs = job.options.scores.is_some();
    let scores_prompt = job.options.score_prompt;
    Ok((job, Box::new(CompletionEncoder { choices, tokenizer, completions, wants_logprobs, scores_prompt })))
}

fn check_copies(field: &Field, bytes: usize) -> Result<()> {
    if bytes > MAX_COPIED_BYTES {
        return Err(field.invalid(format!("its copies for all replies take more than {MAX_COPIED_BYTES} bytes")));
    }
    Ok(())
}

fn input(prompt: &Field, suffix: &Field) -> Result<Input> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    match (prompt.value, suffix.text()?.filter(|suffix| !suffix.is_empty())) {
        (Value::String(text), None) => Ok(Input::Text(text.clone())),
        (Value::String(text), Some(suffix)) => Ok(Input::Infill(text.clone(), suffix.to_owned())),
        (Value::Array(_), Some(_)) => Err(suffix.invalid("a suffix needs a prompt of text")),
        (other, _) => {
            let tokens = other.as_array().and_then(|ids| ids.iter().map(id).collect());
            tokens.map(Input::Tokens).ok_or_else(|| prompt.invalid("expected text, token ids, or a list of either"))
        }
    }
}

/// One choice so far, with its prompt if that is echoed.
#[derive(Clone, Default)]
struct Completion {
    text: String,
    tokens: Vec<ScoredToken>,
    /// The number of characters in `tokens`.
    characters: usize,
    /// The bytes of `text` that have been streamed.
    sent_bytes: usize,
    /// The number of `tokens` that have been streamed.
    sent_tokens: usize,
}

#[derive(Clone)]
struct ScoredToken {
    id: u32,
    /// The number of characters in front of it.
    text_offset: usize,
    /// The token's log-probability, which a prompt's first token lacks.
    score: Option<Score>,
}

impl Completion {
    fn push(&mut self, token: u32, score: Option<Score>, tokenizer: &Tokenizer) {
        self.tokens.push(ScoredToken { id: token, text_offset: self.characters, score });
        self.characters += tokenizer.bytes(token).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
    }
}

struct CompletionEncoder {
    choices: Choices,
    tokenizer: Tokenizer,
    completions: Vec<Completion>,
    wants_logprobs: bool,
    scores_prompt: bool,
}

impl CompletionEncoder {
    /// A choice's `logprobs` object, from token `first` on.
    fn logprobs(&self, choice: usize, first: usize) -> Value {
        let tokens = &self.completions[choice].tokens[first..];
        let spell = |token: u32| spell(&self.tokenizer, &[token]);
        let alternatives = |score: &Score| {
            let mut spelled = Map::new();
            for &(token, log_probability) in score.likeliest.iter().chain([&(score.token, score.log_probability)]) {
                // Parts of characters all spell alike, and the likeliest stands for them.
                spelled.entry(spell(token)).or_insert(finite(log_probability).into());
            }
            spelled
        };
        let scores = || tokens.iter().map(|token| token.score.as_ref());
        let logprobs = self.wants_logprobs.then(|| {
            let mut lists = json!({
                "tokens": Vec::from_iter(tokens.iter().map(|token| spell(token.id))),
                "token_logprobs": Vec::from_iter(scores().map(|score| Some(finite(score?.log_probability)))),
                "top_logprobs": null,
                "text_offset": Vec::from_iter(tokens.iter().map(|token| token.text_offset)),
            });
            // The macro would copy it.
            lists["top_logprobs"] = scores().map(|score| score.map(alternatives)).collect();
            lists
        });
        logprobs.into()
    }

    /// The text and the log-probabilities of a choice that have not been streamed yet.
    fn unsent(&mut self, choice: usize, frames: &SseFrames) -> Value {
        if !frames.is_streamed() {
            return Value::Null;
        }
        let Completion { text, tokens, sent_bytes, sent_tokens, .. } = &mut self.completions[choice];
        let bytes = std::mem::replace(sent_bytes, text.len());
        let first = std::mem::replace(sent_tokens, tokens.len());
        let mut fields = json!({"text": text[bytes..]});
        fields["logprobs"] = self.logprobs(choice, first);
        fields
    }
}

impl Encoder for CompletionEncoder {
    fn open(&mut self, generations: &[Generation], frames: &mut SseFrames) {
        for (text, generation) in self.completions.iter_mut().zip(generations).filter(|_| self.scores_prompt) {
            text.push(generation.prompt()[0], None, &self.tokenizer);
        }
        self.keep_alive(frames);
    }

    fn event(&mut self, choice: usize, event: Event, frames: &mut SseFrames) {
        match event {
            Event::PromptScore(score) | Event::Score(score) => {
                self.completions[choice].push(score.token, Some(score), &self.tokenizer)
            }
            Event::Answer(text) => {
                self.completions[choice].text += &text;
                let unsent = self.unsent(choice, frames);
                self.choices.chunk(choice, unsent, frames);
            }
            Event::Finished(reply) => {
                let unsent = self.unsent(choice, frames);
                self.choices.finish(choice, unsent, *reply, frames);
            }
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut SseFrames) {
        self.choices.chunk(self.choices.open_choice(), json!({"text": ""}), frames);
    }

    fn close(&mut self, frames: &mut SseFrames) -> String {
        let choice_body = |choice: usize, _: &_| ChoiceBody {
            fields: json!({"text": self.completions[choice].text}),
            logprobs: self.logprobs(choice, 0).to_string(),
        };
        self.choices.close("text_completion", choice_body, frames)
    }

    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames) {
        Choices::fail(api_error, frames);
    }
}
