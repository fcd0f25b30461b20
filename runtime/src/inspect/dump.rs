//! Dumps a model's graph, its fused steps or its compiled plan.

use std::fmt::Display;

use serde::Serialize;
use tensorweld_codegen::dump::{GraphText, Steps};
use tensorweld_codegen::{Bounds, Plan};
use tensorweld_formats::Checkpoint;

use crate::device::{Backend, Machine};
use crate::engine::Blueprint;
use crate::options::choices;
use crate::placement::{Placement, Seat};
use crate::{Error, LoadOptions, Result};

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
    blueprint.settings(options)?;
    match dump.stage {
        Stage::Graph => Ok(render(dump.format, GraphText(&blueprint.model.graph))),
        Stage::Fused => Ok(render(dump.format, Steps::fused(&blueprint.fused()?))),
        Stage::Plan => plan(&blueprint, options, dump),
    }
}

fn plan(blueprint: &Blueprint, options: &LoadOptions, dump: &DumpOptions) -> Result<String> {
    let placement = Placement::for_inspection(blueprint, options, &Machine::this())?;
    let settings = placement.settings;
    let bounds = match dump.shape {
        StepShape::Prefill => Bounds::prefill(settings.cpu.batch),
        StepShape::Decode => Bounds::DECODE,
    };
    let mut parts = Vec::new();
    for Seat { backend, label, fused, .. } in &placement.seats {
        let steps = if let Some(target) = backend.target() {
            let compiled = settings.for_gpu(fused.clone(), target)?;
            Steps::launched(fused, compiled.plan(bounds), label.clone(), compiled.launches(bounds))
        } else if let Backend::Reference = backend {
            return Err(Error::InvalidOption(
                "the reference device runs a graph node by node, and has no plan".to_owned(),
            ));
        } else {
            let compiled = settings.for_cpu(fused.clone(), blueprint.checkpoint)?;
            Steps::planned(fused, &Plan::new(fused, bounds), compiled.kernels())
        };
        parts.push((label.clone(), fused, steps));
    }
    let steps = if parts.len() == 1 { parts.remove(0).2 } else { Steps::joined(parts, &placement.route) };
    Ok(render(dump.format, steps))
}

fn render(format: DumpFormat, content: impl Display + Serialize) -> String {
    match format {
        DumpFormat::Text => content.to_string(),
        DumpFormat::Json => serde_json::to_string(&content).expect("dumps have only string keys") + "\n",
    }
}
