//! The envelope that chat and plain completions share.

use serde_json::{Value, json};
use tensorweld_runtime::{Finish, Reply};

use super::{SseFrames, extras, fresh_id, list_text, merged, timings, with_member};
use crate::api_error::{ApiError, Protocol, Result};
use crate::field::Field;
use crate::job::{Job, MAX_CHOICES, format};
use crate::target::Target;

/// What a route says about one finished choice, in a reply that is not streamed.
pub struct ChoiceBody {
    pub fields: Value,
    /// The choice's `logprobs`, as JSON text.
    pub logprobs: String,
}

/// The choices of one request, and the fields around them.
pub struct Choices {
    /// The fields that every chunk begins with.
    head: Value,
    wants_usage: bool,
    wants_timings: bool,
    /// The number of choices for each prompt, which the request gives as `n`.
    per_prompt: usize,
    /// Each choice's reply, once it has finished.
    replies: Vec<Option<Reply>>,
}

impl Choices {
    /// Makes the envelope, and reads into `job` the options that both routes take. `prefix` begins the id, and `object`
    /// is the type of a chunk.
    pub fn new(body: &Field, target: &Target, job: &mut Job, prefix: &str, object: &str) -> Result<Self> {
        job.choices = body.get("n").or(body.get("n_cmpl")).count(1, MAX_CHOICES)?.unwrap_or(1);
        format::read(&mut job.options, body, body.get("response_format"))?;
        job.limit(body, body.get("max_completion_tokens").or(body.get("max_tokens")), target)?;
        if body.get("best_of").count(1, usize::MAX)?.is_some_and(|count| count != job.choices) {
            let why = "choosing among replies is not supported; ask for `n` with `logprobs`";
            return Err(body.get("best_of").invalid(why));
        }
        let model = &target.name;
        Ok(Self {
            head: json!({"id": fresh_id(prefix), "object": object, "created": jiff::Timestamp::now().as_second(), "model": model}),
            wants_usage: body.get("stream_options").get("include_usage").is_set()?,
            wants_timings: body.get("timings").is_set()?,
            per_prompt: job.choices,
            replies: vec![None; job.inputs.len() * job.choices],
        })
    }

    pub fn len(&self) -> usize {
        self.replies.len()
    }

    /// The index of a choice that has not finished.
    pub fn open_choice(&self) -> usize {
        self.replies.iter().position(Option::is_none).unwrap_or(0)
    }

    pub fn chunk(&self, index: usize, choice: Value, frames: &mut SseFrames) {
        frames.data(self.envelope(vec![Self::choice(index, choice, None)]));
    }

    pub fn finish(&mut self, index: usize, choice: Value, reply: Reply, frames: &mut SseFrames) {
        frames.data(merged(self.envelope(vec![Self::choice(index, choice, Some(&reply))]), self.extras(&[&reply])));
        self.replies[index] = Some(reply);
    }

    /// Ends the stream and, unless the reply is streamed, returns it as JSON text. `describe` gives the body of each
    /// choice.
    pub fn close(
        &self,
        object: &str,
        describe: impl Fn(usize, &Reply) -> ChoiceBody,
        frames: &mut SseFrames,
    ) -> String {
        let replies: Vec<&Reply> = self.replies.iter().flatten().collect();
        let sum =
            |stride, count: fn(&Reply) -> usize| replies.iter().copied().step_by(stride).map(count).sum::<usize>();
        let prompt = sum(self.per_prompt, |reply| reply.prompt_tokens);
        let completion = sum(1, |reply| reply.tokens.len());
        let usage = json!({"usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self.per_prompt, |reply| reply.cached_tokens)},
            "completion_tokens_details": {"reasoning_tokens": sum(1, |reply| reply.reasoning_tokens)},
        }});
        let totals = merged(usage, self.extras(&replies));
        if self.wants_usage {
            frames.data(merged(self.envelope(Vec::new()), totals.clone()));
        }
        frames.data("[DONE]");
        if frames.is_streamed() {
            return String::new();
        }
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let ChoiceBody { fields, logprobs } = describe(index, reply);
            let choice = merged(json!({"index": index, "finish_reason": finish_reason(reply)}), fields);
            with_member(&choice, "logprobs", logprobs)
        });
        let head = merged(self.head.clone(), json!({"object": object}));
        with_member(&merged(head, totals), "choices", list_text(choices))
    }

    pub fn fail(api_error: &ApiError, frames: &mut SseFrames) {
        frames.data(api_error.body(Protocol::OpenAi));
        frames.data("[DONE]");
    }

    /// The fields beyond the protocol, with the first reply's speeds if the request asks for them.
    fn extras(&self, replies: &[&Reply]) -> Value {
        let mut fields = extras(replies);
        if let Some(first) = replies.first().filter(|_| self.wants_timings) {
            fields["timings"] = timings(first);
        }
        fields
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        merged(self.head.clone(), json!({"choices": choices}))
    }

    fn choice(index: usize, fields: Value, reply: Option<&Reply>) -> Value {
        merged(json!({"index": index, "logprobs": null, "finish_reason": reply.map(finish_reason)}), fields)
    }
}

fn finish_reason(reply: &Reply) -> &'static str {
    match reply.finish {
        Finish::Stop if reply.calls.is_empty() => "stop",
        Finish::Stop => "tool_calls",
        _ => "length",
    }
}
