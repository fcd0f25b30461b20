//! Turns each family's calls into a name and a stream of JSON.

mod gemma;
mod hermes;
mod tagged;

use serde_json::Value;

use super::{Part, Parts};
use crate::markup::CallSyntax;
use crate::{Tool, ToolCall};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    More,
    /// A call is complete, in a block that is not.
    Called,
    Done,
    /// It breaks the syntax, or names no declared tool.
    Failed,
}

impl Progress {
    /// From the refusal of [`choose`](crate::markup::choose).
    fn while_possible(is_possible: bool) -> Self {
        if is_possible { Self::More } else { Self::Failed }
    }
}

/// Reads what follows a call's opening tag.
pub(super) trait CallParser: Send {
    fn push(&mut self, character: char, tools: &[Tool], parts: &mut Parts) -> Progress;
}

pub(super) fn parser(syntax: CallSyntax) -> Box<dyn CallParser> {
    match syntax {
        CallSyntax::Hermes => Box::<hermes::Parser>::default(),
        CallSyntax::Gemma => Box::<gemma::Parser>::default(),
        CallSyntax::Tagged(tags) => Box::new(tagged::Parser::new(tags)),
    }
}

/// Begins a call, if the tool exists, and returns its index.
fn announce(name: &str, tools: &[Tool], parts: &mut Parts) -> Option<usize> {
    let index = tools.iter().position(|tool| tool.name() == name)?;
    parts.push(Part::Call(ToolCall::opening(name)));
    Some(index)
}

/// A character as it stands inside a JSON string.
fn escaped(character: char) -> String {
    let quoted = Value::from(character.to_string()).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// A value that is not quoted: JSON, or one of the constants that Python's templates print.
fn bare_value(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    }
}

/// Follows strings and brackets through JSON text.
#[derive(Clone, Copy, Default)]
struct JsonScanner {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonScanner {
    fn push(&mut self, character: char) {
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' => self.is_escaped = self.is_in_string,
            '"' => self.is_in_string = !self.is_in_string,
            '{' | '[' if !self.is_in_string => self.depth += 1,
            '}' | ']' if !self.is_in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
