//! Parses a reply's text into its reasoning, its answer and its tool calls, while it streams.

use std::sync::Arc;

use super::ReplyRules;
use super::part::{Part, Parts};
use super::reply_grammar::{ReplyGrammar, any_call};
use crate::ToolCall;
use crate::grammar::{Channel, CompiledGrammar, Log, Matcher, OutputEvent};
use crate::tags::CallFormat;

/// Splits a reply into [`Part`]s, dropping tags and the white space around them. It works one character at a time, so
/// the result does not depend on how the text is cut into tokens.
#[derive(Clone)]
pub(super) struct Parser {
    pub grammar: Arc<CompiledGrammar>,
    pub matcher: Matcher,
    log: Log,
    /// The arguments of a call that has yet to name its tool. It is `None` from the name to the end of the call.
    early_arguments: Option<String>,
    /// The number of calls that are complete.
    pub call_count: usize,
    reasoning: Prose,
    answer: Prose,
}

/// The reasoning or the answer, either of which may be spread over several messages of a reply.
#[derive(Clone, Copy, Default)]
struct Prose {
    has_text: bool,
    /// Whether a message has begun since the last character.
    is_interrupted: bool,
}

impl Prose {
    /// The text to add for a character. It has an empty line in front if it begins a further message.
    fn take(&mut self, character: char) -> String {
        let needs_separator = self.has_text && self.is_interrupted;
        *self = Self { has_text: true, is_interrupted: false };
        if needs_separator { format!("\n\n{character}") } else { character.into() }
    }
}

impl Parser {
    pub fn new(grammar: CompiledGrammar) -> Self {
        let matcher = Matcher::new(&grammar);
        Self {
            grammar: grammar.into(),
            matcher,
            log: Log::default(),
            early_arguments: Some(String::new()),
            call_count: 0,
            reasoning: Prose::default(),
            answer: Prose::default(),
        }
    }

    /// A parser for a text in which tags mean nothing.
    pub fn plain() -> Self {
        Self::new(ReplyGrammar::plain(ReplyRules::default()).compile().expect("it has no schema to refuse"))
    }

    /// Reads `text`, and adds the parts that have become certain. It returns false if the text breaks the grammar.
    pub fn push(&mut self, text: &str, canonical_only: bool, parts: &mut Parts) -> bool {
        let is_read =
            text.chars().all(|character| self.matcher.read(&self.grammar, character, canonical_only, &mut self.log));
        self.take_events(parts);
        is_read
    }

    /// Adds what was still held back when the reply ended.
    pub fn finish(&mut self, parts: &mut Parts) {
        std::mem::replace(&mut self.matcher, Matcher::new(&self.grammar)).finish(&self.grammar, &mut self.log);
        self.take_events(parts);
    }

    /// Turns the log's certain events into parts.
    fn take_events(&mut self, parts: &mut Parts) {
        for event in self.log.certain.drain(..) {
            match (event, &mut self.early_arguments) {
                (OutputEvent::Char(Channel::Reasoning, character), _) => {
                    parts.push(Part::Reasoning(self.reasoning.take(character)))
                }
                (OutputEvent::Char(Channel::Answer, character), _) => {
                    parts.push(Part::Answer(self.answer.take(character)))
                }
                (OutputEvent::Char(Channel::Arguments, character), None) => {
                    parts.push(Part::Arguments(character.into()))
                }
                (OutputEvent::Char(Channel::Arguments, character), Some(early)) => early.push(character),
                (OutputEvent::Name(name), early) => {
                    parts.push(Part::Call(ToolCall::opening(&name)));
                    parts.push(Part::Arguments(early.take().unwrap_or_default()));
                }
                (OutputEvent::EndCall, early) => {
                    *early = Some(String::new());
                    self.call_count += 1;
                }
                (OutputEvent::BeginMessage, _) => {
                    self.reasoning.is_interrupted = true;
                    self.answer.is_interrupted = true;
                }
            }
        }
    }
}

/// Detects a template's tool-call format, from a conversation that it rendered with `marker` among a call's arguments.
pub(crate) fn detect_call_format(rendered: &str, marker: &str) -> Option<CallFormat> {
    let before = &rendered[..rendered.find(marker)?];
    CallFormat::ALL.into_iter().find(|call_format| {
        let tag = call_format.first_tag();
        let line_start = before.rfind('\n').unwrap_or(0);
        let Some(start) = (if tag.is_empty() { Some(line_start) } else { before.rfind(tag) }) else { return false };
        let mut parser = Parser::new(any_call(*call_format));
        let mut parts = Parts::default();
        let is_read = parser.push(&rendered[start..], false, &mut parts);
        parser.finish(&mut parts);
        let has_marker = |part: &Part| matches!(part, Part::Arguments(json) if json.contains(marker));
        is_read && parser.call_count > 0 && parts.0.iter().any(has_marker)
    })
}
