//! Pipeline parallelism: deals fused steps out to several devices, and runs them there in turn.

mod pipeline;
mod roles;
mod row_programs;
mod schedule;
mod sections;

pub use pipeline::Pipeline;
pub use roles::{LayerBytes, Role};
pub use schedule::{PipelineSchedule, PipelineStage, Placed, TransferBuffer};
use tensorweld_graph::Result;

use crate::{Fused, Step};

/// Gives each anchor's step to the device, below `devices`, that `device_of` names, and adds a step for each transfer.
///
/// A row program runs where its results are first read. Only floats and indices cross between devices, and no value's
/// arithmetic changes.
pub fn place(fused: &Fused, devices: usize, device_of: impl Fn(&Step, Role) -> usize) -> Result<Placed> {
    if devices == 1 {
        return Ok(Placed { parts: vec![fused.clone()], schedule: PipelineSchedule::single_device(fused) });
    }
    let anchor_devices: Vec<usize> = fused.roles().map(|(step, role)| device_of(step, role)).collect();
    schedule::cut_into_stages(&fused.graph, row_programs::distribute(fused, &anchor_devices), devices)
}
