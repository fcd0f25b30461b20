//! The tensor-core GEMV: how weight tiles are distributed over cubes, the layout of its shared memory, and the hook
//! that stages the row.
//!
//! Shared memory holds, in order: the partial sums of each warp; each staged row, after the maxima that its warps
//! exchange; each warp's ring; and the rings' barriers.

use std::ops::Range;

use cubecl::prelude::*;
use tensorweld_driver::{Access, Pipeline};
use tensorweld_graph::Rows;

use super::packed::{PackedLayout, PackedRow, copy_row, pack_row};
use super::plan::{MatmulPlan, TensorCores};
use super::row_order::RowOrder;
use super::slice::{MatmulOperands, OutputSlice, describe_matmuls};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;
use crate::kernels::batch_table::BatchTable;
use crate::kernels::quads::UNCHECKED_LEN;
use crate::kernels::rows::RowEpilogue;
use crate::template::Template;
use crate::weights::layout::TILE;

const MIN_WARPS: usize = UNITS / 32;
const MAX_WARPS: usize = 18;
/// The most stages of a warp's ring. Each stage holds one run of K blocks.
const MAX_STAGES: usize = 8;
/// Larger rings were no quicker on an H100, and they keep the next launch from starting early.
const MAX_RING_BYTES: usize = 140 << 10;
/// Several K blocks are copied at once only if they fit this.
const MAX_RUN_BYTES: usize = 3 << 10;
/// The words of a warp's partial results: its 16 sums, and then the magnitudes of its 8 pairs of outputs.
const PARTIAL_WORDS: usize = TILE + TILE / 2;
/// Where the staged rows start in shared memory.
const ROWS_AT: usize = MAX_WARPS * PARTIAL_WORDS * 4;
/// A barrier for each stage of each warp's ring.
const RING_BARRIER_BYTES: usize = MAX_WARPS * MAX_STAGES * 8;
/// A float for each warp, through which they find a row's largest magnitude.
const WARP_MAX_BYTES: usize = 4 * 32;

/// How a matmul of the GEMV gets its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GemvInput {
    /// The GEMV rounds a row of floats itself. Each row serves `uses` matrices.
    Floats { uses: usize },
    /// A row program has quantised the row.
    Quantised,
    /// The matmul shares the staged row of the slice's earlier matmul with this index.
    SameAs(usize),
}

/// The GEMV for one row. The y axis counts the cubes of one slice after another, and the z axis counts the matrices
/// that the row meets, its *choices*.
///
/// Its buffers are:
///
/// - the batch table;
/// - the chosen experts, if the row is routed;
/// - for each slice, every matmul's input and matrix, and then the epilogue's buffers;
/// - those of any row epilogue.
#[derive(Debug)]
pub(crate) struct Gemv {
    slices: Vec<OutputSlice>,
    /// The input of each matmul of each slice.
    inputs: Vec<Vec<GemvInput>>,
    /// For each slice, the neighbouring weight tiles that one cube takes.
    tiles_per_cube: Vec<usize>,
    order: RowOrder,
    /// The matrices of the stack whose buffers this launch binds.
    bound: Range<usize>,
    axis: Rows,
    pipeline: Pipeline,
    /// The shared memory that it may use, besides the barriers.
    shared_budget: usize,
    /// A row program to run on the result. There may be one only if the kernel's one slice is the whole result.
    pub row_epilogue: Option<RowEpilogue>,
}

