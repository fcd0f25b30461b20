//! Forward passes whose values and timings are recorded, for profiles, checks and captures.

use std::collections::HashSet;
use std::time::Instant;

use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_codegen::{Fused, KvCacheType, Observation, PipelineSchedule, Step};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{EntryId, Graph, NodeId};

use super::{ModelRunner, SequenceInput};
use crate::{Error, Result};

/// Which fused steps a loaded model runs, and where.
pub(crate) struct StepLayout {
    /// Each device's part, in the order of the layers.
    pub parts: Vec<DevicePart>,
    pub schedule: PipelineSchedule,
    /// The index of the device that has the head, and so samples.
    pub head_device: usize,
    /// The graph's int8 values in place of which a GPU multiplies the floats behind them.
    pub unquantised: HashSet<NodeId>,
    /// Whether these are only rank 0's steps.
    pub is_sharded: bool,
    pub kv_cache: KvCacheType,
    /// A checkpoint with every tensor of the graph, a DFlash drafter's included.
    pub checkpoint: Checkpoint,
}

/// The steps that one device runs.
pub(crate) struct DevicePart {
    /// The device, as reports name it.
    pub label: String,
    pub fused: Fused,
}

/// A step with its place on a device.
pub(crate) struct LocatedStep<'a> {
    pub device: usize,
    /// The step's index among those of its device.
    pub index: usize,
    pub step: &'a Step,
}

impl StepLayout {
    pub fn graph(&self) -> &Graph {
        &self.parts[0].fused.graph
    }

    /// The steps of the main entry point, in the order in which they run.
    pub fn steps(&self) -> impl Iterator<Item = LocatedStep<'_>> {
        let all = self.schedule.stages.iter().flat_map(|stage| {
            let fused = &self.parts[stage.device].fused;
            let locate = move |index| LocatedStep { device: stage.device, index, step: &fused.steps[index] };
            fused.stages[stage.index].clone().map(locate)
        });
        all.filter(|located| located.step.entry(self.graph()) == EntryId::MAIN)
    }
}

/// What was recorded of one forward pass.
#[derive(Clone)]
pub(crate) struct Observed {
    /// What each device recorded.
    pub devices: Vec<Observation>,
    pub sampled: Vec<Sample>,
    /// The time from the start of the forward pass until its tokens had reached the host.
    pub seconds: f64,
    /// The part of that time after the logits were complete.
    pub sampling_seconds: f64,
}

impl ModelRunner {
    /// Runs a forward pass of one sequence and samples from it, recording what `request` names.
    pub fn observe(
        &mut self,
        input: SequenceInput<'_>,
        params: &[SamplingParams],
        request: &Observation,
    ) -> Result<Observed> {
        self.executor.observe(request).map_err(Error::from_backend)?;
        let started = Instant::now();
        let outcome = self.submit(&mut [input]).and_then(|()| self.finish());
        let computed = Instant::now();
        let sampled = outcome.and_then(|()| self.sample(params).map(<[_]>::to_vec));
        let seconds = started.elapsed().as_secs_f64();
        let sampling_seconds = computed.elapsed().as_secs_f64();
        // This ends the observation, so it comes even after a failure.
        let devices = self.executor.take_observations(&self.batch).map_err(Error::from_backend);
        Ok(Observed { sampled: sampled?, devices: devices?, seconds, sampling_seconds })
    }
}
