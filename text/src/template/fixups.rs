//! The two corrections that are made to what a template rendered.

use crate::tags::{ReasoningTags, harmony};

/// Opens a model turn wherever text follows a closed turn. Gemma 4's templates close the turn of a message that has
/// both text and calls, but write what follows its results as if the turn were still open. The model would then be
/// asked to speak outside any turn.
pub(super) fn reopen_turns(text: &str, add_generation_prompt: bool) -> String {
    const CLOSE: &str = "<turn|>\n";
    let mut turns = text.split(CLOSE).peekable();
    let mut fixed = turns.next().unwrap_or_default().to_owned();
    while let Some(turn) = turns.next() {
        let is_end = turn.is_empty() && turns.peek().is_none() && !add_generation_prompt;
        fixed.extend([CLOSE, if is_end || turn.starts_with("<|turn>") { "" } else { "<|turn>model\n" }, turn]);
    }
    fixed
}

/// Closes the reasoning that `text` has just opened, with the spacing of the templates that can turn reasoning off.
/// In the harmony format, where the model opens its own reasoning, it gets an empty message of it.
pub(super) fn close_reasoning(text: &mut String, reasoning_tags: ReasoningTags) {
    if reasoning_tags.is_harmony() {
        text.extend(text.ends_with(harmony::ASSISTANT).then_some(reasoning_tags.open));
        if text.ends_with(reasoning_tags.open) {
            text.extend([reasoning_tags.close, harmony::ASSISTANT]);
        }
    } else if text.ends_with(reasoning_tags.open) {
        *text += reasoning_tags.close;
    } else if text.trim_end().ends_with(reasoning_tags.open) {
        text.extend(["\n", reasoning_tags.close, "\n\n"]);
    }
}
