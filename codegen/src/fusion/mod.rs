//! Groups the nodes of a lowered graph into steps. Nothing here depends on the backend or on the number of rows.

mod products;
mod program;
mod reasons;
mod schedule;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

pub use program::{Instruction, Program};
use tensorweld_graph::{Graph, NodeId, Op, Phase, Rows, State};
use tensorweld_ops::JoinRows;

use crate::Bounds;

/// A lowered graph, and the steps that compute it in order, or one device's part of them.
#[derive(Debug, Clone)]
pub struct Fused {
    /// The graph that the steps refer to.
    pub graph: Arc<Graph>,
    /// In a whole model, every node that varies by token is in exactly one step. Shared nodes are computed at load.
    pub steps: Vec<Step>,
    /// The runs of steps of one phase, between which other devices may work.
    pub legs: Vec<Range<usize>>,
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
        Self { legs: std::iter::once(0..steps.len()).collect(), steps, graph: graph.into() }
    }

    /// How many tokens make an output, if it joins rows.
    pub fn joined_run(&self) -> Option<usize> {
        self.graph.ids().find_map(|id| Some(self.graph[id].op.anchor::<JoinRows>()?.run))
    }

    /// The bounds to plan for, as [`Bounds::ladder`]. A graph that joins rows has only long steps, with all their outputs.
    pub fn ladder(&self, tokens: usize) -> Vec<Bounds> {
        let joined = |run: usize| vec![Bounds { tokens, outputs: tokens.div_ceil(run) }];
        self.joined_run().map_or_else(|| Bounds::ladder(tokens).to_vec(), joined)
    }

    /// The phase in which a leg runs.
    pub fn phase(&self, leg: usize) -> Phase {
        self.steps[self.legs[leg].start].phase(&self.graph)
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
            Work::Products(_) => "products",
            Work::Anchor(id) => graph[id].op.name(),
            Work::Receive => "receive",
            Work::Send => "send",
        }
    }

    /// The steps of the model in which it runs.
    pub fn phase(&self, graph: &Graph) -> Phase {
        self.writes.iter().chain(&self.reads).map(|&id| graph[id].phase).max().unwrap_or_default()
    }
}

/// What a step computes.
#[derive(Debug, Clone)]
pub enum Work {
    /// A row program from the step's reads to its writes.
    Rows(Program),
    /// Products of one input. Each unit gives one of the step's writes.
    Products(Vec<Unit>),
    /// Any other anchor. The step reads its operands, in order.
    Anchor(NodeId),
    /// Takes its writes from other devices. It is the first step of its leg.
    Receive,
    /// Gives its reads to other devices. It is the last step of its leg.
    Send,
}

/// Products of equal width, and the elementwise program that combines them before they reach memory.
#[derive(Debug, Clone)]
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

/// Whether a node is worked out in each step, and is neither given to it nor fixed at load.
pub(crate) fn is_computed(graph: &Graph, id: NodeId) -> bool {
    graph[id].ty.rows != Rows::Shared && !matches!(graph[id].op, Op::Input(_))
}

/// Groups linears that have one input, attaches their epilogues, and forms row programs from what is left.
pub fn fuse(graph: Graph) -> Fused {
    let anchors = products::group_linears(&graph).into_iter().map(|group| products::anchor_step(&graph, &group));
    let (trunk, draft) = anchors.partition(|step| step.phase(&graph) == Phase::Trunk);
    let mut steps = schedule::form_row_programs(&graph, Phase::Trunk, trunk);
    steps.extend(schedule::form_row_programs(&graph, Phase::Draft, draft));
    let mut end = 0;
    let runs = steps.chunk_by(|a, b| a.phase(&graph) == b.phase(&graph));
    let legs = runs
        .map(|run| {
            end += run.len();
            end - run.len()..end
        })
        .collect();
    Fused { graph: graph.into(), steps, legs }
}
