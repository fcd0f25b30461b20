//! `POST /v1/messages` and `/v1/messages/count_tokens`.

mod output;
mod tools;

use std::sync::Arc;

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, Effort, Message, Role, ToolCall};

use super::Encoder;
use super::content::{self, BETWEEN_PARTS, Writer};
use super::toolbox::Toolbox;
use crate::field::Field;
use crate::job::{self, Input, Job};
use crate::keys::Caller;
use crate::refusal::{Refusal, Result};
use crate::state::State;

/// A system block that begins so may change with every request, which would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// At these words, Claude Code sends its whole history again.
const NO_THREADS: &str =
    "threads are not kept; send the whole history (capability_rejected: beta_header:message-threads-2026-08-12)";

pub fn read(body: &Field, state: &Arc<State>, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let chat = conversation(body, state)?;
    let omits_thinking = body.get("thinking").get("display").text()? == Some("omitted");
    let encoder = output::Output::new(state.name(body.get("model").text()?), thinks(&chat), omits_thinking);
    let mut job = Job::new(body, state, "messages", vec![Input::Chat(chat.into())])?;
    job.limit(body, body.get("max_tokens").required()?, state)?;
    job.options.stop_strings.extend(body.get("stop_sequences").texts()?);
    job::format::read(&mut job.options, body, body.get("output_config").get("format").or(body.get("output_format")))?;
    Ok((job, Box::new(encoder)))
}

pub fn count(body: &Field, state: &Arc<State>) -> Result<Value> {
    let tokens = state.ready()?.count_tokens(&conversation(body, state)?);
    Ok(json!({"input_tokens": tokens.map_err(|error| Refusal::from_model(&error, "messages"))?}))
}

fn conversation(body: &Field, state: &State) -> Result<Chat> {
    if !body.get("thread").is_absent() {
        return Err(body.get("thread").invalid(NO_THREADS));
    }
    body.get("mcp_servers").refuse("this server calls no other")?;
    body.get("container").refuse("this server has no containers")?;
    body.get("compaction").refuse("this server does not compact a conversation")?;
    body.get("resumption").get("type").refuse_unless(&["disabled"], "this server never pauses a turn")?;
    body.get("output_config").get("task_budget").refuse("task budgets are not supported; set max_tokens")?;

    let mut history = History { messages: Vec::new(), toolbox: Toolbox::default(), effort: None, state };
    body.get("tools").items()?.try_for_each(|tool| tools::add(&mut history.toolbox, &tool, state))?;
    history.toolbox.replaces = true;
    for block in content::parts(&body.get("system"))? {
        let mut writer = Writer::new(Message::system(""), BETWEEN_PARTS, state);
        writer.part(&block)?;
        let mut text = writer.message.content.as_str();
        if text.starts_with(BILLING_HEADER) {
            text = text.split_once('\n').map_or("", |(_, rest)| rest);
        }
        history.messages.extend((!text.is_empty()).then(|| Message::system(text)));
    }
    let messages = body.get("messages").required()?;
    let last_user = messages.value.as_array().and_then(|all| all.iter().rposition(|it| it["role"] == "user"));
    for (index, message) in messages.items()?.enumerate() {
        history.add(&message, last_user.is_some_and(|last| index < last))?;
    }
    history.messages.pop_if(|last| *last == Message::assistant(""));
    if messages.items()?.next().is_none() || history.messages.is_empty() {
        return Err(messages.invalid("expected at least one message"));
    }

    let effort = history.effort.or(job::effort(&body.get("output_config").get("effort"))?);
    let mut chat = thinking(body, state, effort, &history.messages)?;
    chat.messages = history.messages;
    chat.continues = chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    history.toolbox.fill(&mut chat);
    tools::choose(&mut chat, &body.get("tool_choice"))?;
    body.get("context_management").get("edits").items()?.try_for_each(|edit| manage_context(&mut chat, &edit))?;
    Ok(chat)
}

