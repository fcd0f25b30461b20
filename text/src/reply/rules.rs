//! The constraints that a request puts on its reply.

use crate::{Grammar, JsonFormat};

/// The constraints on a reply, besides those that follow from its conversation's tools.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyRules<'a> {
    /// The answer ends in front of the first occurrence of any of these strings.
    pub stop_strings: &'a [String],
    /// The JSON format that the answer must have.
    pub json: Option<&'a JsonFormat>,
    /// The grammar that the answer must match.
    pub grammar: Option<&'a Grammar>,
    /// The number of reasoning tokens after which the reasoning is closed by force.
    pub thinking_budget: Option<usize>,
}
