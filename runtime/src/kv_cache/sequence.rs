//! A sequence: the tokens that have been computed, and where their state lies.

use tensorweld_codegen::StateItem;

use super::CacheScope;
use crate::vision::PromptImages;

/// The computed tokens of one sequence, with its slot and its page table.
///
/// Dropping it frees nothing. It must be given to [`ModelRunner::free`](crate::runner::ModelRunner::free).
#[derive(Default)]
pub(crate) struct Sequence {
    pub(super) slot: Option<u32>,
    /// The contents of its slot, if it is retired and they have been moved to the host's memory.
    pub(super) offloaded_slot: Option<Vec<u8>>,
    pub(super) pages: Vec<u32>,
    pub(super) tokens: Vec<u32>,
    pub(super) replay: usize,
    /// The images of the prompt that it is computing.
    pub images: PromptImages,
    /// Which requests may reuse its state.
    pub scope: CacheScope,
    /// See [`Segment::adapter`](tensorweld_graph::Segment::adapter).
    pub adapter: usize,
    /// For an encoder: the position from which its tokens have token type 1, if any do.
    pub second_type_start: Option<usize>,
    /// For an encoder: whether its one output is to be that of its first token, and not that of its last.
    pub outputs_first_token: bool,
}

/// One part of a sequence's state.
#[derive(Debug, Clone, Copy)]
pub(crate) enum StatePart {
    Slot,
    /// The page at this index of the sequence's page table.
    Page(usize),
}

impl Sequence {
    /// The tokens whose state it holds.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The page table, which may reach past the tokens.
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// Whether it holds a slot on the device.
    pub fn has_slot(&self) -> bool {
        self.slot.is_some()
    }

    /// The number of its slot, which must have been reserved.
    pub fn slot(&self) -> u32 {
        self.slot.expect("the sequence has been reserved")
    }

    /// How many of its last tokens are accepted drafts that recurrent state has only logged. The next forward pass
    /// replays them first.
    pub fn replay(&self) -> usize {
        self.replay
    }

    /// How many more tokens can be computed before an image that has no embeddings yet.
    pub fn tokens_before_pending_image(&self) -> usize {
        let computed = self.tokens.len();
        let pending =
            self.images.all.iter().find(|image| image.positions.end > computed && image.embeddings.is_empty());
        pending.map_or(usize::MAX, |image| image.positions.start.saturating_sub(computed))
    }

    /// Appends tokens that a forward pass has computed for good.
    pub fn commit(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        self.replay = 0;
    }

    /// Appends the draft tokens of the last forward pass that verification accepted.
    pub fn accept(&mut self, drafts: &[u32]) {
        self.tokens.extend(drafts);
        self.replay = drafts.len();
    }

    /// Names its last token, which the forward pass took from the device's sampler before the host knew it.
    pub fn resolve_last(&mut self, token: u32) {
        *self.tokens.last_mut().expect("a token was computed") = token;
    }

    /// Declares which tokens its state stands for, after that state was restored from elsewhere.
    pub fn set_tokens(&mut self, tokens: &[u32], replay: usize) {
        self.tokens = tokens.to_vec();
        self.replay = replay;
    }

    /// Where the executor keeps a part of its state.
    pub(super) fn item(&self, part: StatePart) -> StateItem {
        match part {
            StatePart::Slot => StateItem::Slot(self.slot() as usize),
            StatePart::Page(index) => StateItem::Page(self.pages[index] as usize),
        }
    }
}

/// The length of the longest prefix that two token sequences share.
pub(crate) fn common_prefix_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
