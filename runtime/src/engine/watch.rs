//! Steps that are looked into, for profiles and checks.

use std::collections::HashSet;
use std::time::Instant;

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_codegen::{Ceilings, Fused, KvCacheType, Observation, PipelineSchedule, Step};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{EntryId, Graph, NodeId};

use super::{Engine, Feed};
use crate::{Error, Result};

/// Which fused steps a model runs, and where.
pub(crate) struct Layout {
    /// Each device's name and steps.
    pub parts: Vec<(String, Fused)>,
    pub route: PipelineSchedule,
    /// The device that samples.
    pub head: usize,
    /// The graph's int8 values in place of which a GPU multiplies the floats behind them.
    pub unquantised: HashSet<NodeId>,
    pub cache: KvCacheType,
    /// With every tensor of the graph.
    pub checkpoint: Checkpoint,
}

impl Layout {
    pub fn graph(&self) -> &Graph {
        &self.parts[0].1.graph
    }

    /// The trunk's steps in the order in which they run, each with its device and its index there.
    pub fn steps(&self) -> impl Iterator<Item = (usize, usize, &Step)> {
        let all = self.route.stages.iter().flat_map(|stage| {
            let fused = &self.parts[stage.device].1;
            fused.stages[stage.index].clone().map(move |at| (stage.device, at, &fused.steps[at]))
        });
        all.filter(|(.., step)| step.entry(self.graph()) == EntryId::MAIN)
    }
}

/// One step that was watched.
#[derive(Clone)]
pub(crate) struct Watched {
    /// By device.
    pub seen: Vec<Observation>,
    pub drawn: Vec<Option<u32>>,
    /// From its start until its tokens had reached the host.
    pub seconds: f64,
    /// The part of that after its logits were complete.
    pub sampling_seconds: f64,
}

impl Engine {
    /// As [`step_and_draw`](Self::step_and_draw).
    pub fn watch(&mut self, feed: Feed<'_>, draws: &[SamplingParams], watch: &Observation) -> Result<Watched> {
        self.executor.observe(watch).map_err(Error::compiling)?;
        let started = Instant::now();
        let ran = self.start(&mut [feed]).and_then(|()| self.finish());
        let computed = Instant::now();
        let drawn = ran.and_then(|()| self.draw(draws).map(<[_]>::to_vec));
        let (seconds, sampling_seconds) = (started.elapsed().as_secs_f64(), computed.elapsed().as_secs_f64());
        // This ends the watch, so it comes even after a failure.
        let seen = self.executor.take_observations(&self.batch).map_err(Error::compiling);
        Ok(Watched { drawn: drawn?, seen: seen?, seconds, sampling_seconds })
    }

    /// By device.
    pub fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        self.executor.ceilings().map_err(Error::compiling)
    }
}
