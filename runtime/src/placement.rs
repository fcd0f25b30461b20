//! Decides which devices hold which layers, and how long a context their memory leaves. It reads no weight.

mod budget;
mod planner;
mod remedies;
mod split;

use std::ops::Range;

pub(crate) use budget::{Budget, Capacity};
use planner::{Planner, Purpose};
use tensorweld_codegen::{Fused, Memory, PipelineSchedule};

use crate::device::{Backend, Machine};
use crate::engine::{Blueprint, Settings, gpu};
use crate::units::bytes;
use crate::{Device, Error, LoadOptions, Result};

/// A model's place on a machine.
pub(crate) struct Placement {
    pub seats: Vec<Seat>,
    pub route: PipelineSchedule,
    /// With the context that fits.
    pub settings: Settings,
    pub budget: Budget,
    /// The state that the budget has room for.
    pub capacity: Capacity,
    pub has_experts: bool,
    /// Why these devices, where it is more than the user's word.
    pub reason: Option<String>,
    /// What cut the context, if anything did.
    pub cut: Option<String>,
    /// If the model does not fit: the sizes, and what would help.
    pub refusal: Option<String>,
}

/// One device and its part of the model.
pub(crate) struct Seat {
    pub device: Device,
    pub backend: Backend,
    pub label: String,
    pub fused: Fused,
    pub layers: Range<usize>,
    pub has_head: bool,
    /// The layers of other devices whose routed experts it has.
    pub expert_layers: usize,
    /// Routed experts that stay in the file.
    pub mapped_bytes: u64,
    /// On the head's device, a draft model's and a vision tower's are included.
    pub memory: Memory,
    /// A GPU's part as it was compiled to find its memory, if the settings still hold.
    pub compiled: Option<gpu::Compiled>,
}

impl Placement {
    /// Every device is there, and the model fits.
    pub fn for_loading(blueprint: &Blueprint, options: &LoadOptions, machine: &Machine) -> Result<Self> {
        let mut placement = Planner::new(blueprint, machine, Purpose::Loading)?.plan(options)?;
        placement.refusal.take().map_or(Ok(placement), |refusal| Err(Error::Resources(refusal)))
    }

    /// A typical GPU stands in for a missing one, and stated limits for the memory that there is.
    pub fn for_inspection(blueprint: &Blueprint, options: &LoadOptions, machine: &Machine) -> Result<Self> {
        Planner::new(blueprint, machine, Purpose::Inspection)?.plan(options)
    }

    /// The devices, in words.
    pub fn label(&self) -> String {
        self.seats.iter().map(|seat| seat.label.as_str()).collect::<Vec<_>>().join(" + ")
    }

    /// The device that has the head.
    pub fn head(&self) -> &Seat {
        self.seats.iter().find(|seat| seat.has_head).expect("the last run of stages ends with the head")
    }

    /// What does which arithmetic, in words that do not depend on the threads or on a GPU's number.
    pub fn arithmetic(&self) -> String {
        let describe = |seat: &Seat| match &seat.backend {
            Backend::Gpu(gpu) => {
                let system =
                    sysinfo::System::os_version().filter(|_| cfg!(target_vendor = "apple")).unwrap_or_default();
                format!("{}, {}, {}{system}: {}", gpu.name, gpu.interface, gpu.compiler(), seat.work())
            }
            _ => format!("{}, {}: {}", seat.device, self.settings.cpu.isa, seat.work()),
        };
        self.seats.iter().map(describe).collect::<Vec<_>>().join("; ")
    }

    /// All that was decided for the user, for the start-up log.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.reason.iter().map(|why| format!("running on {}: {why}", self.label())));
        for seat @ Seat { device, memory, .. } in &self.seats {
            if self.seats.len() > 1 {
                notes.push(format!("{device} has {}: {} of weights", seat.work(), bytes(memory.weights as u64)));
            }
            if seat.mapped_bytes > 0 {
                let experts = bytes(seat.mapped_bytes);
                notes.push(format!("{experts} of experts do not fit in memory, and are read from the file as needed"));
            }
        }
        notes.extend(self.cut.clone());
        notes
    }
}

impl Seat {
    /// Such as `layers 40 to 77 and the head`.
    pub fn work(&self) -> String {
        let layers = match self.layers.len() {
            0 => None,
            1 => Some(format!("layer {}", self.layers.start)),
            _ => Some(format!("layers {} to {}", self.layers.start, self.layers.end - 1)),
        };
        let experts = match self.expert_layers {
            0 => None,
            1 => Some("the experts of 1 layer".to_owned()),
            count => Some(format!("the experts of {count} layers")),
        };
        let ops = Some(Vec::from_iter(self.fused.cpu_ops()).join(", ")).filter(|ops| !ops.is_empty());
        let ops = ops.map(|ops| format!("the ops without a GPU kernel ({ops})"));
        let parts = [layers, self.has_head.then(|| "the head".to_owned()), experts, ops];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" and ")
    }
}

#[cfg(test)]
mod tests;
