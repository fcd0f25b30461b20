//! Text in and out of a model: tokenizers, chat templates, and the decoding of a reply as it streams.

mod chat;
mod decoder;
mod error;
mod reasoning;
mod template;
mod tokenizer;

pub use chat::{Chat, Message, Role};
pub use decoder::Decoder;
pub use error::{Error, Result};
pub use reasoning::{Part, ReasoningParser};
pub use template::{ChatPrompt, ChatTemplate};
pub use tokenizer::Tokenizer;
