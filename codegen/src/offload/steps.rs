//! Marks steps of routed matmuls as offloaded, and parts them from their epilogues.

use tensorweld_graph::{Graph, NodeId};
use tensorweld_ops::Linear;

use crate::{Fused, Matmul, MatmulGroup, Matrices, Program, Step, Work};

impl Fused {
    /// Offloads the steps of routed matmuls that `is_offloaded` picks. Any epilogue becomes a row program behind them.
    pub fn offload(&mut self, is_offloaded: impl Fn(&Step) -> bool) {
        let mut steps = Vec::new();
        for stage in &mut self.stages {
            let start = steps.len();
            for step in &self.steps[stage.clone()] {
                match step.chosen_experts().filter(|_| is_offloaded(step)) {
                    Some(chosen) => steps.extend(split(&self.graph, step, chosen)),
                    None => steps.push(step.clone()),
                }
            }
            *stage = start..steps.len();
        }
        self.steps = steps;
    }
}

/// The step's bare matmuls, and then the row program of its epilogues if it has any.
fn split(graph: &Graph, step: &Step, chosen: NodeId) -> impl Iterator<Item = Step> {
    let mut nodes = step.nodes.clone();
    nodes.sort_unstable();
    let (linears, primitives): (Vec<NodeId>, Vec<NodeId>) =
        nodes.into_iter().partition(|&id| graph[id].op.anchor::<Linear>().is_some());
    let mut reads = vec![chosen];
    let group = |&linear: &NodeId| {
        let inputs = graph.inputs(linear);
        let input = reads.iter().position(|&read| read == inputs[0]).unwrap_or_else(|| {
            reads.push(inputs[0]);
            reads.len() - 1
        });
        MatmulGroup {
            matrices: Matrices::Routed { chosen: 0 },
            matmuls: vec![Matmul { input, weight: inputs[1] }],
            operands: Vec::new(),
            epilogue: Program::extract(graph, &[linear], &[], &[linear]).0,
            is_offloaded: true,
        }
    };
    let work = Work::Matmuls(linears.iter().map(group).collect());
    let matmuls =
        Step { name: step.name.clone(), work, rows: step.rows, nodes: linears.clone(), reads, writes: linears };
    let results = Vec::from_iter(primitives.iter().copied().filter(|id| step.writes.contains(id)));
    let epilogues = (!results.is_empty()).then(|| Step::row_program(graph, &primitives, results));
    std::iter::once(matmuls).chain(epilogues)
}
