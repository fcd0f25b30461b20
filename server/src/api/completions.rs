//! `POST /v1/completions`: plain text, with no template and no parsing.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tensorweld_runtime::{Event, Generation, Score, Tokenizer};

use super::choices::Choices;
use super::{Encoder, Frames, finite};
use crate::field::Field;
use crate::job::{Input, Job, MOST_ALTERNATIVES};
use crate::keys::Caller;
use crate::refusal::{Refusal, Result};
use crate::state::State;

/// As at OpenAI. A base model seldom stops by itself.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn read(body: &Field, state: &Arc<State>, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let (prompt, suffix, tokenizer) = (body.get("prompt").required()?, body.get("suffix"), super::tokenizer(state)?);
    let is_batch = prompt.value.as_array().and_then(|items| items.first()).is_some_and(|first| !first.is_number());
    let prompts = if is_batch { prompt.items()?.collect() } else { vec![prompt] };
    let inputs = prompts.iter().map(|prompt| input(prompt, &suffix)).collect::<Result<Vec<_>>>()?;
    if matches!(inputs[0], Input::Infill(..)) {
        tokenizer.encode_infill("", "").map_err(|why| suffix.invalid(why))?;
    }

    let mut job = Job::new(body, state, "prompt", inputs)?;
    job.options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let choices = Choices::new(body, state, &mut job, "cmpl-", "text_completion")?;
    if body.get("best_of").count(1, usize::MAX)?.is_some_and(|count| count != job.choices) {
        return Err(body
            .get("best_of")
            .invalid("choosing among replies is not supported; ask for `n` with `logprobs`"));
    }
    let echoes = body.get("echo").is_set()?;
    job.options.scores = body.get("logprobs").count(0, MOST_ALTERNATIVES)?;
    job.options.score_prompt = echoes && job.options.scores.is_some();
    let echo = |input: &Input| match input {
        Input::Text(text) | Input::Infill(text, _) if echoes => text.clone(),
        Input::Tokens(tokens) if echoes => {
            String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(|&id| tokenizer.spell(id)))).into()
        }
        _ => String::new(),
    };
    let texts = job
        .inputs
        .iter()
        .flat_map(|input| std::iter::repeat_n(Text { text: echo(input), ..Text::default() }, job.choices));
    let (texts, wants_scores, scores_prompt) =
        (texts.collect(), job.options.scores.is_some(), job.options.score_prompt);
    Ok((job, Box::new(Output { choices, tokenizer, texts, wants_scores, scores_prompt })))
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
struct Text {
    text: String,
    /// Each with the characters in front of it. A prompt's first has no score.
    tokens: Vec<(u32, usize, Option<Score>)>,
    characters: usize,
    /// The bytes of `text` and the tokens that have been streamed.
    sent: (usize, usize),
}

impl Text {
    fn push(&mut self, token: u32, score: Option<Score>, tokenizer: &Tokenizer) {
        self.tokens.push((token, self.characters, score));
        self.characters += tokenizer.bytes(token).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
    }
}

struct Output {
    choices: Choices,
    tokenizer: Tokenizer,
    texts: Vec<Text>,
    wants_scores: bool,
    scores_prompt: bool,
}

impl Output {
    /// A choice from these bytes and tokens on.
    fn describe(&self, choice: usize, (bytes, tokens): (usize, usize)) -> Value {
        let (text, tokens) = (&self.texts[choice].text[bytes..], &self.texts[choice].tokens[tokens..]);
        let spell = |token: u32| String::from_utf8_lossy(&self.tokenizer.spell(token)).into_owned();
        let alternatives = |score: &Score| {
            let mut spelled = Map::new();
            for &(token, log_probability) in score.likeliest.iter().chain([&(score.token, score.log_probability)]) {
                // Parts of characters all spell alike, and the likeliest stands for them.
                spelled.entry(spell(token)).or_insert(finite(log_probability).into());
            }
            spelled
        };
        let scores = || tokens.iter().map(|(_, _, score)| score.as_ref());
        let logprobs = self.wants_scores.then(|| {
            json!({
                "tokens": Vec::from_iter(tokens.iter().map(|&(token, ..)| spell(token))),
                "token_logprobs": Vec::from_iter(scores().map(|score| score.map(|it| finite(it.log_probability)))),
                "top_logprobs": Vec::from_iter(scores().map(|score| score.map(alternatives))),
                "text_offset": Vec::from_iter(tokens.iter().map(|&(_, offset, _)| offset)),
            })
        });
        json!({"text": text, "logprobs": logprobs})
    }

    fn unsent(&mut self, choice: usize) -> Value {
        let Text { text, tokens, sent, .. } = &mut self.texts[choice];
        let from = std::mem::replace(sent, (text.len(), tokens.len()));
        self.describe(choice, from)
    }
}

impl Encoder for Output {
    fn open(&mut self, generations: &[Generation], frames: &mut Frames) {
        for (text, generation) in self.texts.iter_mut().zip(generations).filter(|_| self.scores_prompt) {
            text.push(generation.prompt()[0], None, &self.tokenizer);
        }
        self.keep_alive(frames);
    }

    fn event(&mut self, choice: usize, event: Event, frames: &mut Frames) {
        match event {
            Event::PromptScore(score) | Event::Score(score) => {
                self.texts[choice].push(score.token, Some(score), &self.tokenizer)
            }
            Event::Answer(text) => {
                self.texts[choice].text += &text;
                let unsent = self.unsent(choice);
                self.choices.chunk(choice, unsent, frames);
            }
            Event::Finished(reply) => {
                let unsent = self.unsent(choice);
                self.choices.finish(choice, unsent, *reply, frames);
            }
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut Frames) {
        self.choices.chunk(self.choices.open_choice(), json!({"text": ""}), frames);
    }

    fn close(&mut self, frames: &mut Frames) -> Value {
        self.choices.close("text_completion", |choice, _| self.describe(choice, (0, 0)), frames)
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        Choices::fail(refusal, frames);
    }
}
