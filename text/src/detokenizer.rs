//! Incremental detokenization: turns tokens into text as they arrive.

use crate::Tokenizer;

/// Decodes a stream of tokens into whole characters, holding back a character that is split across tokens. Bytes that
/// are not UTF-8 become U+FFFD, exactly as if the whole stream had been decoded at once.
#[derive(Clone)]
pub struct Detokenizer {
    /// The bytes of a character that is not yet complete.
    pending: Vec<u8>,
    /// Whether a leading space is SentencePiece's prefix, and is still to be dropped.
    drop_space: bool,
}

impl Detokenizer {
    /// A detokenizer for tokens that begin a text of their own, as a chat reply does.
    pub fn starting(tokenizer: &Tokenizer) -> Self {
        Self { pending: Vec::new(), drop_space: tokenizer.adds_space_prefix() }
    }

    /// A detokenizer for tokens that continue a text, where a leading space is real.
    pub fn continuing() -> Self {
        Self { pending: Vec::new(), drop_space: false }
    }

    /// Takes a token, and returns the text that it completes, which may be empty.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        self.push_bytes(&tokenizer.bytes(id))
    }

    pub(crate) fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        if !self.pending.is_empty() && std::mem::take(&mut self.drop_space) && self.pending[0] == b' ' {
            self.pending.remove(0);
        }
        let complete = self.pending.len() - incomplete_suffix_len(&self.pending);
        String::from_utf8_lossy(self.pending.drain(..complete).as_slice()).into_owned()
    }

    /// The bytes of a character that is not yet whole.
    pub(crate) fn pending(&self) -> &[u8] {
        &self.pending
    }

    /// The text that is left when the stream ends: U+FFFD if it stopped inside a character, and otherwise nothing.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

/// The number of bytes at the end that could still become a character.
fn incomplete_suffix_len(bytes: &[u8]) -> usize {
    let suffix = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(suffix).is_err_and(|error| error.error_len().is_none()) { suffix.len() } else { 0 }
}
