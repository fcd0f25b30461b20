//! Adding ops and model families. The manual has a page on each.
//!
//! A model is a function from a [`Scope`] to its logits. [`Value`]s stand for one row per token, and their operators add
//! nodes to a graph, so most ops are plain functions. One with its own access pattern or state is an [`Anchor`].
//!
//! The public API is what can be named through this crate. Some methods mention other types; those may change.

use serde::de::DeserializeOwned;
pub use serde_json::{Value as Json, json};
use tensorweld_graph::AnchorDecoders;
pub use tensorweld_graph::{
    Anchor, Call, Cost, CpuKernel, Error as GraphError, GpuKernel, Node, Result as GraphResult, Scope, Shape, Threads,
    Type, Value, Workload, arity, ensure,
};
use tensorweld_models::Families;
pub use tensorweld_models::{
    Decoder, Error as BuildError, Family, Heads, Key, LAYER_NAMES, Result as BuildResult, Source, read_rope,
};
pub use tensorweld_ops::{
    Layers, Pairing, Rope, append, attend, causal_conv, gated_mlp, l2_norm, layer_norm, linear, rms_norm, select_rows,
    silu, softmax, top_k,
};

/// The model families and ops that a program knows. The default has the built-in ones; there is no global table.
#[derive(Debug, Clone)]
pub struct Registry {
    pub(crate) families: Families,
    pub(crate) anchors: AnchorDecoders,
}

impl Default for Registry {
    fn default() -> Self {
        Self { families: Families::default(), anchors: tensorweld_ops::anchor_decoders() }
    }
}

impl Registry {
    /// Adds a family, ahead of any other that claims the same files.
    pub fn with_family(mut self, family: Family) -> Self {
        self.families.register(family);
        self
    }

    /// Lets stored graphs that have this op [load back](crate::Dump::from_json). Running it needs no entry.
    pub fn with_op<A: Anchor + DeserializeOwned>(mut self, name: &'static str) -> Self {
        self.anchors.register::<A>(name);
        self
    }

    /// The families, newest first.
    pub fn families(&self) -> impl Iterator<Item = &Family> {
        self.families.iter()
    }
}
