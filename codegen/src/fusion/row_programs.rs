//! Forms row programs from the primitives between anchors.

use std::collections::{BTreeSet, HashSet};

use tensorweld_graph::{EntryId, Graph, NodeId, Rows};

use super::{Program, Step, Work, is_computed, naming};

/// Returns all the steps of one entry point: its anchors' steps, with a row program in front of each that needs one.
///
/// Primitives run as late as they can, which keeps their results out of memory. But a program that must run anyway also
/// prepares the next step's operands if it can, so that queries and keys, say, take one launch and not two.
pub(super) fn interleave(graph: &Graph, entry: EntryId, anchor_steps: Vec<Step>) -> Vec<Step> {
    let is_available = graph.ids().map(|id| !is_computed(graph, id)).collect();
    let mut schedule = Schedule { graph, is_available, steps: Vec::new() };
    let in_anchor_steps: HashSet<NodeId> = anchor_steps.iter().flat_map(|step| &step.nodes).copied().collect();

    let mut anchor_steps = anchor_steps.into_iter().peekable();
    while let Some(step) = anchor_steps.next() {
        let mut primitives = schedule.missing(&step.reads);
        if let Some(next) = anchor_steps.peek().filter(|_| !primitives.is_empty()) {
            for &operand in &next.reads {
                let early = schedule.missing(&[operand]);
                if early.iter().all(|id| !in_anchor_steps.contains(id)) {
                    primitives.extend(early);
                }
            }
        }
        schedule.push_programs(&primitives);
        schedule.push(step);
    }
    let outputs: Vec<NodeId> =
        graph.outputs().iter().map(|(_, id)| *id).filter(|&id| graph[id].entry == entry).collect();
    schedule.push_programs(&schedule.missing(&outputs));
    schedule.steps
}

/// The steps so far, in their order of execution.
struct Schedule<'g> {
    graph: &'g Graph,
    /// For each node, whether it is given or the steps so far compute it.
    is_available: Vec<bool>,
    steps: Vec<Step>,
}

impl Schedule<'_> {
    /// The nodes that must still be computed to have all of `wanted`, those included.
    fn missing(&self, wanted: &[NodeId]) -> BTreeSet<NodeId> {
        let mut missing = BTreeSet::new();
        let mut stack = wanted.to_vec();
        while let Some(id) = stack.pop() {
            if !self.is_available[id.index()] && missing.insert(id) {
                stack.extend(self.graph.inputs(id));
            }
        }
        missing
    }

    /// Adds a row program for each row axis that these primitives have.
    fn push_programs(&mut self, primitives: &BTreeSet<NodeId>) {
        let graph = self.graph;
        for rows in [Rows::Tokens, Rows::Outputs] {
            let nodes: Vec<NodeId> = primitives.iter().copied().filter(|&id| graph[id].ty.rows == rows).collect();
            if nodes.is_empty() {
                continue;
            }
            let escapes = |&id: &NodeId| graph.is_output(id) || graph.users(id).any(|user| !primitives.contains(&user));
            let writes: Vec<NodeId> = nodes.iter().copied().filter(escapes).collect();
            let (program, reads) = Program::extract(graph, &[], &nodes, &writes);
            let name = naming::row_program_name(graph, &nodes);
            self.push(Step { name, work: Work::Rows(program), rows, nodes, reads, writes });
        }
    }

    fn push(&mut self, step: Step) {
        for id in &step.nodes {
            self.is_available[id.index()] = true;
        }
        self.steps.push(step);
    }
}
