//! One device's part of a model.

use std::collections::BTreeSet;
use std::ops::Range;

use tensorweld_codegen::offload::Offload;
use tensorweld_codegen::{CompiledModel, Fused, Memory};

use crate::Device;
use crate::device::ResolvedDevice;

/// A device with the layers and steps that it runs.
pub(crate) struct DeviceAssignment {
    /// The device as the user names it.
    pub device: Device,
    pub resolved: ResolvedDevice,
    /// The device's name with what it is, for logs and reports.
    pub label: String,
    pub fused: Fused,
    pub layers: Range<usize>,
    pub has_head: bool,
    /// The number of other devices' layers whose routed experts are offloaded to it.
    pub expert_layers: usize,
    /// The experts of its own layers that it has offloaded, if it is a GPU that has any.
    pub offload: Option<Offload>,
    /// The ops among its steps that some GPU of the placement cannot run.
    pub fallback_ops: BTreeSet<&'static str>,
    /// The bytes of routed experts that stay in the file.
    pub mapped_bytes: u64,
    /// What it takes of the device's memory. Beside the head, that includes a draft model and a vision tower. On the
    /// CPU it includes the experts that GPUs have offloaded, and on those GPUs their expert cache and stream.
    pub memory: Memory,
    /// The part as it was compiled to learn its memory, if the settings still hold.
    pub compiled: Option<Box<dyn CompiledModel>>,
}

impl DeviceAssignment {
    /// What the device computes, such as `layers 40 to 77 and the head`.
    pub fn describe_work(&self) -> String {
        let mut parts = Vec::new();
        match self.layers.len() {
            0 => {}
            1 => parts.push(format!("layer {}", self.layers.start)),
            _ => parts.push(format!("layers {} to {}", self.layers.start, self.layers.end - 1)),
        }
        if self.has_head {
            parts.push("the head".to_owned());
        }
        match self.expert_layers {
            0 => {}
            1 => parts.push("the experts of 1 layer".to_owned()),
            count => parts.push(format!("the experts of {count} layers")),
        }
        if !self.fallback_ops.is_empty() {
            let ops = Vec::from_iter(self.fallback_ops.iter().copied()).join(", ");
            parts.push(format!("the ops without a GPU kernel ({ops})"));
        }
        parts.join(" and ")
    }
}
