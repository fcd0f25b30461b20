//! Shows a graph, its fused steps or a plan, as text or JSON, under the names that the model used.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use serde_json::Value;
use tensorweld_graph::{GRAPH_VERSION, Graph, NodeId, Op, Phase, Primitive, Rows, Type};

use crate::placement::layer_of;
use crate::{Bounds, Fused, Leg, Plan, Program, Route, Step, Work};

/// A graph with one node to a line. Its JSON form is the graph's own.
#[derive(Serialize)]
pub struct GraphText<'a>(pub &'a Graph);

impl fmt::Display for GraphText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.ids().try_for_each(|id| writeln!(f, "{}", definition(self.0, id)))?;
        self.0.outputs().iter().try_for_each(|(name, id)| writeln!(f, "output {name} = {}", self.0[*id].name))
    }
}

/// Such as `blk.0.attn_q.linear: f32[tokens, 512] = linear(blk.0.attn_norm.mul_3, blk.0.attn_q.weight)`.
fn definition(graph: &Graph, id: NodeId) -> String {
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
        Op::Row(Primitive::Slice { axis, start, length }) => {
            arguments.push(format!("axis {axis}, {start}..{}", start + length))
        }
        Op::Row(Primitive::Reduce { axis, .. } | Primitive::Concat { axis }) => arguments.push(format!("axis {axis}")),
        Op::Row(Primitive::Hadamard { block }) => arguments.push(format!("blocks of {block}")),
        Op::Anchor(anchor) => {
            arguments.extend(Some(anchor.attributes()).filter(Value::is_object).map(|json| json.to_string()))
        }
        _ => {}
    }
    format!("{}: {} = {}({})", node.name, node.ty, node.op.name(), arguments.join(", "))
}

/// Fused steps and, once they are compiled, their kernels and buffers. It serialises, and displays as text.
#[derive(Serialize)]
pub struct Steps<'a> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    bounds: Option<Bounds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arena_bytes: Option<usize>,
    #[serde(flatten)]
    gpu: Option<GpuSummary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    devices: Vec<DeviceSummary>,
    nodes: Vec<StepEntry<'a>>,
}

/// One of several devices.
#[derive(Serialize)]
struct DeviceSummary {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    arena_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    launches: Option<usize>,
}

/// What a plan asks of a GPU, before sampling.
#[derive(Serialize)]
struct GpuSummary {
    device: String,
    launches: usize,
    most_launches_per_layer: usize,
}

#[derive(Serialize)]
struct StepEntry<'a> {
    name: &'a str,
    op: &'static str,
    /// Whether it runs in a draft block's own steps, and not in the model's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    drafting: bool,
    /// An index into the devices, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    /// On a GPU, the kernel of each launch.
    #[serde(skip_serializing_if = "Option::is_none")]
    launches: Option<Vec<String>>,
    /// The definitions of the nodes inside it.
    fused: Vec<String>,
    /// Its row program, or the epilogue of each of its results.
    programs: Vec<&'a Program>,
    reads: Vec<&'a str>,
    writes: Vec<Written<'a>>,
}

#[derive(Serialize)]
struct Written<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    ty: Type,
    /// Its bytes in the arena.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<[usize; 2]>,
}

impl<'a> Steps<'a> {
    /// The steps as fusion left them.
    pub fn fused(fused: &'a Fused) -> Self {
        let nodes = fused.steps.iter().map(|step| StepEntry::new(&fused.graph, step)).collect();
        Self { version: GRAPH_VERSION, bounds: None, arena_bytes: None, gpu: None, devices: Vec::new(), nodes }
    }

    /// The steps with their places in a plan, and the kernel chosen for each.
    pub fn planned(fused: &'a Fused, plan: &Plan, kernels: impl Iterator<Item = String>) -> Self {
        let mut steps = Self::placed(fused, plan);
        steps.nodes.iter_mut().zip(kernels).for_each(|(entry, kernel)| entry.kernel = Some(kernel));
        steps
    }

