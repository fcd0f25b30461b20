//! The GEMV's kernel: how tiles are dealt out to cubes, its shared memory, and the hook that stages the row.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::{Access, Card, Pipeline};
use tensorweld_graph::Rows;

use super::packed::{Packed, Place, copy_row, pack_row};
use super::sort::RowOrder;
use super::{Matmul, Operands, Piece, define_form, describe};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;
use crate::kernels::quads::UNMEASURED;
use crate::kernels::rows::Tail;
use crate::kernels::table::Table;
use crate::template::Template;
use crate::weights::layout::TILE;

const MIN_WARPS: usize = UNITS / 32;
const MAX_WARPS: usize = 18;
/// The runs that a ring holds at most.
const MAX_SLOTS: usize = 8;
/// Larger rings were no quicker on an H100, and they keep the next launch from starting early.
const MAX_RING_BYTES: usize = 140 << 10;
/// Several spans are copied at once only within this.
const MAX_RUN_BYTES: usize = 3 << 10;
/// Shared memory has a line of the board for each warp, each staged row after its peaks, the rings, and the barriers.
const ROWS_AT: usize = MAX_WARPS * 24 * 4;
const BARRIER_BYTES: usize = MAX_WARPS * MAX_SLOTS * 8;
const PEAKS_BYTES: usize = 4 * 32;

/// How a product gets its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Input {
    /// It rounds a row of floats, which serves this many slots.
    Floats { uses: usize },
    /// A row program has quantised it.
    Packed,
    /// That of the earlier product of its piece with this index.
    SameAs(usize),
}

/// Its buffers are the table; the chosen experts, if rows are routed; and for each piece, every product's input and
/// matrix, and then the epilogue's; and any tail's.
///
/// The second axis counts the cubes of one piece after another, and the third counts slots.
#[derive(Debug)]
pub(crate) struct Gemv {
    pieces: Vec<Piece>,
    /// For each product of each piece.
    inputs: Vec<Vec<Input>>,
    /// For each piece, the neighbouring tiles that a cube takes.
    cube_tiles: Vec<usize>,
    order: RowOrder,
    /// The matrices of the stack that are bound.
    bound: Range<usize>,
    axis: Rows,
    pipeline: Pipeline,
    /// The shared memory that it may use.
    room: usize,
    /// Only if its one piece is the whole result.
    pub tail: Option<Tail>,
}

impl Gemv {
    /// There is none if a cube has no room for a tile, or for FP8, which the GEMM sums differently.
    pub fn new(
        pieces: Vec<Piece>,
        inputs: Vec<Vec<Input>>,
        order: RowOrder,
        bound: Range<usize>,
        axis: Rows,
        (card, pipeline): (Card, Pipeline),
    ) -> Option<Self> {
        if pieces.iter().flat_map(|piece| &piece.matmuls).any(|product| product.arithmetic.is_fp8()) {
            return None;
        }
        let mut kernel = Self {
            pieces,
            inputs,
            cube_tiles: Vec::new(),
            order,
            bound,
            axis,
            pipeline,
            room: card.shared_bytes - BARRIER_BYTES,
            tail: None,
        };
        let limits = Vec::from_iter(kernel.pieces.iter().map(|piece| kernel.max_cube_tiles(piece)));
        if limits.contains(&0) {
            return None;
        }
        kernel.deal_tiles(&limits, card.multiprocessors);
        Some(kernel)
    }

    /// Each warp's ring must hold a span.
    fn max_cube_tiles(&self, piece: &Piece) -> usize {
        let span_bytes = piece.matmuls.iter().map(|product| product.run_bytes(1)).fold(0, usize::max);
        (MAX_WARPS.min(self.all_ring_bytes() / span_bytes.next_multiple_of(128)) / piece.parts()).min(piece.tiles.len())
    }

    /// Gives cubes about equal bytes, and as few as still make the fewest waves.
    fn deal_tiles(&mut self, limits: &[usize], multiprocessors: usize) {
        let tile_bytes = |piece: &Piece| piece.matmuls.iter().map(|it| it.layout.tile_bytes()).sum::<usize>();
        let sizes = Vec::from_iter(self.pieces.iter().map(tile_bytes));
        let mut budgets = Vec::from_iter(sizes.iter().flat_map(|size| (1..=MAX_WARPS).map(move |tiles| tiles * size)));
        budgets.sort_unstable();
        self.cube_tiles = limits.to_vec();
        let most_cubes = self.grid().iter().product::<usize>().next_multiple_of(multiprocessors);
        for budget in budgets {
            self.cube_tiles = sizes.iter().zip(limits).map(|(size, &limit)| (budget / size).clamp(1, limit)).collect();
            if self.grid().iter().product::<usize>() <= most_cubes {
                break;
            }
        }
    }

