//! Reserved texts: the tokens and tags that give a prompt its structure, and that must therefore never come from a
//! conversation's own text.

use std::collections::{BTreeMap, HashSet};

use aho_corasick::AhoCorasick;

use crate::tags::TAGS;
use crate::{Error, Result};

/// Why a text is reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// An added token that may be ordinary text, such as `<table>`. It is reserved only if the template writes it.
    Added,
    /// A tag of reasoning or calls, whether or not it is a token.
    Tag,
    /// A special token, an end token, or an added token of their form, such as DeepSeek's `<｜User｜>`.
    Special,
}

/// Finds every text that some template may reserve.
pub(super) struct ReservedTextFinder {
    texts: Vec<(String, Kind)>,
    finder: AhoCorasick,
}

impl ReservedTextFinder {
    pub fn new(pipeline: &tokenizers::Tokenizer, ends: &[u32]) -> Result<Self> {
        let mut kinds = BTreeMap::from(TAGS.map(|tag| (tag, Kind::Tag)));
        for (id, token) in pipeline.get_added_vocabulary().get_added_tokens_decoder() {
            let text = token.content.as_str();
            let has_bars = (text.starts_with("<|") || text.starts_with("<｜")) && !TAGS.contains(&text);
            if token.special || ends.contains(id) || has_bars {
                kinds.insert(text, Kind::Special);
            } else if text.contains(['<', '[', '|', '｜']) && text.chars().nth(1).is_some() {
                kinds.entry(text).or_insert(Kind::Added);
            }
        }
        kinds.remove("");
        let finder = AhoCorasick::new(kinds.keys()).map_err(Error::tokenizer)?;
        Ok(Self { texts: kinds.into_iter().map(|(text, kind)| (text.to_owned(), kind)).collect(), finder })
    }

    /// The texts that are reserved under the template with this source.
    pub fn reserved(&self, source: &str) -> Reserved<'_> {
        let written = self.finder.find_overlapping_iter(source).map(|found| found.pattern().as_usize());
        Reserved { reserved_finder: self, written: written.collect() }
    }
}

/// The texts that, under one template, may come only from the template's own literals.
pub(crate) struct Reserved<'a> {
    reserved_finder: &'a ReservedTextFinder,
    /// The indices of the texts that the template's source holds.
    written: HashSet<usize>,
}

/// One occurrence of a reserved text in another text.
pub(crate) struct Occurrence<'a> {
    /// The offset at which the occurrence begins, in bytes.
    pub start: usize,
    pub text: &'a str,
    /// Whether it is a special token, and not merely a tag or an added one.
    pub is_special: bool,
}

impl<'a> Reserved<'a> {
    /// Every occurrence in `text`, overlapping ones included.
    pub fn find(&self, text: &str) -> impl Iterator<Item = Occurrence<'a>> {
        self.reserved_finder.finder.find_overlapping_iter(text).filter_map(|found| {
            let index = found.pattern().as_usize();
            let (text, kind) = &self.reserved_finder.texts[index];
            let occurrence = Occurrence { start: found.start(), text, is_special: *kind == Kind::Special };
            (*kind != Kind::Added || self.written.contains(&index)).then_some(occurrence)
        })
    }

    /// How often `text` holds each reserved text.
    pub fn count(&self, text: &str) -> BTreeMap<&'a str, usize> {
        let mut counts = BTreeMap::new();
        for occurrence in self.find(text) {
            *counts.entry(occurrence.text).or_default() += 1;
        }
        counts
    }
}
