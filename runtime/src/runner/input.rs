//! What each sequence contributes to a forward pass.

use crate::kv_cache::Sequence;

/// Which of a sequence's new tokens need logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogitsFor {
    /// No token does, as in a chunk of prefill before the last.
    None,
    /// The last token does, as in decoding.
    Last,
    /// Every token does.
    All,
    /// Every token does, and those after the first are draft tokens, which join the sequence only if it
    /// [accepts](Sequence::accept) them.
    Drafts,
    /// The one token does, and it is a draft token itself.
    Tentative,
}

/// One sequence's new tokens in a forward pass of the model.
pub(crate) struct SequenceInput<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    pub logits: LogitsFor,
}

impl SequenceInput<'_> {
    /// The number of rows of logits that the forward pass gives for it.
    pub fn logit_rows(&self) -> usize {
        match self.logits {
            LogitsFor::None => 0,
            LogitsFor::Last | LogitsFor::Tentative => 1,
            LogitsFor::All | LogitsFor::Drafts => self.tokens.len(),
        }
    }

    pub(super) fn draft_count(&self) -> usize {
        match self.logits {
            LogitsFor::Drafts => self.tokens.len() - 1,
            LogitsFor::Tentative => 1,
            LogitsFor::None | LogitsFor::Last | LogitsFor::All => 0,
        }
    }

    /// Records in the sequence that its tokens, apart from drafts, have been computed.
    pub(super) fn commit(&mut self) {
        self.sequence.commit(&self.tokens[..self.tokens.len() - self.draft_count()]);
    }
}

/// One sequence's part in a forward pass of a built-in drafter: one token for an MTP head, or DFlash's block.
pub(crate) struct DraftInput<'a> {
    /// It must have room for the tokens.
    pub sequence: &'a Sequence,
    /// The position of the first token, which is at or past the sequence's end.
    pub position: usize,
    pub tokens: &'a [u32],
}
