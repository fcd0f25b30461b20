//! Dumps a model's graph, its fused steps or its compiled plan.

use serde_json::Value;
use tensorweld_codegen::Bucket;
use tensorweld_codegen::dump::{DevicePlan, GraphText, Steps};
use tensorweld_graph::{GRAPH_VERSION, Graph};

use super::stored::read_header;
use crate::device::Machine;
use crate::load::{InspectedRank, ModelSpec, Placement};
use crate::options::choices;

use crate::{Error, LoadOptions, ModelFile, Registry, Result};

choices! {
    /// How far compilation has gone.
    #[derive(Default)]
    Stage, "stage" {
        /// The graph as the model wrote it.
        Graph = "graph",
        /// The graph with Hadamard transforms around attention, if the KV cache is quantised.
        Rotated = "rotated",
        /// The graph with each weight's rotation and quantisation in front of its matmul.
        Lowered = "lowered",
        /// The graph after common-subexpression elimination.
        Shared = "shared",
        /// The steps that fusion made of the graph.
        Fused = "fused",
        /// The fused steps with their kernels and buffers.
        #[default]
        Plan = "plan",
    }
}

choices! {
    /// The size of batch that a plan is for.
    #[derive(Default)]
    StepShape, "shape" {
        /// A whole batch of prompt tokens.
        Prefill = "prefill",
        /// One token.
        #[default]
        Decode = "decode",
    }
}

choices! {
    /// The form of a dump.
    #[derive(Default)]
    DumpFormat, "format" {
        /// A listing for people to read.
        #[default]
        Text = "text",
        /// One JSON object, with a `version` and a list of `nodes`. It [loads back](Dump::from_json).
        Json = "json",
        /// A graph for Graphviz.
        Dot = "dot",
        /// One HTML page that needs no network.
        Html = "html",
    }
}

/// What to dump.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct DumpOptions {
    /// How far compilation has gone.
    pub stage: Stage,
    /// The size of batch to show the plan for. The other stages do not depend on it.
    pub shape: StepShape,
    /// Leaves the source of a GPU's kernels out of a plan. Writing it takes most of the time.
    pub no_kernels: bool,
}

/// A model at one stage of its compilation.
#[derive(Debug)]
pub struct Dump {
    title: String,
    content: Content,
    /// What the HTML page shows of a profile, or null.
    pub(super) timings: Value,
}

#[derive(Debug)]
enum Content {
    Graph(Graph),
    Steps(Steps),
}

impl Dump {
    /// Reads what [`DumpFormat::Json`] wrote. A graph's types are checked again, by the ops in `registry`.
    pub fn from_json(text: &str, registry: &Registry) -> Result<Self> {
        let content = match read_header(text, "dump", GRAPH_VERSION)?.outputs {
            Some(_) => Content::Graph(Graph::from_json(text, &registry.anchors).map_err(Error::from_backend)?),
            None => Content::Steps(
                serde_json::from_str(text).map_err(|why| Error::InvalidOption(format!("not a dump: {why}")))?,
            ),
        };
        Ok(Self { title: "A stored dump".into(), content, timings: Value::Null })
    }

    /// The steps, unless the dump is of a graph.
    pub(super) fn steps(&self) -> Option<&Steps> {
        if let Content::Steps(steps) = &self.content { Some(steps) } else { None }
    }

    /// The dump's text in one format.
    pub fn render(&self, format: DumpFormat) -> String {
        let draw = |steps: &Steps| {
            if format == DumpFormat::Dot { steps.to_dot() } else { steps.to_html(&self.title, &self.timings) }
        };
        let line = |json: serde_json::Result<String>| json.expect("dumps have only string keys") + "\n";
        match (&self.content, format) {
            (Content::Graph(graph), DumpFormat::Text) => GraphText(graph).to_string(),
            (Content::Steps(steps), DumpFormat::Text) => steps.to_string(),
            (Content::Graph(graph), DumpFormat::Json) => line(serde_json::to_string(graph)),
            (Content::Steps(steps), DumpFormat::Json) => line(serde_json::to_string(steps)),
            (Content::Graph(graph), _) => draw(&Steps::unfused(graph.clone())),
            (Content::Steps(steps), _) => draw(steps),
        }
    }
}

impl ModelFile {
    /// The model's graph or plan, as it would be compiled with these options. A typical GPU stands in for a named one
    /// that is missing. Of a model on several ranks, the fused steps and the plan are rank 0's.
    pub fn dump(&self, options: &LoadOptions, dump: &DumpOptions) -> Result<Dump> {
        let InspectedRank { spec, options, .. } = &InspectedRank::first(self.checkpoint(), options)?;
        // Options that are out of range are refused at every stage.
        spec.settings(options)?;
        let ModelSpec { checkpoint, model, passes, .. } = spec;
        let content = match dump.stage {
            Stage::Graph => Content::Graph(model.graph.clone()),
            Stage::Rotated => Content::Graph(passes.rotated(&model.graph)?),
            Stage::Lowered => Content::Graph(passes.lowered(&model.graph, checkpoint)?),
            Stage::Shared => Content::Graph(passes.shared(&model.graph, checkpoint)?),
            Stage::Fused => Content::Steps(Steps::fused(&spec.fused()?)),
            Stage::Plan => Content::Steps(plan(spec, options, dump)?),
        };
        Ok(Dump { title: format!("{}: {}", self.name(), dump.stage), content, timings: Value::Null })
    }
}

/// The steps of all devices, with their kernels and buffers.
fn plan(spec: &ModelSpec, options: &LoadOptions, dump: &DumpOptions) -> Result<Steps> {
    let placement = Placement::for_inspection(spec, options, &Machine::this())?;
    let settings = placement.settings;
    let bucket = match dump.shape {
        StepShape::Prefill => Bucket::prefill(settings.batch),
        StepShape::Decode => Bucket::DECODE,
    };
    let mut plans = Vec::new();
    for assignment in &placement.assignments {
        let compiled = settings.compile_part(assignment, &spec.checkpoint)?;
        let steps = compiled.dump_plan(bucket, &assignment.label);
        let mut steps = steps.map_err(|why| Error::InvalidOption(why.to_string()))?;
        if !dump.no_kernels {
            for source in compiled.kernel_sources(Some(bucket)).map_err(Error::from_backend)? {
                steps.add_source(&source.name, source.extension, source.text);
            }
        }
        plans.push(DevicePlan { name: assignment.label.clone(), fused: &assignment.fused, steps });
    }
    Ok(if plans.len() == 1 { plans.remove(0).steps } else { Steps::joined(plans, &placement.schedule) })
}
