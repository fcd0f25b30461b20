//! The compiler passes that a model's options select.

use tensorweld_codegen::{Fused, Rounding, fuse, lower, lower_weights, rotate_cache};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::Graph;

use super::settings::kv_cache_type;
use crate::{Activations, Device, Error, LoadOptions, Result};

/// The choices that the passes depend on. Each method gives the graph after one more pass, as `dump --stage` shows it.
#[derive(Clone, Copy)]
pub(crate) struct Passes {
    pub rounding: Rounding,
    /// Whether Hadamard transforms go around attention, as a quantised KV cache needs.
    pub rotates_kv_cache: bool,
}

impl Passes {
    pub fn new(options: &LoadOptions) -> Self {
        let keeps_floats = options.devices == [Device::Reference] || options.activations == Activations::F32;
        let rounding = if keeps_floats { Rounding::None } else { Rounding::Int8 };
        Self { rounding, rotates_kv_cache: kv_cache_type(options.kv_dtype).is_quantised() }
    }

    /// The graph with its KV cache rotated, if that is quantised.
    pub fn rotated(self, graph: &Graph) -> Result<Graph> {
        if self.rotates_kv_cache { rotate_cache(graph).map_err(Error::from_backend) } else { Ok(graph.clone()) }
    }

    /// The graph with each weight's rotation and quantisation in front of its matmul.
    pub fn lowered(self, graph: &Graph, checkpoint: &Checkpoint) -> Result<Graph> {
        lower_weights(&self.rotated(graph)?, checkpoint.hadamard(), self.rounding).map_err(Error::from_backend)
    }

    /// The lowered graph with its common subexpressions shared.
    pub fn shared(self, graph: &Graph, checkpoint: &Checkpoint) -> Result<Graph> {
        lower(&self.rotated(graph)?, checkpoint.hadamard(), self.rounding).map_err(Error::from_backend)
    }

    /// The steps that a backend compiles.
    pub fn fused(self, graph: &Graph, checkpoint: &Checkpoint) -> Result<Fused> {
        self.shared(graph, checkpoint).map(fuse)
    }
}
