//! The grammars of values: JSON, and the dialects in which some models write arguments.

use crate::grammar::{Action, CharSet, Control, Rule, choice, sequence};
use crate::schema::{JsonEvent, Kind};
use crate::tags::GEMMA_QUOTE;

/// JSON's white space.
pub(super) const SPACE: &str = " \t\r\n";

/// A syntax for values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Json,
    /// Keys are bare, and strings are raw between [`GEMMA_QUOTE`]s.
    Gemma,
    /// Strings may have single quotes, and the constants have capitals.
    Python,
}

impl Dialect {
    /// The recursive rule for a value in each dialect, which [`Values::any`] calls. They must be placed after the
    /// grammar's first `first` rules.
    pub fn rules(first: usize) -> [Rule; 3] {
        [Self::Json, Self::Gemma, Self::Python].map(|dialect| {
            let values = Values { dialect, first_rule: first };
            choice![values.string(), values.other_than_string()]
        })
    }
}

/// Builds the grammar rules for values in one dialect.
#[derive(Clone, Copy)]
pub(super) struct Values {
    pub dialect: Dialect,
    /// The index of the first of [`Dialect::rules`] in the grammar.
    pub first_rule: usize,
}

impl Values {
    /// A value of any type.
    pub fn any(self) -> Rule {
        Rule::Call(self.first_rule + self.dialect as usize)
    }

    pub fn other_than_string(self) -> Rule {
        choice![self.object(), self.array(), number(), self.constant()]
    }

    /// An object with any members.
    pub fn object(self) -> Rule {
        let key = match self.dialect {
            Dialect::Json => quoted('"', JsonEvent::EndKey),
            Dialect::Python => choice![quoted('"', JsonEvent::EndKey), quoted('\'', JsonEvent::EndKey)],
            Dialect::Gemma => gemma_key(),
        };
        self.list(Kind::Object, ["{", "}"], JsonEvent::Key, sequence![key, gap(), ":", gap(), self.any()])
    }

    /// An object as the arguments of a call in Python.
    pub fn keyword_arguments(self) -> Rule {
        let key = fed(CharSet::except("=,()\"' \t\r\n")).repeat(1, None);
        self.list(
            Kind::Object,
            ["(", ")"],
            JsonEvent::Key,
            sequence![key, JsonEvent::EndKey, gap(), "=", gap(), self.any()],
        )
    }

    fn array(self) -> Rule {
        self.list(Kind::Array, ["[", "]"], JsonEvent::Item, self.any())
    }

    /// An array or an object. `next` is the event in front of each entry. It comes before the comma, so that a comma is
    /// rejected if no entry may follow.
    fn list(self, kind: Kind, [open, close]: [&str; 2], next: JsonEvent, entry: Rule) -> Rule {
        let entry = sequence![entry, gap()];
        let entries = sequence![next, entry.clone(), sequence![next, ",", gap(), entry].many()];
        sequence![JsonEvent::Begin(kind), open, gap(), entries.optional(), JsonEvent::End(kind), close]
    }

    /// `true`, `false` or `null`.
    pub fn constant(self) -> Rule {
        let spelled = |words: [&str; 3]| {
            let kinds = [Kind::True, Kind::False, Kind::Null];
            Rule::Choice(
                kinds.into_iter().zip(words).map(|(kind, word)| sequence![JsonEvent::Begin(kind), word]).collect(),
            )
        };
        let json = spelled(["true", "false", "null"]);
        let python = spelled(["True", "False", "None"]);
        match self.dialect {
            Dialect::Json => json,
            Dialect::Gemma => choice![json, sequence![Action::NonCanonical, python]],
            Dialect::Python => choice![python, sequence![Action::NonCanonical, json]],
        }
    }

    fn string(self) -> Rule {
        let end = JsonEvent::End(Kind::String);
        let spelling = match self.dialect {
            Dialect::Json => quoted('"', end),
            // LFM2's template leaves line breaks and tabs as they are.
            Dialect::Python => Rule::Choice(['"', '\''].map(|quote| quoted_with(quote, "\t\r\n", end)).into()),
            Dialect::Gemma => choice![gemma_string(end, ",}]"), sequence![Action::NonCanonical, quoted('"', end)]],
        };
        sequence![JsonEvent::Begin(Kind::String), spelling]
    }
}

