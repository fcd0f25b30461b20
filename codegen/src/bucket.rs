//! Batch-size buckets: the sizes of forward pass for which a backend keeps a plan.

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Batch, Rows};

/// The largest batch that one plan has room for. A forward pass runs the plan of the smallest bucket that admits it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// The most tokens in a batch.
    pub tokens: usize,
    /// The most tokens of a batch whose outputs, such as logits, are requested.
    pub outputs: usize,
}

impl Bucket {
    /// The bucket for decoding one token of one sequence.
    pub const DECODE: Self = Self { tokens: 1, outputs: 1 };
    /// The tokens of a small batch, which verifies a draft or decodes several sequences.
    pub const SMALL_BATCH: usize = 16;

    /// The bucket for chunked prefill of `tokens` tokens, of which only a small batch's worth give logits.
    pub fn prefill(tokens: usize) -> Self {
        Self { tokens, outputs: tokens.min(Self::SMALL_BATCH) }
    }

    /// The buckets for batches of up to `tokens` tokens, smallest first. The last gives every token's logits, which can
    /// take more memory than all other activations together.
    pub fn up_to(tokens: usize) -> [Self; 4] {
        let small = Self::prefill(tokens.min(Self::SMALL_BATCH));
        [Self::DECODE, small, Self::prefill(tokens), Self { tokens, outputs: tokens }]
    }

    /// Whether the batch fits in this bucket.
    #[inline]
    pub fn admits(&self, batch: &Batch) -> bool {
        batch.rows(Rows::Tokens) <= self.tokens && batch.rows(Rows::Outputs) <= self.outputs
    }
}
