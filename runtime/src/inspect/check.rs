//! Compares a model on its devices with the reference, step by step.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::Serialize;
use tensorweld_codegen::Work;
use tensorweld_graph::{DType, Type};

use crate::runner::LocatedStep;
use crate::{Error, Model, Result};

/// What [`Model::check`] runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckOptions {
    /// The number of random tokens. The default, 72, crosses a page of the KV cache.
    pub tokens: usize,
    /// The token ids to run, in place of random ones.
    pub prompt: Option<Vec<u32>>,
    /// The largest [error](StepCheck::error) that is no departure. The default is 0.01, since a value that lies between
    /// two int8 codes may be rounded either way.
    pub tolerance: f32,
}

impl Default for CheckOptions {
    fn default() -> Self {
        Self { tokens: 72, prompt: None, tolerance: 0.01 }
    }
}

/// What a check found. It serialises as the JSON of `tensorweld check`, and displays as its text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// Whether no step departs.
    pub ok: bool,
    /// The first step that departs from the reference.
    pub departure: Option<StepCheck>,
    /// Every step whose results could be read, in order, and then `sample`. One that gives only int8 or state shows in
    /// the step that reads it.
    pub steps: Vec<StepCheck>,
}

/// How far one step is from its definition.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepCheck {
    /// The step's name, as in a dump.
    pub name: String,
    /// The step's kind, such as `matmul` or `attend`.
    pub op: String,
    /// The device that it ran on.
    pub device: String,
    /// The largest difference, as a share of the largest result; for indices and tokens, the share that differ.
    pub error: f32,
}

impl Model {
    /// Runs a prompt or random tokens, and has the reference compute each step from the very operands that the device had. So
    /// errors do not add up, and a faulty kernel is the step that is named. Replies wait while the devices run.
    pub fn check(&self, options: &CheckOptions) -> Result<CheckReport> {
        let length = options.prompt.as_ref().map_or(options.tokens, Vec::len);
        if length == 0 || length > self.context() || options.tolerance.is_nan() || options.tolerance < 0.0 {
            let context = self.context();
            return Err(Error::InvalidOption(format!(
                "a check needs 1 to {context} tokens, and a tolerance of 0 or more"
            )));
        }
        let mut random = fastrand::Rng::with_seed(0);
        let random_tokens = || Vec::from_iter((0..length).map(|_| random.u32(..self.vocabulary() as u32)));
        let tokens = options.prompt.clone().unwrap_or_else(random_tokens);
        let mut recording = self.record(&tokens, self.readable_values())?;
        let (mut reference, batch) = self.load_reference(&tokens)?;
        let layout = &self.layout;
        let graph = self.layout.graph();
        let mut errors = HashMap::new();
        // Where the device rounds nothing to int8, neither does the reference.
        let mut unrounded = HashMap::new();
        reference.run_with(&batch, |id, compute| {
            let got = recording.values.remove(&id);
            let want = unrounded.remove(&id).unwrap_or_else(compute);
            if let Some(got) = &got {
                errors.insert(id, relative_error(graph[id].ty, got, &want));
            }
            let rows = got.unwrap_or(want);
            for user in graph.users(id).filter(|user| layout.unquantised.contains(user)) {
                unrounded.insert(user, rows.clone());
            }
            rows
        });

        let entry = |name: &str, op: &str, device: usize, error| StepCheck {
            name: name.into(),
            op: op.into(),
            device: layout.parts[device].label.clone(),
            error,
        };
        let computing = layout.steps().filter(|located| !matches!(located.step.work, Work::Receive));
        let mut steps = Vec::from_iter(computing.filter_map(|LocatedStep { device, step, .. }| {
            let worst = step.writes.iter().filter_map(|id| errors.get(id).copied()).reduce(f32::max)?;
            Some(entry(&step.name, step.op(graph), device, worst))
        }));
        steps.push(entry("sample", "sample", layout.head_device, recording.missampled as f32 / tokens.len() as f32));
        let departure = steps.iter().find(|step| step.error > options.tolerance).cloned();
        Ok(CheckReport { ok: departure.is_none(), departure, steps })
    }
}

/// A step's [error](StepCheck::error) in one value. NaN counts as the largest error there is.
fn relative_error(ty: Type, got: &[f32], want: &[f32]) -> f32 {
    if ty.dtype == DType::U32 {
        // A near tie may change which indices are chosen, and shift the others along.
        let set = |row: &[f32]| HashSet::<u32>::from_iter(row.iter().map(|word| word.to_bits()));
        let rows = got.chunks(ty.width()).zip(want.chunks(ty.width()));
        return rows.map(|(got, want)| set(want).difference(&set(got)).count()).sum::<usize>() as f32
            / want.len() as f32;
    }
    let largest = want.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
    got.iter().zip(want).map(|(got, want)| ((got - want).abs() / largest).min(f32::MAX)).fold(0.0, f32::max)
}

impl fmt::Display for StepCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, op, device, error } = self;
        match *error {
            f32::MAX => write!(f, "{name} ({op}) on {device}, with values that are not finite"),
            _ => write!(f, "{name} ({op}) on {device}, with an error of {error:.1e}"),
        }
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.departure, self.steps.iter().max_by(|a, b| a.error.total_cmp(&b.error))) {
            (Some(first), _) => write!(f, "the first step that departs from the reference is {first}"),
            (None, Some(worst)) => {
                write!(f, "ok: {} steps agree with the reference; the furthest is {worst}", self.steps.len())
            }
            (None, None) => Ok(()),
        }
    }
}
