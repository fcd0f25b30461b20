//! Groups the linears that have one input, and attaches elementwise epilogues to them.

use std::collections::{BTreeSet, HashMap};

use tensorweld_graph::{Binary, Graph, NodeId, Op, Primitive, Rows};
use tensorweld_ops::Linear;

use super::{Matmul, MatmulGroup, Matrices, Program, Step, Work};

/// Every anchor, in groups ordered by their first member. Only linears share a group.
pub(super) fn group_linears(graph: &Graph) -> Vec<Vec<NodeId>> {
    let (mut groups, mut by_origin) = (Vec::<Vec<NodeId>>::new(), HashMap::new());
    for id in graph.ids().filter(|&id| matches!(graph[id].op, Op::Anchor(_))) {
        let mut group = groups.len();
        if graph[id].op.anchor::<Linear>().is_some() {
            let inputs = graph.inputs(id);
            let stack = graph[inputs[1]].ty.shape.axes().iter().rev().nth(2).copied();
            group = *by_origin.entry((origin(graph, inputs[0]), stack, inputs.get(2).copied())).or_insert(group);
        }
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(id);
    }
    groups
}

/// The value that a model passed to `linear`, behind the rotation and quantisation that lowering put in front.
fn origin(graph: &Graph, id: NodeId) -> NodeId {
    let inputs = graph.inputs(id);
    let lowered = match graph[id].op.primitive() {
        Some(
            Primitive::Quantise { .. } | Primitive::Hadamard { .. } | Primitive::Reshape(_) | Primitive::Transpose,
        ) => true,
        Some(Primitive::Binary(Binary::Mul)) => matches!(graph[inputs[1]].op, Op::Constant(_)),
        _ => false,
    };
    if lowered { origin(graph, inputs[0]) } else { id }
}

/// The step for one group of anchors.
pub(super) fn anchor_step(graph: &Graph, group: &[NodeId]) -> Step {
    let (id, first) = (group[0], &graph[group[0]]);
    let (name, rows) = (first.name.clone(), first.ty.rows);
    if first.op.anchor::<Linear>().is_none() {
        return Step { name, work: Work::Anchor(id), rows, nodes: vec![id], reads: graph.inputs(id), writes: vec![id] };
    }

    let (mut units, mut nodes, mut reads, mut writes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut read = |id: NodeId| {
        reads.iter().position(|&known| known == id).unwrap_or_else(|| {
            reads.push(id);
            reads.len() - 1
        })
    };
    let matrices = match graph.inputs(id).get(2) {
        Some(&chosen) => Matrices::Routed { chosen: read(chosen) },
        None if first.ty.shape.rank() > 1 => Matrices::PerHead,
        None => Matrices::One,
    };
    for cone in epilogue_cones(graph, group) {
        let result = *cone.last().expect("a cone holds its root");
        let (linears, primitives): (Vec<NodeId>, Vec<NodeId>) = cone.iter().partition(|id| group.contains(id));
        let (epilogue, operands) = Program::extract(graph, &linears, &primitives, &[result]);
        let product =
            |&linear: &NodeId| Matmul { input: read(graph.inputs(linear)[0]), weight: graph.inputs(linear)[1] };
        let matmuls = linears.iter().map(product).collect();
        units.push(MatmulGroup {
            matrices,
            matmuls,
            operands: operands.into_iter().map(&mut read).collect(),
            epilogue,
        });
        nodes.extend(cone);
        writes.push(result);
    }
    Step { name, work: Work::Matmuls(units), rows, nodes, reads, writes }
}

/// Splits a group, with the elementwise nodes that follow it, into the largest sets from which only one value escapes.
fn epilogue_cones(graph: &Graph, group: &[NodeId]) -> Vec<BTreeSet<NodeId>> {
    let candidates = elementwise_followers(graph, group);
    let mut cones: Vec<BTreeSet<NodeId>> = Vec::new();
    for &root in candidates.iter().rev() {
        let mut cone = BTreeSet::from([root]);
        for &id in candidates.range(..root).rev() {
            if graph.users(id).any(|user| cone.contains(&user)) {
                cone.insert(id);
            }
        }
        let stays_inside = |&id: &NodeId| !graph.is_output(id) && graph.users(id).all(|user| cone.contains(&user));
        if cone.range(..root).all(stays_inside) && cones.iter().all(|taken| taken.is_disjoint(&cone)) {
            cones.push(cone);
        }
    }
    cones.reverse();
    cones
}

/// The group, and the nodes that could be computed element by element as its matmuls are.
fn elementwise_followers(graph: &Graph, group: &[NodeId]) -> BTreeSet<NodeId> {
    let mut followers: BTreeSet<NodeId> = group.iter().copied().collect();
    let mut frontier: BTreeSet<NodeId> = group.iter().flat_map(|&id| graph.users(id)).collect();
    while let Some(id) = frontier.pop_first() {
        let at_hand = |input: NodeId| is_at_hand(graph, id, input, followers.contains(&input) || input < group[0]);
        if graph[id].op.primitive().is_some_and(|op| op.is_elementwise()) && graph.inputs(id).into_iter().all(at_hand) {
            followers.insert(id);
            frontier.extend(graph.users(id));
        }
    }
    followers
}

/// Whether an epilogue that computes `user` can read `input`, which `is_ready` by then unless it is shared.
pub(super) fn is_at_hand(graph: &Graph, user: NodeId, input: NodeId, is_ready: bool) -> bool {
    match (graph[input].ty, graph[user].ty) {
        (own, ty) if own.rows == Rows::Shared => (own.shape == ty.shape && ty.shape.rank() == 1) || own.width() == 1,
        (own, ty) => own == ty && is_ready,
    }
}
