//! What profiling and debugging record of a forward pass, and the roofline ceilings that timings are judged against.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tensorweld_graph::NodeId;

/// A request to record one forward pass, which a device returns with its results filled in.
#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// The values to record. Each is floats or indices, and is written by a step.
    pub wanted: HashSet<NodeId>,
    /// Whether to time the steps. On a GPU, timing leaves nonsense in the state of the batch's sequences.
    pub is_timed: bool,
    /// The rows of each wanted value that this device wrote.
    pub values: HashMap<NodeId, Vec<f32>>,
    /// The time of each step that ran, by its index among this device's steps.
    pub seconds: HashMap<usize, f64>,
    /// How each step that ran on a CPU used its threads, by the step's index.
    pub thread_usage: HashMap<usize, ThreadUsage>,
    /// The type in which each step on tensor cores multiplied, by the step's index. It may not be that of the operands.
    pub compute_types: HashMap<usize, ComputeType>,
}

impl Observation {
    /// Records the time since `clock` as that of the step of this index, and restarts the clock.
    pub fn lap(&mut self, step: usize, clock: &mut Instant) {
        let start = std::mem::replace(clock, Instant::now());
        self.seconds.insert(step, (*clock - start).as_secs_f64());
    }
}

/// The type in which a step multiplies, as far as that decides its ceiling.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ComputeType {
    /// Int8, or FP8, which is as quick.
    Byte,
    /// Half precision, or BF16.
    Half,
    /// Single precision.
    Float,
}

/// How a step was shared among a CPU's threads.
#[derive(Debug, Clone, Copy, Default)]
pub struct ThreadUsage {
    /// How often the threads waited for each other.
    pub barriers: usize,
    /// The most threads that could have had a part of the step.
    pub pieces: usize,
    /// The time during which the threads worked in parallel. For the rest of the step, one thread worked alone.
    pub seconds: f64,
}

/// The peak rates of a device, each measured by a kernel that does nothing else.
#[derive(Debug, Clone, Copy)]
pub struct Ceilings {
    /// The bytes read from the device's memory in a second.
    pub bandwidth: f64,
    /// The int8 multiply-accumulates in a second, by the device's quickest instruction.
    pub int8: f64,
    /// The half-precision multiply-accumulates in a second, if the device has tensor cores or a BF16 dot product.
    pub half: Option<f64>,
    /// The single-precision multiply-accumulates in a second.
    pub float: f64,
    /// The seconds from one kernel launch to the next when the kernels have almost nothing to do.
    pub launch: f64,
}

impl Ceilings {
    /// The multiply-accumulates in a second in this type.
    pub fn rate(self, compute_type: ComputeType) -> f64 {
        match compute_type {
            ComputeType::Byte => self.int8,
            ComputeType::Half => self.half.unwrap_or(self.float),
            ComputeType::Float => self.float,
        }
    }
}
