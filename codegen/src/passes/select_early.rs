//! Moves `select_rows` towards the inputs, so that a token whose outputs are not requested skips all work that only they
//! need. In prefill, that is the last layer from its attention on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tensorweld_graph::{DType, EntryId, Graph, NodeId, Op, Result, Rows};
use tensorweld_ops::{Embed, Linear, Lora, SelectRows, TopK};

/// Computes the nodes that only lead to `select_rows` for the selected rows alone. Rows are independent, so no bit changes.
pub(super) fn select_early(graph: &Graph) -> Result<Graph> {
    let moved = only_for_outputs(graph);
    let needs_selection = |id: NodeId| {
        graph[id].ty.rows == Rows::Tokens && !moved.contains(&id) && graph.users(id).any(|user| moved.contains(&user))
    };
    // Moved nodes wait for the last op that mixes tokens: a selection before it would split the steps that lead to it.
    let last_mixer = graph.ids().rfind(|&id| is_per_token(graph, id) && !sees_only_its_row(graph, id));
    let mut unselected = Vec::new();
    let mut waiting = Vec::new();
    // The new node that has only the output rows of an old one.
    let mut selected = HashMap::new();
    graph.rewrite(|rewritten, id, inputs| {
        let replaces_selection = is_selection(graph, id) && moved.contains(&graph.inputs(id)[0]);
        if moved.contains(&id) {
            waiting.push((id, inputs.to_vec()));
            if last_mixer.is_some_and(|mixer| id.index() < mixer.index()) {
                // Only moved nodes read this one, and they look it up in `selected`.
                return Ok(inputs[0]);
            }
        } else if !replaces_selection {
            let added = rewritten.add(&graph[id].name, graph[id].op.clone(), inputs)?;
            unselected.extend(needs_selection(id).then_some((id, added)));
            return Ok(added);
        }
        // All is selected at once, so that the residual is ready for a matmul's epilogue.
        for (old, whole) in unselected.drain(..) {
            let name = format!("{}.{}", graph[old].name, SelectRows::NAME);
            selected.insert(old, rewritten.add(&name, Op::Anchor(Arc::new(SelectRows)), &[whole])?);
        }
        for (old, mut inputs) in waiting.drain(..) {
            for (input, operand) in inputs.iter_mut().zip(graph.inputs(old)) {
                *input = selected.get(&operand).copied().unwrap_or(*input);
            }
            selected.insert(old, rewritten.add(&graph[old].name, graph[old].op.clone(), &inputs)?);
        }
        Ok(selected[&if replaces_selection { graph.inputs(id)[0] } else { id }])
    })
}

fn is_per_token(graph: &Graph, id: NodeId) -> bool {
    graph[id].ty.rows == Rows::Tokens && graph[id].entry == EntryId::MAIN
}

fn is_matmul(graph: &Graph, id: NodeId) -> bool {
    graph[id].op.anchor::<Linear>().is_some() || graph[id].op.anchor::<Lora>().is_some()
}

fn sees_only_its_row(graph: &Graph, id: NodeId) -> bool {
    let op = &graph[id].op;
    op.primitive().is_some() || is_matmul(graph, id) || op.anchor::<TopK>().is_some() || op.anchor::<Embed>().is_some()
}

fn is_selection(graph: &Graph, id: NodeId) -> bool {
    graph[id].op.anchor::<SelectRows>().is_some()
}

/// The nodes of the main entry point that can be computed after the selection.
fn only_for_outputs(graph: &Graph) -> HashSet<NodeId> {
    let candidates = graph.ids().filter(|&id| is_per_token(graph, id) && sees_only_its_row(graph, id));
    let mut moved: HashSet<NodeId> = candidates.filter(|&id| !graph.is_output(id)).collect();
    loop {
        let before = moved.len();
        for id in graph.ids().rev() {
            let operands = graph.inputs(id);
            // Only floats can be selected.
            let can_be_read = |&operand: &NodeId| {
                let ty = graph[operand].ty;
                moved.contains(&operand) || ty.rows == Rows::Shared || ty.dtype == DType::F32
            };
            // Matmuls that have one input are one step, which is worth more in decode than skipping one is in prefill.
            let stays_with_others = is_matmul(graph, id)
                && graph.users(operands[0]).any(|user| is_matmul(graph, user) && !moved.contains(&user));
            let is_only_for_outputs = graph.users(id).all(|user| moved.contains(&user) || is_selection(graph, user));
            if !is_only_for_outputs || stays_with_others || !operands.iter().all(can_be_read) {
                moved.remove(&id);
            }
        }
        if moved.len() == before {
            break;
        }
    }
    // Primitives alone are not worth the further selections.
    if moved.iter().any(|&id| is_matmul(graph, id)) { moved } else { HashSet::new() }
}
