//! The element types of the KV cache.

use tensorweld_graph::{PAGE_TOKENS, State, StateKind};

/// The element type of the KV cache.
///
/// A quantised KV cache cuts each token's key and value into groups of [`GROUP`](Self::GROUP). A group's scale is the
/// f16 that makes its largest magnitude the lowest code.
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
    /// The number of values that share a scale in a quantised KV cache.
    pub const GROUP: usize = 32;

    /// The bits of one element, without any scale.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::F32 => 32,
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    /// Whether the cache stores integer codes and scales, rather than floats.
    pub fn is_quantised(self) -> bool {
        self.bits() <= 8
    }

    /// The type of one declared cache, when this is the model's type. An indexer's keys are small and decide what is
    /// attended to at all, so they keep eight bits. The keys of blocks are smaller still, and stay f16.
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