/// Optional white space, of a bounded length.
pub(super) fn gap() -> Rule {
    sequence![Rule::one_of(SPACE), Action::LimitSpace].many()
}

/// One character, which is added to the open number, string, key or name.
pub(super) fn fed(set: CharSet) -> Rule {
    sequence![set, Action::Feed]
}

/// A value in JSON, which is passed on exactly as it is written.
pub(super) fn verbatim(json: Rule) -> Rule {
    sequence![Action::Verbatim(true), json, Action::Verbatim(false)]
}

/// A text between quotes, with JSON's escapes. The escape of half a surrogate pair spells no character, and is refused.
pub(super) fn quoted(quote: char, end: impl Into<Rule>) -> Rule {
    quoted_with(quote, "", end)
}

/// Like [`quoted`], but the control characters in `unescaped` may also appear unescaped.
fn quoted_with(quote: char, unescaped: &str, end: impl Into<Rule>) -> Rule {
    let digit = |digits: &str| sequence![Rule::one_of(digits), Action::HexDigit];
    let any_digit = || digit("0123456789abcdefABCDEF");
    let surrogate = |second: &str| sequence![digit("dD"), digit(second), any_digit(), any_digit()];
    let pair = sequence![surrogate("89abAB"), "\\u", surrogate("cdefCDEF")];
    let escape = choice![
        sequence![Rule::one_of(&format!("{quote}\"\\/bfnrt")), Action::FeedEscape],
        sequence!["u", choice![any_digit().repeat(4, Some(4)), pair], Action::FeedHex],
    ];
    let escaped = ('\0'..' ').filter(|&control| !unescaped.contains(control)).chain(['\\', quote]);
    let plain = CharSet::except(&String::from_iter(escaped));
    let quote = Rule::from(quote.to_string().as_str());
    sequence![quote.clone(), choice![fed(plain), sequence![Action::BeginEscape, "\\", escape]].many(), end, quote]
}

/// A number in JSON's syntax, which all dialects share.
fn number() -> Rule {
    let one_of = |characters: &str| fed(CharSet::of(characters));
    let digits = |min: u32| one_of("0123456789").repeat(min, None);
    sequence![
        JsonEvent::Begin(Kind::Number),
        one_of("-").optional(),
        choice![one_of("0"), sequence![one_of("123456789"), digits(0)]],
        sequence![one_of("."), digits(1)].optional(),
        sequence![one_of("eE"), one_of("+-").optional(), digits(1)].optional(),
        Rule::not_before("0123456789.eE"),
        JsonEvent::End(Kind::Number),
    ]
}

/// A raw string in Gemma's quotes. A quote ends it only in front of one of `followers`.
fn gemma_string(end: JsonEvent, followers: &str) -> Rule {
    let follower = Rule::Before { next: CharSet::of(followers), or_end: false };
    let closing = sequence![
        Action::BeginClosing,
        end,
        GEMMA_QUOTE,
        Control::ClosingIsCertain,
        gap(),
        follower,
        Control::EndValue
    ];
    sequence![GEMMA_QUOTE, Action::BeginValue, fed(CharSet::any()).lazily(), closing]
}

/// A key in Gemma's dialect. The template leaves keys bare, but the model sometimes quotes them as JSON or Python
/// would.
fn gemma_key() -> Rule {
    let first = fed(CharSet::except(":,{}[]<\"' \t\r\n"));
    let further = sequence![fed(CharSet::of(" ")).many(), fed(CharSet::except(":,{}[] \t\r\n"))];
    let in_quotes = choice![quoted('"', JsonEvent::EndKey), quoted('\'', JsonEvent::EndKey)];
    choice![
        sequence![first, further.many(), JsonEvent::EndKey],
        gemma_string(JsonEvent::EndKey, ":"),
        sequence![Action::NonCanonical, in_quotes]
    ]
}
