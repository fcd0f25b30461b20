//! Names a row program for what it does.

use std::collections::HashSet;

use tensorweld_graph::{Graph, NodeId, Primitive};

/// A scope with less arithmetic than this is no composite op. It holds a residual add, say, or a rotation's signs.
const MIN_COMPOSITE_NODES: usize = 2;

/// The name of the row program of these nodes, which ascend.
///
/// Composite ops build their nodes in a scope of their own, and the last to begin is what the program leads up to, so
/// its scope is the name: `blk.0.attn_norm`, say, or `blk.0.attn_k.rope`. A program that only rotates, quantises or
/// rearranges its input takes the name of its last node that is not a view.
pub(super) fn row_program_name(graph: &Graph, nodes: &[NodeId]) -> String {
    let primitive = |id: NodeId| graph[id].op.primitive().expect("only primitives fuse");
    let computing: Vec<NodeId> = nodes.iter().copied().filter(|&id| !is_view(primitive(id))).collect();
    let scopes: Vec<&str> = computing
        .iter()
        .filter(|&&id| !matches!(primitive(id), Primitive::Hadamard { .. } | Primitive::Quantise { .. }))
        .filter_map(|&id| Some(graph[id].name.rsplit_once('.')?.0))
        .collect();
    let is_composite = |scope: &&str| scopes.iter().filter(|other| *other == scope).count() >= MIN_COMPOSITE_NODES;
    let start = |scope: &&str| scopes.iter().position(|other| other == scope);

    match scopes.iter().copied().filter(is_composite).max_by_key(start) {
        Some(scope) => scope.to_owned(),
        None => graph[*computing.last().unwrap_or(&nodes[nodes.len() - 1])].name.clone(),
    }
}

fn is_view(primitive: Primitive) -> bool {
    matches!(primitive, Primitive::Reshape(_) | Primitive::Slice { .. } | Primitive::Transpose)
}

/// Puts a number after each name that came before, so that a name in a profile stands for one step.
pub(super) fn number_repeats<'a>(names: impl Iterator<Item = &'a mut String>) {
    let mut taken = HashSet::new();
    for name in names {
        if taken.contains(name.as_str()) {
            let numbered = (2..).map(|nth| format!("{name}_{nth}")).find(|numbered| !taken.contains(numbered));
            *name = numbered.expect("some number is free");
        }
        taken.insert(name.clone());
    }
}
