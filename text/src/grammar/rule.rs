//! The syntax tree in which a grammar is written.

use std::sync::Arc;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{Action, Control};
use crate::schema::JsonEvent;

/// A set of characters. Clones share their ranges.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CharSet {
    /// A bit for each ASCII character in the set.
    ascii: u128,
    /// The inclusive ranges that reach beyond ASCII, sorted and disjoint.
    ranges: Arc<[(char, char)]>,
}

impl CharSet {
    pub fn new(ranges: impl IntoIterator<Item = (char, char)>, is_negated: bool) -> Self {
        let mut class = ClassUnicode::new(ranges.into_iter().map(|(first, last)| ClassUnicodeRange::new(first, last)));
        if is_negated {
            class.negate();
        }
        let codes = class.iter().flat_map(|range| u32::from(range.start())..=u32::from(range.end()).min(0x7f));
        let ranges = class.iter().filter(|range| !range.end().is_ascii()).map(|range| (range.start(), range.end()));
        Self { ascii: codes.fold(0, |bits, code| bits | 1 << code), ranges: ranges.collect() }
    }

    pub fn of(characters: &str) -> Self {
        Self::new(characters.chars().map(|character| (character, character)), false)
    }

    pub fn except(characters: &str) -> Self {
        Self::new(characters.chars().map(|character| (character, character)), true)
    }

    pub fn any() -> Self {
        Self::except("")
    }

    pub fn contains(&self, character: char) -> bool {
        if character.is_ascii() {
            return self.ascii >> u32::from(character) & 1 == 1;
        }
        let range = self.ranges.get(self.ranges.partition_point(|&(_, last)| last < character));
        range.is_some_and(|&(first, _)| first <= character)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ascii == 0 && self.ranges.is_empty()
    }

    /// A bit for each ASCII character in the set. The last bit also stands for all the others.
    pub(super) fn summary(&self) -> u128 {
        self.ascii | u128::from(!self.ranges.is_empty()) << 0x7f
    }

    /// The ranges that reach beyond ASCII.
    pub(super) fn wide_ranges(&self) -> &Arc<[(char, char)]> {
        &self.ranges
    }
}

/// A grammar expression. Where several paths through a rule match a text, the preferred one decides how the text is
/// parsed.
#[derive(Clone, Debug)]
pub(crate) enum Rule {
    /// Matches one character of the set.
    Char(CharSet),
    /// A lookahead: matches nothing, provided that the next character is in the set, or that the text ends and `or_end`
    /// is set.
    Before {
        next: CharSet,
        or_end: bool,
    },
    /// A lookbehind: matches nothing, provided that the last character is in the set, or that there has been none.
    After(CharSet),
    Act(Action),
    Control(Control),
    Sequence(Vec<Rule>),
    /// Matches any of the rules, and prefers earlier ones.
    Choice(Vec<Rule>),
    /// Matches `body` from `min` to `max` times, where `None` is no bound. It prefers more, unless it is lazy.
    Repeat {
        body: Box<Rule>,
        min: u32,
        max: Option<u32>,
        is_lazy: bool,
    },
    /// Matches another rule of the grammar, by its index.
    Call(usize),
}

impl Rule {
    pub const EMPTY: Self = Self::Sequence(Vec::new());

    /// Matches nothing, provided that the text ends here.
    pub fn end() -> Self {
        Self::Before { next: CharSet::of(""), or_end: true }
    }

    pub fn one_of(characters: &str) -> Self {
        Self::Char(CharSet::of(characters))
    }

    /// Matches nothing, provided that none of these characters comes next.
    pub fn not_before(characters: &str) -> Self {
        Self::Before { next: CharSet::except(characters), or_end: true }
    }

    pub fn repeat(self, min: u32, max: Option<u32>) -> Self {
        Self::Repeat { body: self.into(), min, max, is_lazy: false }
    }

    pub fn optional(self) -> Self {
        self.repeat(0, Some(1))
    }

    /// Matches this rule any number of times, and prefers more.
    pub fn many(self) -> Self {
        self.repeat(0, None)
    }

    /// Matches this rule any number of times, and prefers fewer.
    pub fn lazily(self) -> Self {
        Self::Repeat { body: self.into(), min: 0, max: None, is_lazy: true }
    }
}

impl From<&str> for Rule {
    fn from(text: &str) -> Self {
        Self::Sequence(
            text.chars().map(|character| Self::Char(CharSet::new([(character, character)], false))).collect(),
        )
    }
}

impl From<CharSet> for Rule {
    fn from(set: CharSet) -> Self {
        Self::Char(set)
    }
}

impl From<Action> for Rule {
    fn from(action: Action) -> Self {
        Self::Act(action)
    }
}

impl From<JsonEvent> for Rule {
    fn from(event: JsonEvent) -> Self {
        Self::Act(Action::Json(event))
    }
}

impl From<Control> for Rule {
    fn from(control: Control) -> Self {
        Self::Control(control)
    }
}

/// A [`Rule::Sequence`] of anything that converts to a rule.
macro_rules! sequence {
    ($($rule:expr),* $(,)?) => { $crate::grammar::Rule::Sequence(vec![$($rule.into()),*]) };
}

/// A [`Rule::Choice`] of anything that converts to a rule.
macro_rules! choice {
    ($($rule:expr),* $(,)?) => { $crate::grammar::Rule::Choice(vec![$($rule.into()),*]) };
}

pub(crate) use {choice, sequence};
