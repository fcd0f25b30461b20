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
mod stored;

pub use anchors::*;
pub use experts::Routing;
pub use layers::{Activation, exact_gelu, gated_mlp, gelu, group_rms_norm, l2_norm, layer_norm, merge, rms_norm};
pub use layers::{silu, softmax, tanh, unit_rms};
pub use primitives::evaluate_row;
pub use rope::{Pairing, Rope};
pub use stored::{Layers, stacked_linears};
