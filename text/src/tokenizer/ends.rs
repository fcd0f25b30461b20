//! The tokens that end a reply although a file does not declare them. Converters often keep only one of a model's.

use tokenizers::Tokenizer as Pipeline;

/// These end a turn wherever they are added tokens. GLM's `<|observation|>` and Gemma's `<|tool_response>` follow calls.
const TURN_ENDS: [&str; 8] = [
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|observation|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

pub(super) fn undeclared(pipeline: &Pipeline) -> impl Iterator<Item = u32> {
    let added = pipeline.get_added_vocabulary();
    // Nemotron ends a text with it, but to Gemma and Qwen it is a piece of HTML.
    let text_end = Some("</s>").filter(|text| added.is_special_token(text));
    // GLM has no token that closes a turn: it opens the next one.
    let next_turn = Some("<|user|>").filter(|_| added.get_vocab().contains_key("<|observation|>"));
    TURN_ENDS.into_iter().chain(text_end).chain(next_turn).filter_map(|text| added.get_vocab().get(text).copied())
}
