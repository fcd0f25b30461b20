//! Computes the token mask of guided decoding: the tokens that may continue a text.

use std::ops::RangeInclusive;

use super::{CompiledGrammar, Matcher};
use crate::Detokenizer;
use crate::tokenizer::{SortedToken, SortedVocabulary};

/// The limit on the work of one walk over the vocabulary, in the matcher's instructions.
const MAX_WORK: usize = 200_000;
/// If so many tokens are allowed that the walk reaches its limit, only this many of the likeliest are tried.
const MAX_CANDIDATES: usize = 2048;

/// A copy of a reply's state, on which tokens are tried.
#[derive(Clone)]
pub(crate) struct Probe<'a> {
    pub grammar: &'a CompiledGrammar,
    pub matcher: Matcher,
    pub decoder: Detokenizer,
    pub canonical_only: bool,
}

impl Probe<'_> {
    /// Reads some bytes, and adds the work that it took to `work`. It returns false if they are rejected, and the probe
    /// is then of no further use.
    pub fn read(&mut self, bytes: &[u8], work: &mut usize) -> bool {
        let Self { grammar, matcher, decoder, canonical_only } = self;
        let try_read = |character| {
            let is_read = matcher.try_read(grammar, character, *canonical_only);
            *work += matcher.cost;
            is_read
        };
        if !decoder.push_bytes(bytes).chars().all(try_read) {
            return false;
        } else if decoder.pending().is_empty() {
            return true;
        }
        // An incomplete character is allowed if some way to complete it is.
        let limit = *work + MAX_WORK;
        for character in grammar.samples(completions(decoder.pending())) {
            let mut trial = matcher.clone();
            let is_read = trial.try_read(grammar, character, *canonical_only);
            *work += trial.cost;
            if is_read || *work > limit {
                return is_read;
            }
        }
        false
    }

    /// Whether the text may end here.
    pub fn may_end(&self) -> bool {
        let mut matcher = self.matcher.clone();
        self.decoder
            .clone()
            .finish()
            .chars()
            .all(|character| matcher.try_read(self.grammar, character, self.canonical_only))
            && matcher.may_end(self.grammar, self.canonical_only)
    }

    /// A copy of this probe that has read `bytes`, unless they are rejected.
    fn after(&self, bytes: &[u8], work: &mut usize) -> Option<Self> {
        let first = char::from(bytes[0]);
        let is_plain = first.is_ascii() && first != ' ' && self.decoder.pending().is_empty();
        if is_plain && !self.matcher.may_read(self.grammar, first) {
            return None;
        }
        let mut probe = self.clone();
        probe.read(bytes, work).then_some(probe)
    }
}

/// The code points whose UTF-8 begins with these bytes, which are a character's valid but incomplete beginning.
fn completions(bytes: &[u8]) -> RangeInclusive<u32> {
    let length = bytes[0].leading_ones();
    let lead = u32::from(bytes[0]) & (0x7f >> length);
    let known = bytes[1..].iter().fold(lead, |code, &byte| code << 6 | u32::from(byte & 0x3f));
    let missing_bits = 6 * (length - bytes.len() as u32);
    let min_code = [0x80, 0x800, 0x1_0000][length as usize - 2];
    (known << missing_bits).max(min_code)..=((known + 1) << missing_bits) - 1
}

/// The tokens that may follow `probe`. If very many may, these are only the likeliest of them according to `logits`.
pub(crate) fn allowed_tokens(vocabulary: &SortedVocabulary, probe: &Probe, logits: &[f32]) -> Vec<u32> {
    let mut allowed = Vec::new();
    let mut work = 0;
    walk_trie(&vocabulary.tokens, 0, probe, &mut allowed, &mut work);
    if work <= MAX_WORK {
        return allowed;
    }
    let mut likeliest_allowed = Vec::new();
    for token in likeliest_tokens(vocabulary, logits) {
        likeliest_allowed.extend(probe.after(&token.bytes, &mut work).map(|_| token.id));
        if work > 2 * MAX_WORK {
            break;
        }
    }
    if likeliest_allowed.is_empty() { allowed } else { likeliest_allowed }
}

/// The [`MAX_CANDIDATES`] tokens with the highest logits, best first. Ties go to the lower id.
fn likeliest_tokens<'v>(vocabulary: &'v SortedVocabulary, logits: &[f32]) -> Vec<&'v SortedToken> {
    let mut tokens = Vec::from_iter(vocabulary.tokens.iter().filter(|token| (token.id as usize) < logits.len()));
    let likelier_first = |first: &&SortedToken, second: &&SortedToken| {
        logits[second.id as usize].total_cmp(&logits[first.id as usize]).then(first.id.cmp(&second.id))
    };
    if tokens.len() > MAX_CANDIDATES {
        tokens.select_nth_unstable_by(MAX_CANDIDATES, likelier_first);
        tokens.truncate(MAX_CANDIDATES);
    }
    tokens.sort_unstable_by(likelier_first);
    tokens
}

/// Adds the allowed ones among `tokens` to `allowed`. They share their first `depth` bytes, which `probe` has read.
fn walk_trie(tokens: &[SortedToken], depth: usize, probe: &Probe, allowed: &mut Vec<u32>, work: &mut usize) {
    let (complete, mut longer) = tokens.split_at(tokens.partition_point(|token| token.bytes.len() == depth));
    allowed.extend(complete.iter().map(|token| token.id));
    while let Some(first) = longer.first().filter(|_| *work <= MAX_WORK) {
        let next_byte = first.bytes[depth];
        let (subtree, rest) = longer.split_at(longer.partition_point(|token| token.bytes[depth] == next_byte));
        if let Some(probe) = probe.after(&[next_byte], work) {
            walk_trie(subtree, depth + 1, &probe, allowed, work);
        }
        longer = rest;
    }
}
