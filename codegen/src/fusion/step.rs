//! A fused step, as plain data that any backend can compile.

use std::collections::BTreeSet;

use tensorweld_graph::{EntryId, Graph, NodeId, Rows};
use tensorweld_ops::Lora;

use super::{Program, naming};

/// One fused kernel, or one transfer between devices.
#[derive(Debug, Clone)]
pub struct Step {
    /// Its name in dumps and profiles: that of its first anchor, or for a row program, of what it mainly computes.
    pub name: String,
    /// What the step computes.
    pub work: Work,
    /// The row axis of its results.
    pub rows: Rows,
    /// The nodes that were fused into it.
    pub nodes: Vec<NodeId>,
    /// The values that it reads from memory.
    pub reads: Vec<NodeId>,
    /// The values that it writes to memory, because later steps read them or they are outputs.
    pub writes: Vec<NodeId>,
}

impl Step {
    /// The row program that computes `writes`, from those of `nodes` that they need. Both ascend, and neither is empty.
    pub fn row_program(graph: &Graph, nodes: &[NodeId], writes: Vec<NodeId>) -> Self {
        let mut needed = BTreeSet::from_iter(writes.iter().copied());
        for &id in nodes.iter().rev() {
            if graph.users(id).any(|user| needed.contains(&user)) {
                needed.insert(id);
            }
        }
        let nodes = Vec::from_iter(needed);
        let (program, reads) = Program::extract(graph, &[], &nodes, &writes);
        let name = naming::row_program_name(graph, &nodes);
        let rows = graph[nodes[nodes.len() - 1]].ty.rows;
        Self { name, work: Work::Rows(program), rows, nodes, reads, writes }
    }

    /// The kind of step, as the field `op` of dumps and profiles gives it.
    pub fn op(&self, graph: &Graph) -> &'static str {
        match self.work {
            Work::Rows(_) => "row_program",
            Work::Matmuls(_) => "matmul",
            Work::LoraUpdates => Lora::NAME,
            Work::Anchor(id) => graph[id].op.name(),
            Work::Receive => "receive",
            Work::Send => "send",
        }
    }

    /// The layer that it belongs to: that of its anchor, of the last node of its row program, or of what it transfers.
    pub fn layer(&self, graph: &Graph) -> Option<usize> {
        let node = match &self.work {
            Work::Rows(_) => self.nodes.last(),
            Work::Matmuls(_) | Work::LoraUpdates | Work::Anchor(_) => self.nodes.first(),
            Work::Receive | Work::Send => self.reads.iter().chain(&self.writes).max(),
        };
        graph[*node?].layer
    }

    /// The router's choice of experts, if the step multiplies by routed experts.
    pub fn chosen_experts(&self) -> Option<NodeId> {
        let Work::Matmuls(groups) = &self.work else { return None };
        if let Matrices::Routed { chosen } = groups[0].matrices { Some(self.reads[chosen]) } else { None }
    }

    /// Whether the step multiplies by [offloaded](crate::offload) experts.
    pub fn is_offloaded(&self) -> bool {
        matches!(&self.work, Work::Matmuls(groups) if groups[0].is_offloaded)
    }

    /// The op and the operands of each [LoRA update](Work::LoraUpdates) that the step computes, in the order of its
    /// writes.
    pub fn lora_updates<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = (&'a Lora, Vec<NodeId>)> {
        self.nodes.iter().filter_map(|&id| Some((graph[id].op.anchor()?, graph.inputs(id))))
    }

    /// The entry point in which it runs.
    pub fn entry(&self, graph: &Graph) -> EntryId {
        self.writes.iter().chain(&self.reads).map(|&id| graph[id].entry).max().unwrap_or_default()
    }
}

/// What a step computes.
#[derive(Debug, Clone)]
pub enum Work {
    /// A row program from the step's reads to its writes.
    Rows(Program),
    /// Matmuls of one input. Each group gives one of the step's writes.
    Matmuls(Vec<MatmulGroup>),
    /// What LoRA adapters add to the matmuls of one input. Each of the step's nodes is one of its writes. It reads the
    /// input, then any chosen experts, and then each update's scales.
    LoraUpdates,
    /// Any other anchor. The step reads the anchor's operands, in order.
    Anchor(NodeId),
    /// Takes the step's writes from other devices. It is the first step of its pipeline stage.
    Receive,
    /// Gives the step's reads to other devices. It is the last step of its pipeline stage.
    Send,
}

/// Matmuls with equally many outputs, and the elementwise epilogue that combines them before they reach memory. The
/// gate and up projections of a SwiGLU are one group.
#[derive(Debug, Clone)]
pub struct MatmulGroup {
    /// Whether its weights are single matrices or stacks. All groups of a step agree.
    pub matrices: Matrices,
    /// The matmuls, whose results are the epilogue's first inputs.
    pub matmuls: Vec<Matmul>,
    /// The epilogue's other inputs, as indices into the step's reads. Each is as wide as the matmuls' results, or is a
    /// shared scalar. With a stack of matrices, only scalars are shared.
    pub operands: Vec<usize>,
    /// A program with one result. If it has no instructions, that is the result of the only matmul.
    pub epilogue: Program,
    /// Whether the weights are routed experts that live in system memory, although a GPU runs the step. All groups of a
    /// step agree.
    pub is_offloaded: bool,
}

/// Which matrix of a weight multiplies which activations.
///
/// With a stack of matrices, a token's result is `[heads or chosen experts, outputs]`, and each of those counts as a
/// row to the epilogue. The input has a row for each of them too, unless it has only one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Matrices {
    /// The weight is one matrix.
    One,
    /// The weight has a matrix for each head.
    PerHead,
    /// The weight has a matrix for each expert, of which a router chose some. An index past the end means the last.
    Routed {
        /// The chosen experts, as an index into the step's reads.
        chosen: usize,
    },
}

/// One product of activations with a weight.
#[derive(Debug, Clone, Copy)]
pub struct Matmul {
    /// The activations, as an index into the step's reads.
    pub input: usize,
    /// The weight's node.
    pub weight: NodeId,
}
