//! Common-subexpression elimination. It is what lets Q, K and V share one rotation and one quantisation.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tensorweld_graph::{Constant, EntryId, Graph, Input, NodeId, Op, Primitive, Result, Weight};

/// All that decides the value of a node that may be merged with its equals.
#[derive(PartialEq, Eq, Hash)]
enum Expression<'g> {
    Input(Input, EntryId),
    Weight(&'g Weight),
    Constant(&'g Constant),
    Row(Primitive, Vec<NodeId>),
}

/// Keeps the first of equal nodes, and drops nodes that no output needs. State and anchors are never merged.
pub(super) fn share_subexpressions(graph: &Graph) -> Result<Graph> {
    let mut seen = HashMap::new();
    graph.rewrite(|shared, id, inputs| {
        let node = &graph[id];
        let mut add = || shared.add(&node.name, node.op.clone(), inputs);
        let expression = match &node.op {
            Op::Input(input, entry) => Expression::Input(*input, *entry),
            Op::Weight(weight) => Expression::Weight(weight),
            Op::Constant(constant) => Expression::Constant(constant),
            Op::Row(primitive) => Expression::Row(*primitive, inputs.to_vec()),
            Op::State(_) | Op::Anchor(_) => return add(),
        };
        Ok(match seen.entry(expression) {
            Entry::Occupied(first) => *first.get(),
            Entry::Vacant(unseen) => *unseen.insert(add()?),
        })
    })
}
