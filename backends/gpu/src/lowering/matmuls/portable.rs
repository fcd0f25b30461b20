//! The launches of products that are written wholly in cubecl.

use tensorweld_codegen::{Bucket, Matmul, Step};
use tensorweld_graph::DType;

use super::{Cut, chosen};
use crate::kernels::matmul::block::Selection;
use crate::kernels::matmul::{PieceSpec, ProductSpec, Products, Stack};
use crate::kernels::routing::ByExpert;
use crate::lowering::{Launch, Lowering, Operand};

impl Lowering<'_> {
    pub(super) fn portable_products(&mut self, step: &Step, mut cuts: Vec<Cut<'_>>) -> Vec<Launch> {
        let bound = self.bound(step.rows);
        let slots = self.slots(step);
        let matrices = self.stored(step, &cuts[0].unit.matmuls[0]).matrices;
        let mut launches = Vec::new();
        let (selection, list) = match chosen(step, cuts[0].unit) {
            None => (Selection::InOrder, None),
            Some(chosen) if bound <= Bucket::SMALL_BATCH => (Selection::Named, Some(chosen)),
            Some(chosen) => {
                let kernel = ByExpert { experts: matrices, slots, axis: step.rows };
                self.scratch.bytes = self.scratch.bytes.max(kernel.scratch_bytes(bound));
                launches.push(self.launch(kernel, step, vec![chosen, Operand::Scratch], matrices));
                launches[0].grid.rows_per_cube = bound as u32;
                (Selection::Listed, Some(Operand::Scratch))
            }
        };

        let graph = self.graph;
        let is_float =
            |cut: &Cut<'_>| cut.unit.matmuls.iter().any(|it| graph[step.reads[it.input]].ty.dtype == DType::F32);
        // Float products are narrow and slow, so their cubes start first.
        cuts.sort_by_key(|cut| !is_float(cut));
        // With several rows, floats and integers want cubes of different shapes.
        let can_join = |a: &Cut<'_>, b: &Cut<'_>| bound == 1 || is_float(a) == is_float(b);
        for group in self.group(step, cuts, 1 + usize::from(list.is_some()), can_join) {
            let pieces = group.iter().map(|cut| self.piece_spec(step, cut)).collect();
            let stack = Stack { selection, slots, matrices, part: group[0].matrices.clone() };
            let kernel = Products::new(pieces, stack, step.rows, bound);
            let input = |product: &Matmul| Operand::Value(step.reads[product.input]);
            let operands = list.iter().cloned().chain(group.iter().flat_map(|cut| self.cut_operands(step, cut, input)));
            let operands = operands.collect();
            let (rows, [across, deep]) = kernel.grid();
            let mut launch = self.launch(kernel, step, operands, across);
            launch.grid.rows_per_cube = rows as u32;
            launch.grid.fixed[1] = deep as u32;
            launches.push(launch);
        }
        launches
    }

    fn piece_spec(&self, step: &Step, cut: &Cut<'_>) -> PieceSpec {
        let spec = |product: &Matmul| {
            let input = self.graph[step.reads[product.input]].ty;
            let layout = self.stored(step, product).layout;
            ProductSpec::new(layout, input, self.slots(step), self.settings.target, self.bound(step.rows))
        };
        let matmuls = cut.unit.matmuls.iter().map(spec).collect();
        PieceSpec { matmuls, epilogue: cut.unit.epilogue.clone(), tiles: cut.tiles.clone() }
    }
}
