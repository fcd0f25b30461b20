//! Tells a reply's reasoning, answer and calls apart while it streams.

use std::mem::take;

use super::calls::{self, CallParser, Progress};
use super::{Part, Parts};
use crate::markup::{CallSyntax, THINK, Thought};
use crate::{Chat, ChatPrompt, Tool, ToolChoice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// The model may yet open its reasoning.
    Start,
    Reasoning,
    Answer,
}

/// What may be a call.
struct Attempt {
    parser: Box<dyn CallParser>,
    /// The tag that began it, unless it follows another call in one block.
    opening: &'static str,
    /// All that followed that.
    text: String,
    /// In reasoning, its parts wait until it is complete.
    held: Parts,
    /// Whether any have been passed on, so that it can no longer turn out to be text.
    is_announced: bool,
}

/// Splits a reply into [`Part`]s, dropping tags and the white space around them. It works a character at a time, so the
/// result does not depend on how the text is cut into pieces.
///
/// Only a tag at the very start opens reasoning, except that Gemma's channel may open anywhere. Within reasoning, only a
/// complete call to a declared tool counts as one.
pub struct ReplyParser {
    thought: Thought,
    syntax: CallSyntax,
    tools: Vec<Tool>,
    calls_only_first: bool,
    place: Place,
    /// Whether white space is dropped, as it is after a tag.
    skips_space: bool,
    has_answered: bool,
    /// White space that a tag may follow, and then what may be the beginning of that tag.
    space: String,
    tag: String,
    attempt: Option<Attempt>,
    calls_opened: usize,
    has_whole_call: bool,
    parts: Parts,
}

impl ReplyParser {
    /// For a plain completion, in which tags mean nothing.
    pub fn plain() -> Self {
        Self {
            thought: THINK,
            syntax: CallSyntax::Hermes,
            tools: Vec::new(),
            calls_only_first: false,
            place: Place::Answer,
            skips_space: false,
            has_answered: false,
            space: String::new(),
            tag: String::new(),
            attempt: None,
            calls_opened: 0,
            has_whole_call: false,
            parts: Parts::default(),
        }
    }

    /// For the reply to a conversation, which rendered as `prompt`.
    pub fn new(chat: &Chat, prompt: &ChatPrompt) -> Self {
        let place = match (chat.continues, prompt.opens_reasoning) {
            (true, _) => Place::Answer,
            (false, true) => Place::Reasoning,
            (false, false) => Place::Start,
        };
        let tools = if chat.tool_choice == ToolChoice::None { Vec::new() } else { chat.tools.clone() };
        let (thought, syntax) = (prompt.thought, prompt.syntax);
        Self { thought, syntax, tools, place, skips_space: place == Place::Reasoning, ..Self::plain() }
    }

    /// For a reply whose grammar has calls only in place of an answer. A tag elsewhere is then text.
    pub(super) fn with_calls_only_first(self, calls_only_first: bool) -> Self {
        Self { calls_only_first, ..self }
    }

