//! The rules that span more than one node. Type rules already hold by construction.

use tensorweld_graph::{DType, Graph, NodeId, Op, Result, Rows, StateKind, ensure};
use tensorweld_ops::{Append, Attend, AttendLatents, CausalConv, ChooseKeys, DeltaRule, Embed, Linear};

pub(super) fn validate(graph: &Graph) -> Result<()> {
    for (name, id) in graph.outputs() {
        let node = &graph[*id];
        let computed = matches!(node.op, Op::Row(_) | Op::Anchor(_)) && node.ty.rows != Rows::Shared;
        ensure!(computed && node.ty.dtype == DType::F32, "output {name} must be floats computed from the tokens");
    }
    graph.ids().try_for_each(|id| check_weights(graph, id).and_then(|()| check_state(graph, id)))
}

fn check_weights(graph: &Graph, id: NodeId) -> Result<()> {
    let node = &graph[id];
    let undoes_rotation = node.op.anchor::<Linear>().is_some() || node.op.anchor::<Embed>().is_some();
    for (operand, input) in graph.inputs(id).into_iter().enumerate() {
        let (input, packed) = (&graph[input], matches!(&node.op, Op::Anchor(anchor) if anchor.reads_packed(operand)));
        let weight = input.op.weight();
        ensure!(!packed || weight.is_some(), "{} needs a stored weight, not {}", node.name, input.name);
        let rotated = weight.is_some_and(|weight| weight.rotation.is_some());
        ensure!(!rotated || (packed && undoes_rotation), "{} cannot read the rotated weight {}", node.name, input.name);
    }
    Ok(())
}

fn check_state(graph: &Graph, id: NodeId) -> Result<()> {
    let (node, types) = (&graph[id], graph.input_types(id));
    if !matches!(node.op, Op::Anchor(_)) {
        return Ok(());
    }
    ensure!(node.ty.rows != Rows::Shared, "{} must give a row per token or per output", node.name);
    let handles = types.iter().filter(|ty| ty.dtype == DType::State).count();
    ensure!(handles <= 1, "{} has {handles} state operands; an anchor may have one", node.name);

    let Some(state) = graph.state(id) else { return Ok(()) };
    // Its log of tentative tokens holds one anchor's operands.
    let is_alone =
        || node.ty.dtype != DType::State && graph.state_of(id).is_some_and(|it| graph.users(it).count() == 1);
    ensure!(state.kind != StateKind::Recurrent || is_alone(), "{} must keep its recurrent state to itself", node.name);
    let suits = match node.op.name() {
        Append::NAME if types.len() == 2 && state.kind == (StateKind::Paged { key_width: 0 }) => true,
        Append::NAME => state.kind == StateKind::Paged { key_width: types[1].shape.last() },
        AttendLatents::NAME => {
            state.kind == StateKind::Paged { key_width: 0 } && state.shape.last() == state.shape.width()
        }
        Attend::NAME | ChooseKeys::NAME => state.kind == StateKind::Paged { key_width: types[0].shape.last() },
        CausalConv::NAME => matches!(state.kind, StateKind::Recent { rows } if rows + 1 >= types[1].shape.axes()[0]),
        DeltaRule::NAME => state.kind == StateKind::Recurrent,
        _ => true,
    };
    ensure!(suits, "{} cannot use state declared as {:?}", node.name, state.kind);
    Ok(())
}
