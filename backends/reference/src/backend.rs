//! The reference as a [`Backend`].

use tensorweld_codegen::dump::Steps;
use tensorweld_codegen::{
    Backend, Bucket, CompileOptions, CompiledModel, Executor, Fused, LoadSettings, Memory, Result, Step,
};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Error, Graph};

use crate::Reference;
use crate::host::StateLayout;

/// Runs a graph node by node, whatever fusion made of it.
#[derive(Debug, Clone, Copy)]
pub struct ReferenceBackend;

impl Backend for ReferenceBackend {
    fn supports(&self, _: &Graph, _: &Step) -> bool {
        true
    }

    fn compile(&self, fused: Fused, _: &Checkpoint, options: CompileOptions) -> Result<Box<dyn CompiledModel>> {
        Ok(Box::new(Unfused { fused: Fused::node_by_node((*fused.graph).clone()), options }))
    }
}

/// A model with a step for each node.
struct Unfused {
    fused: Fused,
    options: CompileOptions,
}

impl CompiledModel for Unfused {
    fn fused(&self) -> &Fused {
        &self.fused
    }

    /// Weights stay mapped in their file, and values are allocated as they are computed, so only state counts.
    fn memory(&self) -> Memory {
        StateLayout::memory(&self.fused, self.options.kv_cache, self.options.batch)
    }

    fn dump_plan(&self, _: Bucket, _: &str) -> Result<Steps> {
        Err(Error("the reference device runs a graph node by node, and has no plan".to_owned()).into())
    }

    fn load(self: Box<Self>, checkpoint: &Checkpoint, _: LoadSettings<'_>) -> Result<Box<dyn Executor>> {
        let graph = (*self.fused.graph).clone();
        Ok(Box::new(Reference::load(graph, checkpoint, self.options.kv_cache, self.options.batch)?))
    }
}
