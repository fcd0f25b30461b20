//! The launches of products on tensor cores. One row takes a GEMV. More take a GEMM, after any experts' rows have been
//! sorted and any floats packed into scratch.

use tensorweld_codegen::{Matmul as FusedMatmul, Step};
use tensorweld_driver::{Card, Pipeline, Target};
use tensorweld_graph::{Error, NodeId, Result};

use super::{Cut, chosen};
use crate::kernels::matmul::pipeline::gemm::Gemm;
use crate::kernels::matmul::pipeline::gemv::{Gemv, Input};
use crate::kernels::matmul::pipeline::packed::{Pack, Packed, PackedInput};
use crate::kernels::matmul::pipeline::sort::{RowOrder, SortRows};
use crate::kernels::matmul::pipeline::{Arithmetic, Matmul, Piece};
use crate::lowering::operands::arithmetic;
use crate::lowering::{Launch, Lowering, Operand};

/// The most buffers of a launch that belong to no piece: the table, and two for routed rows or for parts that meet.
const OTHER_BUFFERS: usize = 3;

/// Hands out the scratch of one step.
#[derive(Default)]
struct Allotted(usize);

impl Allotted {
    fn take(&mut self, bytes: usize) -> Operand {
        let start = self.0;
        self.0 += bytes.next_multiple_of(Target::ALIGNMENT);
        Operand::ScratchFrom(start)
    }
}

/// A value that is packed for the GEMM, and where that goes.
struct Packing {
    value: NodeId,
    input: PackedInput,
    to: Operand,
}

