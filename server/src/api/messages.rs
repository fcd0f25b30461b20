//! `POST /v1/messages` and `/v1/messages/count_tokens`.

mod output;
mod tools;

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, Effort, Message, Role, ToolCall};

use super::Encoder;
use super::content::{self, BETWEEN_PARTS, MessageBuilder};
use super::toolbox::Toolbox;
use crate::api_error::{ApiError, Result};
use crate::budget::Account;
use crate::field::Field;
use crate::job::{self, Input, Job};
use crate::keys::Caller;
use crate::target::Target;

/// A system block that begins so may change with every request, which would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// The refusal of a `thread`. At these words, Claude Code sends its whole history again.
const NO_THREADS: &str =
    "threads are not kept; send the whole history (capability_rejected: beta_header:message-threads-2026-08-12)";

/// Reads a Messages request into a job, and makes the encoder for its reply.
pub fn read(body: &Field, target: &Target, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let chat = conversation(body, target)?;
    let omits_thinking = body.get("thinking").get("display").text()? == Some("omitted");
    let encoder = output::MessageEncoder::new(&target.name, thinks(&chat), omits_thinking);
    let mut job = Job::new(body, target, "messages", vec![Input::Chat(chat.into())])?;
    job.limit(body, body.get("max_tokens").required()?, target)?;
    job.options.stop_strings.extend(body.get("stop_sequences").texts()?);
    job::format::read(&mut job.options, body, body.get("output_config").get("format").or(body.get("output_format")))?;
    Ok((job, Box::new(encoder)))
}

/// Answers `/v1/messages/count_tokens`.
pub fn count(body: &Field, target: &Target, _: &Account) -> Result<Value> {
    let tokens = target.model().count_tokens(&conversation(body, target)?);
    Ok(json!({"input_tokens": tokens.map_err(|error| ApiError::from_model(&error, "messages"))?}))
}

fn conversation(body: &Field, target: &Target) -> Result<Chat> {
    if !body.get("thread").is_absent() {
        return Err(body.get("thread").invalid(NO_THREADS));
    }
    body.get("mcp_servers").refuse("this server calls no other")?;
    body.get("container").refuse("this server has no containers")?;
    body.get("compaction").refuse("this server does not compact a conversation")?;
    body.get("resumption").get("type").refuse_unless(&["disabled"], "this server never pauses a turn")?;
    body.get("output_config").get("task_budget").refuse("task budgets are not supported; set max_tokens")?;

    let mut history = History { messages: Vec::new(), toolbox: Toolbox::default(), effort: None, target };
    for tool in body.get("tools").items()? {
        tools::add(&mut history.toolbox, &tool, target)?;
    }
    history.toolbox.replaces = true;
    for block in content::parts(&body.get("system"))? {
        let mut builder = MessageBuilder::new(Message::system(""), BETWEEN_PARTS, target);
        builder.part(&block)?;
        let mut text = builder.message.content.as_str();
        if text.starts_with(BILLING_HEADER) {
            text = text.split_once('\n').map_or("", |(_, rest)| rest);
        }
        history.messages.extend((!text.is_empty()).then(|| Message::system(text)));
    }
    let messages = body.get("messages").required()?;
    let last_user = messages.value.as_array().and_then(|all| all.iter().rposition(|message| message["role"] == "user"));
    for (index, message) in messages.items()?.enumerate() {
        history.add(&message, last_user.is_some_and(|last| index < last))?;
    }
    history.messages.pop_if(|last| *last == Message::assistant(""));
    if messages.items()?.next().is_none() || history.messages.is_empty() {
        return Err(messages.invalid("expected at least one message"));
    }

    let effort = history.effort.or(job::effort(&body.get("output_config").get("effort"))?);
    let mut chat = thinking(body, target, effort, &history.messages)?;
    chat.messages = history.messages;
    chat.continues = chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    history.toolbox.fill(&mut chat);
    tools::choose(&mut chat, &body.get("tool_choice"))?;
    for edit in body.get("context_management").get("edits").items()? {
        manage_context(&mut chat, &edit)?;
    }
    Ok(chat)
}

