//! The model runner: builds each forward pass's batch from sequences, and runs it on the executor.

mod input;
mod microbatches;
mod model_runner;
mod observe;
mod sampling;

pub(crate) use input::{DraftInput, LogitsFor, SequenceInput};
pub(crate) use model_runner::{ModelRunner, can_truncate};
pub(crate) use observe::{DevicePart, LocatedStep, Observed, StepLayout};
pub(crate) use sampling::PendingSamples;

#[cfg(test)]
pub(crate) mod tests;
