//! Reads the items of a conversation.

use tensorweld_runtime::{Effort, Message, Role, ToolCall};

use super::tools;
use crate::api::content::{self, BETWEEN_PARTS, MessageBuilder};
use crate::api::toolbox::{self, Toolbox};
use crate::api_error::Result;
use crate::field::Field;
use crate::job;
use crate::target::Target;

/// The types of the items that tell what OpenAI's own tools did.
const RECORDS: [&str; 5] =
    ["web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools"];

/// The conversation that the items have built so far.
pub struct History<'a> {
    pub messages: Vec<Message>,
    pub toolbox: Toolbox,
    /// The last reasoning effort that an item has set.
    pub effort: Option<Effort>,
    pub target: &'a Target,
}

impl History<'_> {
    pub fn add(&mut self, item: &Field) -> Result<()> {
        let target = self.target;
        let text = |key| content::text(&item.get(key), target);
        let filled = |message, key| MessageBuilder::new(message, BETWEEN_PARTS, target).finish(&item.get(key));
        let call_id = || Ok(item.get("call_id").text()?.unwrap_or_default());
        match item.get("type").text()?.unwrap_or("message") {
            "message" => match content::role(item, target)? {
                Role::Assistant => content::append(&mut self.turn().content, &text("content")?),
                role => self.messages.push(filled(Message::new(role, ""), "content")?),
            },
            // Codex's agents write to each other so.
            "agent_message" => {
                let mut message = filled(Message::user(""), "content")?;
                message.name = item.get("author").text()?.map(String::from);
                self.messages.push(message);
            }
            "reasoning" => {
                if let Some(thought) = [text("content")?, text("summary")?].into_iter().find(|text| !text.is_empty()) {
                    content::append(self.turn().reasoning.get_or_insert_default(), &thought);
                }
            }
            "function_call" => self.call(item, content::arguments(&item.get("arguments")))?,
            "custom_tool_call" => self.call(item, toolbox::free_text_arguments(&item.get("input"))?)?,
            "function_call_output" | "custom_tool_call_output" => {
                let mut result = filled(Message::tool(call_id()?, ""), "output")?;
                let namespace = item.get("namespace").text()?;
                result.name = item.get("name").text()?.map(|name| toolbox::flat_name(namespace, name));
                self.messages.push(result);
            }
            "tool_search_call" => {
                let call = ToolCall::new(call_id()?, tools::SEARCH, content::arguments(&item.get("arguments")));
                self.turn().calls.push(call);
            }
            "tool_search_output" => {
                let names = tools::add(&mut self.toolbox, &item.get("tools"), target)?;
                let found = format!("Tools found, which can now be called: [{}]", names.join(", "));
                self.messages.push(Message::tool(call_id()?, found));
            }
            "additional_tools" => _ = tools::add(&mut self.toolbox, &item.get("tools"), target)?,
            "configuration_update" => {
                let reasoning = item.get("reasoning");
                for field in [item.get("text"), item.get("tools"), reasoning.get("experimental")] {
                    field.refuse("an update can change only the effort; set this in the request itself")?;
                }
                self.effort = job::effort(&reasoning.get("effort"))?.or(self.effort);
            }
            "current_time_reminder" => {
                let time = item.get("current_time").required_text()?;
                self.messages.push(Message::system(format!("The time is now {time}.")));
            }
            kind if RECORDS.contains(&kind) => content::append(&mut self.turn().content, &content::record(item)?),
            kind => return Err(item.invalid(format!("this model cannot read an item of type {kind:.64}"))),
        }
        Ok(())
    }

    fn call(&mut self, item: &Field, arguments: String) -> Result<()> {
        let name = toolbox::flat_name(item.get("namespace").text()?, item.get("name").required_text()?);
        self.turn().calls.push(ToolCall::new(item.get("call_id").required_text()?, name, arguments));
        Ok(())
    }

    /// The assistant's message that is being built. Adjacent reasoning, message and call items make one.
    fn turn(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != Role::Assistant) {
            self.messages.push(Message::assistant(""));
        }
        self.messages.last_mut().expect("there is one")
    }
}
