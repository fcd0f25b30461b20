//! Dumps as text.

use std::fmt;

use tensorweld_graph::{Graph, NodeId, Op, Primitive};

use super::{DeviceSummary, GpuSummary, Steps};
use crate::{Bucket, Instruction, Program};

/// A graph with one node to a line.
pub struct GraphText<'a>(pub &'a Graph);

impl fmt::Display for GraphText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.ids().try_for_each(|id| writeln!(f, "{}", definition(self.0, id)))?;
        self.0.outputs().iter().try_for_each(|(name, id)| writeln!(f, "output {name} = {}", self.0[*id].name))
    }
}

/// Such as `blk.0.attn_q.linear: f32[tokens, 512] = linear(blk.0.attn_norm.mul_3, blk.0.attn_q.weight)`.
pub(super) fn definition(graph: &Graph, id: NodeId) -> String {
    let node = &graph[id];
    let mut arguments: Vec<String> = graph.inputs(id).into_iter().map(|input| graph[input].name.clone()).collect();
    match &node.op {
        Op::Weight(weight) => {
            arguments.push(weight.format.to_string());
            arguments.extend(
                (node.name != weight.tensor).then(|| format!("{} from row {}", weight.tensor, weight.first_row)),
            );
            arguments.extend(weight.rotation.map(|rotation| format!("rotated in blocks of {}", rotation.block)));
        }
        Op::Constant(constant) if constant.values.len() == 1 => arguments.push(constant.values[0].to_string()),
        Op::State(state) => arguments.push(format!("{:?}", state.kind)),
        Op::Row(primitive) => arguments.extend(settings(*primitive)),
        Op::Anchor(anchor) => arguments
            .extend(Some(anchor.attributes()).filter(serde_json::Value::is_object).map(|json| json.to_string())),
        _ => {}
    }
    format!("{}: {} = {}({})", node.name, node.ty, node.op.name(), arguments.join(", "))
}

/// A row program, as a backend compiles it.
pub(super) fn listing(program: &Program) -> String {
    let values = |numbers: &[usize]| Vec::from_iter(numbers.iter().map(|number| format!("%{number}"))).join(", ");
    let inputs = program.inputs.iter().map(|ty| format!("{ty} = input"));
    let instructions = program.instructions.iter().map(|Instruction { primitive, arguments, ty }| {
        format!(
            "{ty} = {}({})",
            primitive.name(),
            [values(arguments)].into_iter().chain(settings(*primitive)).collect::<Vec<_>>().join(", ")
        )
    });
    let lines: String =
        inputs.chain(instructions).enumerate().map(|(number, line)| format!("%{number}: {line}\n")).collect();
    format!("{lines}return {}\n", values(&program.results))
}

fn settings(primitive: Primitive) -> Option<String> {
    match primitive {
        Primitive::Slice { axis, start, length } => Some(format!("axis {axis}, {start}..{}", start + length)),
        Primitive::Reduce { axis, .. } | Primitive::Concat { axis } => Some(format!("axis {axis}")),
        Primitive::Hadamard { block } => Some(format!("blocks of {block}")),
        _ => None,
    }
}

impl Steps {
    pub(super) fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} steps", self.nodes.len())?;
        if let Some(Bucket { tokens, outputs }) = self.bounds {
            write!(f, " for tokens ≤ {tokens} and outputs ≤ {outputs}")?;
        }
        self.arena_bytes.iter().try_for_each(|bytes| write!(f, ", in an arena of {bytes} bytes"))?;
        for (index, DeviceSummary { name, arena_bytes, launches }) in self.devices.iter().enumerate() {
            write!(f, "\ndevice {index}: {name}")?;
            launches.iter().try_for_each(|launches| write!(f, ", {launches} launches"))?;
            arena_bytes.iter().try_for_each(|bytes| write!(f, ", in an arena of {bytes} bytes"))?;
        }
        if let Some(GpuSummary { device, launches, most_launches_per_layer }) = &self.gpu {
            write!(f, "\n{launches} launches, at most {most_launches_per_layer} per layer, on {device}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary(f)?;
        for (at, step) in self.nodes.iter().enumerate() {
            write!(f, "\n\nstep {at}: {} {}", step.op, step.name)?;
            if step.drafting {
                f.write_str("\n  only when drafting")?;
            }
            step.device.iter().try_for_each(|device| write!(f, "\n  on device {device}"))?;
            step.kernel.iter().try_for_each(|kernel| write!(f, "\n  kernel {kernel}"))?;
            step.launches.iter().flatten().try_for_each(|launch| write!(f, "\n  launch {launch}"))?;
            step.fused.iter().try_for_each(|node| write!(f, "\n    {node}"))?;
            step.stopped.iter().try_for_each(|why| write!(f, "\n  ends: {why}"))?;
            if step.op == "send" {
                step.reads.iter().try_for_each(|name| write!(f, "\n  sends {name}"))?;
            }
            for written in &step.writes {
                write!(f, "\n  writes {}", written.name)?;
                written.bytes.iter().try_for_each(|[start, end]| write!(f, " to bytes {start}..{end}"))?;
            }
        }
        writeln!(f)
    }
}
