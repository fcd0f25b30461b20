//! Deals fused steps out to several devices, with a step of its own for each transfer between them.

mod pipeline;
mod programs;
mod schedule;

use std::collections::{BTreeSet, HashMap};

pub use pipeline::Pipeline;
pub use schedule::{PipelineSchedule, PipelineStage, TransferBuffer};
use tensorweld_graph::{NodeId, Op, Result, Rows, State, Weight};
use tensorweld_ops::{NGrams, anchor_decoders};

use crate::{Fused, Matrices, Step, Work};

/// What decides a step's device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Role {
    /// Its layer. The embedding counts with the first, and the head, with any draft block, is one past the last.
    pub stage: usize,
    /// Whether it multiplies by routed experts.
    pub is_routed: bool,
    /// Whether it is an op from outside that brings no GPU kernel, or the lookup of n-grams.
    pub needs_cpu: bool,
}

/// The bytes that one layer, or the head, brings to its device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LayerBytes {
    /// Routed experts, as the file stores them.
    pub experts: usize,
    /// Its other matrices, and one sequence's state.
    pub rest: usize,
}

/// A model on several devices.
#[derive(Debug)]
pub struct Placed {
    /// Each device's steps, over the one graph.
    pub parts: Vec<Fused>,
    /// The order in which they take turns.
    pub route: PipelineSchedule,
}

impl Fused {
    /// Every step but the row programs, which have no place of their own. Stages never descend.
    fn roles(&self) -> impl Iterator<Item = (&Step, Role)> {
        let trunk = self.steps.iter().take_while(|step| step.rows != Rows::Outputs);
        let head = trunk.filter_map(|step| step.layer(&self.graph)).max().map_or(1, |last| last + 1);
        let anchors = self.steps.iter().filter(|step| !matches!(step.work, Work::Rows(_)));
        let built_in = anchor_decoders();
        anchors.scan(0, move |stage, step| {
            let own = if step.rows == Rows::Outputs { head } else { step.layer(&self.graph).unwrap_or(0) };
            *stage = own.clamp(*stage, head);
            let is_routed =
                matches!(&step.work, Work::Matmuls(units) if matches!(units[0].matrices, Matrices::Routed { .. }));
            let needs_cpu = matches!(step.work, Work::Anchor(id) if matches!(&self.graph[id].op, Op::Anchor(anchor)
                if (anchor.name() == NGrams::NAME || !built_in.contains(anchor.name()))
                    && anchor.gpu_kernel(&self.graph.input_types(id)).is_none()));
            Some((step, Role { stage: *stage, is_routed, needs_cpu }))
        })
    }

    /// The ops that only the CPU can run.
    pub fn cpu_ops(&self) -> BTreeSet<&'static str> {
        self.roles().filter(|(_, role)| role.needs_cpu).map(|(step, _)| step.op(&self.graph)).collect()
    }

    /// An estimate for each layer, and then for the head, that needs no device. `state_bytes` gives the size of one
    /// sequence's share of a state declaration.
    pub fn layer_bytes(&self, state_bytes: impl Fn(NodeId, State) -> usize) -> Vec<LayerBytes> {
        let (graph, mut stages) = (&self.graph, Vec::new());
        let mut states: HashMap<NodeId, State> = graph.states().collect();
        for (step, role) in self.roles() {
            let inputs = || step.nodes.iter().flat_map(|&id| graph.inputs(id));
            let held = inputs().filter(|_| step.op(graph) != NGrams::NAME);
            let weights: usize = held.filter_map(|id| graph[id].op.weight()).map(Weight::byte_len).sum();
            let declared = inputs().filter_map(|id| states.remove_entry(&id));
            stages.resize(role.stage + 1, LayerBytes::default());
            let LayerBytes { experts, rest } = &mut stages[role.stage];
            *rest = declared.map(|(id, state)| state_bytes(id, state)).fold(*rest, usize::saturating_add);
            let total = if role.is_routed { experts } else { rest };
            *total = total.saturating_add(weights);
        }
        stages
    }
}

/// Gives each step to the device, below `devices`, that `device_of` names for its role. A row program runs where its
/// results are first read. Only floats and indices cross, and no value's arithmetic changes.
pub fn place(fused: &Fused, devices: usize, device_of: impl Fn(Role) -> usize) -> Result<Placed> {
    if devices == 1 {
        return Ok(Placed { parts: vec![fused.clone()], route: PipelineSchedule::direct(fused) });
    }
    let anchors: Vec<usize> = fused.roles().map(|(_, role)| device_of(role)).collect();
    schedule::connect(&fused.graph, programs::distribute(fused, &anchors), devices)
}
