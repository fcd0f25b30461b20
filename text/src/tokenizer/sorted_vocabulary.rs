//! A vocabulary in the order of its tokens' bytes, which guided decoding walks as a trie.

/// A longer token is left out of every token mask, so that the depth of the walk is bounded.
const MAX_TOKEN_BYTES: usize = 512;

/// A token, and the bytes that it adds to a reply.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortedToken {
    pub bytes: Box<[u8]>,
    pub id: u32,
}

/// The tokens that add text to a reply, sorted by their bytes, so that those with a common prefix are adjacent.
pub(crate) struct SortedVocabulary {
    pub tokens: Vec<SortedToken>,
}

impl SortedVocabulary {
    pub fn new(tokens: impl Iterator<Item = SortedToken>) -> Self {
        let mut tokens = Vec::from_iter(tokens.filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.bytes.len())));
        tokens.sort_unstable();
        Self { tokens }
    }
}
