//! Loads each device's part of a model, and joins them into one executor.

use tensorweld_codegen::{Executor, Member, Pipeline, Reference};
use tensorweld_cube::Progress;

use super::Blueprint;
use crate::device::Backend;
use crate::placement::{Placement, Seat};
use crate::{Error, LoadProgress, Result};

pub(super) fn executor(
    blueprint: &Blueprint,
    placement: &Placement,
    progress: &(dyn Fn(LoadProgress) + Sync),
) -> Result<Box<dyn Executor>> {
    let (checkpoint, settings) = (blueprint.checkpoint, placement.settings);
    let weights = |done, total| progress(LoadProgress::Weights { done, total });
    let report = |so_far| match so_far {
        Progress::Kernels { done, total } => progress(LoadProgress::Kernels { done, total }),
        Progress::Weights { done, total } => weights(done, total),
    };
    let mut members = Vec::<Box<dyn Member>>::new();
    for Seat { backend, fused, .. } in &placement.seats {
        members.push(match backend {
            Backend::Reference => {
                let reference = Reference::load(blueprint.lowered()?, checkpoint, settings.cpu.cache);
                return Ok(Box::new(reference.map_err(Error::compiling)?));
            }
            Backend::Cpu => {
                let compiled = settings.for_cpu(fused.clone(), checkpoint)?;
                Box::new(compiled.load(checkpoint, &weights).map_err(Error::compiling)?)
            }
            Backend::Gpu(adapter) => {
                let compiled = settings.for_gpu(fused.clone(), adapter.target)?;
                let driver = adapter.open().map_err(|error| Error::Device(error.to_string()))?;
                Box::new(compiled.load(driver, checkpoint, &report).map_err(Error::compiling)?)
            }
            Backend::Typical(..) => unreachable!("a placement for loading has real devices"),
        });
    }
    if members.len() == 1 {
        return Ok(members.remove(0));
    }
    Ok(Box::new(Pipeline::new(members, placement.route.clone(), settings.cpu.batch).map_err(Error::compiling)?))
}
