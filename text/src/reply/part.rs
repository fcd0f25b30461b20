//! The parts that a reply is parsed into.

use crate::ToolCall;

/// A streamed part of a reply. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of the reasoning, without its tags.
    Reasoning(String),
    /// More of the answer.
    Answer(String),
    /// The beginning of a tool call, whose arguments are still empty.
    Call(ToolCall),
    /// More of the JSON object that holds the last call's arguments.
    Arguments(String),
}

/// A list of parts, in which consecutive texts of one kind are joined.
#[derive(Debug, Default)]
pub(crate) struct Parts(pub Vec<Part>);

impl Parts {
    pub fn push(&mut self, part: Part) {
        match (self.0.last_mut(), part) {
            (_, Part::Reasoning(text) | Part::Answer(text) | Part::Arguments(text)) if text.is_empty() => {}
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Answer(text)), Part::Answer(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => self.0.push(part),
        }
    }
}
