//! The sizes of an indexer, and of its scratch.

use tensorweld_graph::{PAGE_TOKENS, Result, ensure};

use crate::definition::UNITS;
use crate::kernels::attention::cache::PageShape;
use crate::kernels::banks::Banking;

/// The keys that a unit takes in a round.
pub(super) const UNIT_KEYS: usize = 4;
/// The keys that a cube takes in a round.
pub(super) const ROUND_KEYS: usize = UNIT_KEYS * UNITS;
/// The most keys that can be selected, since the list of candidates passes through registers.
const MAX_SELECTED: usize = 8192;

/// An indexer with `heads` query heads over a cache of keys, which selects `k` of them for each token.
#[derive(Debug, Clone, Copy)]
pub(crate) struct IndexerShape {
    pub(super) page: PageShape,
    pub(super) pages: Banking,
    pub(super) heads: usize,
    pub(super) k: usize,
}

impl IndexerShape {
    pub fn new(page: PageShape, pages: Banking, heads: usize, k: usize) -> Result<Self> {
        ensure!(k <= MAX_SELECTED, "a GPU chooses at most {MAX_SELECTED} keys, not {k}; use --device cpu");
        Ok(Self { page, pages, heads, k })
    }

    /// The scratch for each token's list of candidates, which are each a sort key and a position.
    pub fn list_bytes(self) -> usize {
        8 * self.capacity()
    }

    /// The scratch for the scores of one token and one page, if they are computed by a launch of their own.
    pub const PAGE_BYTES: usize = 4 * PAGE_TOKENS;

    /// The candidates that a list holds.
    pub(super) fn capacity(self) -> usize {
        (2 * self.k + ROUND_KEYS).next_multiple_of(UNITS)
    }
}
