//! Where a step's time goes, against what its devices can do at best.

mod measure;
mod roofline;
mod text;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Error, Result, StepShape};

/// Every earlier version must stay readable.
const VERSION: u32 = 1;

/// What [`Model::profile`](crate::Model::profile) times.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProfileOptions {
    /// One token, or a whole batch.
    pub shape: StepShape,
    /// The tokens in the step, in place of those that the shape has.
    pub tokens: Option<usize>,
    /// Tokens that the sequence already holds.
    pub depth: usize,
    /// Timed runs, of which the quicker half are averaged. The default is as many as take two seconds, from 2 to 200.
    pub repeats: Option<usize>,
}

/// One step of a model, measured. It serialises as the JSON of `tensorweld profile`, and displays as its text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// Of this format.
    pub version: u32,
    /// The name of the model's file.
    pub model: String,
    /// In the step.
    pub tokens: usize,
    /// In the sequence before it.
    pub depth: usize,
    /// The whole step, by the host's clock, until its token was known.
    pub wall_seconds: f64,
    /// What each device did at best.
    pub ceilings: Vec<DeviceCeilings>,
    /// Each fused step, in order, and then `sample`.
    pub steps: Vec<StepProfile>,
    /// Sums over the steps that differ only in their layer, worst loss first.
    pub kinds: Vec<StepProfile>,
}

/// What a device did when asked for one thing alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceCeilings {
    /// Its name.
    pub device: String,
    /// Read from its memory.
    pub bytes_per_second: f64,
    /// Multiply-accumulates of int8.
    pub int8_per_second: f64,
    /// Multiply-accumulates of halves, if it has tensor cores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub half_per_second: Option<f64>,
    /// Multiply-accumulates of floats.
    pub float_per_second: f64,
    /// From one launch to the next, when they have nothing to do.
    pub launch_seconds: f64,
}

impl DeviceCeilings {
    /// Each type that it multiplies, with its multiply-accumulates in a second.
    fn rates(&self) -> impl Iterator<Item = (&'static str, f64)> + Clone {
        let half = self.half_per_second.map(|rate| ("half", rate));
        [Some(("int8", self.int8_per_second)), half, Some(("float", self.float_per_second))].into_iter().flatten()
    }
}

/// A fused step, or all steps of one kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepProfile {
    /// As in a dump. A kind has `*` for the layer.
    pub name: String,
    /// Such as `products` or `attend`.
    pub op: String,
    /// An index into the ceilings.
    pub device: usize,
    /// The steps that it stands for.
    pub count: usize,
    /// Its time.
    pub seconds: f64,
    /// The weights and state that it must move. Activations stay in cache, and are not counted.
    pub bytes: u64,
    /// The weights alone.
    pub weight_bytes: u64,
    /// Multiply-accumulates, or in a row program the elements that it computes.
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

    fn add(&mut self, other: &Self) {
        (self.count, self.operations) =
            (self.count.saturating_add(other.count), self.operations.saturating_add(other.operations));
        (self.bytes, self.weight_bytes) =
            (self.bytes.saturating_add(other.bytes), self.weight_bytes.saturating_add(other.weight_bytes));
        (self.seconds, self.ideal_seconds) = (self.seconds + other.seconds, self.ideal_seconds + other.ideal_seconds);
        (self.barriers, self.pieces) = (self.barriers.saturating_add(other.barriers), self.pieces.max(other.pieces));
        self.serial_seconds += other.serial_seconds;
    }
}

impl Profile {
    /// Reads one that was stored.
    pub fn from_json(text: &str) -> Result<Self> {
        crate::inspect::read_stored(text, "profile", VERSION).and_then(|_| {
            serde_json::from_str(text).map_err(|why| Error::InvalidOption(format!("not a profile: {why}")))
        })
    }

    /// The steps one after another, with a track for each device, as JSON for <https://ui.perfetto.dev>.
    pub fn trace(&self) -> String {
        let tracks = self.ceilings.iter().enumerate();
        let tracks = tracks.map(
            |(at, it)| json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": at + 1, "args": {"name": it.device}}),
        );
        // Whole nanoseconds, since slices that overlap by a rounding error are dropped.
        let slices = self.steps.iter().scan(0.0, |start: &mut f64, step| {
            let (at, length) = (*start, (1e9 * step.seconds).round());
            *start += length;
            let (ts, dur) = (at / 1e3, (length - 1.0).max(0.0) / 1e3);
            Some(json!({"ph": "X", "name": step.name, "cat": step.op, "pid": 1, "tid": step.device.saturating_add(1), "ts": ts, "dur": dur, "args": step}))
        });
        let process = json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.model}});
        json!({"displayTimeUnit": "ms", "traceEvents": Vec::from_iter([process].into_iter().chain(tracks).chain(slices))}).to_string()
    }

    fn total(&self) -> StepProfile {
        let mut total = StepProfile { name: "all steps".into(), ..StepProfile::default() };
        self.steps.iter().for_each(|step| total.add(step));
        total
    }
}

fn kinds(steps: &[StepProfile]) -> Vec<StepProfile> {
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
