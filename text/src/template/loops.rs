//! Ends a template's loops once they have nothing left to do.
//!
//! Templates that are written for a Jinja without `break` set a flag instead, and idle through the rest of a loop. One
//! that searches so from every message, as Gemma 4's does, takes time quadratic in the length of the conversation.

use regex::Regex;

/// A statement, an expression or a comment.
struct Tag<'s> {
    start: usize,
    end: usize,
    /// A statement's words. An expression or a comment has none.
    words: Vec<&'s str>,
    /// Whether the tag opens with `{%-`.
    trims_before: bool,
    /// Whether the tag closes with `-%}`.
    trims_after: bool,
}

/// `source`, with a `break` in each loop that does nothing more once a flag in a namespace is set. It renders the same.
pub(super) fn with_breaks(source: &str) -> String {
    let pattern = Regex::new(r"(?s)\{#.*?#\}|\{\{.*?\}\}|\{%[-+]?(.*?)[-+]?%\}").expect("the pattern is valid");
    let tags = Vec::from_iter(pattern.captures_iter(source).map(|found| {
        let whole = found.get_match();
        Tag {
            start: whole.start(),
            end: whole.end(),
            words: found.get(1).map_or_else(Vec::new, |words| words.as_str().split_whitespace().collect()),
            trims_before: whole.as_str().starts_with("{%-"),
            trims_after: whole.as_str().ends_with("-%}"),
        }
    }));
    if tags.iter().any(|tag| tag.words == ["raw"]) {
        return source.to_owned();
    }
    let mut rewritten = String::new();
    let mut copied = 0;
    for index in 0..tags.len() {
        if let Some(flag) = idle_flag(source, &tags[index..]) {
            let body = tags[index + 1].start;
            rewritten.extend([&source[copied..body], "{%- if ", flag, " %}{% break %}{% endif -%}"]);
            copied = body;
        }
    }
    rewritten + &source[copied..]
}

/// The flag that makes a loop skip its whole body, if `tags` begin with such a loop.
fn idle_flag<'s>(source: &str, tags: &[Tag<'s>]) -> Option<&'s str> {
    /// Bounds the search for the end of a loop, and so the time that a template of nested loops takes to compile.
    const MAX_BODY_TAGS: usize = 1024;
    let [opening, test, rest @ ..] = tags else { return None };
    let ["for", variable, "in", ..] = opening.words[..] else { return None };
    let (flag, is_negated) = match test.words[..] {
        ["if", flag] => (flag, false),
        ["if", "not", flag] => (flag, true),
        _ => return None,
    };
    let (namespace, attribute) = flag.split_once('.')?;
    let is_name = |name: &str| name.chars().all(|character| character.is_alphanumeric() || character == '_');
    let is_flag = is_name(namespace) && is_name(attribute) && ![variable, "loop"].contains(&namespace);

    let mut depth = 0;
    let mut has_branches = false;
    let end = rest.iter().take(MAX_BODY_TAGS).position(|tag| {
        match tag.words.first().copied() {
            Some("if" | "for") => depth += 1,
            Some("endif" | "endfor") => depth -= 1,
            Some("elif" | "else") => has_branches |= depth == 0,
            _ => {}
        }
        depth < 0
    })?;
    let closing = rest.get(end + 1).filter(|tag| tag.words == ["endfor"])?;
    let is_silent = |left: &Tag, right: &Tag| {
        let gap = &source[left.end..right.start];
        gap.is_empty() || (gap.trim().is_empty() && (left.trims_after || right.trims_before))
    };
    let is_skipped = match is_negated {
        true => !has_branches,
        false => matches!(rest[0].words[..], ["elif" | "else", ..]) && is_silent(test, &rest[0]),
    };
    (is_flag && is_skipped && is_silent(opening, test) && is_silent(&rest[end], closing)).then_some(flag)
}
