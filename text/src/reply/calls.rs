//! Builds the grammar of tool calls from a model's [`CallFormat`]. It serves as both the tool-call parser and the
//! constraint on calls.

use super::values::{Dialect, Values, fed, gap, quoted, verbatim};
use crate::grammar::{Action, Channel, CharSet, Control, Names, Rule, choice, sequence};
use crate::schema::{JsonEvent, Kind};
use crate::tags::{Arguments, Call, CallFormat, PYTHON_TAG, Tagged};

/// The maximum length of an id that a model writes inside a call.
const MAX_ID_CHARACTERS: u32 = 64;

/// The point at which text that looks like a call becomes a call. From then on it is streamed as one, and must match
/// its schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Commitment {
    /// Once the opening has been written up to the name, which must then be that of a declared tool.
    BeforeName,
    /// Once the opening has named a declared tool. A call to any other tool counts only when it is complete.
    AtName,
    /// Only when the call is complete.
    AtEnd,
}

/// Builds the grammar rules for calls in one format.
#[derive(Clone, Copy)]
pub(super) struct Calls {
    pub call_format: CallFormat,
    /// The tools that a call may name.
    pub names: Names,
    pub commitment: Commitment,
    /// Whether a block may hold only one call.
    pub is_single: bool,
    /// The index of the first of [`Dialect::rules`] in the grammar.
    pub first_rule: usize,
}

impl Calls {
    /// A block of calls, with its opening and closing tags.
    pub fn whole(self) -> Rule {
        let open = match self.is_bare() {
            true => sequence![Action::NonCanonical, PYTHON_TAG, gap()].optional(),
            false => pattern(self.call_format.open),
        };
        // A model that stops without the closing tag has still said all that it meant.
        let close = choice![pattern(self.call_format.close), sequence![Action::NonCanonical, gap(), Rule::end()]];
        sequence![open, self.block(if self.call_format.close.is_empty() { Rule::EMPTY } else { close })]
    }

    /// A block whose opening tag the model left out, if this format leaves enough to tell such a block from prose.
    pub fn without_opening(self) -> Option<Rule> {
        let CallFormat { open, call, close, .. } = self.call_format;
        let at_line_start = Rule::After(CharSet::of("\n>"));
        match call {
            _ if self.is_bare() => Some(sequence![at_line_start, self.block(sequence![gap(), Rule::end()])]),
            _ if open.is_empty() => None,
            Call::Headed { heading, .. } if heading.starts_with('<') => {
                Some(self.block(choice![pattern(close), Rule::EMPTY]))
            }
            Call::Headed { end, .. } if end.contains('<') => Some(sequence![at_line_start, self.block(pattern(close))]),
            _ => close.contains('<').then(|| sequence![at_line_start, self.block(pattern(close))]),
        }
    }

    /// Whether calls are JSON objects with no tag in front.
    pub fn is_bare(self) -> bool {
        self.call_format.first_tag().is_empty()
    }

    /// One or more calls, and then `close`.
    fn block(self, close: Rule) -> Rule {
        let call = |suffix| {
            sequence![Action::Channel(Channel::Arguments), self.call(suffix), Action::EndCall, Control::Commit]
        };
        let Some(between) = self.call_format.between else { return call(close) };
        let further = sequence![pattern(between), call(Rule::EMPTY)].repeat(0, self.is_single.then_some(0));
        sequence![call(Rule::EMPTY), further, close, Control::Commit]
    }