    fn cubes_of(&self, piece: usize) -> usize {
        self.pieces[piece].tiles.len().div_ceil(self.cube_tiles[piece])
    }

    /// Its cubes on the second and the third axis.
    pub fn grid(&self) -> [usize; 2] {
        let slots = if self.order.is_routed { self.order.slots } else { self.bound.len() };
        [(0..self.pieces.len()).map(|piece| self.cubes_of(piece)).sum(), slots]
    }

    fn busy_warps(&self, piece: usize) -> usize {
        self.cube_tiles[piece] * self.pieces[piece].parts()
    }

    fn warps(&self) -> usize {
        (0..self.pieces.len()).map(|piece| self.busy_warps(piece)).fold(MIN_WARPS, usize::max)
    }

    /// Where each product of a piece has its row in shared memory, and where the last row ends.
    fn row_offsets(&self, piece: usize) -> (Vec<usize>, usize) {
        let mut offsets = Vec::new();
        let mut end = ROWS_AT;
        for (product, input) in self.pieces[piece].matmuls.iter().zip(&self.inputs[piece]) {
            if let Input::SameAs(earlier) = *input {
                offsets.push(offsets[earlier]);
            } else {
                offsets.push(end + PEAKS_BYTES);
                end += PEAKS_BYTES + product.packed().staged_bytes();
            }
        }
        (offsets, end)
    }

    fn rings_at(&self) -> usize {
        (0..self.pieces.len()).map(|piece| self.row_offsets(piece).1).fold(0, usize::max).next_multiple_of(128)
    }

    fn all_ring_bytes(&self) -> usize {
        self.room.saturating_sub(self.rings_at()).min(MAX_RING_BYTES)
    }

    /// The spans of a product's run, and how many runs its ring holds.
    fn ring_shape(&self, piece: usize, product: Matmul) -> (usize, usize) {
        let share = self.all_ring_bytes() / self.busy_warps(piece) / 128 * 128;
        let run = product.runs().find(|&run| product.run_bytes(run) <= MAX_RUN_BYTES.min(share / 2)).unwrap_or(1);
        (run, (share / product.run_bytes(run)).min(product.split_spans / run).min(MAX_SLOTS))
    }

    fn ring_bytes(&self, piece: usize) -> usize {
        let bytes = |&product: &Matmul| {
            let (run, slots) = self.ring_shape(piece, product);
            slots * product.run_bytes(run)
        };
        self.pieces[piece].matmuls.iter().map(bytes).fold(0, usize::max).next_multiple_of(128)
    }

    /// A tail's arrays overlay all that comes before.
    fn barriers_at(&self) -> usize {
        let rings = (0..self.pieces.len()).map(|piece| self.busy_warps(piece) * self.ring_bytes(piece));
        (self.rings_at() + rings.fold(0, usize::max)).max(Tail::SHARED_BYTES)
    }

    /// Defines `piece_{index}`, and its hook `stage_{index}`, which reads the input of the C++ variable `slot`.
    fn define_piece(&self, definition: &mut Definition, index: usize) {
        let piece = &self.pieces[index];
        let (offsets, _) = self.row_offsets(index);
        let buffers = piece.declare_products(definition, |it, _| it.buffer::<u32>(Access::Read));
        let units = 32 * self.warps();
        definition.hook(format!("stage_{index}"), "", |hook| {
            for (nth, (buffer, _)) in buffers.iter().enumerate() {
                let packed = piece.matmuls[nth].packed();
                let to = hook.pointer(format!("dynamic_shared_mem + {}", offsets[nth]));
                match self.inputs[index][nth] {
                    Input::Floats { uses } => {
                        let from = hook.pointer(Definition::name_of(buffer));
                        let peaks = hook.pointer(format!("dynamic_shared_mem + {}", offsets[nth] - PEAKS_BYTES));
                        let row = hook.index(format!("slot / {uses}"));
                        stage_floats::expand(hook.scope(), from, row, to, peaks, packed, units);
                    }
                    Input::Packed => copy_row::expand(hook.scope(), buffer.clone(), to, packed, units),
                    Input::SameAs(_) => {}
                }
            }
        });
        let operands = buffers.into_iter().zip(&piece.matmuls).zip(offsets).map(|(((_, matrix), &product), offset)| {
            let (run, slots) = self.ring_shape(index, product);
            let constants = vec![("SLOTS", slots), ("SPAN_BYTES", product.packed().staged_span_bytes())];
            Operands { matrix, x: format!("dynamic_shared_mem + {offset}"), run, constants }
        });
        let constants = vec![("BLOCK_TILES", self.cube_tiles[index]), ("RING_BYTES", self.ring_bytes(index))];
        piece.define(definition, &format!("piece_{index}"), operands.collect(), constants);
    }
}

