//! Model families, written as op graphs.
//!
//! A family's file states its mathematics. Devices, weight formats, batching and cache layout live elsewhere.

mod decoder;
mod deepseek4;
mod dflash;
mod draft_block;
mod family;
mod folders;
mod gemma4;
mod glm5_next;
mod glm_dsa;
mod hyper;
mod llama;
mod mixture;
mod names;
mod nemotron_h;
mod qwen3;
mod qwen35;
mod qwen4exp;
mod rope;
mod source;
mod tower;
mod unused;
mod windows;

pub use decoder::{Decoder, Heads, LAYER_NAMES};
pub use dflash::DFlash;
pub use family::{DRAFT_LOGITS, Extras, Families, Family, LOGITS, Model};
pub use rope::read as read_rope;
pub use source::{Key, Source};
pub use tower::{PositionGrid, VisionTower};

/// Why a file does not describe a model that can be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is missing or has the wrong type.
    #[error(transparent)]
    File(#[from] tensorweld_formats::Error),
    /// A setting or tensor is unsupported, or does not fit the others.
    #[error(transparent)]
    Graph(#[from] tensorweld_graph::Error),
}

/// The result of building a model.
pub type Result<T> = std::result::Result<T, Error>;
