//! The launches of a step of LoRA updates: one shrink and one expand, unless it has more operands than a kernel can bind.

use tensorweld_codegen::{Bucket, Step};
use tensorweld_graph::NodeId;

use super::context::Lowering;
use super::launch::{Launch, Operand};
use crate::kernels::lora::{LoraKernel, Phase, Update, Updates};

/// The rows that share a cube's loads of weights in a large batch.
const PREFILL_ROWS_PER_CUBE: usize = 4;
/// The buffers that a kernel binds besides two for each update: the batch table, the experts, scratch and the input.
const OTHER_BUFFERS: usize = 4;

impl Lowering<'_> {
    pub(super) fn lora_updates(&mut self, step: &Step) -> Vec<Launch> {
        let graph = self.graph;
        let store = self.store;
        let weight = |id: NodeId| graph[id].op.weight().expect("validation found a weight");
        let max_rows = self.max_rows(step.rows);
        let members = Vec::from_iter(step.lora_updates(graph));
        let per_launch = (self.settings.target.bindings - OTHER_BUFFERS) / 2;
        let mut launches = Vec::new();
        for (members, results) in members.chunks(per_launch).zip(step.writes.chunks(per_launch)) {
            let (first, operands) = &members[0];
            let x = operands[0];
            let chosen = operands.get(4).copied();
            let updates = members.iter().map(|(op, operands)| Update {
                op: (*op).clone(),
                outputs: weight(operands[2]).shape.axes()[1],
                a_format: weight(operands[1]).format,
                b_format: weight(operands[2]).format,
            });
            let shares_weights = max_rows > Bucket::SMALL_BATCH && first.stack.is_none();
            let updates = Updates {
                updates: updates.collect(),
                axis: step.rows,
                inputs: graph[x].ty.shape.last(),
                results_per_row: self.matrices_per_row(step),
                has_own_inputs: graph[x].ty.shape.rank() > 1,
                is_routed: chosen.is_some(),
                rows_per_cube: if shares_weights { PREFILL_ROWS_PER_CUBE } else { 1 },
            };
            self.scratch.bytes = self.scratch.bytes.max(updates.scratch_bytes(max_rows));

            let stored = |operand: usize| {
                let place = move |(_, operands): &(_, Vec<NodeId>)| store.factor(weight(operands[operand])).clone();
                members.iter().map(place).map(Operand::Stored)
            };
            let scales = members.iter().map(|(_, operands)| Operand::Value(operands[3]));
            let shrink = Vec::from_iter([Operand::Value(x)].into_iter().chain(stored(1)).chain(scales));
            let expand = Vec::from_iter(stored(2).chain(results.iter().copied().map(Operand::Value)));
            for (phase, own) in [(Phase::Shrink, shrink), (Phase::Expand, expand)] {
                let operands = chosen.map(Operand::Value).into_iter().chain([Operand::Scratch]).chain(own).collect();
                let kernel = LoraKernel { updates: updates.clone(), phase };
                let mut launch = self.launch(kernel, step, operands, updates.cubes(phase));
                launch.grid.rows_per_cube = updates.rows_per_cube as u32;
                launch.grid.z = updates.results_per_row as u32;
                launches.push(launch);
            }
        }
        launches
    }
}
