//! The launches of matmuls on tensor cores.
//!
//! One row takes a GEMV. More rows take a GEMM, which may need two launches before it: one sorts the rows by expert,
//! and one packs float activations into scratch.

use tensorweld_codegen::{Matmul, Step};
use tensorweld_driver::{Card, Target};
use tensorweld_graph::{Error, NodeId, Result};

use super::slices::{Slice, chosen_experts};
use crate::kernels::matmul::tensor_core::{
    Arithmetic, Gemm, Gemv, GemvInput, MatmulPlan, OutputSlice, PackActivations, PackedInput, PackedLayout, RowOrder,
    SortRows, TensorCores,
};
use crate::lowering::context::Lowering;
use crate::lowering::launch::{Launch, Operand};
use crate::lowering::operands::arithmetic;

/// The most buffers of a launch that belong to no slice: the batch table, and two more for routed rows or for split-K.
const OTHER_BUFFERS: usize = 3;

/// A bump allocator for the scratch of one step. It holds the bytes that are handed out.
#[derive(Default)]
struct ScratchAllocator(usize);

impl ScratchAllocator {
    fn allocate(&mut self, bytes: usize) -> Operand {
        let start = self.0;
        self.0 += bytes.next_multiple_of(Target::ALIGNMENT);
        Operand::ScratchFrom(start)
    }
}

/// A value that is packed for the GEMM, and its place in scratch.
struct Packing {
    value: NodeId,
    input: PackedInput,
    destination: Operand,
}

