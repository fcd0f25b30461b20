//! Checks the rules that span more than one node. Each node's own type rule already holds by construction.

use tensorweld_formats::Format;
use tensorweld_graph::{DType, Graph, NodeId, Op, Result, Rows, State, StateKind, Type, ensure};
use tensorweld_ops::BuiltinAnchor;

pub(super) fn validate(graph: &Graph) -> Result<()> {
    for (name, id) in graph.outputs() {
        let node = &graph[*id];
        let is_computed = matches!(node.op, Op::Row(_) | Op::Anchor(_)) && node.ty.rows != Rows::Shared;
        ensure!(is_computed && node.ty.dtype == DType::F32, "output {name} must be floats computed from the tokens");
    }
    for id in graph.ids() {
        check_weights(graph, id)?;
        check_state(graph, id)?;
    }
    Ok(())
}

/// Checks that a node can read each of its weights in the form in which the file stores it.
fn check_weights(graph: &Graph, id: NodeId) -> Result<()> {
    let node = &graph[id];
    let builtin = BuiltinAnchor::of(&node.op);
    let is_linear = matches!(builtin, Some(BuiltinAnchor::Linear(_)));
    let undoes_rotation = is_linear || matches!(builtin, Some(BuiltinAnchor::Embed(_)));
    for (operand, input) in graph.inputs(id).into_iter().enumerate() {
        let input = &graph[input];
        let reads_packed = matches!(&node.op, Op::Anchor(anchor) if anchor.reads_packed(operand));
        let Some(weight) = input.op.weight() else {
            ensure!(!reads_packed, "{} needs a stored weight, not {}", node.name, input.name);
            continue;
        };
        if weight.format == Format::I32 {
            ensure!(!reads_packed, "{} needs weights, but {} holds integers", node.name, input.name);
        }
        if weight.format.band_rows() > 1 {
            ensure!(reads_packed && is_linear, "{} cannot read {}: only matmuls take EXL3", node.name, input.name);
        }
        if weight.rotation.is_some() {
            ensure!(reads_packed && undoes_rotation, "{} cannot read the rotated weight {}", node.name, input.name);
        }
    }
    Ok(())
}

/// Checks that an anchor has at most one state operand, and that this is declared as the anchor needs it.
fn check_state(graph: &Graph, id: NodeId) -> Result<()> {
    let node = &graph[id];
    if !matches!(node.op, Op::Anchor(_)) {
        return Ok(());
    }
    ensure!(node.ty.rows != Rows::Shared, "{} must give a row per token or per output", node.name);
    let types = graph.input_types(id);
    let state_operands = types.iter().filter(|ty| ty.dtype == DType::State).count();
    ensure!(state_operands <= 1, "{} has {state_operands} state operands; an anchor may have one", node.name);

    let Some(state) = graph.state(id) else { return Ok(()) };
    if state.kind == StateKind::Recurrent {
        // The state's log of draft tokens holds the operands of one anchor.
        let is_only_user = graph.state_of(id).is_some_and(|declaration| graph.users(declaration).count() == 1);
        ensure!(is_only_user && node.ty.dtype != DType::State, "{} must keep its recurrent state to itself", node.name);
    }
    let is_suitable = BuiltinAnchor::of(&node.op).is_none_or(|anchor| suits(anchor, &types, state));
    ensure!(is_suitable, "{} cannot use state declared as {:?}", node.name, state.kind);
    Ok(())
}

/// Whether a built-in anchor with operands of these types can use this state.
fn suits(anchor: BuiltinAnchor<'_>, types: &[Type], state: State) -> bool {
    let is_cache = |key_width, extent| state.kind == StateKind::Paged { key_width, extent };
    let keeps_rows = |needed: usize| matches!(state.kind, StateKind::Recent { rows } if rows >= needed);
    match anchor {
        BuiltinAnchor::Append(_) => {
            let key_dim = types[1].shape.last();
            let extent = state.extent();
            let appends_values_too = types.len() > 2;
            if appends_values_too {
                is_cache(key_dim, extent) && extent.block() == 1
            } else {
                is_cache(0, extent) || is_cache(key_dim, extent)
            }
        }
        BuiltinAnchor::Attend(attend) if attend.value_width.is_some() => is_cache(0, attend.extent),
        BuiltinAnchor::Attend(attend) => is_cache(types[0].shape.last(), attend.extent),
        BuiltinAnchor::ChooseKeys(indexer) => is_cache(types[0].shape.last(), indexer.extent),
        BuiltinAnchor::CausalConv(conv) => keeps_rows((types[1].shape.axes()[0] - 1) * conv.spacing),
        BuiltinAnchor::Pool(_) => keeps_rows(types[2].width() / types[2].shape.last() - 1),
        BuiltinAnchor::NGrams(ngrams) => keeps_rows(ngrams.multipliers.len() - 1),
        BuiltinAnchor::Scan(_) => state.kind == StateKind::Recurrent,
        _ => true,
    }
}
