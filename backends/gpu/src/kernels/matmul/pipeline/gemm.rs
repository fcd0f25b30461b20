//! The GEMM's kernel: its buffers, and the hooks that tell `gemm.cuh` which rows meet which matrix.
#![allow(dead_code, reason = "hooks call only the expansions of `RowBlocks`")]

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::{Access, Card, Pipeline};
use tensorweld_graph::Rows;

use super::packed::whole_cores;
use super::sort::{RowOrder, packed_rows};
use super::tiling::{Tiling, Workload};
use super::{Arithmetic, Operands, Piece, define_form, describe};
use crate::definition::{Definition, Kernel, Quad, Start};
use crate::kernels::table::Table;
use crate::template::{Template, Wgmma};
use crate::weights::layout::TILE;

/// Its buffers are the table; if rows are routed, their blocks and their sources; if parts run side by side, scratch and
/// the counters; and for each piece, every product's packed input and matrix, and then the epilogue's.
///
/// Cubes on the second axis take the patches in turns.
#[derive(Debug)]
pub(crate) struct Gemm {
    pieces: Vec<Piece>,
    order: RowOrder,
    /// The matrices of the stack that are bound.
    bound: Range<usize>,
    axis: Rows,
    tiling: Tiling,
}

impl Gemm {
    /// For steps of up to `rows`. There is none if the card has no room for even the smallest patch.
    pub fn new(
        pieces: Vec<Piece>,
        order: RowOrder,
        bound: Range<usize>,
        axis: Rows,
        rows: usize,
        (card, pipeline): (Card, Pipeline),
    ) -> Option<Self> {
        let tiling = Tiling::choose(Workload { pieces: &pieces, order, rows, card }, pipeline)?;
        Some(Self { pieces, order, bound, axis, tiling })
    }

    /// The most rows in a block.
    pub fn block_rows(&self) -> usize {
        self.tiling.rows
    }

    /// The most patches in a step of `rows`.
    pub fn max_patches(&self, rows: usize) -> usize {
        let columns: usize = self.pieces.iter().map(|piece| self.tiling.columns(piece)).sum();
        columns * self.order.max_blocks(rows, self.tiling.rows)
    }

    /// The scratch in which parts meet, if they run side by side.
    pub fn meeting_bytes(&self, rows: usize) -> Option<usize> {
        let parts: usize = self.pieces.iter().map(|piece| piece.tiles.len() * piece.parts()).sum();
        let padded_rows = self.order.max_blocks(rows, self.tiling.rows) * self.tiling.rows;
        (!self.tiling.in_turn).then_some(4 * TILE * parts * padded_rows)
    }

    fn define_pieces(&self, definition: &mut Definition) {
        let mut first_tile = 0;
        let mut first_part = 0;
        for (index, piece) in self.pieces.iter().enumerate() {
            let buffers = piece.declare_products(definition, |it, _| it.buffer::<u32>(Access::Read));
            let operands = piece.matmuls.iter().zip(buffers).map(|(&product, (input, matrix))| Operands {
                matrix,
                x: Definition::name_of(&input),
                run: self.tiling.run(piece, product),
                constants: vec![("CHUNK", product.packed().chunk_bytes())],
            });
            let constants = vec![("FIRST_TILE", first_tile), ("FIRST_PART", first_part)];
            piece.define(definition, &format!("piece_{index}"), operands.collect(), constants);
            first_tile += piece.tiles.len();
            first_part += piece.tiles.len() * piece.parts();
        }
    }
}

