//! Composite ops, anchor ops and their plain references.
//!
//! Most ops are functions over row primitives, which fuse with their neighbours on every backend. The anchors declare a
//! type rule, a cost and a reference; their tuned kernels are in the code generator and are tested against these.

mod anchors;
mod dense;
mod experts;
mod layers;
mod primitives;
mod rope;
pub mod sampling;

pub use anchors::*;
pub use experts::{Route, gated_experts, shared_expert};
pub use layers::{Layers, gated_mlp, l2_norm, layer_norm, rms_norm, silu, softmax};
pub use primitives::evaluate_row;
pub use rope::{Pairing, Rope};