    /// One call, followed by the `suffix` without which it is not complete.
    fn call(self, suffix: Rule) -> Rule {
        let (heading, arguments, end) = match self.call_format.call {
            Call::Object { name, arguments } => return sequence![self.object(name, arguments), suffix],
            Call::Headed { heading, arguments, end } => (heading, arguments, end),
        };
        let (before, after) = heading.split_once('…').expect("a heading has a name in it");
        let before = match before {
            // The tag alone is no whole opening, and after a space it is only mentioned.
            "" => sequence![Action::NonCanonical, "\n"].optional(),
            _ => sequence![pattern(before), self.commit_before_name()],
        };
        let heading = sequence![before, self.bare_name(), pattern(after)];
        let (bracket, arguments) = match arguments {
            Arguments::Tagged(tags) => {
                let commit = if after.is_empty() { Rule::EMPTY } else { self.commit_at_name() };
                return sequence![heading, commit, self.tagged_arguments(tags, end, suffix)];
            }
            Arguments::Json => ("{", verbatim(self.values(Dialect::Json).object())),
            Arguments::Gemma => ("{", self.values(Dialect::Gemma).object()),
            Arguments::Python => ("(", self.values(Dialect::Python).keyword_arguments()),
        };
        let name_is_over =
            if after.is_empty() { Rule::Before { next: CharSet::of(bracket), or_end: false } } else { Rule::EMPTY };
        sequence![heading, name_is_over, self.commit_at_name(), arguments, pattern(end), suffix]
    }

    /// A call as a JSON object. Its members may come in any order, with an id or a type among them.
    fn object(self, name_key: &str, arguments_key: &str) -> Rule {
        let key = |key: &str| sequence![format!("\"{key}\"").as_str(), gap(), ":", gap()];
        let comma = || sequence![gap(), ",", gap()];
        let extra = sequence![choice![key("id"), key("type"), key("tool_call_id")], "\"", id(), "\""];
        let extras = sequence![Action::NonCanonical, comma(), extra.clone()].many();
        let other_key = if arguments_key == "arguments" { "parameters" } else { "arguments" };
        let arguments_key = choice![key(arguments_key), sequence![Action::NonCanonical, key(other_key)]];
        let arguments = verbatim(self.values(Dialect::Json).object());
        let name = sequence![Action::BeginName(self.names), quoted('"', self.end_name())];

        // An answer in JSON may well have a name, so a bare object is a call only if it has arguments too.
        let name_first = if self.is_bare() {
            sequence![
                key(name_key),
                name.clone(),
                extras.clone(),
                comma(),
                arguments_key.clone(),
                self.commit_at_name(),
                arguments.clone()
            ]
        } else {
            let no_arguments = sequence![
                Action::NonCanonical,
                Rule::Before { next: CharSet::of("}"), or_end: false },
                JsonEvent::Begin(Kind::Object),
                JsonEvent::End(Kind::Object)
            ];
            let rest =
                choice![sequence![comma(), arguments_key.clone(), arguments.clone()], sequence![gap(), no_arguments]];
            sequence![
                key(name_key),
                self.commit_before_name(),
                name.clone(),
                self.commit_at_name(),
                extras.clone(),
                rest
            ]
        };
        let name_last = sequence![
            Action::NonCanonical,
            arguments_key,
            Action::ExpectAnyTool,
            arguments,
            extras.clone(),
            comma(),
            key(name_key),
            name
        ];
        let first_extras = sequence![Action::NonCanonical, extra, comma()].many();
        sequence!["{", gap(), first_extras, choice![name_first, name_last], extras, gap(), "}"]
    }

    /// The arguments of a tagged call, with its `end` and `suffix`.
    ///
    /// A raw string may hold any tag. It ends at the first closing tag that is followed by a whole tag of the next key,
    /// or by all that ends the call.
    fn tagged_arguments(self, tags: Tagged, end: &str, suffix: Rule) -> Rule {
        let (key_open, key_close) = tags.key.split_once('…').expect("it has a key in it");
        let (key_close, value_open) = key_close.split_at(key_close.find('·').unwrap_or(key_close.len()));
        let next = sequence![JsonEvent::Key, tag_after_value(key_open)];
        let last = sequence![JsonEvent::End(Kind::Object), tag_after_value(end), suffix];

        let key = sequence![
            Action::BeginValue,
            fed(CharSet::except("\n")).lazily(),
            JsonEvent::EndKey,
            key_close,
            Control::EndValue
        ];
        let argument = sequence![key, pattern(value_open), self.tagged_value(tags), tags.value_end, gap()];
        let further = sequence![next.clone(), Control::EndValue, argument.clone()];
        let arguments = sequence![next, self.commit_at_name(), argument, further.many()];
        sequence![
            JsonEvent::Begin(Kind::Object),
            gap(),
            choice![sequence![arguments, last.clone(), Control::EndValue], last]
        ]
    }

