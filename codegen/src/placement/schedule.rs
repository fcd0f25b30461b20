//! The turns that devices take in a step, and the values that pass between them through the host.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tensorweld_graph::{Batch, DType, Graph, NodeId, Result, Rows, Type, ensure};

use super::Placed;
use crate::memory::FirstFit;
use crate::{ArenaLayout, Fused, Step, Work};

/// One device's turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PipelineStage {
    /// Which part runs.
    pub device: usize,
    /// Which of that part's [`stages`](Fused::stages).
    pub index: usize,
}

/// The way of a step through the devices.
#[derive(Debug, Clone)]
pub struct PipelineSchedule {
    /// In order.
    pub stages: Vec<PipelineStage>,
    /// The device that has each of the graph's outputs.
    pub(super) outputs: HashMap<String, usize>,
    /// Each crossing value's offset on the host, in words for each token of the step.
    places: HashMap<NodeId, (usize, Type)>,
    pub(super) token_words: usize,
}

impl PipelineSchedule {
    /// The device that has the output of this name.
    pub(super) fn device_of(&self, output: &str) -> Result<usize> {
        self.outputs
            .get(output)
            .copied()
            .ok_or_else(|| tensorweld_graph::Error(format!("the graph has no output named {output}")))
    }

    pub(super) fn direct(fused: &Fused) -> Self {
        let stages = (0..fused.stages.len()).map(|index| PipelineStage { device: 0, index }).collect();
        let outputs = fused.graph.outputs().iter().map(|(name, _)| (name.clone(), 0)).collect();
        Self { stages, outputs, places: HashMap::new(), token_words: 0 }
    }
}

/// One step's values on their way between devices.
pub struct TransferBuffer<'a> {
    pub(super) route: &'a PipelineSchedule,
    pub(super) batch: &'a Batch,
    pub(super) words: &'a mut [f32],
}

impl TransferBuffer<'_> {
    /// The rows of a value that is sent or received. Indices are carried bit for bit.
    pub fn rows(&mut self, id: NodeId) -> &mut [f32] {
        let (offset, ty) = self.route.places[&id];
        &mut self.words[offset * self.batch.rows(Rows::Tokens)..][..self.batch.rows(ty.rows) * ty.width()]
    }
}

/// Cuts steps into stages. A value is sent once, as its stage ends, and each device receives it once, when it needs it.
pub(super) fn connect(graph: &Arc<Graph>, steps: Vec<(usize, Step)>, devices: usize) -> Result<Placed> {
    let runs: Vec<&[(usize, Step)]> =
        steps.chunk_by(|a, b| a.0 == b.0 && a.1.entry(graph) == b.1.entry(graph)).collect();
    let (mut origins, mut held, mut keepers) = (HashMap::<NodeId, usize>::new(), HashSet::new(), HashMap::new());
    // What each stage sends, with the last stage that receives it.
    let mut sent = vec![BTreeMap::<NodeId, usize>::new(); runs.len()];
    let mut received = vec![Vec::new(); runs.len()];
    for (at, (device, step)) in runs.iter().enumerate().flat_map(|(at, run)| run.iter().map(move |step| (at, step))) {
        for &id in &step.reads {
            if graph[id].ty.dtype == DType::State {
                let keeper = *keepers.entry(graph.state_of(id)).or_insert(device);
                ensure!(keeper == device, "{} would be on another device than its state; use one device", step.name);
            } else if let Some(&origin) = origins.get(&id).filter(|_| held.insert((device, id))) {
                sent[origin].insert(id, at);
                received[at].push(id);
            }
        }
        held.extend(step.writes.iter().map(|&id| (device, id)));
        origins.extend(step.writes.iter().map(|&id| (id, at)));
    }

    let mut parts = vec![Fused { graph: graph.clone(), steps: Vec::new(), stages: Vec::new() }; devices];
    let (mut stages, mut places, mut host) = (Vec::new(), HashMap::new(), FirstFit::new(ArenaLayout::HOST));
    for (at, ((run, received), sent)) in runs.iter().zip(received).zip(sent).enumerate() {
        for (&id, &last) in &sent {
            places.insert(id, (host.place(graph[id].ty.width(), at, last), graph[id].ty));
        }
        let (device, part) = (run[0].0, &mut parts[run[0].0]);
        let start = part.steps.len();
        part.steps.extend(transfer(graph, Work::Receive, Vec::new(), received));
        part.steps.extend(run.iter().map(|(_, step)| step.clone()));
        part.steps.extend(transfer(graph, Work::Send, sent.into_keys().collect(), Vec::new()));
        stages.push(PipelineStage { device, index: part.stages.len() });
        part.stages.push(start..part.steps.len());
    }
    let outputs = graph.outputs().iter().map(|(name, id)| (name.clone(), stages[origins[id]].device)).collect();
    Ok(Placed { parts, route: PipelineSchedule { stages, outputs, places, token_words: host.size } })
}

/// `None` if there is nothing to move.
fn transfer(graph: &Graph, work: Work, reads: Vec<NodeId>, writes: Vec<NodeId>) -> Option<Step> {
    let name = graph[*reads.iter().chain(&writes).max()?].name.clone();
    Some(Step { name, work, rows: Rows::Tokens, nodes: Vec::new(), reads, writes })
}
