//! The content of a dump of steps. Its serialised form is version 1 of the dump format.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use tensorweld_graph::{DRAFT_ENTRY, DType, GRAPH_VERSION, Graph, NodeId, Rows, Type};
use tensorweld_ops::SelectRows;

use super::listing::{definition, program_listing};
use crate::{Bucket, Fused, PipelineSchedule, PipelineStage, Plan, Program, Step, Work};

/// Fused steps and, once they are compiled, their kernels and buffers. It holds all that any format shows, so one that
/// was stored as JSON needs no model.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Steps {
    /// The version of the format, which graphs share.
    pub version: u32,
    #[serde(rename = "bounds", skip_serializing_if = "Option::is_none")]
    pub(super) bucket: Option<Bucket>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) arena_bytes: Option<usize>,
    #[serde(flatten)]
    pub(super) gpu: Option<GpuSummary>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) devices: Vec<DeviceSummary>,
    #[serde(rename = "nodes")]
    pub(super) steps: Vec<StepRecord>,
    /// The text of each distinct row program and of each GPU kernel, by name.
    #[serde(default)]
    sources: BTreeMap<String, String>,
}

/// One device of a model that is split over several.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct DeviceSummary {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arena_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launches: Option<usize>,
}

/// The kernel launches of a GPU's plan, without those of sampling and of a drafter.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct GpuSummary {
    pub device: String,
    pub launches: usize,
    #[serde(rename = "most_launches_per_layer")]
    pub max_launches_per_layer: usize,
}

/// All that a dump shows of one step.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StepRecord {
    pub name: String,
    pub op: String,
    pub layer: Option<usize>,
    /// Whether the step belongs to the entry point of a built-in drafter.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drafting: bool,
    /// An index into the devices, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<usize>,
    /// On the CPU, a description of the step's kernel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    /// On a GPU, a description of each launch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launches: Option<Vec<String>>,
    /// The definitions of the nodes inside the step.
    pub fused: Vec<String>,
    /// The definitions of the weights, constants and state that those nodes read.
    pub operands: Vec<String>,
    /// Why fusion stopped at each of the step's results.
    pub stopped: Vec<String>,
    /// The names of the step's row programs and kernels among the dump's sources.
    sources: Vec<String>,
    pub reads: Vec<String>,
    pub writes: Vec<Written>,
}

/// A value that a step writes to memory.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Written {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: Type,
    /// The start and the end of its bytes in the arena.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<[usize; 2]>,
}

/// The plan of one of the devices of a split model.
pub struct DevicePlan<'a> {
    /// The device, as the dump is to name it.
    pub name: String,
    /// The device's part of the model.
    pub fused: &'a Fused,
    /// The dump of that part.
    pub steps: Steps,
}

impl Steps {
    fn empty() -> Self {
        Self { version: GRAPH_VERSION, ..Self::default() }
    }

