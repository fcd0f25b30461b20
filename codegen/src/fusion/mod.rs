//! Groups the nodes of a lowered graph into steps. Nothing here depends on the backend or on the number of rows.

mod matmuls;
mod program;
mod reasons;
mod schedule;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

pub use program::{Instruction, Program};
use tensorweld_graph::{EntryId, Graph, NodeId, Op, Rows, State};
use tensorweld_ops::JoinRows;

use crate::Bucket;

/// A lowered graph, and the steps that compute it in order, or one device's part of them.
#[derive(Debug, Clone)]
pub struct Fused {
    /// The graph that the steps refer to.
    pub graph: Arc<Graph>,
    /// In a whole model, every node that varies by token is in exactly one step. Shared nodes are computed at load.
    pub steps: Vec<Step>,
    /// The runs of steps of one phase, between which other devices may work.
    pub stages: Vec<Range<usize>>,
}

impl Fused {
    /// No fusion: a step for each node that is computed for the tokens, as the reference runs them.
    pub fn node_by_node(graph: Graph) -> Self {
        let step = |id: NodeId| {
            let (work, reads) = match graph[id].op {
                Op::Anchor(_) => (Work::Anchor(id), graph.inputs(id)),
                _ => {
                    let (program, reads) = Program::extract(&graph, &[], &[id], &[id]);
                    (Work::Rows(program), reads)
                }
            };
            Step {
                name: graph[id].name.clone(),
                work,
                rows: graph[id].ty.rows,
                nodes: vec![id],
                reads,
                writes: vec![id],
            }
        };
        let steps: Vec<Step> = graph.ids().filter(|&id| is_computed(&graph, id)).map(step).collect();
        Self { stages: std::iter::once(0..steps.len()).collect(), steps, graph: graph.into() }
    }

    /// How many tokens make an output, if it joins rows.
    pub fn joined_run(&self) -> Option<usize> {
        self.graph.ids().find_map(|id| Some(self.graph[id].op.anchor::<JoinRows>()?.run))
    }

    /// The bounds to plan for, as [`Bucket::up_to`]. A graph that joins rows has only long steps, with all their outputs.
    pub fn buckets(&self, tokens: usize) -> Vec<Bucket> {
        let joined = |run: usize| vec![Bucket { tokens, outputs: tokens.div_ceil(run) }];
        self.joined_run().map_or_else(|| Bucket::up_to(tokens).to_vec(), joined)
    }

    /// The phase in which a stage runs.
    pub fn entry(&self, stage: usize) -> EntryId {
        self.steps[self.stages[stage].start].entry(&self.graph)
    }

    /// The state declarations that these steps use.
    pub fn states(&self) -> impl Iterator<Item = (NodeId, State)> + '_ {
        let read: BTreeSet<NodeId> = self.steps.iter().flat_map(|step| &step.reads).copied().collect();
        read.into_iter()
            .filter_map(|id| if let Op::State(state) = self.graph[id].op { Some((id, state)) } else { None })
    }
}

/// One kernel launch, or one transfer.
#[derive(Debug, Clone)]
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
        let last = &graph[nodes[nodes.len() - 1]];
        Self { name: last.name.clone(), work: Work::Rows(program), rows: last.ty.rows, nodes, reads, writes }
    }

    /// Its kind, in dumps and profiles.
    pub fn op(&self, graph: &Graph) -> &'static str {
        match self.work {
            Work::Rows(_) => "row_program",
            Work::Matmuls(_) => "matmul",
            Work::Anchor(id) => graph[id].op.name(),
            Work::Receive => "receive",
            Work::Send => "send",
        }
    }

    /// The layer that it belongs to: that of its anchor, of the last node of its row program, or of what it transfers.
    pub fn layer(&self, graph: &Graph) -> Option<usize> {
        let node = match &self.work {
            Work::Rows(_) => self.nodes.last(),
            Work::Matmuls(_) | Work::Anchor(_) => self.nodes.first(),
            Work::Receive | Work::Send => self.reads.iter().chain(&self.writes).max(),
        };
        graph[*node?].layer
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
    /// Matmuls of one input. Each unit gives one of the step's writes.
    Matmuls(Vec<MatmulGroup>),
    /// Any other anchor. The step reads its operands, in order.
    Anchor(NodeId),
    /// Takes its writes from other devices. It is the first step of its stage.
    Receive,
    /// Gives its reads to other devices. It is the last step of its stage.
    Send,
}

/// Matmuls of equal width, and the elementwise program that combines them before they reach memory.
#[derive(Debug, Clone)]
pub struct MatmulGroup {
    /// Which matrices its weights are. All units of a step agree.
    pub matrices: Matrices,
    /// The epilogue's first inputs.
    pub matmuls: Vec<Matmul>,
    /// Its other inputs, as indices into the step's reads. Each is as wide as the matmuls, or a shared scalar.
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
pub struct Matmul {
    /// The activations, as an index into the step's reads.
    pub input: usize,
    /// The weight's node.
    pub weight: NodeId,
}

/// Whether a node is worked out in each step, and is neither given to it nor fixed at load.
pub fn is_computed(graph: &Graph, id: NodeId) -> bool {
    graph[id].ty.rows != Rows::Shared && !matches!(graph[id].op, Op::Input(..))
}

/// Groups linears that have one input, attaches their epilogues, and forms row programs from what is left.
pub fn fuse(graph: Graph) -> Fused {
    let anchors = matmuls::group_linears(&graph).into_iter().map(|group| matmuls::anchor_step(&graph, &group));
    let anchors = Vec::from_iter(anchors);
    let mut steps = Vec::new();
    for (entry, _) in graph.entries() {
        let own = anchors.iter().filter(|step| step.entry(&graph) == entry).cloned().collect();
        steps.extend(schedule::form_row_programs(&graph, entry, own));
    }
    let mut end = 0;
    let runs = steps.chunk_by(|a, b| a.entry(&graph) == b.entry(&graph));
    let stages = runs
        .map(|run| {
            end += run.len();
            end - run.len()..end
        })
        .collect();
    Fused { graph: graph.into(), steps, stages }
}
