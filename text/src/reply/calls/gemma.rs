//! `call:NAME{key:value}`, rewritten as JSON.

use std::mem::take;

use serde_json::Value;

use super::{CallParser, Parts, Progress, announce, bare_value, escaped};
use crate::Tool;
use crate::markup::{GEMMA_CLOSE, GEMMA_NAME, GEMMA_QUOTE, choose};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Name,
    /// In front of a key or a value, or inside one that is not quoted.
    Bare,
    String,
    /// Behind a string, a list or an object.
    After,
    Close,
}

#[derive(Default)]
pub(super) struct Parser {
    state: State,
    held: String,
    /// The brackets that are still to come, innermost last.
    closers: Vec<char>,
    wants_key: bool,
    /// Whether the innermost list or object is empty so far.
    is_empty: bool,
}

impl CallParser for Parser {
    fn push(&mut self, character: char, tools: &[Tool], parts: &mut Parts) -> Progress {
        match self.state {
            State::Name | State::Close => {
                self.held.push(character);
                let pattern = if self.state == State::Name { GEMMA_NAME } else { GEMMA_CLOSE };
                match choose(&self.held, &[&[pattern]]) {
                    Ok(_) if self.state == State::Close => Progress::Done,
                    Ok((_, name)) if announce(name[0], tools, parts).is_some() => self.open('{', parts),
                    Ok(_) => Progress::Failed,
                    Err(is_possible) => Progress::while_possible(is_possible),
                }
            }
            State::Bare => self.bare(character, parts),
            State::String => self.string(character, parts),
            State::After if character.is_whitespace() => Progress::More,
            State::After => self.punctuate(character, parts),
        }
    }
}

/// The template leaves keys bare, but the model sometimes quotes them as JSON or Python would.
fn unquoted(key: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| key.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(key)
}

impl Parser {
    fn open(&mut self, bracket: char, parts: &mut Parts) -> Progress {
        parts.arguments(bracket);
        self.closers.push(if bracket == '{' { '}' } else { ']' });
        (self.state, self.wants_key, self.is_empty) = (State::Bare, bracket == '{', true);
        self.held.clear();
        Progress::More
    }

    fn bare(&mut self, character: char, parts: &mut Parts) -> Progress {
        let word = self.held.trim();
        match character {
            '{' | '[' if word.is_empty() && !self.wants_key => return self.open(character, parts),
            '}' | ']' if word.is_empty() && self.is_empty => self.wants_key = false,
            ':' if self.wants_key => parts.arguments(Value::from(unquoted(word)).to_string()),
            ',' | '}' | ']' if self.wants_key || word.is_empty() => return Progress::Failed,
            ',' | '}' | ']' => parts.arguments(bare_value(word).unwrap_or_else(|| word.into()).to_string()),
            _ => {
                self.held.push(character);
                if self.held.trim_start() == GEMMA_QUOTE {
                    parts.arguments('"');
                    (self.state, self.held) = (State::String, String::new());
                }
                return Progress::More;
            }
        }
        self.punctuate(character, parts)
    }

    /// A quote ends a string only if the punctuation that must follow it does.
    fn string(&mut self, character: char, parts: &mut Parts) -> Progress {
        let is_punctuation =
            if self.wants_key { character == ':' } else { character == ',' || self.is_closer(character) };
        if is_punctuation && self.held.trim_end() == GEMMA_QUOTE {
            parts.arguments('"');
            return self.punctuate(character, parts);
        }
        self.held.push(character);
        while !GEMMA_QUOTE.starts_with(&self.held) && self.held.trim_end() != GEMMA_QUOTE {
            parts.arguments(escaped(self.held.remove(0)));
        }
        Progress::More
    }

    fn is_closer(&self, character: char) -> bool {
        self.closers.last() == Some(&character)
    }

    fn punctuate(&mut self, character: char, parts: &mut Parts) -> Progress {
        match (character, take(&mut self.wants_key)) {
            (':', true) => self.state = State::Bare,
            (',', false) => (self.state, self.wants_key) = (State::Bare, self.is_closer('}')),
            (_, false) if self.is_closer(character) => {
                self.closers.pop();
                self.state = if self.closers.is_empty() { State::Close } else { State::After };
            }
            _ => return Progress::Failed,
        }
        parts.arguments(character);
        (self.held, self.is_empty) = (String::new(), false);
        Progress::More
    }
}
