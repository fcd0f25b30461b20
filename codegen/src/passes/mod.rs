//! The compiler passes that rewrite a graph before fusion.

mod lower_weights;
mod rotate_cache;
mod select_early;
mod share;
mod validate;

pub use lower_weights::Rounding;
pub use rotate_cache::rotate_cache;
use tensorweld_formats::Hadamard;
use tensorweld_graph::{Graph, Result};

/// Checks a model's graph, moves each weight's rotation and quantisation onto its input, eliminates common
/// subexpressions, and selects the output rows as early as it can. The result is ready for [`fuse`](crate::fuse).
pub fn lower(graph: &Graph, hadamard: Option<&Hadamard>, rounding: Rounding) -> Result<Graph> {
    select_early::select_early(&share::share_subexpressions(&lower_weights(graph, hadamard, rounding)?)?)
}

/// The first part of [`lower`], which leaves common subexpressions in place.
pub fn lower_weights(graph: &Graph, hadamard: Option<&Hadamard>, rounding: Rounding) -> Result<Graph> {
    validate::validate(graph)?;
    lower_weights::lower_weights(graph, hadamard, rounding)
}
