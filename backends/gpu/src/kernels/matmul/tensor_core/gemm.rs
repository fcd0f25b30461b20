//! The tensor-core GEMM: its buffers, and the hooks that tell `gemm.cuh` which rows meet which matrix.
#![allow(dead_code, reason = "hooks call only the expansions of `RowBlocks`")]

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::arithmetic::Arithmetic;
use super::plan::TensorCores;
use super::row_order::{RowOrder, packed_rows, whole_cores};
use super::slice::{MatmulOperands, OutputSlice, describe_matmuls};
use super::tiling::{Tiling, Workload};
use crate::definition::{Definition, Kernel, Quad, Start};
use crate::kernels::batch_table::BatchTable;
use crate::template::{BARRIER_BYTES, Template, Wgmma};
use crate::weights::layout::TILE;

/// A persistent GEMM, which for MoE is a grouped GEMM. The cubes on the y axis take the output tiles in turn.
///
/// Its buffers are:
///
/// - the batch table;
/// - if rows are routed, the blocks and the source rows from [`SortRows`](super::SortRows);
/// - if splits run in parallel, the split-K workspace and the counters;
/// - for each slice, every matmul's packed input and matrix, and then the epilogue's buffers.
#[derive(Debug)]
pub(crate) struct Gemm {
    slices: Vec<OutputSlice>,
    order: RowOrder,
    /// The matrices of the stack whose buffers this launch binds.
    bound: Range<usize>,
    axis: Rows,
    tiling: Tiling,
}

impl Gemm {
    /// Tiles a GEMM for batches of up to `rows`. Returns `None` if not even the smallest output tile fits the card.
    pub fn new(
        slices: Vec<OutputSlice>,
        order: RowOrder,
        bound: Range<usize>,
        axis: Rows,
        rows: usize,
        TensorCores { card, pipeline }: TensorCores,
    ) -> Option<Self> {
        let tiling = Tiling::choose(Workload { slices: &slices, order, rows, card }, pipeline)?;
        Some(Self { slices, order, bound, axis, tiling })
    }

    /// The most rows in a block, which is the height of an output tile.
    pub fn block_rows(&self) -> usize {
        self.tiling.rows
    }

    /// The most output tiles in a batch of `rows`.
    pub fn max_output_tiles(&self, rows: usize) -> usize {
        let tiles_per_row_block: usize = self.slices.iter().map(|slice| self.tiling.tiles_per_row_block(slice)).sum();
        tiles_per_row_block * self.order.max_blocks(rows, self.tiling.rows)
    }

    /// The size of the split-K workspace, if splits run in parallel.
    pub fn split_k_bytes(&self, rows: usize) -> Option<usize> {
        let parts: usize = self.slices.iter().map(|slice| slice.tiles.len() * slice.parts()).sum();
        let padded_rows = self.order.max_blocks(rows, self.tiling.rows) * self.tiling.rows;
        (!self.tiling.is_serial).then_some(4 * TILE * parts * padded_rows)
    }

    /// Declares each slice's buffers, and defines the C++ variable `slice_{index}` for it.
    fn define_slices(&self, definition: &mut Definition) {
        let mut first_tile = 0;
        let mut first_part = 0;
        for (index, slice) in self.slices.iter().enumerate() {
            let buffers = slice.declare_matmuls(definition);
            let operands = slice.matmuls.iter().zip(buffers).map(|(&matmul, (input, matrix))| MatmulOperands {
                matrix,
                x: Definition::name_of(&input),
                run: self.tiling.run(slice, matmul),
                constants: vec![("CHUNK_BYTES", matmul.packed().chunk_bytes())],
            });
            let constants = vec![("FIRST_TILE", first_tile), ("FIRST_PART", first_part)];
            slice.define(definition, &format!("slice_{index}"), operands.collect(), constants);
            first_tile += slice.tiles.len();
            first_part += slice.tiles.len() * slice.parts();
        }
    }
}

