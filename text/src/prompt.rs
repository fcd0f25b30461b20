//! A conversation after its chat template has been applied.

use tensorweld_images::Image;

use crate::tags::{CallFormat, ReasoningTags};

/// A conversation as the model reads it, after its chat template has been applied.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// The rendered conversation, up to where the model's reply begins.
    pub text: String,
    /// The token ids of `text`.
    pub tokens: Vec<u32>,
    /// The image that each [image token](crate::Tokenizer::image_token) in `tokens` stands for. The model repeats that
    /// token once for each of the image's embeddings.
    pub images: Vec<Image>,
    /// Whether the template has opened the reasoning, so that the reply begins inside it.
    pub opens_reasoning: bool,
    /// The two token counts at which other prompts are likely to diverge from this one, for the prefix cache: the end
    /// of the opening system messages, and the end of the last message.
    pub boundaries: [usize; 2],
    /// Whether the reply is expected to have reasoning.
    pub(crate) may_reason: bool,
    pub(crate) reasoning_tags: ReasoningTags,
    pub(crate) call_format: CallFormat,
    /// Whether the template asks for tool calls in a format for which there is no parser.
    pub(crate) has_unknown_call_format: bool,
}
