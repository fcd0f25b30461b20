//! What the lowering of every kind of step needs: the model's layouts, the bucket, and ways to make a launch.

use tensorweld_codegen::{Bucket, Step};
use tensorweld_driver::Grid;
use tensorweld_graph::{DType, Graph, NodeId, Rows};

use super::launch::{Launch, Operand, Scratch};
use super::registry::KernelRegistry;
use super::state::StateLayout;
use crate::definition::Kernel;
use crate::kernels::banks::Banking;
use crate::kernels::rows::RowEpilogue;
use crate::settings::Settings;
use crate::weights::WeightStore;

/// A row program that the step before it may run in its own launch.
pub(super) struct OfferedEpilogue {
    pub row_epilogue: RowEpilogue,
    /// The row epilogue's operands, which follow those of the kernel that takes it.
    pub operands: Vec<Operand>,
}

/// The state of lowering one bucket.
pub(crate) struct Lowering<'a> {
    pub(super) settings: Settings,
    pub(super) bucket: Bucket,
    pub(super) graph: &'a Graph,
    pub(super) store: &'a WeightStore,
    pub(super) state: &'a StateLayout,
    pub(super) registry: &'a mut KernelRegistry,
    /// The most scratch that a step has needed so far.
    pub(super) scratch: Scratch,
    /// The next step's row program, which the step being lowered may take if its kernel can have a row epilogue.
    pub(super) offered_epilogue: Option<OfferedEpilogue>,
}

impl<'a> Lowering<'a> {
    pub fn new(
        settings: Settings,
        bucket: Bucket,
        graph: &'a Graph,
        store: &'a WeightStore,
        state: &'a StateLayout,
        registry: &'a mut KernelRegistry,
    ) -> Self {
        Self { settings, bucket, graph, store, state, registry, scratch: Scratch::default(), offered_epilogue: None }
    }

    /// The most rows that a value on this axis has in the bucket.
    pub(super) fn max_rows(&self, axis: Rows) -> usize {
        if axis == Rows::Outputs { self.bucket.outputs } else { self.bucket.tokens }
    }

    /// Registers a kernel, and returns a launch of it with `cubes` on the y axis for each row of `step`.
    pub(super) fn launch(
        &mut self,
        kernel: impl Kernel + 'static,
        step: &Step,
        operands: Vec<Operand>,
        cubes: usize,
    ) -> Launch {
        let row_count_index = usize::from(step.rows == Rows::Outputs);
        let grid = Grid { row_count_index, rows_per_cube: 1, y: cubes as u32, z: 1 };
        Launch { kernel: self.registry.add(Box::new(kernel)), operands, grid }
    }

    /// A step's reads and then its writes, as operands. State that is written is among the reads.
    pub(super) fn operands(&self, step: &Step) -> Vec<Operand> {
        let values = step.writes.iter().filter(|&&id| self.graph[id].ty.dtype != DType::State);
        step.reads.iter().chain(values).map(|&id| self.operand(id)).collect()
    }

    pub(super) fn operand(&self, id: NodeId) -> Operand {
        let declaration = self.graph.state_of(id).filter(|_| self.graph[id].ty.dtype == DType::State);
        declaration.map_or(Operand::Value(id), Operand::State)
    }

    /// How the state that an anchor uses is spread over buffers.
    pub(super) fn banking(&self, anchor: NodeId) -> Banking {
        self.state.states[&self.graph.state_of(anchor).expect("its type rule demands state")].banking
    }

    /// Takes the row epilogue that is on offer, if there is one, and adds its operands to the launch's.
    pub(super) fn take_epilogue(&mut self, operands: &mut Vec<Operand>) -> Option<RowEpilogue> {
        let offered = self.offered_epilogue.take()?;
        operands.extend(offered.operands);
        Some(offered.row_epilogue)
    }
}
