//! Attention over a paged KV cache: [`flash`] attention on NVIDIA's tensor cores, and [`portable`] kernels everywhere
//! else. Both serve grouped-query attention, MLA, sliding windows, and sparse attention over the keys that the
//! [`indexer`] selects.
//!
//! Both cut a token's keys into [`chunks`] at points that depend on position alone. Each chunk starts a fresh online
//! softmax, and chunks are merged first to last, whether they ran one after another or in parallel ([split-KV](split)).

pub(crate) mod cache;
mod chunks;
mod flash;
pub(crate) mod indexer;
mod portable;
mod softmax;
mod split;
mod visible;

use cache::PageShape;
pub(crate) use flash::{FlashAttention, FlashTiling};
pub(crate) use portable::{PortableAttention, PortableTiling};
pub(crate) use split::{Combine, Partials, PartialsExpand, SplitKv};

/// The sizes and settings of one attention.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AttentionShape {
    /// The layout of the KV cache. If it has no keys, its values are MLA's latents.
    pub page: PageShape,
    /// The query heads.
    pub heads: usize,
    /// The head dimension of queries and keys.
    pub key_width: usize,
    /// The head dimension of the result.
    pub value_width: usize,
    /// For sparse attention, the length of each token's list of selected keys.
    pub selected: Option<usize>,
    pub settings: tensorweld_ops::Attend,
}

impl AttentionShape {
    /// The query heads that share a KV head.
    fn group(self) -> usize {
        self.heads / self.page.heads
    }

    /// The most keys that a token sees up to its own, if a sliding window or a selection limits them.
    fn max_visible_keys(self) -> Option<usize> {
        self.settings.max_attended_rows(self.selected)
    }

    /// The length of the sliding window, if there is one.
    fn window(self) -> Option<usize> {
        self.settings.window()
    }

    /// The consecutive keys that each entry of a selection stands for.
    fn selection_run(self) -> usize {
        self.settings.run.unwrap_or(1)
    }

    fn value_quads(self) -> usize {
        self.value_width.div_ceil(4)
    }

    /// Where the key starts within a latent, of which it is the last columns.
    fn key_start(self) -> usize {
        if self.has_latents() { self.page.value_width - self.key_width } else { 0 }
    }

    /// Whether the KV cache holds MLA's latents, which are both keys and values.
    fn has_latents(self) -> bool {
        self.page.key_width == 0
    }
}
