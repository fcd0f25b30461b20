//! `POST /v1/chat/completions`.

mod output;

use std::sync::Arc;

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, Effort, Message, Role, ToolCall};

use super::choices::Choices;
use super::{Encoder, content};
use crate::field::Field;
use crate::job::{self, Input, Job, MOST_ALTERNATIVES};
use crate::keys::Caller;
use crate::refusal::{Refusal, Result};
use crate::state::State;

pub fn read(body: &Field, state: &Arc<State>, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    body.get("audio").refuse("this model writes only text")?;
    body.get("web_search_options").refuse("this server does not search the web")?;
    body.get("functions").refuse("declare functions in `tools`")?;
    if let Some(other) = body.get("modalities").items()?.find(|modality| modality.value != "text") {
        return Err(other.invalid("this model writes only text"));
    }
    let mut job = Job::new(body, state, "messages", vec![Input::Chat(conversation(body, state)?.into())])?;
    let alternatives = body.get("top_logprobs").count(0, MOST_ALTERNATIVES)?.unwrap_or(0);
    job.options.scores = (body.get("logprobs").is_set()? || alternatives > 0).then_some(alternatives);
    let choices = Choices::new(body, state, &mut job, "chatcmpl-", "chat.completion.chunk")?;
    let encoder = output::Output::new(choices, super::tokenizer(state)?, job.options.scores.is_some());
    Ok((job, Box::new(encoder)))
}

/// The prompt that the same body would be answered from.
pub fn render(body: &Field, state: &Arc<State>) -> Result<Value> {
    let (chat, model) = (conversation(body, state)?, state.ready()?);
    let (template, tokenizer) = (model.file().chat_template(), super::tokenizer(state)?);
    let prompt = template.and_then(|template| Ok(template.prompt_within(&chat, &tokenizer, model.context())?));
    let prompt = prompt.map_err(|error| Refusal::from_model(&error, "messages"))?;
    Ok(json!({"prompt": prompt.text, "tokens": prompt.tokens}))
}

fn conversation(body: &Field, state: &State) -> Result<Chat> {
    let effort = job::effort(&body.get("reasoning_effort").or(body.get("reasoning").get("effort")))?;
    let is_off = body.value["thinking"]["type"] == "disabled" || body.value["reasoning"]["enabled"] == false;
    let mut chat = job::conversation(body, state, if is_off { Some(Effort::None) } else { effort })?;
    let messages = body.get("messages").required()?;
    chat.messages = messages.items()?.map(|item| message(&item, state)).collect::<Result<_>>()?;
    if chat.messages.is_empty() {
        return Err(messages.invalid("expected at least one message"));
    }
    chat.continues = body.get("continue_final_message").is_set()?;
    chat.variables
        .extend(body.get("add_generation_prompt").flag()?.map(|flag| ("add_generation_prompt".into(), flag.into())));
    for tool in body.get("tools").items()? {
        match tool.get("type").text()?.unwrap_or("function") {
            "function" => content::add_tool(&mut chat, &tool.get("function"), tool.value["function"].clone())?,
            kind => state.warn("a tool of type", kind, content::LEFT_OUT),
        }
    }
    content::choose_tools(&mut chat, body)?;
    Ok(chat)
}

fn message(item: &Field, state: &State) -> Result<Message> {
    // Templates that take a list of parts put nothing between them.
    let mut message = Message::new(content::role(item, state)?, "");
    content::add(&mut message, &item.get("content"), "", state)?;
    if message.role == Role::Tool {
        message.call_id = item.get("tool_call_id").text()?.map(String::from);
    } else if message.role == Role::Assistant {
        message.reasoning = item.get("reasoning_content").or(item.get("reasoning")).text()?.map(String::from);
        for call in item.get("tool_calls").items()? {
            let (id, function) =
                (call.get("id").text()?.unwrap_or_default(), call.get("function").or(call.get("custom")));
            let arguments = content::arguments(&function.get("arguments").or(function.get("input")));
            message.calls.push(ToolCall::new(id, function.get("name").required_text()?, arguments));
        }
    }
    Ok(message)
}
