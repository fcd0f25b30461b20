//! Parses regular expressions in JavaScript's dialect, which is the one that JSON Schema uses.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::rc::Rc;
use std::str::Chars;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::Hir;

use super::Refusal;
use super::budget::Budget;

const MAX_PATTERN_BYTES: usize = 8192;
const MAX_NESTING: u32 = 64;

/// A `pattern`: a text matches it if it matches, somewhere, each of the wanted parts and none of the others.
#[derive(Debug)]
pub(super) struct Pattern {
    pub source: String,
    pub parts: Vec<Part>,
}

/// One regular expression of a [`Pattern`], which a text must match or must not match.
#[derive(Debug)]
pub(super) struct Part {
    pub regex: Hir,
    pub is_wanted: bool,
}

impl Pattern {
    /// Parses a `pattern`. Lookaheads right after an opening `^` become parts of their own, since that is where zod and
    /// pydantic write them.
    pub fn parse(source: &str, budget: &mut Budget) -> Result<Self, Refusal> {
        // A Unicode property unfolds into hundreds of ranges.
        budget.spend(5 * source.len().min(MAX_PATTERN_BYTES) + 500 * source.to_lowercase().matches(r"\p").count())?;
        let mut parts = Vec::new();
        let mut rest = translate(source)?;
        while (rest.starts_with("^(?=") || rest.starts_with("^(?!"))
            && !outermost(&rest).any(|(_, character)| character == '|')
        {
            let Some((close, _)) = outermost(&rest).find(|&(_, character)| character == ')') else { break };
            parts.push(Part { regex: parse(&format!("^(?:{})", &rest[4..close]))?, is_wanted: &rest[3..4] == "=" });
            rest.replace_range(1..=close, "");
        }
        parts.push(Part { regex: parse(&rest)?, is_wanted: true });
        Ok(Self { source: source.to_owned(), parts })
    }
}

/// The patterns of one schema that have been parsed, or have failed to parse, by their source.
#[derive(Default)]
pub(super) struct PatternCache(BTreeMap<String, Result<Rc<Pattern>, Refusal>>);

impl PatternCache {
    /// The pattern with this source, which is parsed the first time that it is asked for.
    pub fn get(&mut self, source: &str, budget: &mut Budget) -> Result<Rc<Pattern>, Refusal> {
        let parse = || budget.share(|budget| Pattern::parse(source, budget)).map(Rc::new);
        self.0.entry(source.to_owned()).or_insert_with(parse).clone()
    }
}

/// Reads a regular expression that has no lookaround and no backreference.
pub(crate) fn parse_regex(source: &str) -> Result<Hir, String> {
    parse(&translate(source)?)
}

fn parse(translated: &str) -> Result<Hir, String> {
    ParserBuilder::new().nest_limit(MAX_NESTING).build().parse(translated).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        other => other.to_string(),
    })
}

/// The characters of a translated expression that are in no group and no class, with the brackets of the outermost
/// ones.
fn outermost(translated: &str) -> impl Iterator<Item = (usize, char)> {
    let mut groups = 0;
    let mut classes = 0;
    let mut is_escaped = false;
    translated.char_indices().filter(move |&(_, character)| {
        match character {
            _ if std::mem::take(&mut is_escaped) => return false,
            '\\' => is_escaped = true,
            '[' => classes += 1,
            ']' if classes > 0 => classes -= 1,
            '(' if classes == 0 => groups += 1,
            ')' if classes == 0 => groups -= 1,
            _ => {}
        }
        groups == 0 && classes == 0
    })
}

/// Rewrites what JavaScript and Rust read differently. In JavaScript `\d` and `\w` are ASCII, classes do not nest, and
/// a brace that begins no count is a character.
fn translate(source: &str) -> Result<String, String> {
    if source.len() > MAX_PATTERN_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_PATTERN_BYTES}", source.len()));
    }
    let mut characters = source.chars().peekable();
    let mut translated = String::new();
    let has_dot_flag = source
        .split("(?")
        .skip(1)
        .any(|group| group.chars().take_while(char::is_ascii_lowercase).any(|flag| flag == 's'));
    while let Some(character) = characters.next() {
        match character {
            '\\' => translated += &escape(&mut characters, false),
            '[' => translated += &class(&mut characters),
            '.' if !has_dot_flag => translated += r"[^\n\r\u2028\u2029]",
            '{' if !characters.peek().is_some_and(char::is_ascii_digit) => translated += r"\{",
            _ => translated.push(character),
        }
    }
    Ok(translated)
}

/// Translates what follows a `[`, up to its `]`.
fn class(characters: &mut Peekable<Chars>) -> String {
    let is_negated = characters.next_if_eq(&'^').is_some();
    if characters.next_if_eq(&']').is_some() {
        return if is_negated { r"[\s\S]" } else { r"[^\s\S]" }.to_owned();
    }
    let mut translated = if is_negated { "[^" } else { "[" }.to_owned();
    let mut may_begin_range = false;
    let mut is_in_range = false;
    while let Some(character) = characters.next() {
        let item = match character {
            ']' => return translated + "]",
            '-' if may_begin_range && !ends_no_range(characters.clone()) => {
                translated.push('-');
                may_begin_range = false;
                is_in_range = true;
                continue;
            }
            '\\' => escape(characters, true),
            _ => regex_syntax::escape(&character.to_string()),
        };
        let is_set = item.starts_with('[') || item.to_lowercase().starts_with(r"\p");
        may_begin_range = !std::mem::take(&mut is_in_range) && !is_set;
        translated += &item;
    }
    translated
}

/// Whether what follows a `-` in a class makes it a character.
fn ends_no_range(mut characters: Peekable<Chars>) -> bool {
    match characters.next() {
        Some('\\') => characters.next().is_some_and(|letter| "dDwWsSpP".contains(letter)),
        next => next == Some(']'),
    }
}

/// Translates what follows a backslash.
fn escape(characters: &mut Peekable<Chars>, is_in_class: bool) -> String {
    const SPACE: &str = r"\t-\r\p{Zs}\u2028\u2029\uFEFF";
    let Some(letter) = characters.next() else { return r"\".to_owned() };
    let negation = if letter.is_ascii_uppercase() { "^" } else { "" };
    match letter {
        'd' | 'D' => format!("[{negation}0-9]"),
        'w' | 'W' => format!("[{negation}0-9A-Za-z_]"),
        's' | 'S' => format!("[{negation}{SPACE}]"),
        'b' if is_in_class => r"\x08".to_owned(),
        '0' => r"\x00".to_owned(),
        'Z' => r"\z".to_owned(),
        'c' => characters.next().map_or_else(String::new, |letter| format!(r"\x{:02x}", u32::from(letter) % 32)),
        'p' | 'P' | 'u' | 'x' if characters.peek() == Some(&'{') => {
            format!(r"\{letter}{}}}", String::from_iter(characters.by_ref().take_while(|&next| next != '}')))
        }
        'u' | 'x' => {
            format!(r"\{letter}{}", String::from_iter(characters.by_ref().take(if letter == 'u' { 4 } else { 2 })))
        }
        _ if letter.is_ascii_alphanumeric() => format!(r"\{letter}"),
        _ => regex_syntax::escape(&letter.to_string()),
    }
}
