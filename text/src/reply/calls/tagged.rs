//! Calls with tags around each argument: Qwen3.5's and Nemotron's, GLM's and DeepSeek's.

use std::mem::take;

use serde_json::Value;

use super::{CallParser, JsonScanner, Parts, Progress, announce, bare_value, escaped};
use crate::Tool;
use crate::markup::{Tagged, choose};
use crate::schema::{Schema, type_name};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Name,
    Key,
    Value(Kind),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Passed on as it arrives.
    String,
    Json,
    /// JSON if it parses as a type that the schema admits, and else a string.
    Either,
}

pub(super) struct Parser {
    tags: &'static Tagged,
    state: State,
    /// What may be the beginning of a tag.
    held: String,
    /// The last that was announced.
    tool: Option<usize>,
    key: String,
    /// One that waits for its type.
    value: String,
    scanner: JsonScanner,
    skips_newline: bool,
}

impl CallParser for Parser {
    fn push(&mut self, character: char, tools: &[Tool], parts: &mut Parts) -> Progress {
        if take(&mut self.skips_newline) && character == '\n' {
            return Progress::More;
        }
        self.held.push(character);
        let schema = Schema::new(self.tool.map_or(&Value::Null, |index| tools[index].parameters()));
        match self.state {
            State::Name => self.name(tools, parts),
            State::Key => self.key(schema, parts),
            State::Value(kind) => self.value(kind, schema, parts),
        }
    }
}

impl Parser {
    pub fn new(tags: &'static Tagged) -> Self {
        let (held, tool, key, value, scanner) = Default::default();
        Self { tags, state: State::Name, held, tool, key, value, scanner, skips_newline: false }
    }

    fn name(&mut self, tools: &[Tool], parts: &mut Parts) -> Progress {
        let Tagged { name, next, end, close, .. } = *self.tags;
        let choices: [&[&str]; 3] = [&[name, next], &[name, end], &[close.unwrap_or_default()]];
        match choose(&self.held, &choices[..if self.tool.is_some() { 3 } else { 2 }]) {
            Ok((2, _)) => Progress::Done,
            Ok((index, name)) => {
                self.tool = announce(name[0], tools, parts);
                self.tool
                    .map_or(Progress::Failed, |_| self.go_on(index == 0, if index == 0 { "{" } else { "{}" }, parts))
            }
            Err(is_possible) => Progress::while_possible(is_possible),
        }
    }

    fn key(&mut self, schema: Schema, parts: &mut Parts) -> Progress {
        let names = match choose(&self.held, &[&[self.tags.key]]) {
            Ok((_, names)) => names,
            Err(is_possible) => return Progress::while_possible(is_possible),
        };
        let schema = schema.property(names[0]);
        let kind = match (names.get(1), schema.admits("string"), schema.admits_other_than_strings()) {
            (Some(&"true"), ..) | (None, true, false) => Kind::String,
            (Some(_), ..) | (None, false, _) => Kind::Json,
            (None, true, true) => Kind::Either,
        };
        parts.arguments(format!("{}:{}", Value::from(names[0]), if kind == Kind::String { "\"" } else { "" }));
        self.key = names[0].to_owned();
        (self.state, self.scanner, self.skips_newline) =
            (State::Value(kind), JsonScanner::default(), self.tags.is_padded);
        self.held.clear();
        Progress::More
    }

    /// A closing tag ends a value only together with what must follow it, and never inside a JSON string.
    fn value(&mut self, kind: Kind, schema: Schema, parts: &mut Parts) -> Progress {
        let Tagged { value_end, next, end, is_padded, .. } = *self.tags;
        while !self.held.is_empty() {
            let tail = self.held.strip_prefix('\n').filter(|_| is_padded).unwrap_or(&self.held);
            let is_quoted = kind == Kind::Json && self.scanner.is_in_string && self.scanner.depth > 0;
            match choose(tail, &[&[value_end, next], &[value_end, end]]) {
                Ok((index, _)) if !is_quoted => {
                    parts.arguments(self.ending(kind, schema));
                    return self.go_on(index == 0, if index == 0 { "," } else { "}" }, parts);
                }
                Err(true) if !is_quoted => break,
                _ if kind == Kind::String => parts.arguments(escaped(self.held.remove(0))),
                _ => {
                    let character = self.held.remove(0);
                    self.scanner.push(character);
                    self.value.push(character);
                }
            }
        }
        Progress::More
    }

    /// The JSON that completes the value.
    fn ending(&mut self, kind: Kind, schema: Schema) -> String {
        let text = take(&mut self.value);
        let fits = |value: &Value| {
            kind == Kind::Json || (!value.is_string() && schema.property(&self.key).admits(type_name(value)))
        };
        match bare_value(&text).filter(fits) {
            _ if kind == Kind::String => "\"".to_owned(),
            // The model's own digits are kept, since a number may have more than a float holds.
            Some(Value::Number(_)) => text.trim().to_owned(),
            value => value.unwrap_or_else(|| text.into()).to_string(),
        }
    }

    fn go_on(&mut self, has_more: bool, punctuation: &str, parts: &mut Parts) -> Progress {
        parts.arguments(punctuation);
        self.held.clear();
        self.state = if has_more { State::Key } else { State::Name };
        match (has_more, self.tags.close) {
            (true, _) => Progress::More,
            (false, Some(_)) => Progress::Called,
            (false, None) => Progress::Done,
        }
    }
}
