//! Forms row programs from the primitives between anchors.

use std::collections::BTreeSet;

use tensorweld_graph::{EntryId, Graph, NodeId, Op, Rows};

use super::{Program, Step, Work};

/// Puts a row program in front of each anchor step of one entry that needs one.
///
/// Primitives run as late as they can, which keeps their results out of memory. But a program that must run anyway also
/// prepares the next step's operands if it can, so that queries and keys, say, take one launch and not two.
pub(super) fn form_row_programs(graph: &Graph, entry: EntryId, anchors: Vec<Step>) -> Vec<Step> {
    let given = |id: NodeId| graph[id].ty.rows == Rows::Shared || matches!(graph[id].op, Op::Input(..));
    let mut schedule = Schedule { graph, done: graph.ids().map(given).collect(), steps: Vec::new() };
    let mut in_anchor_step = vec![false; schedule.done.len()];
    anchors.iter().flat_map(|step| &step.nodes).for_each(|id| in_anchor_step[id.index()] = true);

    let mut anchors = anchors.into_iter().peekable();
    while let Some(step) = anchors.next() {
        let mut nodes = schedule.missing(&step.reads);
        if !nodes.is_empty() {
            for &operand in anchors.peek().map_or(&[][..], |next| &next.reads) {
                let early = schedule.missing(&[operand]);
                if early.iter().all(|id| !in_anchor_step[id.index()]) {
                    nodes.extend(early);
                }
            }
        }
        schedule.push_programs(&nodes);
        schedule.push(step);
    }
    let outputs: Vec<NodeId> =
        graph.outputs().iter().map(|(_, id)| *id).filter(|&id| graph[id].entry == entry).collect();
    schedule.push_programs(&schedule.missing(&outputs));
    schedule.steps
}

struct Schedule<'g> {
    graph: &'g Graph,
    /// For each node, whether the steps so far compute it.
    done: Vec<bool>,
    steps: Vec<Step>,
}

impl Schedule<'_> {
    /// The nodes that `wanted` still needs, itself included.
    fn missing(&self, wanted: &[NodeId]) -> BTreeSet<NodeId> {
        let (mut missing, mut stack) = (BTreeSet::new(), wanted.to_vec());
        while let Some(id) = stack.pop() {
            if !self.done[id.index()] && missing.insert(id) {
                stack.extend(self.graph.inputs(id));
            }
        }
        missing
    }

    /// Adds a program for each row axis that these primitives have.
    fn push_programs(&mut self, primitives: &BTreeSet<NodeId>) {
        let graph = self.graph;
        for rows in [Rows::Tokens, Rows::Outputs] {
            let nodes: Vec<NodeId> = primitives.iter().copied().filter(|&id| graph[id].ty.rows == rows).collect();
            let Some(&last) = nodes.last() else { continue };
            let escapes = |&id: &NodeId| graph.is_output(id) || graph.users(id).any(|user| !primitives.contains(&user));
            let writes: Vec<NodeId> = nodes.iter().copied().filter(escapes).collect();
            let (program, reads) = Program::extract(graph, &[], &nodes, &writes);
            self.push(Step { name: graph[last].name.clone(), work: Work::Rows(program), rows, nodes, reads, writes });
        }
    }

    fn push(&mut self, step: Step) {
        step.nodes.iter().for_each(|id| self.done[id.index()] = true);
        self.steps.push(step);
    }
}
