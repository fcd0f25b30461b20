//! Adding ops and model families. The manual has a page on each.
//!
//! A model is a function from a [`Scope`] to its logits. A [`Value`] stands for one row of each token, and its
//! operators add nodes to a graph, so most ops are plain functions. An op with its own access pattern or state is an
//! [`Anchor`]. The built-in families are written with this module and nothing else.
//!
//! | For | See |
//! |---|---|
//! | A family and its file | [`Family`], [`Source`], [`Transform`], [`Reordering`], [`Decoder`] |
//! | Attention | [`SelfAttention`], [`Mla`], [`Attention`], [`append`], [`choose_keys`], [`pool`] |
//! | RoPE | [`read_rope`], [`RopeSettings`], [`Rope`] |
//! | MLPs and mixtures of experts | [`mlp`], [`Activation`], [`Routing`], [`routed_experts`], [`Moe`] |
//! | Linear attention and Mamba | [`scan`], [`causal_conv`] |
//! | Speculative decoding | [`mtp_head`], [`Scope::tap`] |
//! | A new op | [`Anchor`], [`CpuKernel`], [`GpuKernel`] |
//!
//! The public API is what can be named through this crate. Some methods mention other types, and those may change.

use serde::de::DeserializeOwned;
pub use tensorweld_extend::*;
use tensorweld_graph::AnchorDecoders;
use tensorweld_models::Families;

/// The model families and ops that a program knows. The default has the built-in ones. There is no global table.
#[derive(Debug, Clone)]
pub struct Registry {
    pub(crate) families: Families,
    pub(crate) anchors: AnchorDecoders,
}

impl Default for Registry {
    fn default() -> Self {
        Self { families: Families::new(tensorweld_families::BUILT_IN), anchors: tensorweld_ops::anchor_decoders() }
    }
}

impl Registry {
    /// Adds a family, ahead of any other that claims the same files.
    pub fn with_family(mut self, family: Family) -> Self {
        self.families.register(family);
        self
    }

    /// Allows stored graphs that contain this op to be [loaded](crate::Dump::from_json). An op needs no registration in
    /// order to run.
    pub fn with_op<A: Anchor + DeserializeOwned>(mut self, name: &'static str) -> Self {
        self.anchors.register::<A>(name);
        self
    }

    /// The families, with the most recently added first.
    pub fn families(&self) -> impl Iterator<Item = &Family> {
        self.families.iter()
    }
}
