//! A profile as data. Its serialised form is version 1 of the profile format.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::inspect::stored::read_header;
use crate::{Error, Result, StepShape};

/// The version that profiles carry. Every earlier version must stay readable.
pub(super) const VERSION: u32 = 1;

/// What [`Model::profile`](crate::Model::profile) times.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProfileOptions {
    /// Whether to time one token or a whole batch.
    pub shape: StepShape,
    /// The number of tokens in the batch, in place of those that the shape has.
    pub tokens: Option<usize>,
    /// The number of tokens that the sequence already holds.
    pub depth: usize,
    /// The number of timed runs, of which the quicker half are averaged. The default is as many as take two seconds,
    /// from 2 to 200.
    pub repeats: Option<usize>,
}

/// One forward pass, measured. It serialises as the JSON of `tensorweld profile`, and displays as its text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// The version of the format.
    pub version: u32,
    /// The name of the model's file.
    pub model: String,
    /// The number of tokens in the batch.
    pub tokens: usize,
    /// The number of tokens that the sequence held before.
    pub depth: usize,
    /// The time of the whole forward pass, by the host's clock, until its token was known.
    pub wall_seconds: f64,
    /// What each device did at best.
    pub ceilings: Vec<DeviceCeilings>,
    /// Each fused step, in order, and then `sample`.
    pub steps: Vec<StepProfile>,
    /// Sums over the steps that differ only in their layer, worst loss first.
    pub kinds: Vec<StepProfile>,
}

/// The peak rates of a device, each measured by a kernel that does nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceCeilings {
    /// The device's name.
    pub device: String,
    /// The bandwidth of reading the device's memory.
    pub bytes_per_second: f64,
    /// The int8 multiply-accumulates in a second.
    pub int8_per_second: f64,
    /// The half-precision multiply-accumulates in a second, if the device has tensor cores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub half_per_second: Option<f64>,
    /// The single-precision multiply-accumulates in a second.
    pub float_per_second: f64,
    /// The time from one kernel launch to the next, when the kernels have nothing to do.
    pub launch_seconds: f64,
}

impl DeviceCeilings {
    /// Each type that it multiplies, with its multiply-accumulates in a second.
    pub(super) fn rates(&self) -> impl Iterator<Item = (&'static str, f64)> + Clone {
        let half = self.half_per_second.map(|rate| ("half", rate));
        [Some(("int8", self.int8_per_second)), half, Some(("float", self.float_per_second))].into_iter().flatten()
    }
}

/// A fused step, or all steps of one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepProfile {
    /// The step's name, as in a dump. A kind has `*` for the layer.
    pub name: String,
    /// What the step does, such as `matmul` or `attend`.
    pub op: String,
    /// The device that ran it, as an index into the profile's ceilings.
    pub device: usize,
    /// The number of steps that it stands for.
    pub count: usize,
    /// The time that it took.
    pub seconds: f64,
    /// The bytes of weights and state that it must move. Activations stay in cache, and are not counted.
    pub bytes: u64,
    /// The bytes of its weights alone.
    pub weight_bytes: u64,
    /// Its multiply-accumulates, or in a row program the elements that it computes.
    pub operations: u64,
    /// Its time if it ran at the ceiling that binds it.
    pub ideal_seconds: f64,
    /// On a CPU, the times that its threads waited for each other.
    #[serde(default)]
    pub barriers: u64,
    /// On a CPU, the part of its time in which one thread worked alone.
    #[serde(default)]
    pub serial_seconds: f64,
    /// On a CPU, the most threads that could share the rest of one step.
    #[serde(default)]
    pub pieces: usize,
}

impl StepProfile {
    /// The time that a perfect kernel would save.
    pub fn lost_seconds(&self) -> f64 {
        self.seconds - self.ideal_seconds
    }

    /// Its [`op`](Self::op). A stored profile may call a matmul `products`.
    pub(super) fn current_op(&self) -> &str {
        if self.op == "products" { "matmul" } else { &self.op }
    }

    /// Adds another step's figures. A stored profile may hold any numbers, so counts saturate.
    fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.operations = self.operations.saturating_add(other.operations);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.weight_bytes = self.weight_bytes.saturating_add(other.weight_bytes);
        self.barriers = self.barriers.saturating_add(other.barriers);
        self.pieces = self.pieces.max(other.pieces);
        self.seconds += other.seconds;
        self.ideal_seconds += other.ideal_seconds;
        self.serial_seconds += other.serial_seconds;
    }
}

impl Profile {
    /// Reads a profile that was stored as JSON.
    pub fn from_json(text: &str) -> Result<Self> {
        read_header(text, "profile", VERSION)?;
        serde_json::from_str(text).map_err(|why| Error::InvalidOption(format!("not a profile: {why}")))
    }

    /// The steps one after another, with a track for each device, as JSON for <https://ui.perfetto.dev>.
    pub fn trace(&self) -> String {
        let thread_id = |device: usize| device.saturating_add(1);
        let mut events = vec![json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.model}})];
        for (device, ceilings) in self.ceilings.iter().enumerate() {
            let name = json!({"name": ceilings.device});
            events.push(json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": thread_id(device), "args": name}));
        }
        // Times are whole nanoseconds, since slices that overlap by a rounding error are dropped.
        let mut start = 0.0;
        for step in &self.steps {
            let length = (1e9 * step.seconds).round();
            events.push(json!({
                "ph": "X", "name": step.name, "cat": step.op, "pid": 1, "tid": thread_id(step.device),
                "ts": start / 1e3, "dur": (length - 1.0).max(0.0) / 1e3, "args": step,
            }));
            start += length;
        }
        json!({"displayTimeUnit": "ms", "traceEvents": events}).to_string()
    }

    /// The sum over all steps.
    pub(super) fn total(&self) -> StepProfile {
        let mut total = StepProfile { name: "all steps".into(), ..StepProfile::default() };
        for step in &self.steps {
            total.add(step);
        }
        total
    }
}

/// Sums the steps that differ only in their layer, and sorts the sums by the time that they lose.
pub(super) fn sum_by_kind(steps: &[StepProfile]) -> Vec<StepProfile> {
    let mut kinds = Vec::<StepProfile>::new();
    for step in steps {
        let name =
            Vec::from_iter(step.name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part }))
                .join(".");
        match kinds.iter_mut().find(|kind| (&kind.name, &kind.op, kind.device) == (&name, &step.op, step.device)) {
            Some(kind) => kind.add(step),
            None => kinds.push(StepProfile { name, ..step.clone() }),
        }
    }
    kinds.sort_by(|a, b| b.lost_seconds().total_cmp(&a.lost_seconds()));
    kinds
}
