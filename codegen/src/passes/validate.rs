//! The rules that span more than one node. Type rules already hold by construction.

use tensorweld_formats::Format;
use tensorweld_graph::{DType, Graph, NodeId, Op, Result, Rows, StateKind, ensure};
use tensorweld_ops::{Append, Attend, CausalConv, ChooseKeys, Embed, Linear, NGrams, Pool, Scan};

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
        let is_table = weight.is_some_and(|weight| weight.format == Format::I32);
        ensure!(!(packed && is_table), "{} needs weights, but {} holds integers", node.name, input.name);
        let is_banded = weight.is_some_and(|weight| weight.format.band_rows() > 1);
        let is_product = packed && node.op.anchor::<Linear>().is_some();
        ensure!(!is_banded || is_product, "{} cannot read {}: only matmuls take EXL3", node.name, input.name);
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
    let is_cache = |key_width, extent| state.kind == StateKind::Paged { key_width, extent };
    let reaches = |earlier: usize| matches!(state.kind, StateKind::Recent { rows } if rows >= earlier);
    let suits = if node.op.anchor::<Append>().is_some() {
        let (key_width, extent) = (types[1].shape.last(), state.extent());
        if types.len() == 2 {
            is_cache(0, extent) || is_cache(key_width, extent)
        } else {
            is_cache(key_width, extent) && extent.block() == 1
        }
    } else if let Some(attend) = node.op.anchor::<Attend>() {
        is_cache(if attend.value_width.is_some() { 0 } else { types[0].shape.last() }, attend.extent)
    } else if let Some(choose) = node.op.anchor::<ChooseKeys>() {
        is_cache(types[0].shape.last(), choose.extent)
    } else if let Some(conv) = node.op.anchor::<CausalConv>() {
        reaches((types[1].shape.axes()[0] - 1) * conv.spacing)
    } else if node.op.anchor::<Pool>().is_some() {
        reaches(types[2].width() / types[2].shape.last() - 1)
    } else if let Some(ngrams) = node.op.anchor::<NGrams>() {
        reaches(ngrams.multipliers.len() - 1)
    } else {
        node.op.anchor::<Scan>().is_none() || state.kind == StateKind::Recurrent
    };
    ensure!(suits, "{} cannot use state declared as {:?}", node.name, state.kind);
    Ok(())
}
