//! What a model may keep for each sequence. A model declares it and the runtime owns it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{PAGE_TOKENS, Result, Shape, ensure};

/// A step appends before it attends, so a window's ring has room for a step besides. It has room for at least this many
/// tokens, so that spilled prefixes serve every shorter batch.
pub const MIN_RING_BATCH: usize = 512;

/// The most tokens in a window or a block.
const LONGEST_EXTENT: usize = 1 << 20;

/// Which rows a cache has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    /// A row for every token.
    #[default]
    Whole,
    /// A row for each of this many last tokens, the current one included. Its pages are a ring in the sequence's slot.
    Window(usize),
    /// A row for each complete block of this many tokens, a power of two. It lies in the page of the block's last token.
    Blocks(usize),
}

impl Extent {
    /// Whether it is the default.
    pub fn is_whole(&self) -> bool {
        *self == Self::Whole
    }

    /// The tokens that make one row.
    pub fn block(self) -> usize {
        if let Self::Blocks(tokens) = self { tokens } else { 1 }
    }

    /// The rows that there are once the token at `position` has been added.
    pub fn rows(self, position: usize) -> Range<usize> {
        match self {
            Self::Window(tokens) => (position + 1).saturating_sub(tokens)..position + 1,
            _ => 0..(position + 1) / self.block(),
        }
    }

    /// Whether the token at `position` adds a row.
    pub fn has_row_at(self, position: usize) -> bool {
        (position + 1).is_multiple_of(self.block())
    }

    /// The position of the token that added a row.
    pub fn position(self, row: usize) -> usize {
        (row + 1) * self.block() - 1
    }

    /// The rows that a page has room for.
    pub fn page_rows(self) -> usize {
        PAGE_TOKENS.div_ceil(self.block())
    }

    /// Which of its sequence's pages has a row, and the row's index there.
    pub fn locate(self, row: usize) -> (usize, usize) {
        (self.position(row) / PAGE_TOKENS, row % self.page_rows())
    }

    /// Whether it keeps only the last tokens.
    pub fn is_window(self) -> bool {
        matches!(self, Self::Window(_))
    }

    /// The pages of a window's ring, for steps of up to `batch` tokens.
    pub fn ring_pages(self, batch: usize) -> Option<usize> {
        let Self::Window(tokens) = self else { return None };
        Some((tokens - 1 + batch.max(MIN_RING_BATCH)).div_ceil(PAGE_TOKENS))
    }

    /// Refuses a size that the methods above cannot take.
    pub fn check(self) -> Result<()> {
        let (Self::Window(tokens) | Self::Blocks(tokens)) = self else { return Ok(()) };
        ensure!((1..=LONGEST_EXTENT).contains(&tokens), "{self:?} must have 1 to {LONGEST_EXTENT} tokens");
        ensure!(self.block().is_power_of_two(), "blocks of {tokens} tokens are not a power of two");
        Ok(())
    }
}

/// How state grows with its sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateKind {
    /// A cache of `[heads, width]` rows, in pages, stored in the cache's element type.
    Paged {
        /// How many leading values of each head are its key; the rest are its value. Either may be empty.
        key_width: usize,
        /// Which rows it has.
        #[serde(default, skip_serializing_if = "Extent::is_whole")]
        extent: Extent,
    },
    /// A row for each of the last few tokens.
    Recent {
        /// How many rows are kept, besides those of draft tokens.
        rows: usize,
    },
    /// One value per sequence, zero at first. Its element order belongs to the kernel that updates it.
    Recurrent,
}

/// Per-sequence state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State {
    /// How it grows.
    pub kind: StateKind,
    /// The shape of one row, or of the recurrent value.
    pub shape: Shape,
}

impl State {
    /// Which rows it has, if it is a cache.
    pub fn extent(self) -> Extent {
        if let StateKind::Paged { extent, .. } = self.kind { extent } else { Extent::Whole }
    }

    /// Whether it lies in its sequence's pages. Otherwise it lies in the slot, and cannot go back to an earlier token.
    pub fn grows(self) -> bool {
        matches!(self.kind, StateKind::Paged { extent, .. } if !extent.is_window())
    }

    pub(crate) fn check(self) -> Result<()> {
        self.extent().check()
    }
}
