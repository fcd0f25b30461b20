//! Writes grammars in llguidance's dialect of Lark.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::markup::MOST_SPACES;

/// A terminal for any text.
pub(super) const ANY: &str = "/(?s:.*)/";

/// Each method defines a symbol, unless an equal one exists, and returns its name.
#[derive(Default)]
pub(super) struct Lark {
    source: String,
    known: HashMap<(&'static str, String), String>,
    issued: usize,
}

impl Lark {
    pub fn terminal(&mut self, body: &str) -> String {
        self.symbol("T", "", body)
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.symbol("r", "", body)
    }

    /// A terminal that ends at its first match.
    pub fn until(&mut self, body: &str) -> String {
        self.symbol("u", "[lazy]", body)
    }

    pub fn json(&mut self, mut schema: Value, is_strict: bool) -> String {
        // Enough white space to indent with, and too little to get lost in.
        schema["x-guidance"] =
            json!({"whitespace_pattern": " |\\n[ \\t]{0,32}", "coerce_one_of": true, "lenient": !is_strict});
        self.rule(&format!("%json {schema}"))
    }

    /// A name for a rule that must be referred to before it can be [defined](Self::define).
    pub fn declare(&mut self) -> String {
        self.issued += 1;
        format!("d{}", self.issued)
    }

    pub fn define(&mut self, head: &str, body: &str) {
        writeln!(self.source, "{head}: {body}").expect("a string takes any text");
    }

    pub fn start(mut self, body: &str) -> String {
        self.define("start", body);
        self.source
    }

    fn symbol(&mut self, kind: &'static str, options: &str, body: &str) -> String {
        let key = (kind, body.to_owned());
        if !self.known.contains_key(&key) {
            let name = format!("{kind}{}", self.known.len());
            self.define(&format!("{name}{options}"), body);
            self.known.insert(key.clone(), name);
        }
        self.known[&key].clone()
    }
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// The body of a terminal for [patterns](crate::markup) with these names. Any name stands where they run out.
pub(super) fn pattern(patterns: &[&str], names: &[&str]) -> String {
    let (joined, mut names, mut pieces) = (patterns.concat(), names.iter(), Vec::new());
    for piece in joined.split_inclusive(['·', '…']) {
        let text = piece.trim_end_matches(['·', '…']);
        pieces.extend((!text.is_empty()).then(|| literal(text)));
        if piece.ends_with('·') {
            pieces.push(format!("/[ \\t\\r\\n]{{0,{MOST_SPACES}}}/"));
        } else if piece.ends_with('…') {
            pieces.push(names.next().map_or_else(|| r#"/[^<>"\n]{1,64}/"#.to_owned(), |name| literal(name)));
        }
    }
    pieces.join(" ")
}

/// Conditions on a rule's parameter, which has a bit for each member of an object that has appeared.
pub(super) struct Seen {
    pub required: String,
    pub all: String,
}

impl Seen {
    pub fn new(required: usize, all: usize) -> Self {
        let first = |count| if count == 0 { "true".to_owned() } else { format!("is_ones([0:{count}])") };
        Self { required: first(required), all: first(all) }
    }
}
