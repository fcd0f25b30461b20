//! Dumps a model's graph, its fused steps or its compiled plan.

use std::fmt::Display;

use serde::Serialize;
use tensorweld_codegen::dump::{GraphText, Steps};
use tensorweld_codegen::{Bounds, Plan};
use tensorweld_formats::Checkpoint;

use crate::device::{Backend, Machine, Placement};
use crate::engine::Blueprint;
use crate::options::choices;
use crate::{Device, Error, LoadOptions, Result};

choices! {
    /// How far compilation has gone.
    #[derive(Default)]
    Stage, "stage" {
        /// The graph as the model wrote it.
        Graph = "graph",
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
        /// One object, with a `version` and a list of `nodes`.
        Json = "json",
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
    /// The form of the result.
    pub format: DumpFormat,
}

pub(crate) fn dump(checkpoint: &Checkpoint, options: &LoadOptions, dump: &DumpOptions) -> Result<String> {
    let blueprint = Blueprint::new(checkpoint, options)?;
    match dump.stage {
        Stage::Graph => Ok(render(dump.format, GraphText(&blueprint.model.graph))),
        Stage::Fused => Ok(render(dump.format, Steps::fused(&blueprint.fused()?))),
        Stage::Plan => plan(&blueprint, options.device, dump),
    }
}

fn plan(blueprint: &Blueprint, device: Device, dump: &DumpOptions) -> Result<String> {
    let bounds = match dump.shape {
        StepShape::Prefill => Bounds::prefill(blueprint.settings.batch),
        StepShape::Decode => Bounds::DECODE,
    };
    let Placement { backend, .. } = Placement::for_inspection(device, &Machine::this(), |gpu| blueprint.demand(gpu));
    if let Some((target, name)) = backend.gpu() {
        let compiled = blueprint.for_gpu(target)?;
        let (plan, launches) = (compiled.plan(bounds), compiled.launches(bounds));
        Ok(render(dump.format, Steps::launched(compiled.fused(), plan, name, launches)))
    } else if let Backend::Reference = backend {
        Err(Error::InvalidOption("the reference device runs a graph node by node, and has no plan".to_owned()))
    } else {
        let compiled = blueprint.for_cpu()?;
        let plan = Plan::new(compiled.fused(), bounds);
        Ok(render(dump.format, Steps::planned(compiled.fused(), &plan, compiled.kernels())))
    }
}

fn render(format: DumpFormat, content: impl Display + Serialize) -> String {
    match format {
        DumpFormat::Text => content.to_string(),
        DumpFormat::Json => serde_json::to_string(&content).expect("dumps have only string keys") + "\n",
    }
}
