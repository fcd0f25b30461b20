//! The order of a split model's pipeline stages, and the values that pass between them through system memory.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tensorweld_graph::{Batch, DType, Error, Graph, NodeId, Result, Rows, Type, ensure};

use crate::{ArenaLayout, FirstFit, Fused, Step, Work};

/// A model that has been dealt out to its devices.
#[derive(Debug)]
pub struct Placed {
    /// Each device's steps, over the one graph.
    pub parts: Vec<Fused>,
    /// The order in which the devices take turns.
    pub schedule: PipelineSchedule,
}

/// One device's turn in a forward pass: the steps that it runs between two transfers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PipelineStage {
    /// The index of the device.
    pub device: usize,
    /// The index among that device's [`stages`](Fused::stages).
    pub index: usize,
}

/// The way of a forward pass through the devices.
#[derive(Debug, Clone)]
pub struct PipelineSchedule {
    /// The stages of all devices, in their order of execution.
    pub stages: Vec<PipelineStage>,
    /// The device that has each of the graph's outputs, by the output's name.
    output_devices: HashMap<String, usize>,
    /// Where each value that crosses between devices lies in the transfer buffer.
    transfers: HashMap<NodeId, Transfer>,
    /// The size of the transfer buffer, in 32-bit words for each token of the batch.
    pub(super) words_per_token: usize,
}

#[derive(Debug, Clone, Copy)]
struct Transfer {
    /// The value's offset, in words for each token of the batch.
    offset: usize,
    ty: Type,
}

impl PipelineSchedule {
    /// The schedule of a model that is whole on device 0.
    pub fn single_device(fused: &Fused) -> Self {
        Self {
            stages: (0..fused.stages.len()).map(|index| PipelineStage { device: 0, index }).collect(),
            output_devices: fused.graph.outputs().iter().map(|(name, _)| (name.clone(), 0)).collect(),
            transfers: HashMap::new(),
            words_per_token: 0,
        }
    }

    /// The device that has the output of this name.
    pub(super) fn device_of(&self, output: &str) -> Result<usize> {
        self.output_devices.get(output).copied().ok_or_else(|| Error(format!("the graph has no output named {output}")))
    }
}

/// System memory that holds one forward pass's values on their way between devices.
pub struct TransferBuffer<'a> {
    pub(super) schedule: &'a PipelineSchedule,
    pub(super) batch: &'a Batch,
    pub(super) words: &'a mut [f32],
}

impl TransferBuffer<'_> {
    /// The rows of a value that is sent or received. Indices are carried bit for bit.
    pub fn rows(&mut self, id: NodeId) -> &mut [f32] {
        let Transfer { offset, ty } = self.schedule.transfers[&id];
        let start = offset * self.batch.rows(Rows::Tokens);
        &mut self.words[start..][..self.batch.rows(ty.rows) * ty.width()]
    }
}

/// A step with the index of its device.
pub(super) struct PlacedStep {
    pub device: usize,
    pub step: Step,
}

/// The values that cross into and out of one stage.
#[derive(Clone, Default)]
struct Crossings {
    received: Vec<NodeId>,
    /// Each value that the stage sends, with the last stage that receives it.
    sent: BTreeMap<NodeId, usize>,
}

/// Cuts steps into pipeline stages. A value is sent once, as its stage ends, and each device receives it once, when it
/// first needs it.
pub(super) fn cut_into_stages(graph: &Arc<Graph>, steps: Vec<PlacedStep>, devices: usize) -> Result<Placed> {
    let in_one_stage =
        |a: &PlacedStep, b: &PlacedStep| a.device == b.device && a.step.entry(graph) == b.step.entry(graph);
    let runs: Vec<&[PlacedStep]> = steps.chunk_by(in_one_stage).collect();

    let mut crossings = vec![Crossings::default(); runs.len()];
    let mut writing_stage = HashMap::<NodeId, usize>::new();
    let mut held_by_device = HashSet::new();
    let mut device_of_state = HashMap::new();
    for (stage, run) in runs.iter().enumerate() {
        for &PlacedStep { device, ref step } in *run {
            for &id in &step.reads {
                if graph[id].ty.dtype == DType::State {
                    let owner = *device_of_state.entry(graph.state_of(id)).or_insert(device);
                    ensure!(owner == device, "{} would be on another device than its state; use one device", step.name);
                } else if let Some(&writer) = writing_stage.get(&id)
                    && held_by_device.insert((device, id))
                {
                    crossings[writer].sent.insert(id, stage);
                    crossings[stage].received.push(id);
                }
            }
            held_by_device.extend(step.writes.iter().map(|&id| (device, id)));
            writing_stage.extend(step.writes.iter().map(|&id| (id, stage)));
        }
    }

    let mut parts = vec![Fused { graph: graph.clone(), steps: Vec::new(), stages: Vec::new() }; devices];
    let mut stages = Vec::new();
    let mut transfers = HashMap::new();
    let mut buffer = FirstFit::new(ArenaLayout::HOST);
    for (stage, (run, Crossings { received, sent })) in runs.iter().zip(crossings).enumerate() {
        for (&id, &last_reader) in &sent {
            let ty = graph[id].ty;
            transfers.insert(id, Transfer { offset: buffer.place(ty.width(), stage, last_reader), ty });
        }
        let device = run[0].device;
        let part = &mut parts[device];
        let start = part.steps.len();
        part.steps.extend(transfer_step(graph, Work::Receive, Vec::new(), received));
        part.steps.extend(run.iter().map(|placed| placed.step.clone()));
        part.steps.extend(transfer_step(graph, Work::Send, sent.into_keys().collect(), Vec::new()));
        stages.push(PipelineStage { device, index: part.stages.len() });
        part.stages.push(start..part.steps.len());
    }
    let output_devices =
        graph.outputs().iter().map(|(name, id)| (name.clone(), stages[writing_stage[id]].device)).collect();
    Ok(Placed { parts, schedule: PipelineSchedule { stages, output_devices, transfers, words_per_token: buffer.size } })
}

/// The step that sends `reads` or receives `writes`, or `None` if there is nothing to move.
fn transfer_step(graph: &Graph, work: Work, reads: Vec<NodeId>, writes: Vec<NodeId>) -> Option<Step> {
    let name = graph[*reads.iter().chain(&writes).max()?].name.clone();
    Some(Step { name, work, rows: Rows::Tokens, nodes: Vec::new(), reads, writes })
}
