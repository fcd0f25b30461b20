//! The launches of a step whose experts are offloaded.

use tensorweld_codegen::offload::{ExpertStack, OffloadedStep, TileProgram};
use tensorweld_codegen::{Bucket, Step};
use tensorweld_driver::Target;

use crate::kernels::matmul::offloaded::{ExpertMatmul, PackExpertInput};
use crate::kernels::routing::SortByExpert;
use crate::lowering::context::Lowering;
use crate::lowering::launch::{Launch, Operand};

/// What the executor needs to finish an offloaded step, once its rows are prepared.
pub(crate) struct OffloadedLaunches {
    /// The byte of scratch at which each input has been packed.
    pub packed_at: Vec<usize>,
    /// The matmul of each stack. The executor adds its last two operands, for wherever it has put the experts.
    pub matmuls: Vec<Launch>,
}

impl Lowering<'_> {
    /// The launches that prepare the step's rows, wherever they will be multiplied, and those that multiply them here.
    pub(crate) fn offloaded_matmuls(
        &mut self,
        step: &Step,
        offloaded: &OffloadedStep,
    ) -> (Vec<Launch>, OffloadedLaunches) {
        let &OffloadedStep { experts, top_k, .. } = offloaded;
        let axis = step.rows;
        let max_rows = self.max_rows(axis);
        let is_gemm = max_rows > Bucket::SMALL_BATCH;
        let mut routing = Operand::Value(step.chosen_experts().expect("offloaded experts are routed"));
        let mut preparation = Vec::new();
        let mut scratch_bytes = 0;
        if is_gemm {
            let sort = SortByExpert { experts, top_k, axis };
            preparation.push(self.sort_by_expert(sort, step, std::mem::replace(&mut routing, Operand::Scratch)));
            scratch_bytes = sort.scratch_bytes(max_rows).next_multiple_of(Target::ALIGNMENT);
        }
        let mut packed_at = Vec::new();
        for input in &offloaded.inputs {
            let kernel = PackExpertInput { layout: input.layout, groups: input.vectors * input.groups, axis };
            let operands = vec![Operand::Value(input.floats), Operand::ScratchFrom(scratch_bytes)];
            preparation.push(self.launch(kernel, step, operands, kernel.cubes()));
            packed_at.push(scratch_bytes);
            scratch_bytes += (4 * max_rows * input.row_words()).next_multiple_of(Target::ALIGNMENT);
        }
        self.scratch.bytes = self.scratch.bytes.max(scratch_bytes);

        let matmul = |(stack, &result): (&ExpertStack, _)| {
            let input = offloaded.inputs[stack.input];
            let kernel = ExpertMatmul {
                program: stack.program.clone(),
                outputs: stack.outputs,
                vectors: input.vectors,
                groups: input.groups,
                experts,
                top_k,
                tile_words: stack.expert_bytes / 4 / stack.outputs.div_ceil(TileProgram::LANES),
                axis,
                is_gemm,
                has_fma: self.settings.target.has_fma,
            };
            let operands = vec![
                routing.clone(),
                Operand::ScratchFrom(packed_at[stack.input]),
                Operand::Stored(self.store.program_tables(&stack.program).clone()),
                Operand::Value(result),
            ];
            self.launch_on_grid(kernel.grid(), kernel, step, operands)
        };
        let matmuls = offloaded.stacks.iter().zip(&step.writes).map(matmul).collect();
        (preparation, OffloadedLaunches { packed_at, matmuls })
    }
}
