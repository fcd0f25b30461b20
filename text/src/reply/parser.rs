//! Turns a reply's text into its parts while it streams.

use std::sync::Arc;

use super::syntax::{Syntax, any_call};
use super::{Part, Parts, ReplyRules};
use crate::ToolCall;
use crate::grammar::{Channel, Context, Event, Log, Machine};
use crate::markup::CallSyntax;

/// Splits a reply into [`Part`]s, dropping tags and the white space around them. It works a character at a time, so the
/// result does not depend on how the text is cut into pieces.
#[derive(Clone)]
pub(super) struct Parser {
    pub context: Arc<Context>,
    pub machine: Machine,
    log: Log,
    /// The arguments of a call that has yet to name its tool. It is `None` from the name to the end of the call.
    early_arguments: Option<String>,
    /// The calls that are complete.
    pub call_count: usize,
}

impl Parser {
    pub fn new(context: Context) -> Self {
        let machine = Machine::new(&context);
        Self {
            context: context.into(),
            machine,
            log: Log::default(),
            early_arguments: Some(String::new()),
            call_count: 0,
        }
    }

    /// For a text in which tags mean nothing.
    pub fn plain() -> Self {
        Self::new(Syntax::plain(ReplyRules::default()).compile().expect("it has no schema to refuse"))
    }

    /// Adds the parts that are certain once `text` has arrived. After `false`, the text has broken the grammar.
    pub fn push(&mut self, text: &str, is_steered: bool, parts: &mut Parts) -> bool {
        let is_read =
            text.chars().all(|character| self.machine.read(&self.context, character, is_steered, &mut self.log));
        self.take_events(parts);
        is_read
    }

    /// Adds what was still held back when the reply ended.
    pub fn finish(&mut self, parts: &mut Parts) {
        std::mem::replace(&mut self.machine, Machine::new(&self.context)).finish(&self.context, &mut self.log);
        self.take_events(parts);
    }

    fn take_events(&mut self, parts: &mut Parts) {
        for event in self.log.certain.drain(..) {
            match (event, &mut self.early_arguments) {
                (Event::Char(Channel::Reasoning, character), _) => parts.push(Part::Reasoning(character.into())),
                (Event::Char(Channel::Answer, character), _) => parts.push(Part::Answer(character.into())),
                (Event::Char(Channel::Arguments, character), None) => parts.push(Part::Arguments(character.into())),
                (Event::Char(Channel::Arguments, character), Some(early)) => early.push(character),
                (Event::Name(name), early) => {
                    parts.push(Part::Call(ToolCall::opening(&name)));
                    parts.push(Part::Arguments(early.take().unwrap_or_default()));
                }
                (Event::EndCall, early) => {
                    *early = Some(String::new());
                    self.call_count += 1;
                }
            }
        }
    }
}

/// The syntax in which a rendered conversation shows a call that has `marker` among its arguments.
pub(crate) fn call_syntax_of(rendered: &str, marker: &str) -> Option<CallSyntax> {
    let before = &rendered[..rendered.find(marker)?];
    CallSyntax::ALL.into_iter().find(|syntax| {
        let tag = syntax.first_tag();
        let line_start = before.rfind('\n').unwrap_or(0);
        let Some(start) = (if tag.is_empty() { Some(line_start) } else { before.rfind(tag) }) else { return false };
        let mut parser = Parser::new(any_call(*syntax));
        let mut parts = Parts::default();
        let is_read = parser.push(&rendered[start..], false, &mut parts);
        parser.finish(&mut parts);
        let has_marker = |part: &Part| matches!(part, Part::Arguments(json) if json.contains(marker));
        is_read && parser.call_count > 0 && parts.0.iter().any(has_marker)
    })
}