impl Kernel for Gemm {
    fn name(&self) -> &'static str {
        "gemm"
    }

    fn describe(&self) -> String {
        let Tiling { rows, warpgroups, in_turn, pipeline, .. } = self.tiling;
        let parts = if in_turn { "in turn" } else { "side by side" };
        let stages = self.tiling.stages(&self.pieces);
        let patch = format!("{} outputs by {rows} rows", 4 * TILE * warpgroups);
        format!("{patch} to a patch by {pipeline}, {stages} stages, splits {parts}; {}", describe(&self.pieces))
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn template(&self) -> Option<Template> {
        let instruction = |arithmetic| match arithmetic {
            Arithmetic::Halves => Wgmma::Halves(self.tiling.rows),
            Arithmetic::Int8 { .. } => Wgmma::Int8(self.tiling.rows),
            Arithmetic::Fp8 { .. } => Wgmma::Fp8(self.tiling.rows),
        };
        let matmuls = self.pieces.iter().flat_map(|piece| &piece.matmuls);
        Some(Template {
            pipeline: self.tiling.pipeline,
            instructions: matmuls.map(|product| instruction(product.arithmetic)).collect(),
            headers: vec![include_str!("product.cuh"), include_str!("gemm.cuh")],
            units: self.tiling.units(),
            shared_bytes: self.tiling.shared_bytes(&self.pieces),
        })
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let routed = usize::from(self.order.is_routed);
        let blocks = RowBlocksExpand {
            listed: definition.sequence(0..routed, |it, _| it.buffer(Access::Read)),
            sources: definition.sequence(0..routed, |it, _| it.buffer(Access::Read)),
            table,
            order: self.order,
            bound: self.bound.clone(),
            block_rows: self.tiling.rows,
            axis: self.axis,
        };
        let meeting = if self.tiling.in_turn {
            "{}".to_owned()
        } else {
            let [sums, counters] = [(); 2].map(|()| Definition::name_of(&definition.buffer::<u32>(Access::Write)));
            format!("{{(float4*){sums}, {counters}}}")
        };
        self.define_pieces(definition);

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
            hook.assign("block.result", found.result);
        });
        definition.hook("result_row", "const RowBlock& block, int nth, int& row", |hook| {
            let first = hook.index("block.result");
            let nth = hook.index("nth");
            let row = blocks.__expand_result_row_method(hook.scope(), first, nth);
            hook.assign("row", row);
        });
        let form = [
            ("ROWS", self.tiling.rows),
            ("WARPGROUPS", self.tiling.warpgroups),
            ("STAGES", self.tiling.stages(&self.pieces)),
            ("STAGE_BYTES", self.tiling.layer_bytes(&self.pieces)),
            ("IN_TURN", self.tiling.in_turn.into()),
            ("KEEPS_IN_SHARED", self.tiling.keeps_in_shared.into()),
            ("TRADED_REGISTERS", self.tiling.traded_registers().unwrap_or(0)),
            ("IS_STACK", (self.order.matrices > 1).into()),
            ("IS_ROUTED", routed),
        ];
        define_form(definition, "form", &form);
        let pieces = Vec::from_iter((0..self.pieces.len()).map(|index| format!("piece_{index}"))).join(", ");
        definition.statement(format!("gemm<form>(count_rows, find_block, result_row, {meeting}, {pieces});"));
    }
}

/// The blocks of rows of a step. The two lists exist only if rows are routed.
#[derive(CubeType)]
struct RowBlocks {
    table: Table,
    listed: Sequence<Array<Quad<u32>>>,
    sources: Sequence<Array<u32>>,
    #[cube(comptime)]
    order: RowOrder,
    #[cube(comptime)]
    bound: Range<usize>,
    #[cube(comptime)]
    block_rows: usize,
    #[cube(comptime)]
    axis: Rows,
}

/// As in `gemm.cuh`.
#[derive(CubeType)]
struct RowBlock {
    matrix: usize,
    first: usize,
    count: usize,
    result: usize,
}

#[cube]
impl RowBlocks {
    /// The blocks of each matrix, unless rows are routed.
    fn per_matrix(&self) -> usize {
        (self.table.rows(comptime![self.axis]) + comptime![self.block_rows - 1]) / self.block_rows
    }

    /// How many there are, and how many packed rows.
    fn count(&self) -> (usize, usize) {
        let order = comptime![self.order];
        let matrices = comptime![self.bound.len()];
        let blocks =
            if comptime![order.is_routed] { self.listed[0][0][0] as usize } else { self.per_matrix() * matrices };
        (blocks, packed_rows(self.table.rows(comptime![self.axis]), order))
    }

    /// One whose matrix is not bound has no rows.
    fn find(&self, nth: usize) -> RowBlock {
        let order = comptime![self.order];
        let block_rows = comptime![self.block_rows];
        let first_matrix = comptime![self.bound.start];
        let matrices = comptime![self.bound.len()];
        if comptime![order.is_routed] {
            let listed = self.listed[0][nth + 1];
            let matrix = listed[0] as usize - first_matrix;
            let first = listed[1] as usize;
            RowBlock { matrix, first, count: select(matrix < matrices, listed[2] as usize, 0usize), result: first }
        } else {
            let rows = self.table.rows(comptime![self.axis]);
            let matrix = if comptime![matrices == 1] { 0usize.runtime() } else { nth / self.per_matrix() };
            let row = (nth - matrix * self.per_matrix()) * block_rows;
            let slot = first_matrix + matrix;
            let count = (rows - row).min(block_rows);
            RowBlock { matrix, first: slot * whole_cores(rows) + row, count, result: row * order.slots + slot }
        }
    }

    fn result_row(&self, first: usize, nth: usize) -> usize {
        let order = comptime![self.order];
        if comptime![order.is_routed] { self.sources[0][first + nth] as usize } else { first + nth * order.slots }
    }
}
