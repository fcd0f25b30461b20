//! The launches of matmuls on the portable kernels, which are written wholly in cubecl.

use tensorweld_codegen::{Bucket, Matmul, Step};
use tensorweld_graph::DType;

use super::slices::{Slice, chosen_experts};
use crate::definition::Kernel;
use crate::kernels::matmul::portable::{MatmulGrid, MatmulSpec, PortableMatmul, RowRouting, SliceSpec, Stack};
use crate::kernels::routing::SortByExpert;
use crate::lowering::{
    context::Lowering,
    launch::{Launch, Operand},
};

impl Lowering<'_> {
    /// The launches of a step's slices. In a large batch, a launch that sorts rows by expert comes first if they are
    /// routed.
    pub(super) fn portable_matmuls(&mut self, step: &Step, mut slices: Vec<Slice<'_>>) -> Vec<Launch> {
        let max_rows = self.max_rows(step.rows);
        let matrices_per_row = self.matrices_per_row(step);
        let matrices = self.stored(step, &slices[0].group.matmuls[0]).matrices;
        let mut launches = Vec::new();
        let (routing, list) = match chosen_experts(step, slices[0].group) {
            None => (RowRouting::Dense, None),
            Some(chosen) if max_rows <= Bucket::SMALL_BATCH => (RowRouting::PerRow, Some(chosen)),
            Some(chosen) => {
                let kernel = SortByExpert { experts: matrices, top_k: matrices_per_row, axis: step.rows };
                launches.push(self.sort_by_expert(kernel, step, chosen));
                (RowRouting::SortedByExpert, Some(Operand::Scratch))
            }
        };

        let graph = self.graph;
        let is_float = |slice: &Slice<'_>| {
            slice.group.matmuls.iter().any(|matmul| graph[step.reads[matmul.input]].ty.dtype == DType::F32)
        };
        // Float matmuls are narrow and slow, so their cubes start first.
        slices.sort_by_key(|slice| !is_float(slice));
        // With several rows, floats and integers want cubes of different shapes.
        let can_join = |a: &Slice<'_>, b: &Slice<'_>| max_rows == 1 || is_float(a) == is_float(b);
        for launch_slices in self.pack_into_launches(step, slices, 1 + usize::from(list.is_some()), can_join) {
            let specs = launch_slices.iter().map(|slice| self.slice_spec(step, slice)).collect();
            let stack = Stack { routing, matrices_per_row, matrices, bound: launch_slices[0].matrices.clone() };
            let kernel = PortableMatmul::new(specs, stack, step.rows, max_rows);
            let input = |matmul: &Matmul| Operand::Value(step.reads[matmul.input]);
            let operands = list
                .iter()
                .cloned()
                .chain(launch_slices.iter().flat_map(|slice| self.slice_operands(step, slice, input)));
            let operands = operands.collect();
            launches.push(self.launch_on_grid(kernel.grid(), kernel, step, operands));
        }
        launches
    }

    /// The launch that sorts a step's rows by their `chosen` experts, into the start of scratch.
    pub(super) fn sort_by_expert(&mut self, kernel: SortByExpert, step: &Step, chosen: Operand) -> Launch {
        let max_rows = self.max_rows(step.rows);
        self.scratch.bytes = self.scratch.bytes.max(kernel.scratch_bytes(max_rows));
        let grid = MatmulGrid { rows_per_cube: max_rows, y: kernel.experts, z: 1 };
        self.launch_on_grid(grid, kernel, step, vec![chosen, Operand::Scratch])
    }

    pub(super) fn launch_on_grid(
        &mut self,
        grid: MatmulGrid,
        kernel: impl Kernel + 'static,
        step: &Step,
        operands: Vec<Operand>,
    ) -> Launch {
        let mut launch = self.launch(kernel, step, operands, grid.y);
        launch.grid.rows_per_cube = grid.rows_per_cube as u32;
        launch.grid.z = grid.z as u32;
        launch
    }

    fn slice_spec(&self, step: &Step, slice: &Slice<'_>) -> SliceSpec {
        let spec = |matmul: &Matmul| {
            let input = self.graph[step.reads[matmul.input]].ty;
            let layout = self.stored(step, matmul).layout;
            MatmulSpec::new(layout, input, self.matrices_per_row(step), self.settings.target, self.max_rows(step.rows))
        };
        let matmuls = slice.group.matmuls.iter().map(spec).collect();
        SliceSpec { matmuls, epilogue: slice.group.epilogue.clone(), tiles: slice.tiles.clone() }
    }
}
