//! Text in and out of a model: tokenizers, chat templates, and the parsing and constraining of a reply as it streams.

mod chat;
mod decoder;
mod error;
mod grammar;
mod markup;
mod reply;
mod schema;
mod template;
mod tokenizer;
mod tool;

pub use chat::{Chat, Effort, Message, Role};
pub use decoder::Detokenizer;
pub use error::{Error, Result};
pub use grammar::{Grammar, JsonFormat};
pub use reply::{Ending, Part, ReplyParser, ReplyRules};
pub use template::{ChatPrompt, ChatTemplate};
pub use tokenizer::Tokenizer;
pub use tool::{Tool, ToolCall, ToolChoice};