impl Lowering<'_> {
    pub(super) fn tensor_core_matmuls(
        &mut self,
        step: &Step,
        slices: Vec<Slice<'_>>,
        device: TensorCores,
    ) -> Result<Vec<Launch>> {
        let order = RowOrder {
            is_routed: chosen_experts(step, slices[0].group).is_some(),
            matrices_per_row: self.matrices_per_row(step),
            matrices: self.stored(step, &slices[0].group.matmuls[0]).matrices,
        };
        let slice_lists = self.pack_into_launches(step, slices, OTHER_BUFFERS, |_, _| true);
        let is_one_row = self.max_rows(step.rows) == 1;
        let gemvs = slice_lists.iter().map(|slices| self.gemv(step, slices, order, device).filter(|_| is_one_row));
        let Some(gemvs) = gemvs.collect::<Option<Vec<Gemv>>>() else {
            return self.gemms(step, &slice_lists, order, device);
        };

        let mut launches = Vec::new();
        for (mut kernel, slices) in gemvs.into_iter().zip(&slice_lists) {
            let input = |matmul: &Matmul| Operand::Value(step.reads[matmul.input]);
            let mut operands = Vec::from_iter(chosen_experts(step, slices[0].group));
            operands.extend(slices.iter().flat_map(|slice| self.slice_operands(step, slice, input)));
            if slice_lists.len() == 1 && slices.len() == 1 {
                kernel.row_epilogue = self.take_epilogue(&mut operands);
            }
            let [cubes, choices] = kernel.grid();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.z = choices as u32;
            launches.push(launch);
        }
        Ok(launches)
    }

    fn arithmetic_of(&self, step: &Step, matmul: &Matmul) -> Arithmetic {
        arithmetic(self.graph, step, matmul, self.settings).expect("the device has a pipeline")
    }

    /// Describes a slice to the kernels, with the split-K of each of its matmuls.
    fn output_slice(&self, step: &Step, slice: &Slice<'_>, card: Card) -> OutputSlice {
        let matmul = |matmul: &Matmul| {
            let stored = self.stored(step, matmul);
            MatmulPlan::new(
                stored.layout,
                self.arithmetic_of(step, matmul),
                self.matrices_per_row(step) * stored.tiles,
                card,
            )
        };
        let matmuls = slice.group.matmuls.iter().map(matmul).collect();
        OutputSlice { matmuls, epilogue: slice.group.epilogue.clone(), tiles: slice.tiles.clone() }
    }

    /// How a matmul's float input is to be packed, or `None` if a row program has already quantised it.
    fn packed_input(&self, step: &Step, matmul: &Matmul) -> Option<PackedInput> {
        let ty = self.graph[step.reads[matmul.input]].ty;
        let packed = PackedLayout { arithmetic: self.arithmetic_of(step, matmul), width: ty.shape.last() };
        let uses = self.matrices_per_row(step) * ty.shape.last() / ty.width();
        PackedLayout::of(ty).is_none().then_some(PackedInput { packed, uses })
    }

    /// The GEMV for the slices of one launch, if they suit one.
    fn gemv(&self, step: &Step, slices: &[Slice<'_>], order: RowOrder, device: TensorCores) -> Option<Gemv> {
        let inputs = |slice: &Slice<'_>| {
            let keys = Vec::from_iter(
                slice.group.matmuls.iter().map(|matmul| (matmul.input, self.arithmetic_of(step, matmul))),
            );
            let input = |(index, matmul)| match keys[..index].iter().position(|key| *key == keys[index]) {
                Some(earlier) => GemvInput::SameAs(earlier),
                None => self
                    .packed_input(step, matmul)
                    .map_or(GemvInput::Quantised, |input| GemvInput::Floats { uses: input.uses }),
            };
            slice.group.matmuls.iter().enumerate().map(input).collect()
        };
        let output_slices = slices.iter().map(|slice| self.output_slice(step, slice, device.card)).collect();
        Gemv::new(
            output_slices,
            slices.iter().map(inputs).collect(),
            order,
            slices[0].matrices.clone(),
            step.rows,
            device,
        )
    }

    /// The launches of a GEMM for each list of slices, with those that prepare their rows.
    fn gemms(
        &mut self,
        step: &Step,
        slice_lists: &[Vec<Slice<'_>>],
        order: RowOrder,
        device: TensorCores,
    ) -> Result<Vec<Launch>> {
        let rows = self.max_rows(step.rows);
        let mut scratch = ScratchAllocator::default();
        let mut packings = Vec::<Packing>::new();
        let is_for =
            |packing: &Packing, value: NodeId, input: PackedInput| packing.value == value && packing.input == input;
        for matmul in slice_lists.iter().flatten().flat_map(|slice| &slice.group.matmuls) {
            let value = step.reads[matmul.input];
            let input = self
                .packed_input(step, matmul)
                .filter(|&input| !packings.iter().any(|packing| is_for(packing, value, input)));
            if let Some(input) = input {
                packings.push(Packing {
                    value,
                    input,
                    destination: scratch.allocate(input.packed.bytes(order.packed_rows(rows))),
                });
            }
        }

        let mut launches = Vec::new();
        // The block size that the rows were last sorted for, and the lists that the sort left for the GEMM.
        let mut prepared: Option<(usize, Vec<Operand>)> = None;
        for slices in slice_lists {
            let output_slices = slices.iter().map(|slice| self.output_slice(step, slice, device.card)).collect();
            let kernel = Gemm::new(output_slices, order, slices[0].matrices.clone(), step.rows, rows, device);
            let kernel =
                kernel.ok_or_else(|| Error(format!("{} does not fit this GPU; use --device cpu", step.name)))?;
            let block_rows = kernel.block_rows();
            if prepared.as_ref().is_none_or(|(sorted_for, _)| order.is_routed && *sorted_for != block_rows) {
                let sort = chosen_experts(step, slices[0].group)
                    .map(|chosen| (SortRows { order, block_rows, axis: step.rows }, chosen));
                prepared =
                    Some((block_rows, self.prepare_rows(step, sort, &packings, order, &mut scratch, &mut launches)));
            }

            let mut operands = Vec::from_iter(prepared.iter().flat_map(|(_, lists)| lists).cloned());
            if let Some(bytes) = kernel.split_k_bytes(rows) {
                operands.extend([scratch.allocate(bytes), Operand::Counters]);
            }
            let input = |matmul: &Matmul| {
                let value = step.reads[matmul.input];
                let found = |input| packings.iter().find(|packing| is_for(packing, value, input));
                self.packed_input(step, matmul)
                    .and_then(found)
                    .map_or(Operand::Value(value), |packing| packing.destination.clone())
            };
            operands.extend(slices.iter().flat_map(|slice| self.slice_operands(step, slice, input)));
            let cubes = kernel.max_output_tiles(rows).min(device.card.multiprocessors);
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.rows_per_cube = rows as u32;
            launches.push(launch);
        }
        self.scratch.bytes = self.scratch.bytes.max(scratch.0);
        Ok(launches)
    }

    /// Adds the launches that sort and pack a GEMM's rows, and returns the lists that it then needs.
    fn prepare_rows(
        &mut self,
        step: &Step,
        sort: Option<(SortRows, Operand)>,
        packings: &[Packing],
        order: RowOrder,
        scratch: &mut ScratchAllocator,
        launches: &mut Vec<Launch>,
    ) -> Vec<Operand> {
        let rows = self.max_rows(step.rows);
        let mut lists = Vec::new();
        let mut operands = Vec::new();
        if let Some((kernel, chosen)) = sort {
            let [blocks, packed_rows, source_rows] = kernel.bytes(rows).map(|bytes| scratch.allocate(bytes));
            let mut launch =
                self.launch(kernel, step, vec![chosen, blocks.clone(), packed_rows.clone(), source_rows.clone()], 1);
            launch.grid.rows_per_cube = rows as u32;
            launches.push(launch);
            lists = vec![blocks, source_rows];
            operands.push(packed_rows);
        }
        if !packings.is_empty() {
            let kernel = PackActivations {
                inputs: packings.iter().map(|packing| packing.input).collect(),
                order,
                axis: step.rows,
            };
            operands.extend(
                packings.iter().flat_map(|packing| [Operand::Value(packing.value), packing.destination.clone()]),
            );
            let mut launch = self.launch(kernel, step, operands, order.matrices_per_row);
            launch.grid.z = packings.len() as u32;
            launches.push(launch);
        }
        lists
    }
}
