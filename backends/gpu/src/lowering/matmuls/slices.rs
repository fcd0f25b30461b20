//! Cuts a step's matmuls into slices that each fit their buffers, and packs those into as few launches as it can.

use std::ops::Range;

use tensorweld_codegen::{Matmul, MatmulGroup, Matrices, Step};
use tensorweld_graph::NodeId;

use crate::definition::MAX_CUBES;
use crate::lowering::context::Lowering;
use crate::lowering::launch::Operand;
use crate::lowering::operands::weight_order;
use crate::weights::StoredMatrix;

/// The part of a [`MatmulGroup`] whose weights fit one buffer each: some weight tiles of one matrix, or some whole
/// matrices of a stack of experts or heads.
pub(super) struct Slice<'a> {
    pub group: &'a MatmulGroup,
    /// The node that the group's epilogue writes.
    pub result: NodeId,
    /// The slice's first weight tile, counted through the whole stack.
    pub first_tile: usize,
    /// The weight tiles that it takes of each of its matrices.
    pub tiles: Range<usize>,
    /// The matrices that it takes of the stack.
    pub matrices: Range<usize>,
}

impl Lowering<'_> {
    /// Where a matmul's weight is stored.
    pub(super) fn stored(&self, step: &Step, matmul: &Matmul) -> &StoredMatrix {
        let order = weight_order(self.graph, step, matmul, self.settings);
        self.store.matrix(self.graph[matmul.weight].op.weight().expect("validation found a weight"), order)
    }

    /// The matrices that each row of a step is multiplied by: its top-k experts, the heads, or one.
    pub(in crate::lowering) fn matrices_per_row(&self, step: &Step) -> usize {
        self.graph[step.writes[0]].ty.shape.padded()[1]
    }

    /// Cuts a group where any of its weights passes from one buffer to the next.
    pub(super) fn slice<'a>(&self, step: &Step, group: &'a MatmulGroup, result: NodeId) -> Vec<Slice<'a>> {
        let &StoredMatrix { matrices, tiles, .. } = self.stored(step, &group.matmuls[0]);
        let part_tiles =
            group.matmuls.iter().map(|matmul| self.stored(step, matmul).part_tiles).fold(usize::MAX, usize::min);
        let slice = |first_tile: usize| Slice {
            group,
            result,
            first_tile,
            tiles: first_tile % tiles..tiles.min(first_tile % tiles + part_tiles),
            matrices: first_tile / tiles..matrices.min((first_tile + part_tiles).div_ceil(tiles)),
        };
        (0..matrices * tiles).step_by(part_tiles).map(slice).collect()
    }

    /// A slice's operands: each matmul's input and weight, then the epilogue's other operands, then the result.
    pub(super) fn slice_operands(
        &self,
        step: &Step,
        slice: &Slice<'_>,
        input: impl Fn(&Matmul) -> Operand,
    ) -> Vec<Operand> {
        let mut operands = Vec::new();
        for matmul in &slice.group.matmuls {
            operands.push(input(matmul));
            operands.extend(self.stored(step, matmul).places(slice.first_tile).map(Operand::Stored));
        }
        operands.extend(
            slice.group.operands.iter().map(|&read| step.reads[read]).chain([slice.result]).map(Operand::Value),
        );
        operands
    }

    /// Packs slices into launches, each with the first earlier slice that it `can_join`. A launch binds `other_buffers`
    /// besides those of its slices.
    pub(super) fn pack_into_launches<'a>(
        &self,
        step: &Step,
        slices: Vec<Slice<'a>>,
        other_buffers: usize,
        can_join: impl Fn(&Slice<'a>, &Slice<'a>) -> bool,
    ) -> Vec<Vec<Slice<'a>>> {
        let mut launches = Vec::<Vec<Slice<'a>>>::new();
        for slice in slices {
            let can_take = |launch: &&mut Vec<Slice<'a>>| {
                let joined = || launch.iter().chain([&slice]);
                let buffers: usize =
                    joined().map(|slice| self.slice_operands(step, slice, |_| Operand::Scratch).len()).sum();
                // A kernel is promised that no two of its buffers overlap where it writes.
                launch.iter().all(|other| other.result != slice.result)
                    && launch[0].matrices == slice.matrices
                    && can_join(&launch[0], &slice)
                    && buffers + other_buffers <= self.settings.target.bindings
                    && joined().map(|slice| slice.tiles.len()).sum::<usize>() <= MAX_CUBES
            };
            match launches.iter_mut().find(can_take) {
                Some(launch) => launch.push(slice),
                None => launches.push(vec![slice]),
            }
        }
        launches
    }
}

/// The operand that names each row's experts, if the group is routed.
pub(super) fn chosen_experts(step: &Step, group: &MatmulGroup) -> Option<Operand> {
    if let Matrices::Routed { chosen } = group.matrices { Some(Operand::Value(step.reads[chosen])) } else { None }
}