impl Gemv {
    /// Returns `None` if not even one weight tile fits a cube, or for FP8, which the GEMM sums differently.
    pub fn new(
        slices: Vec<OutputSlice>,
        inputs: Vec<Vec<GemvInput>>,
        order: RowOrder,
        bound: Range<usize>,
        axis: Rows,
        TensorCores { card, pipeline }: TensorCores,
    ) -> Option<Self> {
        if slices.iter().flat_map(|slice| &slice.matmuls).any(|matmul| matmul.arithmetic.is_fp8()) {
            return None;
        }
        let mut kernel = Self {
            slices,
            inputs,
            tiles_per_cube: Vec::new(),
            order,
            bound,
            axis,
            pipeline,
            shared_budget: card.shared_bytes - RING_BARRIER_BYTES,
            row_epilogue: None,
        };
        let limits = Vec::from_iter(kernel.slices.iter().map(|slice| kernel.max_tiles_per_cube(slice)));
        if limits.contains(&0) {
            return None;
        }
        kernel.distribute_tiles(&limits, card.multiprocessors);
        Some(kernel)
    }

    /// The most weight tiles of a slice that one cube can take. Each part needs a warp, whose ring must hold a K block.
    fn max_tiles_per_cube(&self, slice: &OutputSlice) -> usize {
        let k_block_bytes = slice.matmuls.iter().map(|matmul| matmul.run_bytes(1)).fold(0, usize::max);
        let max_warps = MAX_WARPS.min(self.all_ring_bytes() / k_block_bytes.next_multiple_of(128));
        (max_warps / slice.parts()).min(slice.tiles.len())
    }

    /// Gives all cubes about equal bytes of weights, and the fewest bytes that still make the fewest waves.
    fn distribute_tiles(&mut self, limits: &[usize], multiprocessors: usize) {
        let tile_bytes =
            |slice: &OutputSlice| slice.matmuls.iter().map(|matmul| matmul.layout.tile_bytes()).sum::<usize>();
        let sizes = Vec::from_iter(self.slices.iter().map(tile_bytes));
        let mut budgets = Vec::from_iter(sizes.iter().flat_map(|size| (1..=MAX_WARPS).map(move |tiles| tiles * size)));
        budgets.sort_unstable();
        self.tiles_per_cube = limits.to_vec();
        let max_cubes = self.grid().iter().product::<usize>().next_multiple_of(multiprocessors);
        for budget in budgets {
            self.tiles_per_cube =
                sizes.iter().zip(limits).map(|(size, &limit)| (budget / size).clamp(1, limit)).collect();
            if self.grid().iter().product::<usize>() <= max_cubes {
                break;
            }
        }
    }

    fn slice_cubes(&self, slice: usize) -> usize {
        self.slices[slice].tiles.len().div_ceil(self.tiles_per_cube[slice])
    }

    /// The cubes on the y and the z axis.
    pub fn grid(&self) -> [usize; 2] {
        let choices = if self.order.is_routed { self.order.matrices_per_row } else { self.bound.len() };
        [(0..self.slices.len()).map(|slice| self.slice_cubes(slice)).sum(), choices]
    }

    /// The warps of a slice's cube that have work: one for each part of each weight tile.
    fn busy_warps(&self, slice: usize) -> usize {
        self.tiles_per_cube[slice] * self.slices[slice].parts()
    }

    /// The warps of every cube, which must suit the slice that needs most.
    fn warps(&self) -> usize {
        (0..self.slices.len()).map(|slice| self.busy_warps(slice)).fold(MIN_WARPS, usize::max)
    }

    /// Where each matmul of a slice has its staged row in shared memory, and where the last row ends.
    fn row_offsets(&self, slice: usize) -> (Vec<usize>, usize) {
        let mut offsets = Vec::new();
        let mut end = ROWS_AT;
        for (matmul, input) in self.slices[slice].matmuls.iter().zip(&self.inputs[slice]) {
            if let GemvInput::SameAs(earlier) = *input {
                offsets.push(offsets[earlier]);
            } else {
                offsets.push(end + WARP_MAX_BYTES);
                end += WARP_MAX_BYTES + matmul.packed().staged_bytes();
            }
        }
        (offsets, end)
    }

    /// Where the rings start in shared memory.
    fn rings_at(&self) -> usize {
        (0..self.slices.len()).map(|slice| self.row_offsets(slice).1).fold(0, usize::max).next_multiple_of(128)
    }

