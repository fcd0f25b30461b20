//! Composite ops, anchor ops and their reference implementations.
//!
//! Most ops are functions over row primitives, which fuse with their neighbours on every backend. An anchor declares a
//! type rule, a cost and a reference. Its tuned kernels are in the backends, and are tested against that reference.

mod activations;
mod anchors;
mod attention;
mod dense;
mod linear_layer;
mod norms;
mod primitives;
mod rope;
mod routing;

pub use activations::{Activation, exact_gelu, gelu, silu, softcap, softmax, tanh};
pub use anchors::*;
pub use attention::{Attention, attend, merge};
pub use linear_layer::{Layers, stacked_linears};
pub use norms::{group_rms_norm, l2_norm, layer_norm, rms_norm, unit_rms};
pub use primitives::evaluate_row;
pub use rope::{Pairing, Rope, position};
pub use routing::Routing;
