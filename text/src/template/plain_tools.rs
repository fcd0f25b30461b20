//! Tools, calls and results as plain text, for a template that would leave them out.

use serde_json::{Value, json};

use super::python::dumps;
use crate::{Message, Role};

/// Instructions for a model whose template has none for tools.
pub(super) fn describe(tools: &[Value]) -> String {
    format!(
        "You can call the functions that are listed here.\n<tools>\n{}\n</tools>\n\nTo call one, write its name and \
         arguments as JSON between these tags:\n<tool_call>\n{{\"name\": \"function name\", \"arguments\": {{\"parameter \
         name\": \"value\"}}}}\n</tool_call>",
        Vec::from_iter(tools.iter().map(dumps)).join("\n")
    )
}

/// Moves a message's calls to the end of its text, written as those instructions say.
pub(super) fn spell_calls(turn: &mut Message) {
    for call in std::mem::take(&mut turn.calls) {
        let call = dumps(&json!({"name": call.name, "arguments": call.argument_object()}));
        let gap = if turn.content.is_empty() { "" } else { "\n" };
        turn.content.extend([gap, "<tool_call>\n", &call, "\n</tool_call>"]);
    }
}

/// Turns results into a user's text. `is_shown` says which the template shows itself, given whether one follows a call.
pub(super) fn spell_results(turns: Vec<Message>, is_shown: impl Fn(bool) -> bool) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut follows_call = false;
    let mut follows_spelled = false;
    for mut turn in turns {
        let is_spelled = turn.role == Role::Tool && !is_shown(follows_call);
        follows_call = !turn.calls.is_empty() || (follows_call && turn.role == Role::Tool);
        if is_spelled {
            turn = Message::user(format!("<tool_response>\n{}\n</tool_response>", turn.content));
        }
        match plain.last_mut() {
            Some(last) if follows_spelled && turn.role == Role::User && turn.name.is_none() => {
                last.content.extend(["\n", &turn.content]);
            }
            _ => plain.push(turn),
        }
        follows_spelled = is_spelled;
    }
    plain
}
