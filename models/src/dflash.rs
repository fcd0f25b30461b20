//! DFlash and DFlash2, drafters for speculative decoding: a few Qwen3 layers that attend to the target model's hidden
//! states, and draft a whole block of tokens in one forward pass.
//!
//! A drafter is part of its target's graph, whose embedding and LM head it borrows. The main entry point fills the
//! drafter's KV cache, and the draft entry point runs the drafter.

mod config;
mod layers;
mod selector;
mod weights;

pub(crate) use config::SCOPE;
pub use selector::DFlash;
pub(crate) use weights::{TENSORS_OUTSIDE_GRAPH, add, names};
