//! Cuts a step's products into pieces that each fit their buffers, and packs those into as few launches as it can.

mod pipelines;
mod portable;

use std::ops::Range;

use tensorweld_codegen::{Matmul, MatmulGroup, Matrices, Step};
use tensorweld_graph::{NodeId, Result};

use super::operands::weight_order;
use super::{Launch, Lowering, MAX_CUBES, Operand};
use crate::weights::Stored;

/// A piece of a unit: some tiles of one matrix, or some whole matrices of a stack.
struct Cut<'a> {
    unit: &'a MatmulGroup,
    result: NodeId,
    /// Its first tile, counted through the stack.
    first_tile: usize,
    /// In each of its matrices.
    tiles: Range<usize>,
    matrices: Range<usize>,
}

impl Lowering<'_> {
    pub(super) fn matmuls(&mut self, step: &Step, units: &[MatmulGroup]) -> Result<Vec<Launch>> {
        let cuts = units.iter().zip(&step.writes).flat_map(|(unit, &result)| self.cut(step, unit, result)).collect();
        match self.settings.target.card.zip(self.settings.target.gemm) {
            Some(device) => self.pipelined_products(step, cuts, device),
            None => Ok(self.portable_products(step, cuts)),
        }
    }

    fn stored(&self, step: &Step, product: &Matmul) -> &Stored {
        let order = weight_order(self.graph, step, product, self.settings);
        self.store.matrix(self.graph[product.weight].op.weight().expect("validation found a weight"), order)
    }

    /// The results that each row of a step has.
    fn slots(&self, step: &Step) -> usize {
        self.graph[step.writes[0]].ty.shape.padded()[1]
    }

    fn cut<'a>(&self, step: &Step, unit: &'a MatmulGroup, result: NodeId) -> Vec<Cut<'a>> {
        let &Stored { matrices, tiles, .. } = self.stored(step, &unit.matmuls[0]);
        let length =
            unit.matmuls.iter().map(|product| self.stored(step, product).part_tiles).fold(usize::MAX, usize::min);
        let cut = |first_tile: usize| Cut {
            unit,
            result,
            first_tile,
            tiles: first_tile % tiles..tiles.min(first_tile % tiles + length),
            matrices: first_tile / tiles..matrices.min((first_tile + length).div_ceil(tiles)),
        };
        (0..matrices * tiles).step_by(length).map(cut).collect()
    }

    /// Each product's input and matrix, then the epilogue's other operands, then the result.
    fn cut_operands(&self, step: &Step, cut: &Cut<'_>, input: impl Fn(&Matmul) -> Operand) -> Vec<Operand> {
        let mut operands = Vec::new();
        for product in &cut.unit.matmuls {
            operands.push(input(product));
            operands.extend(self.stored(step, product).places(cut.first_tile).map(Operand::Stored));
        }
        operands.extend(cut.unit.operands.iter().map(|&read| step.reads[read]).chain([cut.result]).map(Operand::Value));
        operands
    }

    /// Groups the cuts that one launch can take, of those that `can_join`. A launch has `other_buffers` besides.
    fn group<'a>(
        &self,
        step: &Step,
        cuts: Vec<Cut<'a>>,
        other_buffers: usize,
        can_join: impl Fn(&Cut<'a>, &Cut<'a>) -> bool,
    ) -> Vec<Vec<Cut<'a>>> {
        let mut groups = Vec::<Vec<Cut<'a>>>::new();
        for cut in cuts {
            let has_room = |group: &&mut Vec<Cut<'a>>| {
                let joined = || group.iter().chain([&cut]);
                let buffers: usize = joined().map(|it| self.cut_operands(step, it, |_| Operand::Scratch).len()).sum();
                // A kernel is promised that no two of its buffers overlap where it writes.
                group.iter().all(|other| other.result != cut.result)
                    && group[0].matrices == cut.matrices
                    && can_join(&group[0], &cut)
                    && buffers + other_buffers <= self.settings.target.bindings
                    && joined().map(|it| it.tiles.len()).sum::<usize>() <= MAX_CUBES
            };
            match groups.iter_mut().find(has_room) {
                Some(group) => group.push(cut),
                None => groups.push(vec![cut]),
            }
        }
        groups
    }
}

/// The indices that name each row's experts, if a unit has them.
fn chosen(step: &Step, unit: &MatmulGroup) -> Option<Operand> {
    if let Matrices::Routed { chosen } = unit.matrices { Some(Operand::Value(step.reads[chosen])) } else { None }
}
