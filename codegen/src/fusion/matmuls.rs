//! Groups the linears that have one input, and attaches elementwise epilogues to them.

use std::collections::{BTreeSet, HashMap};

use tensorweld_graph::{Binary, Graph, NodeId, Op, Primitive, Rows};
use tensorweld_ops::{Linear, Lora};

use super::{Matmul, MatmulGroup, Matrices, Program, Step, Work};

/// What linears, or LoRA updates, must have in common to be one step.
#[derive(PartialEq, Eq, Hash)]
struct SharedInput {
    op: &'static str,
    activations: NodeId,
    /// The number of matrices in the weight, if it is a stack.
    stack_size: Option<usize>,
    /// The router's choice of experts, if there is one.
    chosen: Option<NodeId>,
}

impl SharedInput {
    /// It is `None` for an anchor that is always a step alone.
    fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let op = &graph[id].op;
        let inputs = graph.inputs(id);
        if let Some(lora) = op.anchor::<Lora>() {
            let chosen = inputs.get(4).copied();
            return Some(Self { op: Lora::NAME, activations: inputs[0], stack_size: lora.stack, chosen });
        }
        op.anchor::<Linear>().map(|_| Self {
            op: Linear::NAME,
            activations: original_input(graph, inputs[0]),
            stack_size: graph[inputs[1]].ty.shape.axes().iter().rev().nth(2).copied(),
            chosen: inputs.get(2).copied(),
        })
    }
}

/// Every anchor of the graph, in groups that are ordered by their first member.
pub(super) fn group_anchors(graph: &Graph) -> Vec<Vec<NodeId>> {
    let mut groups: Vec<Vec<NodeId>> = Vec::new();
    let mut group_of_input = HashMap::new();
    for id in graph.ids().filter(|&id| matches!(graph[id].op, Op::Anchor(_))) {
        let mut group = groups.len();
        if let Some(shared) = SharedInput::of(graph, id) {
            group = *group_of_input.entry(shared).or_insert(group);
        }
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].push(id);
    }
    groups
}

/// The value that a model passed to `linear`, behind the rotation and quantisation that lowering put in front.
fn original_input(graph: &Graph, id: NodeId) -> NodeId {
    let inputs = graph.inputs(id);
    let is_from_lowering = match graph[id].op.primitive() {
        Some(
            Primitive::Quantise { .. } | Primitive::Hadamard { .. } | Primitive::Reshape(_) | Primitive::Transpose,
        ) => true,
        Some(Primitive::Binary(Binary::Mul)) => matches!(graph[inputs[1]].op, Op::Constant(_)),
        _ => false,
    };
    if is_from_lowering { original_input(graph, inputs[0]) } else { id }
}

/// The step for one of the groups that [`group_anchors`] gave.
pub(super) fn anchor_step(graph: &Graph, anchors: &[NodeId]) -> Step {
    let id = anchors[0];
    let first = &graph[id];
    let name = first.name.clone();
    let rows = first.ty.rows;
    if first.op.anchor::<Lora>().is_some() {
        let inputs = graph.inputs(id);
        let scales = anchors.iter().map(|&update| graph.inputs(update)[3]);
        let reads = [inputs[0]].into_iter().chain(inputs.get(4).copied()).chain(scales).collect();
        return Step { name, work: Work::LoraUpdates, rows, nodes: anchors.to_vec(), reads, writes: anchors.to_vec() };
    }
    if first.op.anchor::<Linear>().is_none() {
        return Step { name, work: Work::Anchor(id), rows, nodes: vec![id], reads: graph.inputs(id), writes: vec![id] };
    }

    let mut reads = Vec::new();
    let mut read_index = |id: NodeId| {
        reads.iter().position(|&known| known == id).unwrap_or_else(|| {
            reads.push(id);
            reads.len() - 1
        })
    };
    let matrices = match graph.inputs(id).get(2) {
        Some(&chosen) => Matrices::Routed { chosen: read_index(chosen) },
        None if first.ty.shape.rank() > 1 => Matrices::PerHead,
        None => Matrices::One,
    };

    let mut groups = Vec::new();
    let mut nodes = Vec::new();
    let mut writes = Vec::new();
    for members in split_by_result(graph, anchors) {
        let result = *members.last().expect("a set holds its result");
        let (linears, primitives): (Vec<NodeId>, Vec<NodeId>) = members.iter().partition(|id| anchors.contains(id));
        let (epilogue, operands) = Program::extract(graph, &linears, &primitives, &[result]);
        let matmul = |&linear: &NodeId| {
            let inputs = graph.inputs(linear);
            Matmul { input: read_index(inputs[0]), weight: inputs[1] }
        };
        let matmuls = linears.iter().map(matmul).collect();
        let operands = operands.into_iter().map(&mut read_index).collect();
        groups.push(MatmulGroup { matrices, matmuls, operands, epilogue, is_offloaded: false });
        nodes.extend(members);
        writes.push(result);
    }
    Step { name, work: Work::Matmuls(groups), rows, nodes, reads, writes }
}

/// Splits linears, with the elementwise nodes that follow them, into the largest sets from which only one value
/// escapes.
fn split_by_result(graph: &Graph, linears: &[NodeId]) -> Vec<BTreeSet<NodeId>> {
    let candidates = with_elementwise_followers(graph, linears);
    let mut sets: Vec<BTreeSet<NodeId>> = Vec::new();
    for &result in candidates.iter().rev() {
        let mut members = BTreeSet::from([result]);
        for &id in candidates.range(..result).rev() {
            if graph.users(id).any(|user| members.contains(&user)) {
                members.insert(id);
            }
        }
        let stays_inside = |&id: &NodeId| !graph.is_output(id) && graph.users(id).all(|user| members.contains(&user));
        if members.range(..result).all(stays_inside) && sets.iter().all(|taken| taken.is_disjoint(&members)) {
            sets.push(members);
        }
    }
    sets.reverse();
    sets
}

/// The linears, and the nodes that could be computed element by element as their results are.
fn with_elementwise_followers(graph: &Graph, linears: &[NodeId]) -> BTreeSet<NodeId> {
    let mut followers: BTreeSet<NodeId> = linears.iter().copied().collect();
    let mut frontier: BTreeSet<NodeId> = linears.iter().flat_map(|&id| graph.users(id)).collect();
    while let Some(id) = frontier.pop_first() {
        let is_readable = |input: NodeId| {
            let is_ready = followers.contains(&input) || input < linears[0];
            epilogue_can_read(graph, id, input, is_ready)
        };
        let is_elementwise = graph[id].op.primitive().is_some_and(|primitive| primitive.is_elementwise());
        if is_elementwise && graph.inputs(id).into_iter().all(is_readable) {
            followers.insert(id);
            frontier.extend(graph.users(id));
        }
    }
    followers
}

/// Whether an epilogue that computes `user` can read its operand `input`. `is_ready` says whether the operand has been
/// computed when the matmul runs, which a shared value always has.
pub(super) fn epilogue_can_read(graph: &Graph, user: NodeId, input: NodeId, is_ready: bool) -> bool {
    let operand = graph[input].ty;
    let result = graph[user].ty;
    if operand.rows == Rows::Shared {
        (operand.shape == result.shape && result.shape.rank() == 1) || operand.width() == 1
    } else {
        operand == result && is_ready
    }
}