impl Kernel for Gemv {
    fn name(&self) -> &'static str {
        "gemv"
    }

    fn describe(&self) -> String {
        let outputs = Vec::from_iter(self.cube_tiles.iter().map(|tiles| (TILE * tiles).to_string())).join(" or ");
        let tail = self.tail.as_ref().map_or(String::new(), Tail::describe);
        format!("{outputs} outputs to a cube of {} warps; {}{tail}", self.warps(), describe(&self.pieces))
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn template(&self) -> Option<Template> {
        Some(Template {
            pipeline: self.pipeline,
            instructions: Vec::new(),
            headers: vec![include_str!("product.cuh"), include_str!("gemv.cuh")],
            units: 32 * self.warps(),
            shared_bytes: self.barriers_at() + BARRIER_BYTES,
        })
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let chosen = if self.order.is_routed { definition.buffer(Access::Read) } else { table.words.clone() };
        let (matrix, slot) =
            find_matrix::expand(definition.scope(), table.clone(), chosen, self.order, self.bound.clone(), self.axis);
        definition.statement("int matrix, slot;");
        definition.assign("matrix", matrix);
        definition.assign("slot", slot.clone());
        define_form(
            definition,
            "form",
            &[("MAX_SLOTS", MAX_SLOTS), ("BARRIERS_AT", self.barriers_at()), ("RINGS_AT", self.rings_at())],
        );
        let mut first = 0;
        for index in 0..self.pieces.len() {
            self.define_piece(definition, index);
            let call = format!("gemv<form>(piece_{index}, stage_{index}, blockIdx.y - {first}, matrix, slot)");
            definition.statement(format!("if (blockIdx.y - {first} < {}) {call};", self.cubes_of(index)));
            first += self.cubes_of(index);
        }
        if let Some(tail) = &self.tail {
            let outputs = self.pieces[0].epilogue.inputs[0].shape.last();
            let (first, end) = own_outputs::expand(definition.scope(), slot, TILE * self.cube_tiles[0], outputs);
            tail.define(definition, table, first..end);
        }
    }
}

/// Where this cube's elements of the result start and end, in a launch of one piece.
#[cube]
fn own_outputs(slot: usize, #[comptime] cube_outputs: usize, #[comptime] outputs: usize) -> (usize, usize) {
    let first = CUBE_POS_Y as usize * cube_outputs;
    (slot * outputs + first, slot * outputs + (first + cube_outputs).min(outputs))
}

/// This cube's matrix, counted from the first that is bound, and its slot. It ends here if it has none.
#[cube]
fn find_matrix(
    table: &Table,
    chosen: &Array<u32>,
    #[comptime] order: RowOrder,
    #[comptime] bound: Range<usize>,
    #[comptime] axis: Rows,
) -> (usize, usize) {
    let first = comptime![bound.start];
    let count = comptime![bound.len()];
    let nth = if comptime![order.matrices == 1 && order.slots == 1] { 0usize.runtime() } else { CUBE_POS_Z as usize };
    // A step always has a token, and reading the table would delay the first weights.
    if comptime![axis == Rows::Outputs] {
        table.end_unless_within(0usize, axis);
    }
    if comptime![order.is_routed] {
        await_inputs();
        let matrix = (chosen[nth] as usize).min(comptime![order.matrices - 1]) - first;
        if matrix >= count {
            terminate!();
        }
        (matrix, nth)
    } else {
        (nth, first + nth)
    }
}

#[cube]
fn stage_floats(
    from: &Array<Quad<f32>>,
    row: usize,
    to: &mut Array<u32>,
    peaks: &mut Array<f32>,
    #[comptime] packed: Packed,
    #[comptime] units: usize,
) {
    pack_row(from, row, to, Place::staged(packed), &mut peaks.slice_mut(0usize, UNMEASURED), units);
}
