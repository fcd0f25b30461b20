//! Loads the parts of a placement, and joins them into one executor.

use std::collections::HashSet;

use tensorweld_codegen::{CompiledModel, Executor, LoadSettings, Pipeline};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::NodeId;

use super::{ModelSpec, Placement};
use crate::{Error, Result};

/// What the backends say of the arithmetic of the kernels that they chose.
#[derive(Default)]
pub(crate) struct KernelChoices {
    pub descriptions: Vec<String>,
    /// The graph's int8 values that are never rounded.
    pub unquantised: HashSet<NodeId>,
}

/// Compiles and checks every device's part, and then loads them as one executor.
pub(crate) fn load_executor(
    spec: &ModelSpec,
    placement: &mut Placement,
    load: LoadSettings<'_>,
) -> Result<(Box<dyn Executor>, KernelChoices)> {
    let checkpoint = &spec.checkpoint;
    let settings = placement.settings;
    let mut kernels = KernelChoices::default();
    let mut parts = Vec::new();
    for assignment in &mut placement.assignments {
        let compiled = match assignment.compiled.take() {
            Some(compiled) => compiled,
            None => settings.compile_part(assignment, checkpoint)?,
        };
        let compiled = self_checked(compiled, checkpoint)?;
        assignment.fused = compiled.fused().clone();
        kernels.descriptions.extend(compiled.arithmetic());
        kernels.unquantised.extend(compiled.unquantised());
        parts.push(compiled);
    }

    let executors = parts.into_iter().map(|compiled| compiled.load(checkpoint, load).map_err(Error::from_backend));
    let mut executors = executors.collect::<Result<Vec<_>>>()?;
    if executors.len() == 1 {
        return Ok((executors.remove(0), kernels));
    }
    let pipeline = Pipeline::new(executors, placement.schedule.clone(), settings.batch).map_err(Error::from_backend)?;
    Ok((Box::new(pipeline), kernels))
}

/// The model, less any kernels that fail their self-check on the device.
pub(super) fn self_checked(
    compiled: Box<dyn CompiledModel>,
    checkpoint: &Checkpoint,
) -> Result<Box<dyn CompiledModel>> {
    Ok(compiled.self_check(checkpoint).map_err(Error::from_backend)?.unwrap_or(compiled))
}
