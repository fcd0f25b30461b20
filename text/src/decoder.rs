//! Turns tokens into text as they arrive.

use crate::Tokenizer;

/// Decodes a stream of tokens into whole characters, holding back a character that is split across tokens. Bytes that
/// are not UTF-8 become U+FFFD, exactly as if the whole stream had been decoded at once.
#[derive(Clone)]
pub struct Detokenizer {
    pending: Vec<u8>,
    drop_space: bool,
}

impl Detokenizer {
    /// For tokens that begin a text of their own, as a chat reply does.
    pub fn starting(tokenizer: &Tokenizer) -> Self {
        Self { pending: Vec::new(), drop_space: tokenizer.pads_first_word() }
    }

    /// For tokens that continue a text, where a leading space is real.
    pub fn continuing() -> Self {
        Self { pending: Vec::new(), drop_space: false }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        self.push_bytes(&tokenizer.bytes(id))
    }

    pub(crate) fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        if !self.pending.is_empty() && std::mem::take(&mut self.drop_space) && self.pending[0] == b' ' {
            self.pending.remove(0);
        }
        let whole = self.pending.len() - unfinished_tail(&self.pending);
        String::from_utf8_lossy(self.pending.drain(..whole).as_slice()).into_owned()
    }

    /// The bytes of a character that is not yet whole.
    pub(crate) fn pending(&self) -> &[u8] {
        &self.pending
    }

    /// What is left when the stream ends: U+FFFD if it stopped inside a character.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

/// How many bytes at the end could still become a character.
fn unfinished_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}