    /// The steps with their places in a GPU's plan, and the launches that each takes.
    pub fn launched(fused: &'a Fused, plan: &Plan, device: String, launches: Vec<Vec<String>>) -> Self {
        let (mut steps, mut layers, mut total) = (Self::placed(fused, plan), HashMap::new(), 0);
        for ((entry, step), launches) in steps.nodes.iter_mut().zip(&fused.steps).zip(launches) {
            let counted = if entry.drafting { 0 } else { launches.len() };
            total += counted;
            // Selecting the output rows begins the head, though it takes its name from the last layer's result.
            if let Some(layer) = layer_of(entry.name).filter(|_| step.rows != Rows::Outputs) {
                *layers.entry(layer).or_default() += counted;
            }
            entry.launches = Some(launches);
        }
        let most_launches_per_layer = layers.into_values().max().unwrap_or(0);
        Self { gpu: Some(GpuSummary { device, launches: total, most_launches_per_layer }), ..steps }
    }

    /// The steps of several devices, in the order in which they run. Each part comes with its device's name.
    pub fn joined(parts: Vec<(String, &Fused, Self)>, route: &Route) -> Self {
        let (mut devices, mut queues, mut bounds) = (Vec::new(), Vec::new(), None);
        for (name, fused, steps) in parts {
            devices.push(DeviceSummary {
                name,
                arena_bytes: steps.arena_bytes,
                launches: steps.gpu.map(|it| it.launches),
            });
            queues.push((&fused.legs, steps.nodes.into_iter()));
            bounds = bounds.into_iter().chain(steps.bounds).min_by_key(|it: &Bounds| it.tokens);
        }
        let mut nodes = Vec::new();
        for &Leg { device, index } in &route.legs {
            let (legs, queue) = &mut queues[device];
            nodes.extend(queue.take(legs[index].len()).map(|entry| StepEntry { device: Some(device), ..entry }));
        }
        Self { version: GRAPH_VERSION, bounds, arena_bytes: None, gpu: None, devices, nodes }
    }

    fn placed(fused: &'a Fused, plan: &Plan) -> Self {
        let mut steps = Self { bounds: Some(plan.bounds), arena_bytes: Some(4 * plan.words), ..Self::fused(fused) };
        for (entry, step) in steps.nodes.iter_mut().zip(&fused.steps) {
            for (written, &id) in entry.writes.iter_mut().zip(&step.writes) {
                written.bytes =
                    plan.place(id).filter(|words| !words.is_empty()).map(|words| [4 * words.start, 4 * words.end]);
            }
        }
        steps
    }
}

impl<'a> StepEntry<'a> {
    fn new(graph: &'a Graph, step: &'a Step) -> Self {
        let (op, programs) = match &step.work {
            Work::Rows(program) => ("row_program", vec![program]),
            Work::Products(units) => ("products", units.iter().map(|unit| &unit.epilogue).collect()),
            Work::Anchor(id) => (graph[*id].op.name(), Vec::new()),
            Work::Receive => ("receive", Vec::new()),
            Work::Send => ("send", Vec::new()),
        };
        Self {
            name: &step.name,
            op,
            drafting: step.phase(graph) == Phase::Draft,
            device: None,
            kernel: None,
            launches: None,
            fused: step.nodes.iter().map(|&id| definition(graph, id)).collect(),
            programs,
            reads: step.reads.iter().map(|&id| graph[id].name.as_str()).collect(),
            writes: step
                .writes
                .iter()
                .map(|&id| Written { name: &graph[id].name, ty: graph[id].ty, bytes: None })
                .collect(),
        }
    }
}

impl fmt::Display for Steps<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} steps", self.nodes.len())?;
        if let Some(Bounds { tokens, outputs }) = self.bounds {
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
        for (at, step) in self.nodes.iter().enumerate() {
            write!(f, "\n\nstep {at}: {} {}", step.op, step.name)?;
            if step.drafting {
                f.write_str("\n  only when drafting")?;
            }
            step.device.iter().try_for_each(|device| write!(f, "\n  on device {device}"))?;
            step.kernel.iter().try_for_each(|kernel| write!(f, "\n  kernel {kernel}"))?;
            step.launches.iter().flatten().try_for_each(|launch| write!(f, "\n  launch {launch}"))?;
            step.fused.iter().try_for_each(|node| write!(f, "\n    {node}"))?;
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
