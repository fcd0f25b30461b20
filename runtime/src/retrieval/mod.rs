//! Embeddings and reranking.
//!
//! `embed` and `rerank` tokenise a call's inputs on the caller's thread, and queue them as one request. The scheduler
//! packs them into forward passes and pools each, and `pending` collects the results.

mod embed;
mod pending;
mod rerank;

pub use embed::{EmbedOptions, Embeddings};
pub use pending::Pending;
pub use rerank::{Ranking, RerankOptions};
