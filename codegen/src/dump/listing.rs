//! One line of text for a node, and one for each instruction of a row program.

use tensorweld_graph::{Graph, NodeId, Op, Primitive};

use crate::{Instruction, Program};

/// A node's definition, such as
/// `blk.0.attn_q.linear: f32[tokens, 512] = linear(blk.0.attn_norm.mul_3, blk.0.attn_q.weight)`.
pub(super) fn definition(graph: &Graph, id: NodeId) -> String {
    let node = &graph[id];
    let mut arguments: Vec<String> = graph.inputs(id).into_iter().map(|input| graph[input].name.clone()).collect();
    match &node.op {
        Op::Weight(weight) => {
            arguments.push(weight.format.to_string());
            if node.name != weight.tensor {
                arguments.push(format!("{} from row {}", weight.tensor, weight.first_row));
            }
            arguments.extend(weight.rotation.map(|rotation| format!("rotated in blocks of {}", rotation.block)));
        }
        Op::Constant(constant) if constant.values.len() == 1 => arguments.push(constant.values[0].to_string()),
        Op::State(state) => arguments.push(format!("{:?}", state.kind)),
        Op::Row(primitive) => arguments.extend(attributes(*primitive)),
        Op::Anchor(anchor) if anchor.attributes().is_object() => arguments.push(anchor.attributes().to_string()),
        _ => {}
    }
    format!("{}: {} = {}({})", node.name, node.ty, node.op.name(), arguments.join(", "))
}

/// A row program in SSA form, as a backend compiles it.
pub(super) fn program_listing(program: &Program) -> String {
    let names = |values: &[usize]| Vec::from_iter(values.iter().map(|value| format!("%{value}")));
    let inputs = program.inputs.iter().map(|ty| format!("{ty} = input"));
    let instructions = program.instructions.iter().map(|Instruction { primitive, arguments, ty }| {
        let mut arguments = names(arguments);
        arguments.extend(attributes(*primitive));
        format!("{ty} = {}({})", primitive.name(), arguments.join(", "))
    });
    let lines: String =
        inputs.chain(instructions).enumerate().map(|(value, line)| format!("%{value}: {line}\n")).collect();
    format!("{lines}return {}\n", names(&program.results).join(", "))
}

/// The settings of a primitive that its result's type does not show.
fn attributes(primitive: Primitive) -> Option<String> {
    match primitive {
        Primitive::Slice { axis, start, length } => Some(format!("axis {axis}, {start}..{}", start + length)),
        Primitive::Reduce { axis, .. } | Primitive::Concat { axis } => Some(format!("axis {axis}")),
        Primitive::Hadamard { block } => Some(format!("blocks of {block}")),
        _ => None,
    }
}
