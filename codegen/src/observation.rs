//! Looking into a step, and what a device can do at best.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tensorweld_graph::NodeId;

/// What is wanted of one step, and then what one device saw of it.
#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// Floats and indices that fused steps write.
    pub wanted: HashSet<NodeId>,
    /// On a GPU, timing leaves nonsense in the state of the step's sequences.
    pub is_timed: bool,
    /// The rows of those that the device wrote.
    pub values: HashMap<NodeId, Vec<f32>>,
    /// By the index of each of its fused steps that ran.
    pub seconds: HashMap<usize, f64>,
    /// The same, on a CPU.
    pub sharing: HashMap<usize, ThreadUsage>,
    /// Those that ran on tensor cores, which may multiply another type than they read.
    pub multipliers: HashMap<usize, ComputeType>,
}

/// The type in which a step multiplies, as far as that decides its ceiling.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ComputeType {
    /// Int8, or FP8, which is as quick.
    Byte,
    /// Half precision.
    Half,
    /// Single precision.
    Float,
}

/// How a step was shared among a CPU's threads.
#[derive(Debug, Clone, Copy, Default)]
pub struct ThreadUsage {
    /// The times that they waited for each other.
    pub barriers: usize,
    /// The most threads that could have had a part of it.
    pub pieces: usize,
    /// The time during which it was shared. For the rest, one thread worked alone.
    pub seconds: f64,
}

impl Observation {
    /// Gives a step the time since `clock`, and starts that again.
    pub fn lap(&mut self, step: usize, clock: &mut Instant) {
        let start = std::mem::replace(clock, Instant::now());
        self.seconds.insert(step, (*clock - start).as_secs_f64());
    }
}

/// What a device did when asked for one thing alone.
#[derive(Debug, Clone, Copy)]
pub struct Ceilings {
    /// Bytes read from its memory in a second.
    pub bandwidth: f64,
    /// Multiply-accumulates of int8 in a second, by its quickest instruction.
    pub int8: f64,
    /// Multiply-accumulates of halves in a second, if it has tensor cores.
    pub half: Option<f64>,
    /// Multiply-accumulates of floats in a second.
    pub float: f64,
    /// The seconds from one launch to the next when they have almost nothing to do.
    pub launch: f64,
}

impl Ceilings {
    /// The multiply-accumulates of a second.
    pub fn rate(self, multiplier: ComputeType) -> f64 {
        match multiplier {
            ComputeType::Byte => self.int8,
            ComputeType::Half => self.half.unwrap_or(self.float),
            ComputeType::Float => self.float,
        }
    }
}
