//! `POST /v1/responses`.

mod output;
mod store;
mod tools;

use std::sync::Arc;

use serde_json::{Value, json};
pub use store::Store;
use tensorweld_runtime::{Message, Role, ToolCall};

use super::{Encoder, content, fresh_id};
use crate::field::Field;
use crate::job::{self, Input, Job, MOST_ALTERNATIVES};
use crate::keys::Caller;
use crate::refusal::Result;
use crate::state::State;

const BETWEEN_PARTS: &str = "\n\n";

pub fn read(body: &Field, state: &Arc<State>, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    body.get("background").refuse("background responses are not supported")?;
    body.get("conversation").refuse("conversations are not kept; send the history, or previous_response_id")?;
    body.get("prompt").refuse("stored prompts are not supported; send instructions")?;
    let (input, previous) = (body.get("input").required()?, body.get("previous_response_id"));
    let unknown = || {
        previous.invalid("no such response is stored; send the whole history").with_code("previous_response_not_found")
    };
    let earlier = previous.text()?.map(|id| state.store.get(id).ok_or_else(unknown)).transpose()?.unwrap_or_default();
    let spoken = json!([{"role": "user", "content": input.value.as_str()}]);
    let input = if input.value.is_string() { Field::named(&spoken, "input") } else { input };

    let mut chat = job::conversation(body, state, job::effort(&body.get("reasoning").get("effort"))?)?;
    chat.messages.extend(body.get("instructions").text()?.filter(|text| !text.is_empty()).map(Message::system));
    let mut history = Vec::new();
    for item in Field::named(&earlier, "previous_response_id").items()?.chain(input.items()?) {
        add_item(&mut chat.messages, &item, state)?;
        history.push(item.value);
    }
    if chat.messages.is_empty() {
        return Err(input.invalid("expected at least one message"));
    }
    let catalogue = tools::read(&mut chat, body, state)?;

    let mut job = Job::new(body, state, "input", vec![Input::Chat(chat.into())])?;
    job.limit(body.get("max_output_tokens"), 1)?;
    job.options.json = job::json_format(&body.get("text").get("format"))?;
    let alternatives = body.get("top_logprobs").count(0, MOST_ALTERNATIVES)?.unwrap_or(0);
    let wants_scores = body.get("include").items()?.any(|item| item.value == "message.output_text.logprobs");
    job.options.scores = (wants_scores || alternatives > 0).then_some(alternatives);

    let history = (body.get("store").flag()? != Some(false)).then(|| history.into_iter().cloned().collect());
    let encoder =
        output::Output::new(opening(body, state)?, catalogue, history, state.clone(), super::tokenizer(state)?);
    Ok((job, Box::new(encoder)))
}

/// The response before it has any output. It repeats much of its request.
fn opening(body: &Field, state: &State) -> Result<Value> {
    let mut response = json!({
        "id": fresh_id("resp_"),
        "object": "response",
        "created_at": jiff::Timestamp::now().as_second(),
        "status": "in_progress",
        "model": state.name(body.get("model").text()?),
        "output": [],
        "error": null,
        "incomplete_details": null,
        "usage": null,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": true,
        "store": true,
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
    for key in repeated.into_iter().chain(["tools", "tool_choice", "parallel_tool_calls", "store"]) {
        response[key] = Some(&body.value[key]).filter(|given| !given.is_null()).unwrap_or(&response[key]).clone();
    }
    Ok(response)
}

/// Adjacent reasoning, messages and calls of the model make one turn.
fn add_item(messages: &mut Vec<Message>, item: &Field, state: &State) -> Result<()> {
    fn turn(messages: &mut Vec<Message>) -> &mut Message {
        if messages.last().is_none_or(|last| last.role != Role::Assistant) {
            messages.push(Message::assistant(""));
        }
        messages.last_mut().expect("there is one")
    }
    let append = |text: &mut String, more: String| {
        *text += &if text.is_empty() || more.is_empty() { more } else { format!("{BETWEEN_PARTS}{more}") }
    };
    let text = |key| content::text(&item.get(key), BETWEEN_PARTS, state);
    let filled = |mut message, key| content::add(&mut message, &item.get(key), BETWEEN_PARTS, state).map(|()| message);
    match item.get("type").text()?.unwrap_or("message") {
        "message" => match content::role(item, state)? {
            Role::Assistant => append(&mut turn(messages).content, text("content")?),
            role => messages.push(filled(Message::new(role, ""), "content")?),
        },
        "reasoning" => {
            if let Some(thought) = [text("content")?, text("summary")?].into_iter().find(|text| !text.is_empty()) {
                append(turn(messages).reasoning.get_or_insert_default(), thought);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = tools::flat_name(item.get("namespace").text()?, item.get("name").required_text()?);
            let arguments = match kind {
                "function_call" => content::arguments(&item.get("arguments")),
                _ => json!({"input": item.get("input").text()?}).to_string(),
            };
            turn(messages).calls.push(ToolCall::new(item.get("call_id").required_text()?, name, arguments));
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(filled(Message::tool(item.get("call_id").required_text()?, ""), "output")?);
        }
        "item_reference" => {
            return Err(item.invalid("items are not kept by id; send the item itself, with `store` false"));
        }
        kind => state.warn("an item of type", kind, content::LEFT_OUT),
    }
    Ok(())
}
