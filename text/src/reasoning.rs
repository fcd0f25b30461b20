//! Tells a model's reasoning from its answer while the reply streams.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

pub(crate) fn is_tag(text: &str) -> bool {
    text == OPEN || text == CLOSE
}

/// Whether a rendered prompt leaves the model inside its reasoning.
pub(crate) fn is_opened_by(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN)
}

/// A piece of a reply. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text between `<think>` and `</think>`.
    Reasoning(String),
    /// The answer proper.
    Answer(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The model may yet open its reasoning.
    Undecided,
    BeforeReasoning,
    Reasoning,
    BeforeAnswer,
    Answer,
}

/// Splits a reply into reasoning and answer, dropping the tags and the white space around them. Only a tag at the very
/// start opens reasoning. The result does not depend on how the text is cut into pieces.
#[derive(Debug)]
pub struct ReasoningParser {
    state: State,
    /// Text that may turn out to be a tag, or white space in front of one.
    held: String,
}

impl ReasoningParser {
    /// For a chat reply, which begins inside its reasoning if the prompt `opened` it.
    pub fn new(opened: bool) -> Self {
        Self { state: if opened { State::BeforeReasoning } else { State::Undecided }, held: String::new() }
    }

    /// For a plain completion, in which tags mean nothing.
    pub fn disabled() -> Self {
        Self { state: State::Answer, held: String::new() }
    }

    /// The parts that are certain once `text` has arrived.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        while let Some(next) = self.advance(&mut parts) {
            self.state = next;
        }
        parts
    }

    /// What was still held back when the reply ended.
    pub fn finish(mut self) -> Option<Part> {
        match self.state {
            State::Reasoning => self.take(self.held.trim_end().len()).map(Part::Reasoning),
            _ => self.take(self.held.len()).map(Part::Answer),
        }
    }

    /// Uses up what it can of the held text, and returns the next state if this one is over.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        match self.state {
            State::Undecided => match self.held.trim_start().strip_prefix(OPEN) {
                Some(rest) => {
                    self.held = rest.to_owned();
                    Some(State::BeforeReasoning)
                }
                None => (!OPEN.starts_with(self.held.trim_start())).then_some(State::Answer),
            },
            State::BeforeReasoning => self.skip_space().then_some(State::Reasoning),
            State::Reasoning => match self.held.split_once(CLOSE) {
                Some((reasoning, rest)) => {
                    let rest = rest.to_owned();
                    parts.extend(self.take(reasoning.trim_end().len()).map(Part::Reasoning));
                    self.held = rest;
                    Some(State::BeforeAnswer)
                }
                None => {
                    let tag = self.held.rfind('<').filter(|&at| CLOSE.starts_with(&self.held[at..]));
                    let certain = self.held[..tag.unwrap_or(self.held.len())].trim_end().len();
                    parts.extend(self.take(certain).map(Part::Reasoning));
                    None
                }
            },
            State::BeforeAnswer => self.skip_space().then_some(State::Answer),
            State::Answer => {
                parts.extend(self.take(self.held.len()).map(Part::Answer));
                None
            }
        }
    }

    /// Drops leading white space, and says whether anything follows it.
    fn skip_space(&mut self) -> bool {
        self.held = self.held.trim_start().to_owned();
        !self.held.is_empty()
    }

    fn take(&mut self, len: usize) -> Option<String> {
        (len > 0).then(|| self.held.drain(..len).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse<'a>(mut parser: ReasoningParser, pieces: impl IntoIterator<Item = &'a str>) -> (String, String) {
        let parts: Vec<Part> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
        let (mut reasoning, mut answer) = (String::new(), String::new());
        for part in parts.into_iter().chain(parser.finish()) {
            match part {
                Part::Reasoning(text) => reasoning += &text,
                Part::Answer(text) => answer += &text,
            }
        }
        (reasoning, answer)
    }

    #[test]
    fn replies_split_into_reasoning_and_answer() {
        for (opened, reply, reasoning, answer) in [
            (true, "Is 2 < 3?\n</think>\n\nYes.", "Is 2 < 3?", "Yes."),
            (false, "\n<think>\nHm.\n</think>\n\nYes. </think>", "Hm.", "Yes. </think>"),
            (false, "<think>\n\n</think>\n\nYes.", "", "Yes."),
            (false, " Write <think> first.", "", " Write <think> first."),
            (false, "<thin", "", "<thin"),
            (true, "Cut off at </thi", "Cut off at </thi", ""),
        ] {
            assert_eq!(parse(ReasoningParser::new(opened), [reply]), (reasoning.into(), answer.into()), "{reply:?}");
        }
    }

    #[test]
    fn a_plain_completion_keeps_its_tags() {
        assert_eq!(parse(ReasoningParser::disabled(), ["<think>a</think> b"]).1, "<think>a</think> b");
    }

    proptest! {
        #[test]
        fn cuts_do_not_change_the_result(opened: bool, reply in "(<think>|</think>|</|<|think|>|\n| |é){0,12}") {
            let by_character = parse(ReasoningParser::new(opened), reply.split_inclusive(|_| true));
            prop_assert_eq!(by_character, parse(ReasoningParser::new(opened), [reply.as_str()]));
        }
    }
}