    /// The shared memory that a cube's rings may take together.
    fn all_ring_bytes(&self) -> usize {
        self.shared_budget.saturating_sub(self.rings_at()).min(MAX_RING_BYTES)
    }

    /// The K blocks of a matmul's run, and the stages of its ring.
    fn ring_shape(&self, slice: usize, matmul: MatmulPlan) -> (usize, usize) {
        let warp_bytes = self.all_ring_bytes() / self.busy_warps(slice) / 128 * 128;
        let run = matmul.runs().find(|&run| matmul.run_bytes(run) <= MAX_RUN_BYTES.min(warp_bytes / 2)).unwrap_or(1);
        (run, (warp_bytes / matmul.run_bytes(run)).min(matmul.split_k_blocks / run).min(MAX_STAGES))
    }

    /// The size of each warp's ring, in a cube of this slice.
    fn ring_bytes(&self, slice: usize) -> usize {
        let bytes = |&matmul: &MatmulPlan| {
            let (run, stages) = self.ring_shape(slice, matmul);
            stages * matmul.run_bytes(run)
        };
        self.slices[slice].matmuls.iter().map(bytes).fold(0, usize::max).next_multiple_of(128)
    }

    /// Where the barriers start in shared memory. A row epilogue's arrays overlay all that comes before them.
    fn barriers_at(&self) -> usize {
        let rings = (0..self.slices.len()).map(|slice| self.busy_warps(slice) * self.ring_bytes(slice));
        (self.rings_at() + rings.fold(0, usize::max)).max(RowEpilogue::SHARED_BYTES)
    }

    /// Defines `slice_{index}`, and its hook `stage_{index}`, which stages the input row of the C++ variable `choice`.
    fn define_slice(&self, definition: &mut Definition, index: usize) {
        let slice = &self.slices[index];
        let (offsets, _) = self.row_offsets(index);
        let buffers = slice.declare_matmuls(definition);
        let units = 32 * self.warps();
        definition.hook(format!("stage_{index}"), "", |hook| {
            for (index_in_slice, (buffer, _)) in buffers.iter().enumerate() {
                let packed = slice.matmuls[index_in_slice].packed();
                let staged = hook.pointer(format!("dynamic_shared_mem + {}", offsets[index_in_slice]));
                match self.inputs[index][index_in_slice] {
                    GemvInput::Floats { uses } => {
                        let input = hook.pointer(Definition::name_of(buffer));
                        let warp_max =
                            hook.pointer(format!("dynamic_shared_mem + {}", offsets[index_in_slice] - WARP_MAX_BYTES));
                        let row = hook.index(format!("choice / {uses}"));
                        stage_floats::expand(hook.scope(), input, row, staged, warp_max, packed, units);
                    }
                    GemvInput::Quantised => copy_row::expand(hook.scope(), buffer.clone(), staged, packed, units),
                    GemvInput::SameAs(_) => {}
                }
            }
        });
        let operands = buffers.into_iter().zip(&slice.matmuls).zip(offsets).map(|(((_, matrix), &matmul), offset)| {
            let (run, stages) = self.ring_shape(index, matmul);
            let constants = vec![("STAGES", stages), ("K_BLOCK_BYTES", matmul.packed().staged_k_block_bytes())];
            MatmulOperands { matrix, x: format!("dynamic_shared_mem + {offset}"), run, constants }
        });
        let constants = vec![("BLOCK_TILES", self.tiles_per_cube[index]), ("RING_BYTES", self.ring_bytes(index))];
        slice.define(definition, &format!("slice_{index}"), operands.collect(), constants);
    }
}

