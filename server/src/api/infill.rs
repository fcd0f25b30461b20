//! `POST /infill`: llama.cpp's fill-in-the-middle (FIM) completion, for editors.

use serde_json::{Value, json};
use tensorweld_runtime::{Event, Finish, Generation, Reply, Tokenizer};

use super::{Encoder, SseFrames, extras, merged, timings};
use crate::api_error::{ApiError, Protocol, Result};
use crate::field::Field;
use crate::job::{Input, Job, format};
use crate::keys::Caller;
use crate::target::Target;

/// The token in front of each file's name, in models that were trained on whole repositories.
const FILE_SEPARATOR: &str = "<|file_sep|>";

/// Reads an infill request into a job, and makes the encoder for its reply.
pub fn read(body: &Field, target: &Target, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let tokenizer = target.tokenizer()?;
    tokenizer.encode_infill("", "").map_err(|why| body.get("input_suffix").invalid(why))?;
    body.get("n_cmpl").or(body.get("n")).refuse_unless(&[1], "for several replies, use /v1/completions")?;
    let input = input(body, &tokenizer, target.model().context())?;
    let mut job = Job::new(body, target, "input_prefix", vec![input])?;
    job.limit(body, body.get("max_tokens"), target)?;
    format::read(&mut job.options, body, body.get("response_format"))?;
    let model = target.name.clone();
    Ok((job, Box::new(InfillEncoder { model, reply: Reply::default() })))
}

/// The prompt: the files of `input_extra`, and then the text around the gap. `prompt` continues the prefix.
fn input(body: &Field, tokenizer: &Tokenizer, context: usize) -> Result<Input> {
    let prefix = [body.get("input_prefix").required_text()?, body.get("prompt").text()?.unwrap_or_default()].concat();
    let suffix = body.get("input_suffix").required_text()?;
    let separates_files = tokenizer.encode(FILE_SEPARATOR).is_ok_and(|tokens| tokens.len() == 1);
    let mut files = String::new();
    for file in body.get("input_extra").items()? {
        let name = file.get("filename").text()?.unwrap_or_default();
        let text = file.get("text").required_text()?;
        files += &if separates_files { format!("{FILE_SEPARATOR}{name}\n{text}") } else { format!("{text}\n\n") };
    }
    if files.is_empty() || !separates_files {
        return Ok(Input::Infill(files + &prefix, suffix.to_owned()));
    }

    // The file with the gap has no name.
    files += &format!("{FILE_SEPARATOR}\n");
    let encode = || -> tensorweld_runtime::Result<Vec<u32>> {
        tokenizer.check_length([&*files, &prefix, suffix], context)?;
        let mut tokens = tokenizer.encode_infill(&prefix, suffix)?;
        let after_bos = usize::from(tokenizer.encode_with_bos("")?.first() == tokens.first());
        tokens.splice(after_bos..after_bos, tokenizer.encode(&files)?);
        Ok(tokens)
    };
    encode().map(Input::Tokens).map_err(|error| ApiError::from_model(&error, "input_extra"))
}

struct InfillEncoder {
    model: String,
    /// The reply, once it has finished.
    reply: Reply,
}

impl InfillEncoder {
    /// The object that ends a reply.
    fn ending(&self, content: &str) -> Value {
        let reply = &self.reply;
        let stop_type = match reply.finish {
            Finish::Stop if reply.stop_string.is_some() => "word",
            Finish::Stop => "eos",
            _ => "limit",
        };
        let fields = json!({
            "index": 0,
            "content": content,
            "stop": true,
            "model": self.model,
            "stop_type": stop_type,
            "stopping_word": reply.stop_string.as_deref().unwrap_or_default(),
            "truncated": reply.finish == Finish::Context,
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_cached": reply.cached_tokens,
            "tokens_predicted": reply.tokens.len(),
            "timings": timings(reply),
        });
        merged(fields, extras(&[reply]))
    }
}

fn chunk(content: &str) -> Value {
    json!({"index": 0, "content": content, "stop": false})
}

impl Encoder for InfillEncoder {
    fn open(&mut self, _: &[Generation], frames: &mut SseFrames) {
        self.keep_alive(frames);
    }

    fn event(&mut self, _: usize, event: Event, frames: &mut SseFrames) {
        match event {
            Event::Answer(text) => frames.data(chunk(&text)),
            Event::Finished(reply) => self.reply = *reply,
            _ => {}
        }
    }

    fn keep_alive(&mut self, frames: &mut SseFrames) {
        frames.data(chunk(""));
    }

    fn close(&mut self, frames: &mut SseFrames) -> String {
        frames.data(self.ending(""));
        self.ending(&self.reply.answer).to_string()
    }

    fn fail(&mut self, api_error: &ApiError, frames: &mut SseFrames) {
        frames.data(api_error.body(Protocol::OpenAi));
    }
}
