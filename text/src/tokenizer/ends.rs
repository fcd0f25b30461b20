//! The tokens that end a reply although a file does not declare them. Converters often keep only one of a model's.

use tokenizers::Tokenizer as Pipeline;

use crate::tags::harmony;

/// The texts that end a turn wherever they are added tokens. They are the ones that llama.cpp knows. Gemma's
/// `<|tool_response>` follows a call.
#[rustfmt::skip]
const TURN_ENDS: [&str; 23] = [
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>",
    "<end_of_utterance>", "<｜end▁of▁sentence｜>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
];
/// The texts that end a completion of code: padding, and the start of another repository or file.
#[rustfmt::skip]
const CODE_ENDS: [&str; 11] = [
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>",
    "<reponame>", "<|file_sep|>",
];
/// Tokens of the harmony format. In a vocabulary with both of a pair, `<|end|>` closes only a message, and the turn
/// goes on, even if a converter has declared it an end token.
const HARMONY: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|calls|>", "<|flush|>"]];

/// Whether a token with this text ends a reply, even if its converter took it for ordinary text.
pub(super) fn is_known_end_token(text: &str) -> bool {
    TURN_ENDS.contains(&text) || CODE_ENDS.contains(&text)
}

/// The ids of all tokens that end a reply: the `declared` ones, and the added tokens that are known by their text.
pub(super) fn completed(pipeline: &Pipeline, declared: &[u32]) -> Vec<u32> {
    let added = pipeline.get_added_vocabulary();
    let has = |text: &&str| added.get_vocab().contains_key(*text);
    let mut texts = Vec::from(TURN_ENDS);
    texts.extend(CODE_ENDS);
    // Nemotron ends a text with it, but to Gemma and Qwen it is a piece of HTML.
    texts.extend(Some("</s>").filter(|text| added.is_special_token(text)));
    // GLM has no token that closes a turn: it opens the next one, or the result of a call.
    if has(&"<|observation|>") {
        texts.extend(["<|user|>", "<|observation|>"]);
    }
    let id_of = |text: &str| added.get_vocab().get(text).copied();
    let closes_messages = HARMONY.iter().any(|pair| pair.iter().all(has));
    let message_end = id_of(harmony::END).filter(|_| closes_messages);
    let ends = declared.iter().copied().chain(texts.into_iter().filter_map(id_of));
    ends.filter(|&id| Some(id) != message_end).collect()
}
