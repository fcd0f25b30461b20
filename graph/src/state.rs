//! Per-sequence state: KV caches, the last few rows of a value, and recurrent state. A model declares it, the runtime
//! allocates its pages and slots, and a backend stores it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{PAGE_TOKENS, Result, Shape, ensure};

/// The minimum number of tokens, beyond the window, for which a sliding window's ring buffer has room.
///
/// A forward pass appends its keys before it attends, so the ring must hold a whole batch besides the window. The
/// minimum gives the ring one layout for all batch sizes up to it, so that they can share spilled prefixes.
pub const MIN_RING_BATCH: usize = 512;

/// The maximum number of tokens in a sliding window or in a compressed block.
const MAX_EXTENT_TOKENS: usize = 1 << 20;

/// Which tokens a KV cache has rows for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// Full attention: the cache has a row for every token.
    #[default]
    Whole,
    /// Sliding-window attention: the cache has a row for each of this many last tokens, the current one included. Its
    /// pages are a ring buffer in the sequence's slot.
    Window(usize),
    /// A compressed cache: it has a row for each complete block of this many tokens, which is a power of two. The row
    /// lies in the page of the block's last token.
    Blocks(usize),
}

impl Extent {
    /// Whether the cache has a row for every token.
    pub fn is_whole(&self) -> bool {
        *self == Self::Whole
    }

    /// The number of tokens that make one row.
    pub fn block(self) -> usize {
        if let Self::Blocks(tokens) = self { tokens } else { 1 }
    }

    /// The rows that the cache has once the token at `position` has been appended.
    pub fn rows(self, position: usize) -> Range<usize> {
        match self {
            Self::Window(tokens) => (position + 1).saturating_sub(tokens)..position + 1,
            _ => 0..(position + 1) / self.block(),
        }
    }

    /// Whether the token at `position` adds a row.
    #[inline]
    pub fn has_row_at(self, position: usize) -> bool {
        (position + 1).is_multiple_of(self.block())
    }

    /// The position of the token that added a row.
    pub fn position(self, row: usize) -> usize {
        (row + 1) * self.block() - 1
    }

    /// The number of rows that a page has room for.
    pub fn page_rows(self) -> usize {
        PAGE_TOKENS.div_ceil(self.block())
    }

    /// Where a row lies: the index of its page in the sequence's page table, and its index within that page.
    #[inline]
    pub fn locate(self, row: usize) -> (usize, usize) {
        (self.position(row) / PAGE_TOKENS, row % self.page_rows())
    }

    /// Whether the cache keeps only a sliding window of tokens.
    pub fn is_window(self) -> bool {
        matches!(self, Self::Window(_))
    }

    /// The number of pages in a sliding window's ring buffer, for batches of up to `batch` tokens.
    pub fn ring_pages(self, batch: usize) -> Option<usize> {
        let Self::Window(tokens) = self else { return None };
        Some((tokens - 1 + batch.max(MIN_RING_BATCH)).div_ceil(PAGE_TOKENS))
    }

    /// Refuses a window or a block whose size is out of range, and a block whose size is not a power of two.
    pub fn check(self) -> Result<()> {
        let (Self::Window(tokens) | Self::Blocks(tokens)) = self else { return Ok(()) };
        ensure!((1..=MAX_EXTENT_TOKENS).contains(&tokens), "{self:?} must have 1 to {MAX_EXTENT_TOKENS} tokens");
        ensure!(self.block().is_power_of_two(), "blocks of {tokens} tokens are not a power of two");
        Ok(())
    }
}

/// How state is stored, and how it grows with its sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateKind {
    /// A paged KV cache of `[heads, width]` rows, stored in the element type that was chosen for the KV cache.
    Paged {
        /// The number of leading elements of each head that are its key. The rest are its value. Either may be empty.
        key_width: usize,
        /// Which tokens the cache has rows for.
        #[serde(default, skip_serializing_if = "Extent::is_whole")]
        extent: Extent,
    },
    /// A ring buffer with a row for each of the last few tokens, such as the state of a short convolution.
    Recent {
        /// The number of rows that are kept, besides those of draft tokens.
        rows: usize,
    },
    /// One value per sequence, which is zero at first. The kernel that updates it chooses the order of its elements.
    Recurrent,
}

/// A declaration of per-sequence state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State {
    /// How the state is stored.
    pub kind: StateKind,
    /// The shape of one row, or of the recurrent value.
    pub shape: Shape,
}

impl State {
    /// Which tokens the state has rows for, if it is a KV cache.
    pub fn extent(self) -> Extent {
        if let StateKind::Paged { extent, .. } = self.kind { extent } else { Extent::Whole }
    }

    /// Whether the state lies in its sequence's pages. Otherwise it lies in the sequence's slot, and cannot be rolled
    /// back to an arbitrary earlier token.
    pub fn grows(self) -> bool {
        matches!(self.kind, StateKind::Paged { extent, .. } if !extent.is_window())
    }

    pub(crate) fn check(self) -> Result<()> {
        self.extent().check()
    }
}
