//! Shows a graph, its fused steps or a plan, under the names that the model used.

mod dot;
mod html;
mod text;

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use tensorweld_graph::{DRAFT_ENTRY, DType, GRAPH_VERSION, Graph, Rows, Type};
pub use text::GraphText;
use text::{definition, listing};

use crate::{Bucket, Fused, PipelineSchedule, PipelineStage, Plan, Program, Step, Work};

/// Fused steps and, once they are compiled, their kernels and buffers. It holds all that any format shows, so one that
/// was stored as JSON needs no model.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Steps {
    /// That of graphs.
    pub version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    bounds: Option<Bucket>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arena_bytes: Option<usize>,
    #[serde(flatten)]
    gpu: Option<GpuSummary>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    devices: Vec<DeviceSummary>,
    nodes: Vec<StepEntry>,
    /// By name: each distinct row program, and each GPU kernel.
    #[serde(default)]
    sources: BTreeMap<String, String>,
}

/// One of several devices.
#[derive(Debug, Serialize, Deserialize)]
struct DeviceSummary {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    arena_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    launches: Option<usize>,
}

/// What a plan asks of a GPU, before sampling.
#[derive(Debug, Serialize, Deserialize)]
struct GpuSummary {
    device: String,
    launches: usize,
    most_launches_per_layer: usize,
}

#[derive(Debug, Serialize, Deserialize)]
struct StepEntry {
    name: String,
    op: String,
    layer: Option<usize>,
    /// Whether it runs in a draft block's own steps, and not in the model's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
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
    /// Those of the weights, constants and state that they read.
    operands: Vec<String>,
    /// Why fusion stopped at its results.
    stopped: Vec<String>,
    /// The names of its row programs and kernels.
    sources: Vec<String>,
    reads: Vec<String>,
    writes: Vec<Written>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Written {
    name: String,
    #[serde(rename = "type")]
    ty: Type,
    /// Its bytes in the arena.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<[usize; 2]>,
}

impl Steps {
    /// A step for each node that is computed for the tokens.
    pub fn unfused(graph: Graph) -> Self {
        let fused = Fused::node_by_node(graph);
        let nodes = fused.steps.iter().map(|step| StepEntry {
            op: fused.graph[step.nodes[0]].op.name().into(),
            ..StepEntry::new(&fused.graph, step)
        });
        Self { version: GRAPH_VERSION, nodes: nodes.collect(), ..Self::default() }
    }

    /// The steps as fusion left them.
    pub fn fused(fused: &Fused) -> Self {
        let (mut steps, mut names) =
            (Self { version: GRAPH_VERSION, ..Self::default() }, HashMap::<&Program, String>::new());
        for step in &fused.steps {
            let (kind, programs) = match &step.work {
                Work::Rows(program) => ("program", vec![program]),
                Work::Matmuls(units) => ("epilogue", units.iter().map(|unit| &unit.epilogue).collect()),
                _ => ("", Vec::new()),
            };
            let mut entry = StepEntry { stopped: step.reasons(&fused.graph), ..StepEntry::new(&fused.graph, step) };
            for program in programs.into_iter().filter(|program| !program.instructions.is_empty()) {
                let name = names.entry(program).or_insert_with(|| format!("{kind}_{}", steps.sources.len()));
                steps.sources.entry(name.clone()).or_insert_with(|| listing(program));
                entry.sources.push(name.clone());
            }
            steps.nodes.push(entry);
        }
        steps
    }

    /// The steps with their places in a plan, and the kernel chosen for each.
    pub fn planned(fused: &Fused, plan: &Plan, kernels: impl Iterator<Item = String>) -> Self {
        let mut steps = Self::placed(fused, plan);
        steps.nodes.iter_mut().zip(kernels).for_each(|(entry, kernel)| entry.kernel = Some(kernel));
        steps
    }

    /// The steps with their places in a GPU's plan, and the launches that each takes.
    pub fn launched(fused: &Fused, plan: &Plan, device: String, launches: Vec<Vec<String>>) -> Self {
        let (mut steps, mut layers, mut total) = (Self::placed(fused, plan), HashMap::new(), 0);
        for (entry, launches) in steps.nodes.iter_mut().zip(launches) {
            let counted = if entry.drafting { 0 } else { launches.len() };
            total += counted;
            entry.layer.iter().for_each(|&layer| *layers.entry(layer).or_default() += counted);
            entry.launches = Some(launches);
        }
        let most_launches_per_layer = layers.into_values().max().unwrap_or(0);
        Self { gpu: Some(GpuSummary { device, launches: total, most_launches_per_layer }), ..steps }
    }

