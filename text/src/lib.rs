//! Text in and out of a model: tokenizers, chat templates, the reasoning and tool-call parsers, and guided decoding
//! (structured output).

mod chat;
mod detokenizer;
mod error;
mod framing;
mod grammar;
mod prompt;
mod reply;
mod schema;
mod tags;
mod template;
mod tokenizer;
mod tool;

pub use chat::{Chat, Effort, Message, Role};
pub use detokenizer::Detokenizer;
pub use error::{Error, Result};
pub use framing::{Framed, Framer};
pub use grammar::{Grammar, JsonFormat};
pub use prompt::ChatPrompt;
pub use reply::{Ending, Part, ReplyParser, ReplyRules};
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
pub use tool::{Tool, ToolCall, ToolChoice};
