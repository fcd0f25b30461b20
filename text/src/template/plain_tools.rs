//! Tools, calls and results as plain text, for a template that would leave them out.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::python::dumps;
use super::turns;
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

/// How a result relates to the calls that it follows, from the closest to the loosest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Link {
    /// It has the id of one.
    ById,
    /// It has not, but there have been fewer results than calls.
    ByPlace,
    /// It answers none.
    Stray,
}

/// Turns results into a user's text, unless their link to a call is at least as close as `loosest`.
pub(super) fn spell_results(turns: Vec<Message>, loosest: Option<Link>) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut call_ids = HashSet::new();
    let mut unanswered = 0;
    let mut follows_spelled = false;
    for mut turn in turns {
        let link = match &turn.call_id {
            Some(id) if call_ids.contains(id) => Link::ById,
            _ if unanswered > 0 => Link::ByPlace,
            _ => Link::Stray,
        };
        let is_spelled = turn.role == Role::Tool && loosest.is_none_or(|loosest| link > loosest);
        if turn.role == Role::Tool && !is_spelled {
            unanswered = usize::saturating_sub(unanswered, 1);
        } else {
            call_ids = turn.calls.iter().map(|call| call.id.clone()).collect();
            unanswered = turn.calls.len();
        }
        if is_spelled {
            turns::spell_name(&mut turn);
            // A template that shows other results has tags of its own for them.
            turn = Message::user(match loosest {
                Some(_) => format!("The result of a tool:\n{}", turn.content),
                None => format!("<tool_response>\n{}\n</tool_response>", turn.content),
            });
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
