//! Groups the nodes of a lowered graph into steps. Nothing here depends on the backend or on the number of rows.

mod products;
mod program;
mod schedule;

pub use program::{Instruction, Program};
use tensorweld_graph::{Graph, NodeId, Rows};

/// A lowered graph, and the steps that compute it in order.
#[derive(Debug)]
pub struct Fused {
    /// The graph that the steps refer to.
    pub graph: Graph,
    /// Every node that varies by token is in exactly one step. Shared nodes are in none: they are computed at load.
    pub steps: Vec<Step>,
}

/// One kernel launch.
#[derive(Debug)]
pub struct Step {
    /// The name of its first product or last node.
    pub name: String,
    /// What it computes.
    pub work: Work,
    /// The row axis of its results.
    pub rows: Rows,
    /// The nodes fused into it.
    pub nodes: Vec<NodeId>,
    /// Its operands.
    pub reads: Vec<NodeId>,
    /// The results that outlive it.
    pub writes: Vec<NodeId>,
}

/// What a step computes.
#[derive(Debug)]
pub enum Work {
    /// A row program from the step's reads to its writes.
    Rows(Program),
    /// Products of one input. Each unit gives one of the step's writes.
    Products(Vec<Unit>),
    /// Any other anchor. The step reads its operands, in order.
    Anchor(NodeId),
}

/// Products of equal width, and the elementwise program that combines them before they reach memory.
#[derive(Debug)]
pub struct Unit {
    /// Which matrices its weights are. All units of a step agree.
    pub matrices: Matrices,
    /// The epilogue's first inputs.
    pub products: Vec<Product>,
    /// Its other inputs, as indices into the step's reads. Each is as wide as the products, or a shared scalar.
    /// With a stack of matrices, only scalars are shared.
    pub operands: Vec<usize>,
    /// It has one result. Without instructions, that is the only product.
    pub epilogue: Program,
}

/// Which matrix of a weight meets which activations.
///
/// With a stack, a result is `[slots, outputs]`, and each slot of each row counts as a row to the epilogue. The input has
/// a row for each slot too, unless it has only one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Matrices {
    /// The weight is one matrix.
    One,
    /// Each slot has the matrix with its index.
    PerHead,
    /// Each slot has the matrix that a row of indices names. An index past the end means the last.
    Routed {
        /// Those indices, as an index into the step's reads.
        chosen: usize,
    },
}

/// One matrix product.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    /// The activations, as an index into the step's reads.
    pub input: usize,
    /// The weight's node.
    pub weight: NodeId,
}

/// Groups linears that have one input, attaches their epilogues, and forms row programs from what is left.
pub fn fuse(graph: Graph) -> Fused {
    let anchors = products::group_linears(&graph).iter().map(|group| products::anchor_step(&graph, group)).collect();
    Fused { steps: schedule::form_row_programs(&graph, anchors), graph }
}