    /// The parts that are certain once `text` has arrived.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        text.chars().for_each(|character| self.take(character));
        take(&mut self.parts).0
    }

    /// What was still held back when the reply ended. The markup of a call that was cut off is dropped.
    pub fn finish(&mut self) -> Vec<Part> {
        while self.place == Place::Reasoning && self.attempt.is_some() {
            self.give_up();
        }
        if self.attempt.take().is_none() {
            self.drop_mark();
            take(&mut self.tag).chars().for_each(|character| self.text(character));
            if self.place != Place::Reasoning {
                self.parts.push(Part::Answer(take(&mut self.space)));
            }
        }
        take(&mut self.parts).0
    }

    /// The tag that would close the reasoning, if that is open.
    pub(super) fn open_reasoning(&self) -> Option<&'static str> {
        (self.place == Place::Reasoning).then_some(self.thought.close)
    }

    /// What follows the opening tag of the call that is under way, outside reasoning.
    pub(super) fn open_call(&self) -> Option<&str> {
        self.attempt.as_ref().filter(|_| self.place != Place::Reasoning).map(|attempt| attempt.text.as_str())
    }

    pub(super) fn calls_opened(&self) -> usize {
        self.calls_opened
    }

    pub(super) fn has_whole_call(&self) -> bool {
        self.has_whole_call
    }

    fn take(&mut self, character: char) {
        if self.attempt.is_some() {
            return self.continue_call(character);
        }
        self.tag.push(character);
        while !self.tag.is_empty() {
            let (turn, call) = (self.turning_tag(), self.calling_tag());
            if let Some((_, place)) = turn.filter(|(tag, _)| *tag == self.tag) {
                let space = take(&mut self.space);
                if self.place == Place::Answer {
                    // It parts this piece of the answer from the next.
                    self.parts.push(Part::Answer(space));
                }
                (self.place, self.skips_space) = (place, true);
                self.tag.clear();
            } else if call == Some(&self.tag) {
                let (parser, opening) = (calls::parser(self.syntax), self.syntax.open());
                self.attempt =
                    Some(Attempt { parser, opening, text: String::new(), held: Parts::default(), is_announced: false });
                self.calls_opened += 1;
                self.tag.clear();
            } else if turn.iter().map(|(tag, _)| tag).chain(&call).any(|tag| tag.starts_with(&self.tag))
                || self.marks().iter().any(|&mark| mark.starts_with(&self.tag) && mark != self.tag)
            {
                return;
            } else if !self.drop_mark() {
                let first = self.tag.remove(0);
                self.text(first);
            }
        }
    }

    /// The tag that leads to another place.
    fn turning_tag(&self) -> Option<(&'static str, Place)> {
        match self.place {
            Place::Start => Some((self.thought.open, Place::Reasoning)),
            Place::Reasoning => Some((self.thought.close, Place::Answer)),
            Place::Answer => (!self.marks().is_empty()).then_some((self.thought.open, Place::Reasoning)),
        }
    }

    /// What is dropped here. Inside an answer that a grammar holds, everything is text.
    fn marks(&self) -> &'static [&'static str] {
        let is_text = self.place == Place::Reasoning || (self.calls_only_first && self.has_answered);
        if is_text { &[] } else { self.thought.marks }
    }

    /// Whether what is held began with such a mark.
    fn drop_mark(&mut self) -> bool {
        let mark = self.marks().iter().find(|&&mark| self.tag.starts_with(mark));
        mark.map(|mark| self.tag.replace_range(..mark.len(), "")).is_some()
    }

    fn calling_tag(&self) -> Option<&'static str> {
        let is_too_late = self.calls_only_first && (self.has_answered || self.place == Place::Reasoning);
        (!self.tools.is_empty() && !is_too_late).then(|| self.syntax.open())
    }

    fn text(&mut self, character: char) {
        if character.is_whitespace() && self.skips_space {
            return;
        }
        self.space.push(character);
        if character.is_whitespace() && (self.place != Place::Answer || self.calling_tag().is_some()) {
            return;
        }
        self.skips_space = false;
        if self.place == Place::Reasoning {
            self.parts.push(Part::Reasoning(take(&mut self.space)));
        } else {
            (self.place, self.has_answered) = (Place::Answer, true);
            self.parts.push(Part::Answer(take(&mut self.space)));
        }
    }

    fn continue_call(&mut self, character: char) {
        let (attempt, is_reasoning) = (self.attempt.as_mut().expect("it was checked"), self.place == Place::Reasoning);
        attempt.text.push(character);
        let progress = attempt.parser.push(character, &self.tools, &mut attempt.held);
        if !is_reasoning || matches!(progress, Progress::Called | Progress::Done) {
            attempt.is_announced |= !attempt.held.0.is_empty();
            take(&mut attempt.held).0.into_iter().for_each(|part| self.parts.push(part));
        }
        match progress {
            Progress::Failed => self.give_up(),
            Progress::More if is_reasoning && attempt.text.ends_with(self.thought.close) => self.give_up(),
            Progress::More => {}
            Progress::Called => {
                (attempt.opening, attempt.is_announced, self.has_whole_call) = ("", false, true);
                attempt.text.clear();
            }
            Progress::Done => {
                self.has_whole_call = true;
                self.leave_call();
            }
        }
    }

    fn leave_call(&mut self) {
        (self.attempt, self.skips_space) = (None, true);
        self.space.clear();
        if self.place == Place::Start {
            self.place = Place::Answer;
        }
    }

    /// Reads the attempt again as text. One that has been announced as a call can only be left as it is.
    fn give_up(&mut self) {
        let Some(attempt) = self.attempt.take() else { return };
        if attempt.is_announced {
            self.leave_call();
            let close = self.open_reasoning().filter(|close| attempt.text.ends_with(close));
            close.unwrap_or_default().chars().for_each(|character| self.take(character));
        } else {
            attempt.opening.chars().for_each(|character| self.text(character));
            attempt.text.chars().for_each(|character| self.take(character));
        }
    }
}
