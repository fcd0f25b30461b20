//! Conversations: their messages, their tools and their options.

use std::fmt;
use std::str::FromStr;

use serde_json::{Map, Value};
use tensorweld_images::Image;

use crate::{Error, Tool, ToolCall, ToolChoice};

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The application.
    System,
    /// The person chatting.
    User,
    /// The model.
    Assistant,
    /// A tool that the model called.
    Tool,
}

impl Role {
    /// The role's name in a chat template's `messages`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote the message.
    pub role: Role,
    /// A name that tells apart the speakers in one role. If the template does not show names, it is put in front of the
    /// text.
    pub name: Option<String>,
    /// The message's text, without any reasoning.
    pub content: String,
    /// The images of a user's message or a tool's result, in order. Each comes with its offset in `content`, in bytes.
    pub images: Vec<(usize, Image)>,
    /// The model's reasoning before it answered. The template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The tool calls that the model made.
    pub calls: Vec<ToolCall>,
    /// For a tool's result, the [id](ToolCall::id) of its call.
    pub call_id: Option<String>,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            name: None,
            content: content.into(),
            images: Vec::new(),
            reasoning: None,
            calls: Vec::new(),
            call_id: None,
        }
    }

    /// Instructions from the application.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A message from the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// An earlier reply of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The result of the tool call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// Adds an image after the message's content so far.
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.push((self.content.len(), image));
        self
    }

    /// Adds text after the message's content so far.
    pub fn with_text(mut self, text: &str) -> Self {
        self.content += text;
        self
    }
}

/// The reasoning effort: how much a model should think before it answers. A template is given the nearest level that it
/// knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Effort {
    /// No reasoning at all.
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Effort {
    pub(crate) const ALL: [Self; 7] =
        [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::XHigh, Self::Max];
}

impl fmt::Display for Effort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Effort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|level| level.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let levels = Self::ALL.map(|level| level.to_string()).join(", ");
            Error::Invalid(format!("effort {text:?} is not supported; choose from {levels}"))
        })
    }
}

/// A conversation that waits for the model's next reply.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far, oldest first.
    pub messages: Vec<Message>,
    /// The tools that the model may call. If there are none, whatever looks like a call in the reply is plain text.
    pub tools: Vec<Tool>,
    /// Whether the model may or must call a tool.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends after its first tool call.
    pub single_call: bool,
    /// The reasoning effort. `None` leaves it to the template.
    pub effort: Option<Effort>,
    /// Whether the last message is the model's own, and the reply continues it from where its text stops.
    pub continues: bool,
    /// Further variables for the template, such as `enable_thinking`. They override those that `effort` sets.
    pub variables: Map<String, Value>,
    /// Whether the text of a special token becomes that token, in the system messages that open the conversation and in
    /// `variables`. Set it only if those hold no untrusted text, such as retrieved documents.
    pub parses_special_tokens: bool,
}

impl Chat {
    /// The maximum number of messages in a conversation, which is also the maximum number of tool calls.
    pub const MAX_MESSAGES: usize = 32_768;

    /// A conversation of these messages.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }

    /// Sets a template variable.
    pub fn with_variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Adds a tool.
    pub fn with_tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Refuses a conversation that no template could render in full.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let calls: usize = self.messages.iter().map(|message| message.calls.len()).sum();
        let only_in = |roles: &[Role], has: fn(&Message) -> bool| {
            self.messages.iter().all(|message| roles.contains(&message.role) || !has(message))
        };
        let ends_in_text =
            self.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
        let cause = if self.messages.len().max(calls) > Self::MAX_MESSAGES {
            format!("a conversation may have {} messages, and as many calls", Self::MAX_MESSAGES)
        } else if !only_in(&[Role::User, Role::Tool], |message| !message.images.is_empty()) {
            "only a user's message or a tool's result can hold an image".into()
        } else if !only_in(&[Role::Assistant], |message| message.reasoning.is_some() || !message.calls.is_empty()) {
            "only a message from the model can hold reasoning or calls".into()
        } else if self.continues && !ends_in_text {
            "only a last message from the model, without calls, can be continued".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(cause))
    }
}