/// Makes an empty conversation with the request's thinking settings. In this protocol a model does not think unless
/// `thinking` asks it to, whatever the effort, or the server's own settings do.
fn thinking(body: &Field, target: &Target, effort: Option<Effort>, messages: &[Message]) -> Result<Chat> {
    let kind = body.get("thinking").get("type");
    let mut default_chat = job::conversation(body, target, None)?;
    let is_on = match kind.text()? {
        Some("enabled" | "adaptive") => true,
        Some("disabled") => false,
        Some("between_tools") => {
            let mut latest = messages.iter().rev().take_while(|message| message.role != Role::Assistant);
            latest.any(|message| message.role == Role::Tool)
        }
        None => thinks(&default_chat),
        Some(_) => return Err(kind.invalid("expected enabled, adaptive, between_tools or disabled")),
    };
    if !is_on || effort.is_some() {
        return job::conversation(body, target, effort.filter(|_| is_on).or(Some(Effort::None)));
    }
    default_chat.effort = default_chat.effort.filter(|&effort| effort != Effort::None);
    default_chat.variables.shift_remove("thinking");
    default_chat.variables.insert("enable_thinking".into(), true.into());
    Ok(default_chat)
}

/// Whether a conversation asks for reasoning.
fn thinks(chat: &Chat) -> bool {
    let has_effort = chat.effort.is_some_and(|effort| effort != Effort::None);
    chat.variables.get("thinking").or(chat.variables.get("enable_thinking")).map_or(has_effort, |flag| flag == true)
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

/// The conversation that the request's messages have built so far.
struct History<'a> {
    messages: Vec<Message>,
    toolbox: Toolbox,
    /// The last reasoning effort that a system message has set.
    effort: Option<Effort>,
    target: &'a Target,
}

impl History<'_> {
    /// Adds one message. A user's message becomes its tool results, and then its text. `is_past` says that a user's
    /// message follows.
    fn add(&mut self, item: &Field, is_past: bool) -> Result<()> {
        let role = content::role(item, self.target)?;
        let effort = job::effort(&item.get("output_config").get("effort"))?;
        self.effort = effort.or(self.effort);
        let blocks = if effort.is_some() { item.get("content") } else { item.get("content").required()? };
        let mut builder = MessageBuilder::new(Message::new(role, ""), BETWEEN_PARTS, self.target);
        let mut has_results = false;
        for block in content::parts(&blocks)? {
            block.get("toolset_name").refuse("toolsets are not supported")?;
            match block.value["type"].as_str() {
                Some("tool_use") if role == Role::Assistant => {
                    let id = block.get("id").required_text()?;
                    let name = block.get("name").required_text()?;
                    builder.message.calls.push(ToolCall::new(id, name, content::arguments(&block.get("input"))));
                }
                Some("tool_result") if role != Role::Assistant => {
                    self.messages.push(self.result(&block)?);
                    has_results = true;
                }
                Some("tool_addition" | "tool_removal") => tools::change(&mut self.toolbox, &block, self.target)?,
                _ => builder.part(&block)?,
            }
        }
        let is_empty = builder.message == Message::new(role, "");
        let is_cleared = is_past && role == Role::System && item.get("clear_at").text()? == Some("next_user_message");
        let is_left_out = is_cleared || (is_empty && (has_results || role == Role::System));
        self.messages.extend((!is_left_out).then_some(builder.message));
        Ok(())
    }

    fn result(&self, block: &Field) -> Result<Message> {
        let status = block.get("status");
        status.refuse_unless(&["completed", "failed"], "a call ends with its first result")?;
        let label = if block.get("is_error").is_set()? || status.value == "failed" { "Error: " } else { "" };
        let mut result =
            MessageBuilder::new(Message::tool("", label), BETWEEN_PARTS, self.target).finish(&block.get("content"))?;
        result.call_id = Some(block.get("tool_use_id").required_text()?.to_owned());
        Ok(result)
    }
}
