//! The GEMV and GEMM of offloaded experts.
//!
//! A unit takes one output of one expert, and folds its groups in ascending order. Neighbouring units read neighbouring
//! words, since the CPU's tiles store each field for all outputs together. In the GEMM, a unit unpacks a group once for
//! a block of rows, whose activations all units read from the same addresses.

use std::sync::Arc;

use cubecl::prelude::*;
use tensorweld_codegen::offload::TileProgram;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::floats::StrictFloats;
use super::lane::Lane;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::matmul::portable::MatmulGrid;
use crate::kernels::quads::{UNCHECKED_LEN, filled};

/// Stands for an expert that the bound weights do not have.
pub(crate) const NO_SLOT: u32 = u32::MAX;
/// The GEMM skips rows that do not exist in runs of this many.
const ROW_RUN: usize = 8;
/// The words of activations that a unit of the GEMM folds for one unpack, which bounds its code and its registers.
const WORDS_PER_UNPACK: usize = 384;

/// The matmul with one stack of experts. Its buffers are the batch table; the chosen experts or, if `is_gemm`, the rows
/// sorted by them; the packed activations; the program's tables; the result; each expert's slot among the weights; and
/// the weights. It leaves alone the results of experts with [no slot](NO_SLOT).
#[derive(Debug, Clone)]
pub(crate) struct ExpertMatmul {
    pub program: Arc<TileProgram>,
    pub outputs: usize,
    /// The vectors in a row of activations: one for each chosen expert, or 1 if those share it.
    pub vectors: usize,
    /// The groups of a vector.
    pub groups: usize,
    pub experts: usize,
    pub top_k: usize,
    /// The words from one tile to the next.
    pub tile_words: usize,
    pub axis: Rows,
    pub is_gemm: bool,
    /// Whether the device's `fma` rounds once. Otherwise its code is long, and loops are not unrolled.
    pub has_fma: bool,
}

impl ExpertMatmul {
    /// The rows that a unit takes at once.
    fn rows(&self) -> usize {
        if self.is_gemm {
            (WORDS_PER_UNPACK / self.program.input.entry_words() / ROW_RUN).clamp(1, 4) * ROW_RUN
        } else {
            1
        }
    }

    pub fn grid(&self) -> MatmulGrid {
        let y = self.outputs.div_ceil(UNITS);
        if !self.is_gemm {
            return MatmulGrid { rows_per_cube: 1, y, z: self.top_k };
        }
        // An expert with more than four times its share of the rows takes its blocks in a loop.
        MatmulGrid { rows_per_cube: self.rows() * (self.experts / (4 * self.top_k)).max(1), y, z: self.experts }
    }
}

impl Kernel for ExpertMatmul {
    fn name(&self) -> &'static str {
        if self.is_gemm { "offloaded_gemm" } else { "offloaded_gemv" }
    }

    fn describe(&self) -> String {
        format!("{} as the CPU sums it, {} rows per cube; cached or streamed experts", self.program.name, self.rows())
    }

    fn start(&self) -> Start {
        Start::Late
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let buffers = BuffersExpand {
            routing: definition.buffer(Access::Read),
            input: definition.buffer(Access::Read),
            tables: definition.buffer(Access::Constant),
            result: definition.buffer(Access::Write),
            slots: definition.buffer(Access::Constant),
            weights: definition.buffer(Access::Constant),
        };
        multiply::expand(definition.scope(), table, buffers, self.clone());
    }
}

#[derive(CubeType)]
struct Buffers {
    routing: Array<u32>,
    input: Array<Quad<u32>>,
    tables: Array<u32>,
    result: Array<f32>,
    slots: Array<u32>,
    weights: Array<u32>,
}

/// Finds this cube's expert and its blocks of rows, and multiplies them.
#[cube]
fn multiply(table: &BatchTable, buffers: &mut Buffers, #[comptime] kernel: ExpertMatmul) {
    let z = CUBE_POS_Z as usize;
    if comptime![kernel.is_gemm] {
        let rows = comptime![kernel.rows()];
        let end = buffers.routing[2 * z + 1] as usize;
        let start = buffers.routing[2 * z] as usize + CUBE_POS_X as usize * rows;
        for first in range_stepped(start, end, CUBE_COUNT_X as usize * rows) {
            multiply_block(table, buffers, z, first, end - 1 - first, comptime![kernel.clone()]);
        }
    } else {
        let row = table.cube_row(kernel.axis) * kernel.top_k + z;
        let expert = (buffers.routing[row] as usize).min(comptime![kernel.experts - 1]);
        multiply_block(table, buffers, expert, row, 0usize, kernel);
    }
}

/// The row of the result that is a block's `nth`. Indices past the last row repeat it.
#[cube]
fn result_row(buffers: &Buffers, first: usize, nth: usize, rows_after: usize, #[comptime] is_sorted: bool) -> usize {
    if is_sorted { buffers.routing[first + nth.min(rows_after)] as usize } else { first }
}

