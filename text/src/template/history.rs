//! Puts a conversation into the shape that one template can take.

use serde_json::{Value, json};

use super::habits::Habits;
use super::images::Gallery;
use super::python::dumps;
use crate::{Chat, Message, Role, Tokenizer, ToolCall, ToolChoice};

/// A template's `messages` and `tools`.
#[derive(PartialEq)]
pub(super) struct History {
    pub messages: Vec<Value>,
    pub tools: Value,
}

/// Breaks up the text of special tokens.
pub(super) struct Shield<'a> {
    pub tokenizer: &'a Tokenizer,
    pub mark: Option<char>,
    pub gallery: Option<&'a Gallery>,
}

impl Shield<'_> {
    fn text(&self, text: &str, covers_tags: bool) -> String {
        self.mark.map_or_else(|| text.to_owned(), |mark| self.tokenizer.shield(text, mark, covers_tags))
    }

    fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text, true).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, value)| (self.text(key, true), self.json(value))).collect()
            }
            scalar => scalar.clone(),
        }
    }

    fn message(&self, message: &Message, image_numbers: &mut impl Iterator<Item = usize>) -> Message {
        // Templates look for the tags of reasoning in what the model wrote.
        let shield = |text: &str| self.text(text, message.role != Role::Assistant);
        let content =
            self.gallery.map_or_else(|| shield(&message.content), |it| it.content(message, image_numbers, shield));
        let reasoning = message.reasoning.as_ref().map(|reasoning| self.text(reasoning, false));
        let call = |call: &ToolCall| {
            let arguments = self.json(&call.argument_object()).to_string();
            ToolCall::new(self.text(&call.id, true), self.text(&call.name, true), arguments)
        };
        let call_id = message.call_id.as_ref().map(|id| self.text(id, true));
        Message {
            reasoning,
            calls: message.calls.iter().map(call).collect(),
            call_id,
            ..Message::new(message.role, content)
        }
    }
}

impl History {
    /// Adding a message to `chat` changes none of those before it, so a prompt's beginning stays in the cache.
    pub fn new(chat: &Chat, habits: &Habits, shield: &Shield) -> Self {
        let opening = chat.messages.iter().take_while(|message| message.role == Role::System).count();
        let mut instructions: Vec<String> = chat.messages[..opening].iter().map(|it| it.content.clone()).collect();
        let mut tools: Vec<Value> = chat.tools.iter().map(|tool| shield.json(&tool.to_json())).collect();
        let mut numbers = 0..;
        let mut turns = Vec::from_iter(chat.messages[opening..].iter().map(|it| shield.message(it, &mut numbers)));
        if habits.syntax.is_none() {
            let is_offered = !tools.is_empty() && chat.tool_choice != ToolChoice::None;
            instructions.extend(is_offered.then(|| describe(&tools)));
            tools.clear();
            turns = without_tool_roles(turns);
        }
        let mut messages = Vec::new();
        if !instructions.is_empty() {
            let instructions = Message::system(instructions.join("\n\n"));
            if habits.takes_instructions { messages.push(instructions) } else { turns.insert(0, instructions) }
        }
        messages.extend(if habits.keeps_later_instructions { turns } else { without_instructions(turns) });
        Self {
            messages: messages.iter().map(to_json).collect(),
            tools: if tools.is_empty() { Value::Null } else { tools.into() },
        }
    }
}

/// Folds each system message into the user's or tool's before it, or else into the user's after it.
fn without_instructions(turns: Vec<Message>) -> Vec<Message> {
    let (mut folded, mut is_folded) = (Vec::<Message>::new(), false);
    for turn in turns {
        match (folded.last_mut(), turn.role) {
            (Some(last), Role::System) if last.role != Role::Assistant => {
                last.content += &format!("\n\n{}", turn.content)
            }
            (Some(last), Role::User) if is_folded => {
                last.content += &format!("\n\n{}", turn.content);
                is_folded = false;
            }
            (_, role) => {
                is_folded = role == Role::System;
                folded.push(if is_folded { Message::user(turn.content) } else { turn });
            }
        }
    }
    folded
}

/// Instructions for a model whose template has none for tools.
fn describe(tools: &[Value]) -> String {
    format!(
        "You can call the functions that are listed here.\n<tools>\n{}\n</tools>\n\nTo call one, write its name and \
         arguments as JSON between these tags:\n<tool_call>\n{{\"name\": \"function name\", \"arguments\": {{\"parameter \
         name\": \"value\"}}}}\n</tool_call>",
        Vec::from_iter(tools.iter().map(dumps)).join("\n")
    )
}

/// Spells calls and results out, as those instructions do.
fn without_tool_roles(turns: Vec<Message>) -> Vec<Message> {
    let (mut plain, mut follows_result) = (Vec::<Message>::new(), false);
    for mut turn in turns {
        for call in std::mem::take(&mut turn.calls) {
            let call = dumps(&json!({"name": call.name, "arguments": call.argument_object()}));
            turn.content +=
                &format!("{}<tool_call>\n{call}\n</tool_call>", if turn.content.is_empty() { "" } else { "\n" });
        }
        let is_result = turn.role == Role::Tool;
        if is_result {
            turn = Message::user(format!("<tool_response>\n{}\n</tool_response>", turn.content));
        }
        match plain.last_mut() {
            Some(last) if follows_result && turn.role == Role::User => last.content += &format!("\n{}", turn.content),
            _ => plain.push(turn),
        }
        follows_result = is_result;
    }
    plain
}

fn to_json(message: &Message) -> Value {
    let mut json = json!({"role": format!("{:?}", message.role).to_lowercase(), "content": message.content});
    if let Some(reasoning) = &message.reasoning {
        json["reasoning_content"] = reasoning.as_str().into();
    }
    if !message.calls.is_empty() {
        let call = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.argument_object()}});
        json["tool_calls"] = message.calls.iter().map(call).collect();
    }
    if let Some(id) = &message.call_id {
        json["tool_call_id"] = id.as_str().into();
    }
    json
}
