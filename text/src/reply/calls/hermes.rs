//! `{"name": …, "arguments": {…}}`, in either order.

use serde_json::Value;

use super::{CallParser, JsonScanner, Parts, Progress, announce};
use crate::Tool;
use crate::markup::{HERMES_CLOSE, choose, is_space};

#[derive(Default)]
enum State {
    #[default]
    FirstKey,
    /// A further key, or the end.
    NextKey,
    Value {
        is_name: bool,
        scanner: JsonScanner,
    },
}

#[derive(Default)]
pub(super) struct Parser {
    state: State,
    held: String,
    is_named: bool,
    /// Those that are complete.
    arguments: Option<String>,
    are_arguments_sent: bool,
}

impl CallParser for Parser {
    fn push(&mut self, character: char, tools: &[Tool], parts: &mut Parts) -> Progress {
        let State::Value { is_name, scanner } = &mut self.state else {
            self.held.push(character);
            return self.read_key(parts);
        };
        if self.held.is_empty() && !matches!(character, '"' | '{') {
            return Progress::while_possible(is_space(character));
        }
        self.held.push(character);
        scanner.push(character);
        if self.is_named && !*is_name && self.held.starts_with('{') {
            self.are_arguments_sent = true;
            parts.arguments(character);
        }
        if scanner.depth > 0 || scanner.is_in_string {
            return Progress::More;
        }
        let text = std::mem::take(&mut self.held);
        match (*is_name, serde_json::from_str(&text)) {
            (true, Ok(Value::String(name))) if announce(&name, tools, parts).is_some() => self.is_named = true,
            (false, Ok(Value::Object(_))) => self.arguments = Some(text),
            // Some models encode the object a second time.
            (false, Ok(Value::String(inner))) if matches!(serde_json::from_str(&inner), Ok(Value::Object(_))) => {
                self.arguments = Some(inner);
            }
            _ => return Progress::Failed,
        }
        self.state = State::NextKey;
        Progress::More
    }
}

impl Parser {
    fn read_key(&mut self, parts: &mut Parts) -> Progress {
        let choices: &[&[&str]] = match self.state {
            State::FirstKey => &[&["·{·\"…\"·:"]],
            _ => &[&["·,·\"…\"·:"], &["·}", HERMES_CLOSE]],
        };
        let is_name = match choose(&self.held, choices) {
            Ok((0, key)) if key[0] == "name" && !self.is_named => true,
            Ok((0, key)) if matches!(key[0], "arguments" | "parameters") && self.arguments.is_none() => false,
            Ok((1, _)) if self.is_named => {
                if !self.are_arguments_sent {
                    parts.arguments(self.arguments.as_deref().unwrap_or("{}"));
                }
                return Progress::Done;
            }
            Ok(_) => return Progress::Failed,
            Err(is_possible) => return Progress::while_possible(is_possible),
        };
        self.state = State::Value { is_name, scanner: JsonScanner::default() };
        self.held.clear();
        Progress::More
    }
}
