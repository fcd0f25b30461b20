//! Composite ops, anchor ops and their plain references.
//!
//! Most ops are functions over row primitives, which fuse with their neighbours on every backend. The anchors declare a
//! type rule, a cost and a reference; their tuned kernels are in the code generator and are tested against these.

mod anchors;
mod dense;
mod layers;
mod primitives;
mod rope;
pub mod sampling;

pub use anchors::{
    Append, Attend, CausalConv, DeltaRule, Embed, HeadOrder, Linear, SelectRows, anchor_decoders, append, attend,
    causal_conv, delta_rule, embed, linear, select_rows,
};
pub use layers::{Layers, gated_mlp, l2_norm, rms_norm, silu};
pub use primitives::evaluate_row;
pub use rope::{Pairing, Rope};
