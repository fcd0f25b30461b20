//! Builds a model's op graph from the header of its file.
//!
//! A [`Family`] describes an architecture. It reads its config from a [`Source`], which is one view of a GGUF file or a
//! safetensors folder, and states its mathematics with ops and the shared [`layers`]. Devices, weight formats, batching
//! and the layout of the KV cache are decided elsewhere. The built-in families are in the crate `tensorweld-families`.

mod adapters;
mod dflash;
mod drafter;
mod eagle3;
mod error;
mod families;
mod family;
pub mod layers;
mod model;
mod names;
mod pooler;
mod pooler_files;
mod reordering;
mod source;
mod target;
mod tower;
mod unused;

pub use dflash::DFlash;
pub use drafter::Drafter;
pub use error::{Error, Result};
pub use families::Families;
pub use family::{Assistant, Family};
pub use layers::mtp::DRAFT_LOGITS;
pub use model::{LOGITS, Model};
pub use names::NameTable;
pub use pooler::{EmbeddingConfig, POOLER_INPUT, Pooler, Pooling, Purpose};
pub use reordering::Reordering;
pub use source::{Extras, Key, Source};
pub use tower::{PositionTable, VisionTower};
