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
use crate::weights::layout::TILE;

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
    /// The launches of a step's slices: GEMVs if the bucket has one row and every launch suits one, and otherwise
    /// GEMMs.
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
        let plan = |matmul: &Matmul| {
            let stored = self.stored(step, matmul);
            // A rank's share of a weight must be summed as the whole is.
            let weight = self.graph[matmul.weight].op.weight().expect("validation found a weight");
            let [matrices, outputs, _] = weight.whole_shape().padded();
            let is_routed = chosen_experts(step, slice.group).is_some();
            let tiles = if is_routed { self.matrices_per_row(step) } else { matrices } * outputs.div_ceil(TILE);
            MatmulPlan::new(stored.layout, self.arithmetic_of(step, matmul), tiles, card)
        };
        let matmuls = slice.group.matmuls.iter().map(plan).collect();
        OutputSlice { matmuls, epilogue: slice.group.epilogue.clone(), tiles: slice.tiles.clone() }
    }

    /// How a matmul's float input is to be packed, or `None` if a row program has already quantised it.
    fn packed_input(&self, step: &Step, matmul: &Matmul) -> Option<PackedInput> {
        let ty = self.graph[step.reads[matmul.input]].ty;
        let packed = PackedLayout { arithmetic: self.arithmetic_of(step, matmul), width: ty.shape.last() };
        let uses = self.matrices_per_row(step) * ty.shape.last() / ty.width();
        PackedLayout::of(ty).is_none().then_some(PackedInput { packed, uses })
    }

    /// How each matmul of a slice gets its row in the GEMV. Those that round the same input alike share it.
    fn gemv_inputs(&self, step: &Step, slice: &Slice<'_>) -> Vec<GemvInput> {
        let matmuls = &slice.group.matmuls;
        let staged_row = |matmul: &Matmul| (matmul.input, self.arithmetic_of(step, matmul));
        let mut inputs = Vec::new();
        for (index, matmul) in matmuls.iter().enumerate() {
            let earlier = matmuls[..index].iter().position(|earlier| staged_row(earlier) == staged_row(matmul));
            inputs.push(match (earlier, self.packed_input(step, matmul)) {
                (Some(earlier), _) => GemvInput::SameAs(earlier),
                (None, Some(input)) => GemvInput::Floats { uses: input.uses },
                (None, None) => GemvInput::Quantised,
            });
        }
        inputs
    }

    /// The GEMV for the slices of one launch, if they suit one.
    fn gemv(&self, step: &Step, slices: &[Slice<'_>], order: RowOrder, device: TensorCores) -> Option<Gemv> {
        let output_slices = slices.iter().map(|slice| self.output_slice(step, slice, device.card)).collect();
        let inputs = slices.iter().map(|slice| self.gemv_inputs(step, slice)).collect();
        Gemv::new(output_slices, inputs, order, slices[0].matrices.clone(), step.rows, device)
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
        for matmul in slice_lists.iter().flatten().flat_map(|slice| &slice.group.matmuls) {
            let value = step.reads[matmul.input];
            let Some(input) = self.packed_input(step, matmul) else { continue };
            if find_packing(&packings, value, input).is_none() {
                let destination = scratch.allocate(input.packed.bytes(order.packed_rows(rows)));
                packings.push(Packing { value, input, destination });
            }
        }

        let mut launches = Vec::new();
        // The block size that the rows were last prepared for, and the lists that their sort left for the GEMM.
        let mut prepared_for = None;
        let mut sorted_lists = Vec::new();
        for slices in slice_lists {
            let output_slices = slices.iter().map(|slice| self.output_slice(step, slice, device.card)).collect();
            let Some(kernel) = Gemm::new(output_slices, order, slices[0].matrices.clone(), step.rows, rows, device)
            else {
                return Err(Error(format!("{} does not fit this GPU; use --device cpu", step.name)));
            };
            let block_rows = kernel.block_rows();
            if prepared_for.is_none_or(|earlier| order.is_routed && earlier != block_rows) {
                let sort = SortRows { order, block_rows, axis: step.rows };
                let chosen = chosen_experts(step, slices[0].group);
                sorted_lists = self.prepare_rows(step, sort, chosen, &packings, &mut scratch, &mut launches);
                prepared_for = Some(block_rows);
            }

            let mut operands = sorted_lists.clone();
            if let Some(bytes) = kernel.split_k_bytes(rows) {
                operands.extend([scratch.allocate(bytes), Operand::Counters]);
            }
            let input = |matmul: &Matmul| {
                let value = step.reads[matmul.input];
                let packing = self.packed_input(step, matmul).and_then(|input| find_packing(&packings, value, input));
                packing.map_or(Operand::Value(value), |packing| packing.destination.clone())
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

    /// Adds the launches that prepare a GEMM's rows: the `sort`, if they have `chosen` experts, and then the packing
    /// of any floats. Returns the lists from the sort that the GEMM reads.
    fn prepare_rows(
        &mut self,
        step: &Step,
        sort: SortRows,
        chosen: Option<Operand>,
        packings: &[Packing],
        scratch: &mut ScratchAllocator,
        launches: &mut Vec<Launch>,
    ) -> Vec<Operand> {
        let rows = self.max_rows(step.rows);
        let mut sorted_lists = Vec::new();
        let mut pack_operands = Vec::new();
        if let Some(chosen) = chosen {
            let [blocks, packed_row_of, source_rows] = sort.bytes(rows).map(|bytes| scratch.allocate(bytes));
            let operands = vec![chosen, blocks.clone(), packed_row_of.clone(), source_rows.clone()];
            let mut launch = self.launch(sort, step, operands, 1);
            launch.grid.rows_per_cube = rows as u32;
            launches.push(launch);
            sorted_lists = vec![blocks, source_rows];
            pack_operands.push(packed_row_of);
        }
        if !packings.is_empty() {
            let inputs = packings.iter().map(|packing| packing.input).collect();
            let kernel = PackActivations { inputs, order: sort.order, axis: step.rows };
            for packing in packings {
                pack_operands.extend([Operand::Value(packing.value), packing.destination.clone()]);
            }
            let mut launch = self.launch(kernel, step, pack_operands, sort.order.matrices_per_row);
            launch.grid.z = packings.len() as u32;
            launches.push(launch);
        }
        sorted_lists
    }
}

fn find_packing(packings: &[Packing], value: NodeId, input: PackedInput) -> Option<&Packing> {
    packings.iter().find(|packing| packing.value == value && packing.input == input)
}
