//! The grammars of prose: an answer's characters, and reasoning.

use super::values::SPACE;
use crate::grammar::{Action, Channel, CharSet, Control, Rule, choice, sequence};

/// Whether and how a reply may open its reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    /// The reply continues a plain text, or a message whose reasoning is over.
    Never,
    /// The template has closed the reasoning, or knows of none. In an unstructured reply, reasoning is still recognised
    /// if the model writes it.
    Unexpected,
    /// The model may open the reasoning at the start of the reply.
    Optional,
    /// The prompt has opened the reasoning.
    Done,
}

/// One character of prose.
pub(super) fn text() -> Rule {
    sequence![CharSet::any(), Action::Echo]
}

/// All the white space that comes here, which is dropped.
pub(super) fn blank() -> Rule {
    sequence![Rule::one_of(SPACE).many(), Rule::not_before(SPACE)]
}

/// What follows the tag that opens reasoning, in a structured reply: any text, and then the tag `close`.
pub(super) fn closed_reasoning(close: &str) -> Rule {
    reasoning(text(), sequence![close, Control::CommitExclusively])
}

/// What follows the tag that opens reasoning, in an unstructured reply. It may hold `calls`, and may last to the end.
pub(super) fn free_reasoning(calls: Vec<Rule>, close: &str) -> Rule {
    let closing = choice![sequence![close, Control::CommitExclusively], Rule::end()];
    reasoning(choice![Rule::Choice(calls), text()], closing)
}

/// Any number of `item`s on the reasoning channel, and then `closing`. The white space at both ends is dropped.
fn reasoning(item: Rule, closing: Rule) -> Rule {
    let body = sequence![blank(), item.lazily(), blank()];
    sequence![Action::Channel(Channel::Reasoning), body, closing, Action::Channel(Channel::Answer)]
}
