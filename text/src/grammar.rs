//! Grammars over characters, which both parse a reply and decide which tokens may continue it.
//!
//! A grammar is a tree of [`Rule`]s with [`Action`]s among its leaves. It compiles to a [`Program`], which a [`Machine`]
//! runs along all of its paths at once. The actions check values against their schemas and write the reply's parts, so
//! what a constraint admits and what the parser reads cannot differ.

mod action;
mod context;
mod escapes;
mod machine;
mod mask;
mod output;
mod program;
mod rule;
mod scene;
mod source;
mod thread;

use std::sync::Arc;

pub(crate) use action::{Action, Channel, Control, Names};
pub(crate) use context::{Context, Offer};
pub(crate) use machine::Machine;
pub(crate) use mask::{Probe, Vocabulary};
pub(crate) use output::{Event, Log};
pub(crate) use program::Program;
pub(crate) use rule::{CharSet, Rule, choice, sequence};
use serde_json::{Value, json};

use crate::schema::parse_regex;
use crate::{Error, Result};

/// The size of a grammar's source, or of all the texts of a choice.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// The JSON that an answer must be.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JsonFormat {
    /// A JSON Schema.
    pub schema: Value,
    /// Whether a keyword that cannot be enforced is an error. Otherwise that keyword alone is left out.
    pub strict: bool,
}

impl JsonFormat {
    /// Values that match a schema, strictly.
    pub fn new(schema: Value) -> Self {
        Self { schema, strict: true }
    }

    /// Any object.
    pub fn object() -> Self {
        Self::new(json!({"type": "object"}))
    }
}

/// The language that an answer must be in. Clones share everything.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// The first is the whole answer. They call each other by index.
    pub(crate) rules: Arc<[Rule]>,
}

impl Grammar {
    /// The texts that a regular expression matches from their beginning to their end. It is read as JavaScript would
    /// read it, and may have no lookaround and no backreference.
    pub fn regex(pattern: &str) -> Result<Self> {
        let rule = parse_regex(pattern).and_then(|regex| source::rule_of_regex(&regex));
        Self::new("regular expression", rule.map(|rule| vec![rule]))
    }

    /// Exactly one of these texts.
    pub fn choice(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let texts = Vec::from_iter(texts.into_iter().map(|text| text.as_ref().to_owned()));
        let size = check_size(texts.iter().map(|text| text.len() + 1).sum());
        Self::new("choice", size.map(|()| vec![source::rule_of_texts(texts)]))
    }

    /// A context-free grammar: GBNF, which starts at `root`, or Lark, which starts at `start`.
    pub fn parse(source: &str) -> Result<Self> {
        Self::new("grammar", check_size(source.len()).and_then(|()| source::parse(source)))
    }

    fn new(kind: &str, rules: std::result::Result<Vec<Rule>, String>) -> Result<Self> {
        let checked = rules.and_then(|rules| {
            Program::compile(&Rule::Call(0), &rules)?;
            Ok(Self { rules: source::without_dead_ends(rules)?.into() })
        });
        checked.map_err(|why| Error::Grammar(format!("the {kind} cannot be enforced: {why}")))
    }
}

fn check_size(bytes: usize) -> std::result::Result<(), String> {
    if bytes > MAX_SOURCE_BYTES {
        Err(format!("it has {bytes} bytes, and the limit is {MAX_SOURCE_BYTES}"))
    } else {
        Ok(())
    }
}