impl Kernel for Gemv {
    fn name(&self) -> &'static str {
        "gemv"
    }

    fn describe(&self) -> String {
        let outputs = Vec::from_iter(self.tiles_per_cube.iter().map(|tiles| (TILE * tiles).to_string())).join(" or ");
        let row_epilogue = self.row_epilogue.as_ref().map_or(String::new(), RowEpilogue::describe);
        format!(
            "{outputs} outputs per cube of {} warps; {}{row_epilogue}",
            self.warps(),
            describe_matmuls(&self.slices)
        )
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn template(&self) -> Option<Template> {
        Some(Template {
            pipeline: self.pipeline,
            instructions: Vec::new(),
            headers: vec![include_str!("matmul.cuh"), include_str!("gemv.cuh")],
            units: 32 * self.warps(),
            shared_bytes: self.barriers_at() + RING_BARRIER_BYTES,
        })
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let chosen = if self.order.is_routed { definition.buffer(Access::Read) } else { table.words.clone() };
        let (matrix, choice) =
            find_matrix::expand(definition.scope(), table.clone(), chosen, self.order, self.bound.clone(), self.axis);
        definition.statement("int matrix, choice;");
        definition.assign("matrix", matrix);
        definition.assign("choice", choice.clone());
        let config = [
            ("MAX_STAGES", MAX_STAGES),
            ("PARTIAL_WORDS", PARTIAL_WORDS),
            ("BARRIERS_AT", self.barriers_at()),
            ("RINGS_AT", self.rings_at()),
        ];
        definition.constants("config", &config);
        let mut first = 0;
        for index in 0..self.slices.len() {
            self.define_slice(definition, index);
            let call = format!("gemv<config>(slice_{index}, stage_{index}, blockIdx.y - {first}, matrix, choice)");
            definition.statement(format!("if (blockIdx.y - {first} < {}) {call};", self.slice_cubes(index)));
            first += self.slice_cubes(index);
        }
        if let Some(row_epilogue) = &self.row_epilogue {
            let outputs = self.slices[0].epilogue.inputs[0].shape.last();
            let (first, end) = own_outputs::expand(definition.scope(), choice, TILE * self.tiles_per_cube[0], outputs);
            row_epilogue.define(definition, table, first..end);
        }
    }
}

/// Where this cube's elements of the result start and end, in a launch of one slice.
#[cube]
fn own_outputs(choice: usize, #[comptime] cube_outputs: usize, #[comptime] outputs: usize) -> (usize, usize) {
    let first = CUBE_POS_Y as usize * cube_outputs;
    (choice * outputs + first, choice * outputs + (first + cube_outputs).min(outputs))
}

/// Returns this cube's matrix, counted from the first that is bound, and which of the row's choices that is. The cube
/// ends here if its matrix is not bound.
#[cube]
fn find_matrix(
    table: &BatchTable,
    chosen: &Array<u32>,
    #[comptime] order: RowOrder,
    #[comptime] bound: Range<usize>,
    #[comptime] axis: Rows,
) -> (usize, usize) {
    let first = comptime![bound.start];
    let count = comptime![bound.len()];
    let z = if comptime![order.matrices == 1 && order.matrices_per_row == 1] {
        0usize.runtime()
    } else {
        CUBE_POS_Z as usize
    };
    // A batch always has a token, and reading the table would delay the first weights.
    if comptime![axis == Rows::Outputs] {
        table.exit_unless_row_exists(0usize, axis);
    }
    if comptime![order.is_routed] {
        await_inputs();
        let matrix = (chosen[z] as usize).min(comptime![order.matrices - 1]) - first;
        if matrix >= count {
            terminate!();
        }
        (matrix, z)
    } else {
        (z, first + z)
    }
}

/// Rounds a row of floats into the GEMV's shared memory.
#[cube]
fn stage_floats(
    input: &Array<Quad<f32>>,
    row: usize,
    staged: &mut Array<u32>,
    warp_max: &mut Array<f32>,
    #[comptime] packed: PackedLayout,
    #[comptime] units: usize,
) {
    pack_row(input, row, staged, PackedRow::staged(packed), &mut warp_max.slice_mut(0usize, UNCHECKED_LEN), units);
}
