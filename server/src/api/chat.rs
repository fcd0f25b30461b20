//! `POST /v1/chat/completions`.

mod output;

use serde_json::{Value, json};
use tensorweld_runtime::{Chat, ChatPrompt, Effort, Message, Role, ToolCall};

use super::Encoder;
use super::choices::Choices;
use super::content::{self, MessageBuilder};
use super::toolbox::{self, CallKind, ToolOrigins, Toolbox};
use crate::api_error::{ApiError, Result};
use crate::budget::Account;
use crate::field::Field;
use crate::job::{self, Input, Job, MAX_ALTERNATIVES};
use crate::keys::Caller;
use crate::target::Target;

/// Reads a chat completion request into a job, and makes the encoder for its reply.
pub fn read(body: &Field, target: &Target, _: Caller) -> Result<(Job, Box<dyn Encoder>)> {
    let (chat, tool_origins) = conversation(body, target)?;
    let mut job = Job::new(body, target, "messages", vec![Input::Chat(chat.into())])?;
    let alternatives = body.get("top_logprobs").count(0, MAX_ALTERNATIVES)?.unwrap_or(0);
    job.options.scores = (body.get("logprobs").is_set()? || alternatives > 0).then_some(alternatives);
    let choices = Choices::new(body, target, &mut job, "chatcmpl-", "chat.completion.chunk")?;
    let encoder = output::ChatEncoder::new(choices, tool_origins, target.tokenizer()?, job.options.scores.is_some());
    Ok((job, Box::new(encoder)))
}

/// Answers `/v1/chat/completions/render` with the prompt that the same body would be completed from.
pub fn render(body: &Field, target: &Target, _: &Account) -> Result<Value> {
    let prompt = prompt(body, target)?;
    Ok(json!({"prompt": prompt.text, "tokens": prompt.tokens}))
}

/// The prompt that a chat request becomes.
pub fn prompt(body: &Field, target: &Target) -> Result<ChatPrompt> {
    let (chat, _) = conversation(body, target)?;
    let model = target.model();
    let template = model.file().chat_template();
    let tokenizer = target.tokenizer()?;
    let prompt = template.and_then(|template| Ok(template.prompt_within(&chat, &tokenizer, model.context())?));
    prompt.map_err(|error| ApiError::from_model(&error, "messages"))
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    body.get("audio").refuse("this model writes only text")?;
    for modality in body.get("modalities").items()? {
        modality.refuse_unless(&["text"], "this model writes only text")?;
    }
    // An empty object asks for a search.
    if !body.get("web_search_options").is_absent() {
        return Err(body.get("web_search_options").invalid("this server does not search the web"));
    }
    body.get("moderation").refuse("this server has no moderation model")?;
    body.get("functions").refuse("declare functions in `tools`")?;
    body.get("function_call").refuse_unless(&["auto", "none"], "choose a function with `tool_choice`")?;
    body.get("chat_template").refuse("the server's template is fixed; see its --chat-template")?;
    body.get("documents").refuse("put documents into a message, or into chat_template_kwargs")?;
    body.get("add_special_tokens").refuse("the template alone writes special tokens")?;
    body.get("echo").refuse("only plain completions echo their prompt")
}

/// Reads a request's messages, tools and template options.
fn conversation(body: &Field, target: &Target) -> Result<(Chat, ToolOrigins)> {
    refuse_unsupported(body)?;
    let effort = job::effort(&body.get("reasoning_effort").or(body.get("reasoning").get("effort")))?;
    let is_off = body.value["thinking"]["type"] == "disabled" || body.value["reasoning"]["enabled"] == false;
    let mut chat = job::conversation(body, target, if is_off { Some(Effort::None) } else { effort })?;
    let messages = body.get("messages").required()?;
    chat.messages = messages.items()?.map(|item| message(&item, target)).collect::<Result<_>>()?;
    if chat.messages.is_empty() {
        return Err(messages.invalid("expected at least one message"));
    }
    content::add_style_instructions(&mut chat, &body.get("verbosity"), &body.get("response_format"))?;
    chat.continues = body.get("continue_final_message").is_set()?;
    if let Some(flag) = body.get("add_generation_prompt").flag()? {
        chat.variables.insert("add_generation_prompt".into(), flag.into());
    }
    let tool_origins = tools(&body.get("tools"), target)?.fill(&mut chat);
    toolbox::choose(&mut chat, body, &tool_origins)?;
    Ok((chat, tool_origins))
}

fn tools(tools: &Field, target: &Target) -> Result<Toolbox> {
    let mut toolbox = Toolbox::default();
    for tool in tools.items()? {
        match tool.get("type").text()?.unwrap_or("function") {
            "function" => {
                toolbox.add(&tool.get("function"), tool.value["function"].clone(), None, CallKind::Function)?
            }
            "custom" => {
                let custom = tool.get("custom");
                let definition = json!({
                    "name": custom.value["name"],
                    "description": custom.get("description").text()?,
                    "parameters": toolbox::free_text_parameters(&custom.get("format"))?,
                });
                toolbox.add(&custom, definition, None, CallKind::Custom)?;
            }
            kind => toolbox::leave_out(kind, target),
        }
    }
    Ok(toolbox)
}

fn message(item: &Field, target: &Target) -> Result<Message> {
    item.get("audio").refuse("this model cannot hear audio")?;
    // Templates that take a list of parts put nothing between them.
    let mut message =
        MessageBuilder::new(Message::new(content::role(item, target)?, ""), "", target).finish(&item.get("content"))?;
    message.name = item.get("name").text()?.map(String::from);
    content::append(&mut message.content, item.get("refusal").text()?.unwrap_or_default());
    if message.role == Role::Tool {
        // The result of a `function_call` has no id, and nor has that call.
        message.call_id = Some(item.get("tool_call_id").text()?.unwrap_or_default().to_owned());
    }

    let reasoning = item.get("reasoning_content").or(item.get("reasoning")).or(item.get("thinking"));
    let calls = item.get("tool_calls");
    let legacy_call = item.get("function_call");
    if message.role != Role::Assistant {
        for field in [reasoning, calls, legacy_call] {
            field.refuse("only a message of the assistant can hold this")?;
        }
        return Ok(message);
    }
    message.reasoning = reasoning.text()?.map(String::from).or(message.reasoning);
    let function_call = |id, function: &Field| {
        Ok(ToolCall::new(id, function.get("name").required_text()?, content::arguments(&function.get("arguments"))))
    };
    if legacy_call.object()?.is_some() {
        message.calls.push(function_call("", &legacy_call)?);
    }
    for call in calls.items()? {
        let id = call.get("id").text()?.unwrap_or_default();
        let custom = call.get("custom");
        message.calls.push(if custom.is_absent() {
            function_call(id, &call.get("function"))?
        } else {
            ToolCall::new(id, custom.get("name").required_text()?, toolbox::free_text_arguments(&custom.get("input"))?)
        });
    }
    Ok(message)
}