impl Kernel for Gemm {
    fn name(&self) -> &'static str {
        "gemm"
    }

    fn describe(&self) -> String {
        let Tiling { rows, warpgroups, is_serial, pipeline, .. } = self.tiling;
        let parts = if is_serial { "serial" } else { "parallel" };
        let stages = self.tiling.stages(&self.slices);
        let output_tile = format!("{} outputs by {rows} rows", 4 * TILE * warpgroups);
        format!(
            "output tiles of {output_tile} by {pipeline}, {stages} stages, {parts} split-K; {}",
            describe_matmuls(&self.slices)
        )
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn template(&self) -> Option<Template> {
        let instruction = |arithmetic| match arithmetic {
            Arithmetic::Halves => Wgmma::Halves(self.tiling.rows),
            Arithmetic::Int8 { .. } => Wgmma::Int8(self.tiling.rows),
            Arithmetic::Fp8 { .. } => Wgmma::Fp8(self.tiling.rows),
        };
        let matmuls = self.slices.iter().flat_map(|slice| &slice.matmuls);
        Some(Template {
            pipeline: self.tiling.pipeline,
            instructions: matmuls.map(|matmul| instruction(matmul.arithmetic)).collect(),
            headers: vec![include_str!("matmul.cuh"), include_str!("gemm.cuh")],
            units: self.tiling.units(),
            shared_bytes: self.tiling.shared_bytes(&self.slices),
        })
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let routed = usize::from(self.order.is_routed);
        let blocks = RowBlocksExpand {
            blocks: definition.sequence(0..routed, |definition, _| definition.buffer(Access::Read)),
            source_rows: definition.sequence(0..routed, |definition, _| definition.buffer(Access::Read)),
            table,
            order: self.order,
            bound: self.bound.clone(),
            block_rows: self.tiling.rows,
            axis: self.axis,
        };
        let workspace = if self.tiling.is_serial {
            "{}".to_owned()
        } else {
            let sums = Definition::name_of(&definition.buffer::<u32>(Access::Write));
            let counters = Definition::name_of(&definition.buffer::<u32>(Access::Write));
            format!("{{(float4*){sums}, {counters}}}")
        };
        self.define_slices(definition);

        definition.hook("count_rows", "int& blocks, int& rows", |hook| {
            let (count, rows) = blocks.clone().__expand_count_method(hook.scope());
            hook.assign("blocks", count);
            hook.assign("rows", rows);
        });
        definition.hook("find_block", "int nth, RowBlock& block", |hook| {
            let nth = hook.index("nth");
            let found = blocks.clone().__expand_find_method(hook.scope(), nth);
            hook.assign("block.matrix", found.matrix);
            hook.assign("block.first", found.first);
            hook.assign("block.count", found.count);
            hook.assign("block.first_result", found.first_result);
        });
        definition.hook("result_row", "const RowBlock& block, int nth, int& row", |hook| {
            let first = hook.index("block.first_result");
            let nth = hook.index("nth");
            let row = blocks.__expand_result_row_method(hook.scope(), first, nth);
            hook.assign("row", row);
        });
        let config = [
            ("ROWS", self.tiling.rows),
            ("WARPGROUPS", self.tiling.warpgroups),
            ("STAGES", self.tiling.stages(&self.slices)),
            ("STAGE_BYTES", self.tiling.stage_bytes(&self.slices)),
            ("BARRIER_BYTES", BARRIER_BYTES),
            ("SERIAL_SPLITS", self.tiling.is_serial.into()),
            ("TOTALS_IN_SHARED", self.tiling.totals_in_shared.into()),
            ("CONSUMER_REGISTERS", self.tiling.consumer_registers().unwrap_or(0)),
            ("IS_STACK", (self.order.matrices > 1).into()),
            ("IS_ROUTED", routed),
        ];
        definition.constants("config", &config);
        let slices = Vec::from_iter((0..self.slices.len()).map(|index| format!("slice_{index}"))).join(", ");
        definition.statement(format!("gemm<config>(count_rows, find_block, result_row, {workspace}, {slices});"));
    }
}

/// The blocks of rows of a batch. The sequences `blocks` and `source_rows` each hold a buffer only if rows are routed.
#[derive(CubeType)]
struct RowBlocks {
    table: BatchTable,
    blocks: Sequence<Array<Quad<u32>>>,
    source_rows: Sequence<Array<u32>>,
    #[cube(comptime)]
    order: RowOrder,
    #[cube(comptime)]
    bound: Range<usize>,
    #[cube(comptime)]
    block_rows: usize,
    #[cube(comptime)]
    axis: Rows,
}

/// The fields of the `RowBlock` of `gemm.cuh`.
#[derive(CubeType)]
struct RowBlock {
    matrix: usize,
    first: usize,
    count: usize,
    first_result: usize,
}

#[cube]
impl RowBlocks {
    /// The blocks that each matrix has, unless rows are routed.
    fn per_matrix(&self) -> usize {
        (self.table.rows(comptime![self.axis]) + comptime![self.block_rows - 1]) / self.block_rows
    }

    /// Returns the number of blocks, and the number of packed rows.
    fn count(&self) -> (usize, usize) {
        let order = comptime![self.order];
        let matrices = comptime![self.bound.len()];
        let blocks =
            if comptime![order.is_routed] { self.blocks[0][0][0] as usize } else { self.per_matrix() * matrices };
        (blocks, packed_rows(self.table.rows(comptime![self.axis]), order))
    }

    /// The `nth` block. One whose matrix this launch does not bind has no rows.
    fn find(&self, nth: usize) -> RowBlock {
        let order = comptime![self.order];
        let block_rows = comptime![self.block_rows];
        let first_matrix = comptime![self.bound.start];
        let matrices = comptime![self.bound.len()];
        if comptime![order.is_routed] {
            let entry = self.blocks[0][nth + 1];
            let matrix = entry[0] as usize - first_matrix;
            let first = entry[1] as usize;
            RowBlock { matrix, first, count: select(matrix < matrices, entry[2] as usize, 0usize), first_result: first }
        } else {
            let rows = self.table.rows(comptime![self.axis]);
            let matrix = if comptime![matrices == 1] { 0usize.runtime() } else { nth / self.per_matrix() };
            let row = (nth - matrix * self.per_matrix()) * block_rows;
            let matrix_in_stack = first_matrix + matrix;
            let count = (rows - row).min(block_rows);
            RowBlock {
                matrix,
                first: matrix_in_stack * whole_cores(rows) + row,
                count,
                first_result: row * order.matrices_per_row + matrix_in_stack,
            }
        }
    }

    /// The row of the result for a block's `nth` row, where `first` is the block's `first_result`.
    fn result_row(&self, first: usize, nth: usize) -> usize {
        let order = comptime![self.order];
        if comptime![order.is_routed] {
            self.source_rows[0][first + nth] as usize
        } else {
            first + nth * order.matrices_per_row
        }
    }
}
