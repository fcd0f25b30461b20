//! Guided decoding: grammars over characters, which both parse a reply and decide which tokens may continue it.
//!
//! A grammar is a tree of [`Rule`]s with [`Action`]s among its leaves. It compiles to a [`Program`], which a
//! [`Matcher`] runs along all of its paths at once, as a Pike VM does for a regular expression. The actions check
//! values against their JSON Schemas and write the reply's parts, so what the constraint admits and what the parser
//! reads cannot differ.

mod action;
mod compiled;
mod environment;
mod json_escapes;
mod mask;
mod matcher;
mod output;
mod program;
mod rule;
mod source;
mod thread;

use std::sync::Arc;

pub(crate) use action::{Action, Channel, Control, Names};
pub(crate) use compiled::{CallableTool, CompiledGrammar};
pub(crate) use mask::{Probe, allowed_tokens};
pub(crate) use matcher::Matcher;
pub(crate) use output::{Log, OutputEvent};
pub(crate) use program::Program;
pub(crate) use rule::{CharSet, Rule, choice, sequence};
use serde_json::{Value, json};

use crate::schema::parse_regex;
use crate::{Error, Result};

/// The maximum size of a grammar's source, or of all the texts of a choice.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// The JSON format that an answer must have.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JsonFormat {
    /// The JSON Schema that the answer must match.
    pub schema: Value,
    /// Whether a keyword that cannot be enforced is an error. Otherwise that keyword alone is left out.
    pub strict: bool,
}

impl JsonFormat {
    /// The format of values that match a schema, which is enforced strictly.
    pub fn new(schema: Value) -> Self {
        Self { schema, strict: true }
    }

    /// The format of any JSON object, also known as JSON mode.
    pub fn object() -> Self {
        Self::new(json!({"type": "object"}))
    }
}

/// A grammar that an answer must match. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// The rules, which call each other by index. The first matches the whole answer.
    pub(crate) rules: Arc<[Rule]>,
}

impl Grammar {
    /// The grammar of the texts that a regular expression matches from their beginning to their end. The expression is
    /// read as JavaScript would read it, and may have no lookaround and no backreference.
    pub fn regex(pattern: &str) -> Result<Self> {
        let rule = parse_regex(pattern).and_then(|regex| source::rule_of_regex(&regex));
        Self::new("regular expression", rule.map(|rule| vec![rule]))
    }

    /// The grammar that matches exactly one of these texts.
    pub fn choice(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let texts = Vec::from_iter(texts.into_iter().map(|text| text.as_ref().to_owned()));
        let size = check_size(texts.iter().map(|text| text.len() + 1).sum());
        Self::new("choice", size.map(|()| vec![source::rule_of_texts(texts)]))
    }

    /// Parses a context-free grammar in GBNF, which starts at `root`, or in Lark, which starts at `start`.
    pub fn parse(source: &str) -> Result<Self> {
        Self::new("grammar", check_size(source.len()).and_then(|()| source::parse(source)))
    }

    fn new(kind: &str, rules: std::result::Result<Vec<Rule>, String>) -> Result<Self> {
        let checked = rules.and_then(|rules| {
            Program::compile(&Rule::Call(0), &rules)?;
            Ok(Self { rules: source::without_dead_ends(rules)?.into() })
        });
        checked.map_err(|cause| Error::Grammar(format!("the {kind} cannot be enforced: {cause}")))
    }
}

fn check_size(bytes: usize) -> std::result::Result<(), String> {
    if bytes > MAX_SOURCE_BYTES {
        Err(format!("it has {bytes} bytes, and the limit is {MAX_SOURCE_BYTES}"))
    } else {
        Ok(())
    }
}