    /// One argument's value, up to its closing tag.
    fn tagged_value(self, tags: Tagged) -> Rule {
        let json = self.values(Dialect::Json);
        let python = self.values(Dialect::Python);
        let spaced = |value: Rule| sequence![gap(), value, gap(), Action::BeginClosing];
        let first_newline = if tags.is_padded { choice!["\n", Rule::not_before("\n")] } else { Rule::EMPTY };
        let last_newline = if tags.is_padded { Rule::from("\n").optional() } else { Rule::EMPTY };
        let string_end = sequence![Action::BeginClosing, JsonEvent::End(Kind::String), last_newline];
        let string = sequence![first_newline, fed(CharSet::any()).lazily(), string_end];
        let alternatives = match tags.flags {
            Some([is_string, is_other]) => {
                choice![
                    sequence![JsonEvent::Begin(Kind::String), is_string, string],
                    sequence![is_other, spaced(verbatim(json.any()))]
                ]
            }
            // Templates print some values as Python does. That reading of a list or a map is for where no string may
            // be.
            None => {
                let other = |value: Rule| sequence![Action::MayBeOtherThanString, spaced(value)];
                let typed =
                    choice![verbatim(json.other_than_string()), sequence![Action::NonCanonical, python.constant()]];
                let as_printed = sequence![Action::NonCanonical, other(python.other_than_string())];
                sequence![
                    Action::Untyped,
                    choice![other(typed), sequence![JsonEvent::Begin(Kind::String), string], as_printed]
                ]
            }
        };
        sequence![Action::BeginValue, alternatives]
    }

    /// A tool's name, without quotes.
    pub fn bare_name(self) -> Rule {
        sequence![Action::BeginName(self.names), fed(CharSet::any()).repeat(1, None), self.end_name()]
    }

    pub fn values(self, dialect: Dialect) -> Values {
        Values { dialect, first_rule: self.first_rule }
    }

    /// The action at the end of a tool's name. While a call may still turn out to be text, no token can be rejected for
    /// it, so its arguments are checked only if its tool is strict.
    fn end_name(self) -> Action {
        Action::EndName { checks_all: self.commitment != Commitment::AtEnd }
    }

    /// The rule that makes the text a call in front of its name, if that is the commitment.
    pub fn commit_before_name(self) -> Rule {
        if self.commitment == Commitment::BeforeName { Control::Commit.into() } else { Rule::EMPTY }
    }

    /// The rule that makes the text a call once it has named a declared tool, unless the commitment is later.
    pub fn commit_at_name(self) -> Rule {
        if self.commitment == Commitment::AtEnd { Rule::EMPTY } else { Control::CommitIfDeclared.into() }
    }
}

/// The rule of a [pattern](crate::tags) that has no name in it.
fn pattern(text: &str) -> Rule {
    let part = |part: &str| match part.chars().last() {
        Some('·') => sequence![part.trim_end_matches('·'), gap()],
        Some('¤') => sequence![part.trim_end_matches('¤'), id()],
        _ => part.into(),
    };
    Rule::Sequence(text.split_inclusive(['·', '¤']).map(part).collect())
}

/// A call's id, which is read and dropped.
fn id() -> Rule {
    Rule::Char(CharSet::new([('0', '9'), ('A', 'Z'), ('a', 'z'), ('_', '_'), ('-', '-')], false))
        .repeat(1, Some(MAX_ID_CHARACTERS))
}

/// A tag that follows a value's closing tag. After its first two characters, it is certain which tag it is: that of the
/// next key, or the end of the call.
fn tag_after_value(tag: &str) -> Rule {
    let (first, rest) = tag.split_at(tag.char_indices().nth(2).map_or(tag.len(), |(index, _)| index));
    sequence![first, Control::ClosingIsCertain, rest]
}
