//! A graph together with the steps that compute it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use tensorweld_graph::{EntryId, Graph, NodeId, Op, Rows, State};
use tensorweld_ops::JoinRows;

use super::{Program, Step, Work};
use crate::Bucket;

/// A lowered graph and the steps that compute it, in order. For a split model, the steps are one device's part.
#[derive(Debug, Clone)]
pub struct Fused {
    /// The graph that the steps refer to.
    pub graph: Arc<Graph>,
    /// In a whole model, every node that varies by token is in exactly one step. Shared nodes are computed at load.
    pub steps: Vec<Step>,
    /// The pipeline stages: ranges of steps of one entry point, between which other devices may work.
    pub stages: Vec<Range<usize>>,
}

impl Fused {
    /// Makes a step of each node that is [computed](is_computed), with no fusion, as the reference runs them.
    pub fn node_by_node(graph: Graph) -> Self {
        let step = |id: NodeId| {
            let (work, reads) = match graph[id].op {
                Op::Anchor(_) => (Work::Anchor(id), graph.inputs(id)),
                _ => {
                    let (program, reads) = Program::extract(&graph, &[], &[id], &[id]);
                    (Work::Rows(program), reads)
                }
            };
            let node = &graph[id];
            Step { name: node.name.clone(), work, rows: node.ty.rows, nodes: vec![id], reads, writes: vec![id] }
        };
        let steps: Vec<Step> = graph.ids().filter(|&id| is_computed(&graph, id)).map(step).collect();
        Self { stages: std::iter::once(0..steps.len()).collect(), steps, graph: graph.into() }
    }

    /// How many consecutive rows make one output row, if the graph joins rows as a vision tower merges patches.
    pub fn rows_per_output(&self) -> Option<usize> {
        self.graph.ids().find_map(|id| Some(self.graph[id].op.anchor::<JoinRows>()?.run))
    }

    /// The buckets to plan for when a batch has at most `tokens` tokens, smallest first. A graph that joins rows has
    /// only one, with all of its outputs.
    pub fn buckets(&self, tokens: usize) -> Vec<Bucket> {
        match self.rows_per_output() {
            Some(run) => vec![Bucket { tokens, outputs: tokens.div_ceil(run) }],
            None => Bucket::up_to(tokens).to_vec(),
        }
    }

    /// The entry point that the pipeline stage of this index belongs to.
    pub fn entry(&self, stage: usize) -> EntryId {
        self.steps[self.stages[stage].start].entry(&self.graph)
    }

    /// The state declarations that these steps use, by ascending id.
    pub fn states(&self) -> impl Iterator<Item = (NodeId, State)> + '_ {
        let operands: BTreeSet<NodeId> = self.steps.iter().flat_map(|step| &step.reads).copied().collect();
        operands.into_iter().filter_map(|id| match self.graph[id].op {
            Op::State(state) => Some((id, state)),
            _ => None,
        })
    }
}

/// Whether a node is computed in each forward pass, rather than given as an input or fixed at load.
pub fn is_computed(graph: &Graph, id: NodeId) -> bool {
    graph[id].ty.rows != Rows::Shared && !matches!(graph[id].op, Op::Input(..))
}
