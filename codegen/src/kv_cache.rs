//! The element types of the KV cache.

use tensorweld_graph::{PAGE_TOKENS, State, StateKind};

/// The element type of paged state.
///
/// The integer types cut each token's key and value into groups of [`GROUP`](Self::GROUP). A group's scale is the half
/// that makes its largest magnitude the lowest code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvCacheType {
    /// Half precision. Larger values saturate.
    F16,
    /// Single precision.
    F32,
    /// Codes of eight bits.
    Int8,
    /// Codes of four bits.
    Int4,
}

impl KvCacheType {
    /// The values that share a scale.
    pub const GROUP: usize = 32;

    /// The size of one element, without any scale.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::F32 => 32,
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    /// Whether it stores codes and scales.
    pub fn is_quantised(self) -> bool {
        self.bits() <= 8
    }

    /// What one declaration takes. An indexer's keys are small and decide what is seen at all, so they keep eight bits.
    /// Those of blocks are smaller still, and stay halves.
    pub fn of(self, state: State) -> Self {
        let StateKind::Paged { key_width, extent } = state.kind else { return self };
        let holds_only_keys = key_width >= state.shape.last();
        if !self.is_quantised() || !holds_only_keys {
            self
        } else if extent.page_rows() == PAGE_TOKENS {
            Self::Int8
        } else {
            Self::F16
        }
    }
}
