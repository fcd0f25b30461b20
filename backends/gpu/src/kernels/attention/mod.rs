//! Attention over a paged KV cache: [`flash`] on NVIDIA's tensor cores, and [`portable`] kernels everywhere else.
//!
//! Both cut a token's keys into [`chunks`] at points that depend on position alone. Each chunk starts a fresh softmax,
//! and chunks are folded first to last, whether they ran in turn or side by side ([`split`]).

pub(crate) mod cache;
pub(crate) mod choose;
mod chunks;
mod flash;
mod page;
mod portable;
mod scorer;
mod softmax;
mod split;
mod tensor_core;
mod visible;

use cache::PageShape;
pub(crate) use flash::{Flash, FlashTiling};
pub(crate) use portable::{Attend, Tiling};
pub(crate) use split::{Combine, Partials, PartialsExpand, SplitKv};

/// What a token attends with, and to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    /// If it has no keys, its values are latents.
    pub page: PageShape,
    /// Of queries.
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The length of each token's list, if it has one.
    pub listed: Option<usize>,
    pub settings: tensorweld_ops::Attend,
}

impl Attention {
    /// The query heads that share a KV head.
    fn group(self) -> usize {
        self.heads / self.page.heads
    }

    /// The most keys that a token sees up to its own, if a window or a list limits them.
    fn most_seen(self) -> Option<usize> {
        self.settings.most_seen(self.listed)
    }

    fn window(self) -> Option<usize> {
        self.settings.window()
    }

    fn run(self) -> usize {
        self.settings.run.unwrap_or(1)
    }

    fn value_quads(self) -> usize {
        self.value_width.div_ceil(4)
    }

    /// Where a latent's key starts.
    fn key_start(self) -> usize {
        if self.has_latents() { self.page.value_width - self.key_width } else { 0 }
    }

    fn has_latents(self) -> bool {
        self.page.key_width == 0
    }
}
