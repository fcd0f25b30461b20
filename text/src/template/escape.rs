//! Escapes special tokens: keeps a conversation's text from being tokenized as them, which would let it forge a turn.
//!
//! A template sees each reserved text broken up by a mark, which the tokenizer drops once it has cut out the special
//! tokens. That misses a token which is put together while rendering, as from a template's `<`, a schema's key and the
//! template's `>`. So a conversation is rendered a second time, under a [guard](Escaper::guarding) that lets no token
//! begin in its text, end in it or pass through it. If the first rendering has a token that the second lacks, the
//! second is used.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::tags::ReasoningTags;
use crate::tokenizer::Reserved;
use crate::{Error, Result};

/// Characters that occur nowhere in a conversation or its template, not even as JSON escapes.
#[derive(Clone, Copy)]
pub(crate) struct Marks {
    /// The mark that breaks up reserved text.
    pub breaker: char,
    /// The mark at the end of a message that the reply continues.
    pub cut: char,
    /// The mark on each side of an image's number.
    pub frame: char,
}

impl Marks {
    /// Chooses marks that occur in none of these texts.
    pub fn absent_from<'t>(texts: impl Iterator<Item = &'t str>) -> Result<Self> {
        static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?i-u)\\u(d[89ab][0-9a-f]{2})\\+u(d[c-f][0-9a-f]{2})").expect("the pattern is valid")
        });
        let mut used = HashSet::new();
        for text in texts {
            used.extend(text.chars().filter(|character| character.len_utf16() == 2));
            for escape in ESCAPE.captures_iter(text) {
                let units = escape.extract::<2>().1.map(|unit| u16::from_str_radix(unit, 16).unwrap_or_default());
                used.extend(char::decode_utf16(units).flatten());
            }
        }
        // Private-use and unassigned characters, which normalisers and templates pass through untouched.
        let candidates = ('\u{F0000}'..='\u{10FFFF}').chain('\u{40000}'..'\u{E0000}');
        match Vec::from_iter(candidates.filter(|character| !used.contains(character)).take(3))[..] {
            [breaker, cut, frame] => Ok(Self { breaker, cut, frame }),
            _ => Err(Error::Invalid("the conversation holds every private-use and unassigned character".into())),
        }
    }

    pub fn all(self) -> [char; 3] {
        [self.breaker, self.cut, self.frame]
    }
}

/// Escapes the texts of a conversation, by putting a mark inside everything that could become a reserved token.
pub(crate) struct Escaper<'a> {
    reserved: &'a Reserved<'a>,
    mark: char,
    /// The characters with which the guarded tokens begin. A mark is put after each.
    first_characters: Vec<char>,
    /// The characters with which the guarded tokens end. A mark is put before each.
    last_characters: Vec<char>,
    /// The guarded tokens that the template may begin and leave for a value to continue, in lower case.
    unfinished: Vec<String>,
}

impl<'a> Escaper<'a> {
    /// An escaper that breaks up only whole reserved texts, so that a template treats all other text as it does in
    /// `transformers`.
    pub fn new(reserved: &'a Reserved<'a>, mark: char) -> Self {
        Self { reserved, mark, first_characters: Vec::new(), last_characters: Vec::new(), unfinished: Vec::new() }
    }

    /// An escaper that also breaks up whatever could become part of these tokens, under the template with this source.
    pub fn guarding(&self, tokens: &[&str], source: &str) -> Self {
        let whole: HashSet<usize> = self.reserved.find(source).map(|found| found.start).collect();
        let is_unfinished = |token: &str| {
            let starts = source.match_indices(&token[..token.ceil_char_boundary(1)]).map(|(offset, _)| offset);
            starts.filter(|offset| !whole.contains(offset)).any(|offset| {
                let common = source[offset..].chars().zip(token.chars()).take_while(|(ours, theirs)| ours == theirs);
                let length: usize = common.map(|(character, _)| character.len_utf8()).sum();
                // These end a literal, or open an expression or a placeholder within one.
                source[offset + length..].trim_start().starts_with(['\'', '"', '{', '%'])
            })
        };
        let distinct = |pick: fn(&&str) -> Option<char>| {
            Vec::from_iter(HashSet::<char>::from_iter(tokens.iter().filter_map(pick)))
        };
        Self {
            first_characters: distinct(|token| token.chars().next()),
            last_characters: distinct(|token| token.chars().next_back()),
            unfinished: tokens.iter().filter(|token| is_unfinished(token)).map(|token| token.to_lowercase()).collect(),
            ..*self
        }
    }

    /// Escapes a text.
    pub fn text(&self, text: &str) -> String {
        let starts = self.reserved.find(text).map(|found| found.start);
        let mut starts = Vec::from_iter(starts.chain(self.inside_token(text)));
        starts.sort_unstable();
        if starts.is_empty() && self.first_characters.is_empty() {
            return text.to_owned();
        }
        let mut escaped = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            if self.last_characters.contains(&character) {
                escaped.push(self.mark);
            }
            escaped.push(character);
            if self.first_characters.contains(&character) || starts.binary_search(&offset).is_ok() {
                escaped.push(self.mark);
            }
        }
        escaped
    }

    /// Escapes every string and key in a JSON value.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(members) => members.iter().map(|(key, value)| (self.text(key), self.json(value))).collect(),
            scalar => scalar.clone(),
        }
    }

    /// Splits an earlier reply into the block of reasoning that opens it, escaped, and the rest, unescaped. The block
    /// keeps its tags, which templates look for, unless they are special tokens. With `is_unfinished`, it may lack its
    /// closing tag.
    pub fn reasoning_block<'t>(
        &self,
        reply: &'t str,
        reasoning_tags: ReasoningTags,
        is_unfinished: bool,
    ) -> (String, &'t str) {
        let is_special = |tag| self.reserved.find(tag).any(|found| found.is_special);
        let opened = reply.trim_start().strip_prefix(reasoning_tags.open);
        let Some(rest) = opened.filter(|_| !is_special(reasoning_tags.open) && !is_special(reasoning_tags.close))
        else {
            return (String::new(), reply);
        };
        let opening = &reply[..reply.len() - rest.len()];
        match rest.split_once(reasoning_tags.close) {
            Some((reasoning, answer)) => ([opening, &self.text(reasoning), reasoning_tags.close].concat(), answer),
            None if is_unfinished => (opening.to_owned(), rest),
            None => (String::new(), reply),
        }
    }

    /// The offset of the first character of `text` after white space, if all of it could stand in the middle of a
    /// guarded token.
    fn inside_token(&self, text: &str) -> Option<usize> {
        let word = text.trim();
        let is_inside = |token: &String| word.len() < token.len() && token.contains(&word.to_lowercase());
        (!word.is_empty() && self.unfinished.iter().any(is_inside)).then(|| text.len() - text.trim_start().len())
    }
}
