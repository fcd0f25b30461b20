//! The two places where a prompt departs from what its template rendered.

use crate::markup::Thought;

/// Gemma 4's templates close the turn of a message that has both text and calls, but write what follows its results as
/// if the turn were still open. The model would then be asked to speak outside any turn, so this opens one.
pub(super) fn reopen_turns(text: &str, is_prompted: bool) -> String {
    const CLOSE: &str = "<turn|>\n";
    let mut pieces = text.split(CLOSE).peekable();
    let mut mended = pieces.next().unwrap_or_default().to_owned();
    while let Some(piece) = pieces.next() {
        let is_end = piece.is_empty() && pieces.peek().is_none() && !is_prompted;
        mended.extend([CLOSE, if is_end || piece.starts_with("<|turn>") { "" } else { "<|turn>model\n" }, piece]);
    }
    mended
}

/// Leaves the reasoning that `text` opens empty, spaced as templates with a switch for it do.
pub(super) fn close_reasoning(text: &mut String, thought: Thought) {
    if text.ends_with(thought.open) {
        *text += thought.close;
    } else if text.trim_end().ends_with(thought.open) {
        text.extend(["\n", thought.close, "\n\n"]);
    }
}