/// In this protocol a model does not think unless `thinking` asks it to, whatever the effort. A server may have been told
/// otherwise.
fn thinking(body: &Field, state: &State, effort: Option<Effort>, messages: &[Message]) -> Result<Chat> {
    let kind = body.get("thinking").get("type");
    let mut usual = job::conversation(body, state, None)?;
    let is_on = match kind.text()? {
        Some("enabled" | "adaptive") => true,
        Some("disabled") => false,
        Some("between_tools") => {
            let mut latest = messages.iter().rev().take_while(|message| message.role != Role::Assistant);
            latest.any(|message| message.role == Role::Tool)
        }
        None => thinks(&usual),
        Some(_) => return Err(kind.invalid("expected enabled, adaptive, between_tools or disabled")),
    };
    if !is_on || effort.is_some() {
        return job::conversation(body, state, effort.filter(|_| is_on).or(Some(Effort::None)));
    }
    usual.effort = usual.effort.filter(|&effort| effort != Effort::None);
    usual.variables.insert("enable_thinking".into(), true.into());
    Ok(usual)
}

/// Whether a conversation asks for reasoning.
fn thinks(chat: &Chat) -> bool {
    let has_effort = chat.effort.is_some_and(|effort| effort != Effort::None);
    chat.variables.get("enable_thinking").map_or(has_effort, |flag| flag == true)
}

fn manage_context(chat: &mut Chat, edit: &Field) -> Result<()> {
    if edit.get("type").required_text()? != "clear_thinking_20251015" {
        return Err(edit.invalid("of the edits to a context, this server makes only clear_thinking_20251015"));
    }
    let keep = edit.get("keep");
    if keep.value != "all" && keep.value["type"] != "all" {
        content::keep_reasoning(chat, keep.get("value").count(0, usize::MAX)?.unwrap_or(1));
    }
    Ok(())
}

/// What the messages so far have said.
struct History<'a> {
    messages: Vec<Message>,
    toolbox: Toolbox,
    /// The last that a system message has set.
    effort: Option<Effort>,
    state: &'a State,
}

impl History<'_> {
    /// A user's message becomes its tools' results, and then its text. `is_past` if a user's message follows.
    fn add(&mut self, item: &Field, is_past: bool) -> Result<()> {
        let role = content::role(item, self.state)?;
        let effort = job::effort(&item.get("output_config").get("effort"))?;
        self.effort = effort.or(self.effort);
        let blocks = if effort.is_some() { item.get("content") } else { item.get("content").required()? };
        let mut writer = Writer::new(Message::new(role, ""), BETWEEN_PARTS, self.state);
        let mut has_results = false;
        for block in content::parts(&blocks)? {
            block.get("toolset_name").refuse("toolsets are not supported")?;
            match block.value["type"].as_str() {
                Some("tool_use") if role == Role::Assistant => {
                    let id = block.get("id").required_text()?;
                    let name = block.get("name").required_text()?;
                    writer.message.calls.push(ToolCall::new(id, name, content::arguments(&block.get("input"))));
                }
                Some("tool_result") if role != Role::Assistant => {
                    self.messages.push(self.result(&block)?);
                    has_results = true;
                }
                Some("tool_addition" | "tool_removal") => tools::change(&mut self.toolbox, &block, self.state)?,
                _ => writer.part(&block)?,
            }
        }
        let is_empty = writer.message == Message::new(role, "");
        let is_cleared = is_past && role == Role::System && item.get("clear_at").text()? == Some("next_user_message");
        let is_left_out = is_cleared || (is_empty && (has_results || role == Role::System));
        self.messages.extend((!is_left_out).then_some(writer.message));
        Ok(())
    }

    fn result(&self, block: &Field) -> Result<Message> {
        let status = block.get("status");
        status.refuse_unless(&["completed", "failed"], "a call ends with its first result")?;
        let label = if block.get("is_error").is_set()? || status.value == "failed" { "Error: " } else { "" };
        let mut result =
            Writer::new(Message::tool("", label), BETWEEN_PARTS, self.state).finish(&block.get("content"))?;
        result.call_id = Some(block.get("tool_use_id").required_text()?.to_owned());
        Ok(result)
    }
}
