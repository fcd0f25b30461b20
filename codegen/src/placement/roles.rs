//! What a placement needs to know of a model's steps: their layers, and the bytes of each layer.

use std::collections::HashMap;

use tensorweld_graph::{NodeId, Rows, State, Weight};
use tensorweld_ops::NGrams;

use crate::{Fused, Step, Work};

/// The facts about a step that decide its device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Role {
    /// The step's layer. The embedding counts with the first, and the head, with any MTP head, is one past the last.
    pub layer: usize,
    /// Whether the step multiplies by routed experts.
    pub is_routed: bool,
}

/// The bytes that one layer, or the head, brings to its device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LayerBytes {
    /// The bytes of its routed experts, as the file stores them.
    pub experts: usize,
    /// The bytes of its other matrices, and of one sequence's state.
    pub rest: usize,
}

impl Fused {
    /// Every step with its role, except row programs, which follow their readers. The layers never descend, except
    /// that a step which reads an earlier layer's state, such as a shared KV cache, counts with that layer.
    pub fn roles(&self) -> impl Iterator<Item = (&Step, Role)> {
        let head = self.head_layer();
        let mut layer = 0;
        let mut layer_of_state = HashMap::new();
        self.steps.iter().filter(|step| !matches!(step.work, Work::Rows(_))).map(move |step| {
            let own = if self.is_in_head(step) { head } else { step.layer(&self.graph).unwrap_or(0) };
            layer = own.clamp(layer, head);
            let is_routed = step.chosen_experts().is_some();
            let state = step.nodes.iter().find_map(|&id| self.graph.state_of(id));
            let layer = state.map_or(layer, |state| *layer_of_state.entry(state).or_insert(layer));
            (step, Role { layer, is_routed })
        })
    }

    /// The last layer's steps may have only the output rows too, and are no part of the head.
    fn is_in_head(&self, step: &Step) -> bool {
        step.rows == Rows::Outputs && step.layer(&self.graph).is_none()
    }

    /// The number of layers, which is the head's role even if it has no step, as in an embedding model.
    fn head_layer(&self) -> usize {
        let before_head = self.steps.iter().take_while(|step| !self.is_in_head(step));
        before_head.filter_map(|step| step.layer(&self.graph)).max().map_or(1, |last| last + 1)
    }

    /// An estimate for each layer, and then for the head, that needs no device. `state_bytes` gives the size of one
    /// sequence's share of a state declaration.
    pub fn layer_bytes(&self, state_bytes: impl Fn(NodeId, State) -> usize) -> Vec<LayerBytes> {
        let graph = &self.graph;
        let mut uncounted_states: HashMap<NodeId, State> = graph.states().collect();
        let mut layers = vec![LayerBytes::default(); self.head_layer() + 1];
        for (step, role) in self.roles() {
            let LayerBytes { experts, rest } = &mut layers[role.layer];
            let operands = || step.nodes.iter().flat_map(|&id| graph.inputs(id));
            for (id, state) in operands().filter_map(|id| uncounted_states.remove_entry(&id)) {
                *rest = rest.saturating_add(state_bytes(id, state));
            }
            // A table of n-grams stays in its file.
            if step.op(graph) != NGrams::NAME {
                let weights: usize = operands().filter_map(|id| graph[id].op.weight()).map(Weight::byte_len).sum();
                let total = if role.is_routed { experts } else { rest };
                *total = total.saturating_add(weights);
            }
        }
        layers
    }
}