    /// The name of each step, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| step.name.as_str())
    }

    /// A graph before fusion, with a step for each node that is computed for the tokens.
    pub fn unfused(graph: Graph) -> Self {
        let fused = Fused::node_by_node(graph);
        let record = |step: &Step| StepRecord {
            op: fused.graph[step.nodes[0]].op.name().into(),
            ..StepRecord::new(&fused.graph, step)
        };
        Self { steps: fused.steps.iter().map(record).collect(), ..Self::empty() }
    }

    /// The steps as fusion left them.
    pub fn fused(fused: &Fused) -> Self {
        let mut dump = Self::empty();
        let mut program_names = HashMap::<&Program, String>::new();
        for step in &fused.steps {
            let (kind, programs) = match &step.work {
                Work::Rows(program) => ("program", vec![program]),
                Work::Matmuls(groups) => ("epilogue", groups.iter().map(|group| &group.epilogue).collect()),
                _ => ("", Vec::new()),
            };
            let mut record = StepRecord { stopped: step.reasons(&fused.graph), ..StepRecord::new(&fused.graph, step) };
            for program in programs.into_iter().filter(|program| !program.instructions.is_empty()) {
                let name = program_names.entry(program).or_insert_with(|| format!("{kind}_{}", dump.sources.len()));
                dump.sources.entry(name.clone()).or_insert_with(|| program_listing(program));
                record.sources.push(name.clone());
            }
            dump.steps.push(record);
        }
        dump
    }

    /// The steps with their buffers in the CPU's plan, and a description of the kernel of each.
    pub fn planned(fused: &Fused, plan: &Plan, kernels: impl Iterator<Item = String>) -> Self {
        let mut dump = Self::with_buffers(fused, plan);
        for (record, kernel) in dump.steps.iter_mut().zip(kernels) {
            record.kernel = Some(kernel);
        }
        dump
    }

    /// The steps with their buffers in a GPU's plan, and a description of each of their launches.
    pub fn launched(fused: &Fused, plan: &Plan, device: String, launches: Vec<Vec<String>>) -> Self {
        let mut dump = Self::with_buffers(fused, plan);
        let mut launches_by_layer = HashMap::new();
        let mut total = 0;
        for (record, launches) in dump.steps.iter_mut().zip(launches) {
            let counted = if record.drafting { 0 } else { launches.len() };
            total += counted;
            // The output rows are selected once in a pass, in whichever layer.
            if let Some(layer) = record.layer.filter(|_| record.op != SelectRows::NAME) {
                *launches_by_layer.entry(layer).or_default() += counted;
            }
            record.launches = Some(launches);
        }
        let max_launches_per_layer = launches_by_layer.into_values().max().unwrap_or(0);
        Self { gpu: Some(GpuSummary { device, launches: total, max_launches_per_layer }), ..dump }
    }

    /// Adds, for each step, what a GPU fused beyond it. In a step with no launch, that replaces the reasons why it
    /// ends.
    pub fn add_merges(&mut self, notes: Vec<Vec<String>>) {
        for (record, notes) in self.steps.iter_mut().zip(notes).filter(|(_, notes)| !notes.is_empty()) {
            if record.launches.as_ref().is_some_and(Vec::is_empty) {
                record.stopped.clear();
            }
            record.stopped.extend(notes);
        }
    }

    /// Adds the text of the GPU kernel `name`, and refers to it from the steps that launch it.
    pub fn add_source(&mut self, name: &str, extension: &str, text: String) {
        let file = format!("{name}.{extension}");
        let label = format!("{name}:");
        for record in &mut self.steps {
            if record.launches.iter().flatten().any(|launch| launch.starts_with(&label)) {
                record.sources.push(file.clone());
            }
        }
        self.sources.insert(file, text);
    }

    /// The steps of several devices, in the order in which they run.
    pub fn joined(plans: Vec<DevicePlan<'_>>, schedule: &PipelineSchedule) -> Self {
        let qualified = |device: usize, source: &String| format!("{device}/{source}");
        let mut whole = Self::empty();
        let mut queues = Vec::new();
        for (device, DevicePlan { name, fused, steps: own }) in plans.into_iter().enumerate() {
            let launches = own.gpu.map(|gpu| gpu.launches);
            whole.devices.push(DeviceSummary { name, arena_bytes: own.arena_bytes, launches });
            whole.sources.extend(own.sources.into_iter().map(|(source, text)| (qualified(device, &source), text)));
            whole.bucket = whole.bucket.into_iter().chain(own.bucket).min_by_key(|bucket| bucket.tokens);
            queues.push((&fused.stages, own.steps.into_iter()));
        }
        for &PipelineStage { device, index } in &schedule.stages {
            let (stages, queue) = &mut queues[device];
            for record in queue.take(stages[index].len()) {
                let sources = record.sources.iter().map(|source| qualified(device, source)).collect();
                whole.steps.push(StepRecord { device: Some(device), sources, ..record });
            }
        }
        whole
    }

    fn with_buffers(fused: &Fused, plan: &Plan) -> Self {
        let mut dump = Self { bucket: Some(plan.bucket), arena_bytes: Some(4 * plan.words), ..Self::fused(fused) };
        for (record, step) in dump.steps.iter_mut().zip(&fused.steps) {
            for (written, &id) in record.writes.iter_mut().zip(&step.writes) {
                let words = plan.place(id).filter(|words| !words.is_empty());
                written.bytes = words.map(|words| [4 * words.start, 4 * words.end]);
            }
        }
        dump
    }
}

impl StepRecord {
    fn new(graph: &Graph, step: &Step) -> Self {
        // State that an earlier anchor passed on is a read of the step, and only its declaration is an operand.
        let is_fixed = |&id: &NodeId| {
            graph[id].ty.rows == Rows::Shared && (graph[id].ty.dtype != DType::State || graph.inputs(id).is_empty())
        };
        let operands: BTreeSet<NodeId> = step.nodes.iter().flat_map(|&id| graph.inputs(id)).filter(is_fixed).collect();
        let written = |&id| Written { name: graph[id].name.clone(), ty: graph[id].ty, bytes: None };
        Self {
            name: step.name.clone(),
            op: step.op(graph).into(),
            layer: step.layer(graph),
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