impl Lowering<'_> {
    pub(super) fn pipelined_products(
        &mut self,
        step: &Step,
        cuts: Vec<Cut<'_>>,
        device: (Card, Pipeline),
    ) -> Result<Vec<Launch>> {
        let order = RowOrder {
            is_routed: chosen(step, cuts[0].unit).is_some(),
            slots: self.slots(step),
            matrices: self.stored(step, &cuts[0].unit.matmuls[0]).matrices,
        };
        let groups = self.group(step, cuts, OTHER_BUFFERS, |_, _| true);
        let gemvs =
            groups.iter().map(|group| self.gemv(step, group, order, device).filter(|_| self.bound(step.rows) == 1));
        let Some(gemvs) = gemvs.collect::<Option<Vec<Gemv>>>() else { return self.gemms(step, &groups, order, device) };

        let mut launches = Vec::new();
        for (mut kernel, group) in gemvs.into_iter().zip(&groups) {
            let input = |product: &FusedMatmul| Operand::Value(step.reads[product.input]);
            let mut operands = Vec::from_iter(chosen(step, group[0].unit));
            operands.extend(group.iter().flat_map(|cut| self.cut_operands(step, cut, input)));
            if groups.len() == 1 && group.len() == 1 {
                kernel.tail = self.take_tail(&mut operands);
            }
            let [cubes, slots] = kernel.grid();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.fixed[1] = slots as u32;
            launches.push(launch);
        }
        Ok(launches)
    }

    fn arithmetic_of(&self, step: &Step, product: &FusedMatmul) -> Arithmetic {
        arithmetic(self.graph, step, product, self.settings).expect("the device has a pipeline")
    }

    fn piece(&self, step: &Step, cut: &Cut<'_>, card: Card) -> Piece {
        let matmul = |product: &FusedMatmul| {
            let stored = self.stored(step, product);
            Matmul::new(stored.layout, self.arithmetic_of(step, product), self.slots(step) * stored.tiles, card)
        };
        let matmuls = cut.unit.matmuls.iter().map(matmul).collect();
        Piece { matmuls, epilogue: cut.unit.epilogue.clone(), tiles: cut.tiles.clone() }
    }

    /// How a product's floats are to be packed. There is nothing to do if a row program has quantised them.
    fn packed_input(&self, step: &Step, product: &FusedMatmul) -> Option<PackedInput> {
        let ty = self.graph[step.reads[product.input]].ty;
        let packed = Packed { arithmetic: self.arithmetic_of(step, product), width: ty.shape.last() };
        Packed::of(ty).is_none().then(|| PackedInput { packed, uses: self.slots(step) * ty.shape.last() / ty.width() })
    }

    fn gemv(&self, step: &Step, group: &[Cut<'_>], order: RowOrder, device: (Card, Pipeline)) -> Option<Gemv> {
        let inputs = |cut: &Cut<'_>| {
            let rows = Vec::from_iter(cut.unit.matmuls.iter().map(|it| (it.input, self.arithmetic_of(step, it))));
            let input = |(index, product)| match rows[..index].iter().position(|row| *row == rows[index]) {
                Some(earlier) => Input::SameAs(earlier),
                None => self.packed_input(step, product).map_or(Input::Packed, |it| Input::Floats { uses: it.uses }),
            };
            cut.unit.matmuls.iter().enumerate().map(input).collect()
        };
        let pieces = group.iter().map(|cut| self.piece(step, cut, device.0)).collect();
        Gemv::new(pieces, group.iter().map(inputs).collect(), order, group[0].matrices.clone(), step.rows, device)
    }

    fn gemms(
        &mut self,
        step: &Step,
        groups: &[Vec<Cut<'_>>],
        order: RowOrder,
        device: (Card, Pipeline),
    ) -> Result<Vec<Launch>> {
        let rows = self.bound(step.rows);
        let mut scratch = Allotted::default();
        let mut packings = Vec::<Packing>::new();
        let is_for =
            |packing: &Packing, value: NodeId, input: PackedInput| packing.value == value && packing.input == input;
        for product in groups.iter().flatten().flat_map(|cut| &cut.unit.matmuls) {
            let value = step.reads[product.input];
            let input =
                self.packed_input(step, product).filter(|&input| !packings.iter().any(|it| is_for(it, value, input)));
            if let Some(input) = input {
                packings.push(Packing { value, input, to: scratch.take(input.packed.bytes(order.packed_rows(rows))) });
            }
        }

        let mut launches = Vec::new();
        // The rows of the blocks that the last sort made, and the lists that the GEMM reads.
        let mut prepared: Option<(usize, Vec<Operand>)> = None;
        for group in groups {
            let pieces = group.iter().map(|cut| self.piece(step, cut, device.0)).collect();
            let kernel = Gemm::new(pieces, order, group[0].matrices.clone(), step.rows, rows, device);
            let kernel =
                kernel.ok_or_else(|| Error(format!("{} does not fit this GPU; use --device cpu", step.name)))?;
            let block_rows = kernel.block_rows();
            if prepared.as_ref().is_none_or(|(sorted_for, _)| order.is_routed && *sorted_for != block_rows) {
                let sort = chosen(step, group[0].unit).map(|it| (SortRows { order, block_rows, axis: step.rows }, it));
                prepared =
                    Some((block_rows, self.prepare_rows(step, sort, &packings, order, &mut scratch, &mut launches)));
            }

            let mut operands = Vec::from_iter(prepared.iter().flat_map(|(_, lists)| lists).cloned());
            operands
                .extend(kernel.meeting_bytes(rows).into_iter().flat_map(|it| [scratch.take(it), Operand::Counters]));
            let input = |product: &FusedMatmul| {
                let value = step.reads[product.input];
                let found = |input| packings.iter().find(|packing| is_for(packing, value, input));
                self.packed_input(step, product).and_then(found).map_or(Operand::Value(value), |it| it.to.clone())
            };
            operands.extend(group.iter().flat_map(|cut| self.cut_operands(step, cut, input)));
            let cubes = kernel.max_patches(rows).min(device.0.multiprocessors);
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
        scratch: &mut Allotted,
        launches: &mut Vec<Launch>,
    ) -> Vec<Operand> {
        let rows = self.bound(step.rows);
        let mut lists = Vec::new();
        let mut operands = Vec::new();
        if let Some((kernel, chosen)) = sort {
            let [blocks, places, sources] = kernel.bytes(rows).map(|bytes| scratch.take(bytes));
            let mut launch =
                self.launch(kernel, step, vec![chosen, blocks.clone(), places.clone(), sources.clone()], 1);
            launch.grid.rows_per_cube = rows as u32;
            launches.push(launch);
            lists = vec![blocks, sources];
            operands.push(places);
        }
        if !packings.is_empty() {
            let kernel = Pack { inputs: packings.iter().map(|it| it.input).collect(), order, axis: step.rows };
            operands.extend(packings.iter().flat_map(|it| [Operand::Value(it.value), it.to.clone()]));
            let mut launch = self.launch(kernel, step, operands, order.slots);
            launch.grid.fixed[1] = packings.len() as u32;
            launches.push(launch);
        }
        lists
    }
}
