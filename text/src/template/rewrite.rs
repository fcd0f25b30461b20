//! Rewrites a template's source, so that minijinja renders it as Jinja2 does, and no more slowly.

use std::collections::HashSet;

use regex::{Captures, Regex};

use super::loops;

/// The filter that turns a lazy slice into a list, and leaves any other value as it is.
pub(super) const INDEXABLE: &str = "_indexable";

/// The source with every rewrite applied.
pub(super) fn for_minijinja(source: &str) -> String {
    let source = with_list_assignments(&with_plain_blocks(source));
    loops::with_breaks(&with_indexable_slices(&with_printed_operands(&source)))
}

/// Jinja2 reads every kind of line end as `\n`. `generation` blocks only mark text for training, so they become plain
/// blocks, which trim white space in the same way.
fn with_plain_blocks(source: &str) -> String {
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    generation.replace_all(&source.replace("\r\n", "\n").replace('\r', "\n"), "${1}with${2}").into_owned()
}

/// Turns `append` and `pop(0)` on a list in a namespace into assignments, since no list can be changed in place. Some of
/// Kimi K2's templates keep a queue of call ids in that way.
fn with_list_assignments(source: &str) -> String {
    let statement = r"\{%(?<open>[-+]?)\s*set\s+(?<result>\w+)\s*=\s*(?<list>\w+\.\w+)";
    let append = Regex::new(&format!(r"{statement}\.append\((?<item>[\w.]+)\)\s*(?<close>[-+]?)%\}}"));
    let pop = Regex::new(&format!(r"{statement}\.pop\(0\)\s*(?<close>[-+]?)%\}}"));
    let appended = append
        .expect("the pattern is valid")
        .replace_all(source, "{%$open set $list = ($list + [$item])|list %}{% set $result = none $close%}");
    pop.expect("the pattern is valid")
        .replace_all(&appended, "{%$open set $result = ${list}[0] %}{% set $list = ${list}[1:]|list $close%}")
        .into_owned()
}

/// Passes each variable that follows a `~` through the `string` filter, since the operator prints floats as Rust does.
fn with_printed_operands(source: &str) -> String {
    let tag = Regex::new(r"(?s)\{\{.*?\}\}|\{%.*?%\}").expect("the pattern is valid");
    let string_or_operand = Regex::new(r#"(?s)'(?:\\.|[^'\\])*(?:'|$)|"(?:\\.|[^"\\])*(?:"|$)|(~\s*[A-Za-z_][\w.]*)"#);
    let string_or_operand = string_or_operand.expect("the pattern is valid");
    let rewrite = |tag: &Captures| {
        let printed = string_or_operand.replace_all(&tag[0], |found: &Captures| {
            let rest = tag[0][found.get_match().end()..].trim_start();
            let is_whole = ["~", ")", "}}", "-}}", "%}", "-%}"].iter().any(|end| rest.starts_with(end));
            [&found[0], if found.get(1).is_some() && is_whole { "|string" } else { "" }].concat()
        });
        printed.into_owned()
    };
    tag.replace_all(source, rewrite).into_owned()
}

/// Makes a list of each slice that is kept in a variable and indexed. minijinja walks a slice from its start to find an
/// item, so a loop over the indices of `messages[1:]` would take quadratic time.
fn with_indexable_slices(source: &str) -> String {
    let assignment = Regex::new(r"(\{%[-+]?\s*set\s+(\w+)\s*=\s*[\w.]+\[[\w\s+-]*:[\w\s+-]*\])(\s*[-+]?%\})");
    let indexing = Regex::new(r"(\w+)\[").expect("the pattern is valid");
    let indexed: HashSet<&str> = indexing.captures_iter(source).map(|found| found.extract::<1>().1[0]).collect();
    let rewrite = |found: &Captures| match found.extract() {
        (_, [statement, name, end]) if indexed.contains(name) => format!("{statement}|{INDEXABLE}{end}"),
        (whole, _) => whole.to_owned(),
    };
    assignment.expect("the pattern is valid").replace_all(source, rewrite).into_owned()
}
