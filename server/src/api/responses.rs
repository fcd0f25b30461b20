//! `POST /v1/responses`.

mod items;
mod output;
mod store;
mod tools;
mod transcript;

use serde_json::{Value, json};
pub use store::Store;
use tensorweld_runtime::{Chat, Message, Model, Role};
pub use transcript::{delete, recalled_bytes, retrieve};

use self::items::History;
use self::transcript::Transcript;
use super::toolbox::{self, Toolbox};
use super::{Encoder, content, fresh_id};
use crate::api_error::Result;
use crate::field::Field;
use crate::job::{self, Input, Job, MAX_ALTERNATIVES};
use crate::keys::Caller;
use crate::target::Target;

/// The variables with which published templates show the reasoning of earlier turns, and their values for that.
const KEEPING_REASONING: [(&str, bool); 4] = [
    ("preserve_thinking", true),
    ("clear_thinking", false),
    ("drop_thinking", false),
    ("truncate_history_thinking", false),
];

/// Reads a Responses request into a job, and makes the encoder for its reply.
pub fn read(body: &Field, target: &Target, caller: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    refuse_unsupported(body)?;
    let input = body.get("input").required()?;
    let as_message = json!([{"role": "user", "content": input.value.as_str()}]);
    let input = if input.value.is_string() { Field::named(&as_message, "input") } else { input };

    let instructions = body.get("instructions").text()?.filter(|text| !text.is_empty()).map(Message::system);
    let mut history =
        History { messages: Vec::from_iter(instructions), toolbox: Toolbox::default(), effort: None, target };
    tools::add(&mut history.toolbox, &body.get("tools"), target)?;
    history.toolbox.replaces = true;
    let transcript = Transcript::read(body, &input, &target.state, caller, |item| history.add(item))?;
    if history.messages.is_empty() {
        return Err(input.invalid("expected at least one message"));
    }

    let effort = history.effort.or(job::effort(&body.get("reasoning").get("effort"))?);
    let mut chat = job::conversation(body, target, effort)?;
    chat.messages = history.messages;
    let tool_origins = history.toolbox.fill(&mut chat);
    toolbox::choose(&mut chat, body, &tool_origins)?;
    let format = body.get("text").get("format");
    content::add_style_instructions(&mut chat, &body.get("text").get("verbosity"), &format)?;
    show_reasoning(&mut chat, &body.get("reasoning").get("context"))?;
    match body.get("truncation").text()? {
        None | Some("disabled") => {}
        Some("auto") => truncate(&mut chat, target.model()),
        Some(_) => return Err(body.get("truncation").invalid("expected auto or disabled")),
    }

    let mut job = Job::new(body, target, "input", vec![Input::Chat(chat.into())])?;
    job.limit(body, body.get("max_output_tokens"), target)?;
    if body.get("prompt_cache_options").get("prewarm").is_set()? {
        job.options.max_tokens = Some(0);
    }
    job::format::read(&mut job.options, body, format)?;
    let alternatives = body.get("top_logprobs").count(0, MAX_ALTERNATIVES)?.unwrap_or(0);
    let wants_logprobs = body.get("include").items()?.any(|item| item.value == "message.output_text.logprobs");
    job.options.scores = (wants_logprobs || alternatives > 0).then_some(alternatives);

    let mut response = empty_response(body, target)?;
    response["store"] = transcript.is_kept.into();
    Ok((job, Box::new(output::ResponseEncoder::new(response, tool_origins, transcript, target.tokenizer()?))))
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    body.get("background").refuse("background responses are not supported")?;
    body.get("conversation").refuse("conversations are not kept; send the history, or previous_response_id")?;
    body.get("prompt").refuse("stored prompts are not supported; send instructions")?;
    body.get("moderation").refuse("this server has no moderation model")?;
    body.get("context_management").refuse("this server does not compact a conversation; see truncation")?;
    body.get("image").get("context_compression").refuse_unless(&["auto", "disabled"], "images are not compressed")?;
    body.get("reasoning").get("mode").refuse_unless(&["standard"], "this model has only the standard mode")?;
    body.get("reasoning").get("experimental").refuse("persistent reasoning is not supported")
}

/// Applies `reasoning.context`, which says whose reasoning the model sees again.
fn show_reasoning(chat: &mut Chat, context: &Field) -> Result<()> {
    match context.text()? {
        None | Some("auto") => {}
        Some("current_turn") => {
            let earlier = chat.messages.iter_mut().rev().skip_while(|message| message.role != Role::User);
            for message in earlier {
                message.reasoning = None;
            }
        }
        Some("all_turns") => {
            for (name, flag) in KEEPING_REASONING {
                chat.variables.entry(name).or_insert(flag.into());
            }
        }
        Some(_) => return Err(context.invalid("expected auto, current_turn or all_turns")),
    }
    Ok(())
}

/// If a conversation does not fit, drops its oldest messages after the instructions, until a quarter of the context is
/// free for the reply. The last message stays, and so does the call of a result that stays.
fn truncate(chat: &mut Chat, model: &Model) {
    let exceeds = |chat: &Chat, room: usize| model.count_tokens(chat).is_ok_and(|tokens| tokens >= room);
    if !exceeds(chat, model.context()) {
        return;
    }
    let opening = content::opening_length(chat);
    let starts = Vec::from_iter((opening..chat.messages.len()).filter(|&at| chat.messages[at].role != Role::Tool));
    let first_fitting = starts.partition_point(|&start| {
        let mut shorter = chat.clone();
        shorter.messages.drain(opening..start);
        exceeds(&shorter, model.context() - model.context() / 4)
    });
    chat.messages.drain(opening..*starts.get(first_fitting).or(starts.last()).unwrap_or(&opening));
}

/// The response object before it has any output. It repeats much of its request.
fn empty_response(body: &Field, target: &Target) -> Result<Value> {
    let mut response = json!({
        "id": fresh_id("resp_"),
        "object": "response",
        "created_at": jiff::Timestamp::now().as_second(),
        "status": "in_progress",
        "model": &target.name,
        "output": [],
        "error": null,
        "incomplete_details": null,
        "usage": null,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": true,
        "truncation": "disabled",
    });
    let repeated = [
        "instructions",
        "max_output_tokens",
        "metadata",
        "previous_response_id",
        "reasoning",
        "temperature",
        "text",
        "top_p",
    ];
    for key in repeated.into_iter().chain(["tools", "tool_choice", "parallel_tool_calls", "truncation"]) {
        response[key] = Some(&body.value[key]).filter(|given| !given.is_null()).unwrap_or(&response[key]).clone();
    }
    Ok(response)
}
