//! Kernel fusion: groups the nodes of a lowered graph into steps.
//!
//! Nothing here depends on the backend or on the batch size. Linears of one input become one step, with the elementwise
//! ops behind them as epilogues. So do the LoRA updates of one input. Every other anchor is a step alone, and the
//! primitives that remain become row programs.

mod fused;
mod matmuls;
mod naming;
mod program;
mod reasons;
mod row_programs;
mod step;

pub use fused::{Fused, is_computed};
pub use program::{Instruction, Program};
pub use step::{Matmul, MatmulGroup, Matrices, Step, Work};
use tensorweld_graph::Graph;

/// Fuses a graph that [`lower`](crate::lower) has prepared. Each entry point's steps make one pipeline stage.
pub fn fuse(graph: Graph) -> Fused {
    let groups = matmuls::group_anchors(&graph);
    let mut steps = Vec::new();
    let mut stages = Vec::new();
    for (entry, _) in graph.entries() {
        let own_groups = groups.iter().filter(|group| graph[group[0]].entry == entry);
        let anchor_steps = own_groups.map(|group| matmuls::anchor_step(&graph, group)).collect();
        let start = steps.len();
        steps.extend(row_programs::interleave(&graph, entry, anchor_steps));
        if steps.len() > start {
            stages.push(start..steps.len());
        }
    }
    naming::number_repeats(steps.iter_mut().map(|step| &mut step.name));
    Fused { graph: graph.into(), steps, stages }
}