/// Computes this unit's output for a block of rows. `first` is its first row of the result or, in the GEMM, that row's
/// index in the sorted list. The expert has `rows_after` further rows.
#[cube]
fn multiply_block(
    table: &BatchTable,
    buffers: &mut Buffers,
    expert: usize,
    first: usize,
    rows_after: usize,
    #[comptime] kernel: ExpertMatmul,
) {
    let output = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let slot = buffers.slots[expert];
    if slot != NO_SLOT && output < kernel.outputs {
        let rows = comptime![kernel.rows()];
        let is_unrolled = comptime![kernel.has_fma];
        let vector_quads = comptime![kernel.groups * kernel.program.input.entry_words() / 4];
        let mut inputs = Array::<usize>::new(rows);
        #[unroll(is_unrolled)]
        for nth in 0..rows {
            let row = result_row(buffers, first, nth, rows_after, kernel.is_gemm);
            inputs[nth] = row / comptime![kernel.top_k / kernel.vectors] * vector_quads;
        }
        let lane = Lane {
            weights: buffers.weights.slice(0usize, UNCHECKED_LEN),
            tables: buffers.tables.slice(0usize, UNCHECKED_LEN),
            index: output % TileProgram::LANES,
            floats: StrictFloats::new(table, kernel.has_fma),
        };
        let tile = slot as usize * comptime![kernel.outputs.div_ceil(TileProgram::LANES)] + output / TileProgram::LANES;
        let sums =
            sum_over_k(&lane, tile * kernel.tile_words, &buffers.input, &inputs, rows_after, comptime![kernel.clone()]);
        #[unroll(is_unrolled)]
        for nth in 0..rows {
            if nth <= rows_after {
                let row = result_row(buffers, first, nth, rows_after, kernel.is_gemm);
                buffers.result[row * kernel.outputs + output] = f32::reinterpret(sums[nth]);
            }
        }
    }
}

/// The main loop, over the tile that starts at this word. It returns the bits of the sum for each row, whose
/// activations start at its quad in `inputs`.
#[cube]
fn sum_over_k(
    lane: &Lane,
    tile: usize,
    input: &Array<Quad<u32>>,
    inputs: &Array<usize>,
    rows_after: usize,
    #[comptime] kernel: ExpertMatmul,
) -> Array<u32> {
    let program = comptime![kernel.program.clone()];
    let block_groups = comptime![program.unpack.len()];
    let unpacked_words = comptime![program.unpack[0].results.len()];
    let no_arguments = Sequence::<u32>::new();
    let mut sums = filled::<u32>(0u32, comptime![kernel.rows()]);
    for block in 0..comptime![kernel.groups / block_groups] {
        let start = tile + block * comptime![program.block_words];
        if comptime![kernel.has_fma && !kernel.is_gemm] {
            // Unrolled, a whole block's loads are in flight together.
            #[unroll]
            for group in 0..block_groups {
                let weights = lane.run(start, &no_arguments, comptime![program.unpack[group].clone()]);
                fold_rows(
                    lane,
                    &weights,
                    block * block_groups + group,
                    input,
                    inputs,
                    rows_after,
                    &mut sums,
                    comptime![kernel.clone()],
                );
            }
        } else {
            // Each group has an unpack of its own, but all share the code that folds the rows.
            let mut unpacked = filled::<u32>(0u32, unpacked_words);
            for group in 0..block_groups {
                #[unroll]
                for own in 0..block_groups {
                    if group == own {
                        let words = lane.run(start, &no_arguments, comptime![program.unpack[own].clone()]);
                        #[unroll]
                        for word in 0..unpacked_words {
                            unpacked[word] = words[word];
                        }
                    }
                }
                let mut weights = Sequence::<u32>::new();
                #[unroll]
                for word in 0..unpacked_words {
                    weights.push(unpacked[word]);
                }
                fold_rows(
                    lane,
                    &weights,
                    block * block_groups + group,
                    input,
                    inputs,
                    rows_after,
                    &mut sums,
                    comptime![kernel.clone()],
                );
            }
        }
    }
    sums
}

/// Folds one unpacked group into the sum of each row.
#[cube]
fn fold_rows(
    lane: &Lane,
    weights: &Sequence<u32>,
    group: usize,
    input: &Array<Quad<u32>>,
    inputs: &Array<usize>,
    rows_after: usize,
    sums: &mut Array<u32>,
    #[comptime] kernel: ExpertMatmul,
) {
    let run = comptime![if kernel.has_fma { ROW_RUN.min(kernel.rows()) } else { 1 }];
    let entry_quads = comptime![kernel.program.input.entry_words() / 4];
    let is_unrolled = comptime![kernel.has_fma];
    #[unroll(is_unrolled)]
    for nth_run in 0..comptime![kernel.rows() / run] {
        if nth_run * run <= rows_after {
            #[unroll]
            for nth in 0..run {
                let row = nth_run * run + nth;
                let mut arguments = Sequence::<u32>::new();
                arguments.push(sums[row]);
                #[unroll]
                for word in 0..weights.len() {
                    arguments.push(weights[word]);
                }
                #[unroll]
                for quad in 0..entry_quads {
                    let words = input[inputs[row] + group * entry_quads + quad];
                    #[unroll]
                    for word in 0..4usize {
                        arguments.push(words[word]);
                    }
                }
                sums[row] = lane.run(0usize, &arguments, comptime![kernel.program.fold.clone()])[0];
            }
        }
    }
}
