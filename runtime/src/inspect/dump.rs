//! Dumps a model's graph, its fused steps or its compiled plan.

use tensorweld_codegen::dump::{GraphText, Steps};
use tensorweld_codegen::{Bucket, Plan};
use tensorweld_graph::{GRAPH_VERSION, Graph};

use super::read_stored;
use crate::device::{Backend, Machine};
use crate::engine::Blueprint;
use crate::options::choices;
use crate::placement::{Placement, Seat};
use crate::{Error, LoadOptions, ModelFile, Registry, Result};

choices! {
    /// How far compilation has gone.
    #[derive(Default)]
    Stage, "stage" {
        /// The graph as the model wrote it.
        Graph = "graph",
        /// With Hadamard transforms around attention, if the cache is int8 or int4.
        Rotated = "rotated",
        /// With each weight's rotation and quantisation in front of its product.
        Lowered = "lowered",
        /// With equal nodes merged.
        Shared = "shared",
        /// The steps that fusion made of it.
        Fused = "fused",
        /// Those steps with their kernels and buffers.
        #[default]
        Plan = "plan",
    }
}

choices! {
    /// The size of step that a plan is for.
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
        /// For people.
        #[default]
        Text = "text",
        /// One object, with a `version` and a list of `nodes`. It [loads back](Dump::from_json).
        Json = "json",
        /// For Graphviz.
        Dot = "dot",
        /// One page that needs no network.
        Html = "html",
    }
}

/// What to dump.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct DumpOptions {
    /// How far compilation has gone.
    pub stage: Stage,
    /// Only a plan depends on it.
    pub shape: StepShape,
    /// Leave the source of a GPU's kernels out of a plan. Writing it takes most of the time.
    pub no_kernels: bool,
}

/// A model at one stage of its compilation.
#[derive(Debug)]
pub struct Dump {
    title: String,
    content: Content,
}

#[derive(Debug)]
enum Content {
    Graph(Graph),
    Steps(Steps),
}

impl Dump {
    /// Reads what [`DumpFormat::Json`] wrote. A graph's types are checked again, by the ops in `registry`.
    pub fn from_json(text: &str, registry: &Registry) -> Result<Self> {
        let content = match read_stored(text, "dump", GRAPH_VERSION)?.outputs {
            Some(_) => Content::Graph(Graph::from_json(text, &registry.anchors).map_err(Error::compiling)?),
            None => Content::Steps(
                serde_json::from_str(text).map_err(|why| Error::InvalidOption(format!("not a dump: {why}")))?,
            ),
        };
        Ok(Self { title: "A stored dump".into(), content })
    }

    /// Its text in one format.
    pub fn render(&self, format: DumpFormat) -> String {
        let draw = |steps: &Steps| if format == DumpFormat::Dot { steps.to_dot() } else { steps.to_html(&self.title) };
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

pub(crate) fn dump(file: &ModelFile, options: &LoadOptions, dump: &DumpOptions) -> Result<Dump> {
    let blueprint = Blueprint::new(file.checkpoint(), options)?;
    blueprint.settings(options)?;
    let content = match dump.stage {
        Stage::Graph => Content::Graph(blueprint.model.graph),
        Stage::Rotated => Content::Graph(blueprint.rotated()?),
        Stage::Lowered => Content::Graph(blueprint.unshared()?),
        Stage::Shared => Content::Graph(blueprint.lowered()?),
        Stage::Fused => Content::Steps(Steps::fused(&blueprint.fused()?)),
        Stage::Plan => Content::Steps(plan(&blueprint, options, dump)?),
    };
    Ok(Dump { title: format!("{}: {}", file.name(), dump.stage), content })
}

fn plan(blueprint: &Blueprint, options: &LoadOptions, dump: &DumpOptions) -> Result<Steps> {
    let placement = Placement::for_inspection(blueprint, options, &Machine::this())?;
    let settings = placement.settings;
    let bounds = match dump.shape {
        StepShape::Prefill => Bucket::prefill(settings.cpu.batch),
        StepShape::Decode => Bucket::DECODE,
    };
    let mut parts = Vec::new();
    for Seat { backend, label, fused, .. } in &placement.seats {
        let steps = if let Some(target) = backend.target() {
            let compiled = settings.for_gpu(fused.clone(), target)?;
            let mut steps =
                Steps::launched(compiled.fused(), compiled.plan(bounds), label.clone(), compiled.launches(bounds));
            steps.add_merges(compiled.merges(bounds));
            let sources =
                (!dump.no_kernels).then(|| compiled.sources(Some(bounds))).transpose().map_err(Error::compiling)?;
            sources.into_iter().flatten().for_each(|it| steps.add_source(&it.name, it.language.extension(), it.text));
            steps
        } else if let Backend::Reference = backend {
            return Err(Error::InvalidOption(
                "the reference device runs a graph node by node, and has no plan".to_owned(),
            ));
        } else {
            let compiled = settings.for_cpu(fused.clone(), &blueprint.checkpoint)?;
            Steps::planned(fused, &Plan::new(fused, bounds), compiled.kernels())
        };
        parts.push((label.clone(), fused, steps));
    }
    Ok(if parts.len() == 1 { parts.remove(0).2 } else { Steps::joined(parts, &placement.route) })
}