    /// Adds, for each step, what a GPU fused beyond it. In a step with no launch, that replaces the reasons why it ends.
    pub fn add_merges(&mut self, notes: Vec<Vec<String>>) {
        for (step, notes) in self.nodes.iter_mut().zip(notes).filter(|(_, notes)| !notes.is_empty()) {
            if step.launches.as_ref().is_some_and(Vec::is_empty) {
                step.stopped.clear();
            }
            step.stopped.extend(notes);
        }
    }

    /// Adds a GPU kernel's text, for the steps that launch the entry point `name`.
    pub fn add_source(&mut self, name: &str, extension: &str, text: String) {
        let (file, label) = (format!("{name}.{extension}"), format!("{name}:"));
        let users =
            self.nodes.iter_mut().filter(|step| step.launches.iter().flatten().any(|it| it.starts_with(&label)));
        users.for_each(|step| step.sources.push(file.clone()));
        self.sources.insert(file, text);
    }

    /// The steps of several devices, in the order in which they run. Each part comes with its device's name.
    pub fn joined(parts: Vec<(String, &Fused, Self)>, route: &PipelineSchedule) -> Self {
        let (mut whole, mut queues) = (Self { version: GRAPH_VERSION, ..Self::default() }, Vec::new());
        let on = |device: usize, source: &String| format!("{device}/{source}");
        for (device, (name, fused, steps)) in parts.into_iter().enumerate() {
            let launches = steps.gpu.map(|it| it.launches);
            whole.devices.push(DeviceSummary { name, arena_bytes: steps.arena_bytes, launches });
            whole.sources.extend(steps.sources.into_iter().map(|(source, text)| (on(device, &source), text)));
            whole.bounds = whole.bounds.into_iter().chain(steps.bounds).min_by_key(|it| it.tokens);
            queues.push((&fused.stages, steps.nodes.into_iter()));
        }
        for &PipelineStage { device, index } in &route.stages {
            let (stages, queue) = &mut queues[device];
            whole.nodes.extend(queue.take(stages[index].len()).map(|entry| {
                let sources = entry.sources.iter().map(|source| on(device, source)).collect();
                StepEntry { device: Some(device), sources, ..entry }
            }));
        }
        whole
    }

    fn placed(fused: &Fused, plan: &Plan) -> Self {
        let mut steps = Self { bounds: Some(plan.bucket), arena_bytes: Some(4 * plan.words), ..Self::fused(fused) };
        for (entry, step) in steps.nodes.iter_mut().zip(&fused.steps) {
            for (written, &id) in entry.writes.iter_mut().zip(&step.writes) {
                written.bytes =
                    plan.place(id).filter(|words| !words.is_empty()).map(|words| [4 * words.start, 4 * words.end]);
            }
        }
        steps
    }
}

impl StepEntry {
    fn new(graph: &Graph, step: &Step) -> Self {
        let mut operands = Vec::from_iter(step.nodes.iter().flat_map(|&id| graph.inputs(id)));
        operands.retain(|&id| {
            graph[id].ty.rows == Rows::Shared && (graph[id].ty.dtype != DType::State || graph.inputs(id).is_empty())
        });
        operands.sort_unstable();
        operands.dedup();
        let written = |&id| Written { name: graph[id].name.clone(), ty: graph[id].ty, bytes: None };
        Self {
            name: step.name.clone(),
            op: step.op(graph).into(),
            // Selecting the output rows begins the head, though it takes its name from the last layer's result.
            layer: step.layer(graph).filter(|_| step.rows != Rows::Outputs),
            drafting: graph.entry_name(step.entry(graph)) == DRAFT_ENTRY,
            device: None,
            kernel: None,
            launches: None,
            fused: step.nodes.iter().map(|&id| definition(graph, id)).collect(),
            operands: operands.into_iter().map(|id| definition(graph, id)).collect(),
            stopped: Vec::new(),
            sources: Vec::new(),
            reads: step.reads.iter().map(|&id| graph[id].name.clone()).collect(),
            writes: step.writes.iter().map(written).collect(),
        }
    }
}
