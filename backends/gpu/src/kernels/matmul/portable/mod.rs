//! The portable matmul, written wholly in cubecl, for every GPU. The matmuls of a step mostly share one launch, whose
//! cubes are shared out among its results.
//!
//! K is cut into *splits* (split-K) at points that depend only on the weight's shape and the device. Each split is
//! summed from zero, first input to last, and the splits are added in order. The [`gemv`] runs them in parallel and
//! the [`gemm`] one after another, so both give the same bits.

mod dot;
mod gemm;
mod gemv;
mod rows;
mod simdgroup;
mod slice;
mod spec;

use std::ops::Range;

use cubecl::prelude::*;
use gemm::GemmShared;
use rows::RowBlock;
pub(crate) use rows::RowRouting;
use slice::OutputSlice;
use spec::{DotMethod, GEMM_ROWS, GEMM_TILES, MAX_SPLITS};
pub(crate) use spec::{MatmulSpec, SliceSpec};
use tensorweld_codegen::Bucket;
use tensorweld_driver::{Access, Language, Target};
use tensorweld_graph::Rows;

use crate::definition::{Definition, Kernel, Start};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::quads::UNCHECKED_LEN;
use crate::weights::layout::TILE;

/// The rows that a cube of the GEMV takes of narrow slices, in a large batch.
const NARROW_ROWS: usize = 8;

/// The stack of matrices, experts or heads, that a launch multiplies by. A plain weight is a stack of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Stack {
    pub routing: RowRouting,
    /// The matrices that each row is multiplied by, each of which gives a row of the result.
    pub matrices_per_row: usize,
    /// The matrices in the whole stack.
    pub matrices: usize,
    /// The matrices whose buffers this launch binds.
    pub bound: Range<usize>,
}

/// The cubes of a launch.
pub(crate) struct MatmulGrid {
    /// The rows for which there is one cube on the x axis.
    pub rows_per_cube: usize,
    /// The cubes that share out the outputs.
    pub y: usize,
    /// The cubes that share out the matrices.
    pub z: usize,
}

/// The portable GEMV or GEMM. Its buffers are the batch table; if rows are routed, the chosen experts or the rows
/// sorted by them; and those of each [`OutputSlice`].
#[derive(Debug)]
pub(crate) struct PortableMatmul {
    slices: Vec<SliceSpec>,
    stack: Stack,
    axis: Rows,
    /// The rows that a cube takes.
    rows: usize,
    /// Whether it runs as the [`gemm`]. Otherwise it runs as the [`gemv`].
    is_gemm: bool,
}

impl PortableMatmul {
    /// Chooses between the GEMV and the GEMM, for batches of up to `max_rows`.
    pub fn new(slices: Vec<SliceSpec>, stack: Stack, axis: Rows, max_rows: usize) -> Self {
        let mut kernel = Self { slices, stack, axis, rows: 1, is_gemm: false };
        let routing = kernel.stack.routing;
        if routing == RowRouting::Dense && kernel.slices.iter().all(SliceSpec::is_narrow) {
            kernel.rows = if max_rows > Bucket::SMALL_BATCH { NARROW_ROWS } else { 1 };
        } else if max_rows > Bucket::SMALL_BATCH {
            kernel.rows = GEMM_ROWS;
            kernel.is_gemm = true;
        } else if max_rows > 1 && routing != RowRouting::PerRow {
            kernel.rows = 4;
        }
        kernel
    }

    fn matmuls(&self) -> impl Iterator<Item = &MatmulSpec> {
        self.slices.iter().flat_map(|slice| &slice.matmuls)
    }

    fn uses(&self, method: DotMethod) -> bool {
        self.matmuls().any(|matmul| matmul.method == method)
    }

    fn tiles_per_cube(&self) -> usize {
        if self.is_gemm { GEMM_TILES } else { 1 }
    }

    fn slice_cubes(&self, slice: &SliceSpec) -> usize {
        slice.tiles.len().div_ceil(self.tiles_per_cube())
    }

    pub fn grid(&self) -> MatmulGrid {
        let Stack { routing, matrices_per_row, matrices, bound } = &self.stack;
        let y = self.slices.iter().map(|slice| self.slice_cubes(slice)).sum();
        match routing {
            RowRouting::Dense => MatmulGrid { rows_per_cube: self.rows, y, z: bound.len() },
            RowRouting::PerRow => MatmulGrid { rows_per_cube: self.rows, y, z: *matrices_per_row },
            RowRouting::SortedByExpert => {
                // An expert with more than four times its share of the rows takes its blocks in a loop.
                let rows_per_cube = self.rows * (matrices / (4 * matrices_per_row)).max(1);
                MatmulGrid { rows_per_cube, y, z: bound.len() }
            }
        }
    }
}

impl Kernel for PortableMatmul {
    fn name(&self) -> &'static str {
        match self.is_gemm {
            true => "portable_gemm",
            false if self.slices.iter().all(SliceSpec::is_narrow) => "portable_gemv_narrow",
            false => "portable_gemv",
        }
    }

    fn describe(&self) -> String {
        let matmul = |matmul: &MatmulSpec| {
            let method = match matmul.method {
                DotMethod::Simdgroup => "simdgroup matrices",
                DotMethod::IntDot => "integer dots",
                DotMethod::Floats => "floats",
            };
            format!("{} by {method} in {} splits", matmul.layout.format, matmul.splits())
        };
        let outputs = self.tiles_per_cube() * TILE;
        let matmuls: Vec<String> = self.matmuls().map(matmul).collect();
        format!("{outputs} outputs by {} rows per cube; {}", self.rows, matmuls.join(", "))
    }

    fn language(&self, target: Target) -> Language {
        if target.language == Language::Wgsl && self.uses(DotMethod::Simdgroup) {
            Language::Msl
        } else {
            target.language
        }
    }

    fn start(&self) -> Start {
        match self.stack.routing {
            _ if self.is_gemm => Start::Late,
            RowRouting::Dense => Start::WaitsInBody,
            _ => Start::WaitsFirst,
        }
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let expert_rows = match self.stack.routing {
            RowRouting::Dense => table.words.clone(),
            _ => definition.buffer(Access::Read),
        };
        let slices = definition.sequence(&self.slices, OutputSlice::declare);
        let config = GridConfig {
            cubes: self.slices.iter().map(|slice| self.slice_cubes(slice)).collect(),
            stack: self.stack.clone(),
            axis: self.axis,
            rows: self.rows,
            is_gemm: self.is_gemm,
            buffers: if self.uses(DotMethod::Simdgroup) { 1 } else { 2 },
        };
        matmuls::expand(definition.scope(), table, expert_rows, slices, config);
    }
}

/// What the kernel's body needs to know of its grid, at compile time.
#[derive(Clone)]
struct GridConfig {
    /// The cubes on the y axis that take each slice.
    cubes: Vec<usize>,
    is_gemm: bool,
    stack: Stack,
    axis: Rows,
    rows: usize,
    /// The K tiles that the GEMM holds in shared memory at once.
    buffers: usize,
}

/// Finds this cube's matrix and its blocks of rows, and multiplies them.
#[cube]
fn matmuls(
    table: &BatchTable,
    expert_rows: &Array<u32>,
    slices: &mut Sequence<OutputSlice>,
    #[comptime] config: GridConfig,
) {
    let routing = comptime![config.stack.routing];
    let matrices_per_row = comptime![config.stack.matrices_per_row];
    let first_matrix = comptime![config.stack.bound.start];
    let expert_rows = expert_rows.slice(0usize, UNCHECKED_LEN);
    let rows = table.rows(config.axis);
    let first_row = CUBE_POS_X as usize * config.rows;
    let z = CUBE_POS_Z as usize;
    table.exit_unless_row_exists(first_row, config.axis);
    if comptime![routing == RowRouting::SortedByExpert] {
        let start = expert_rows[2 * (first_matrix + z)] as usize;
        let end = expert_rows[2 * (first_matrix + z) + 1] as usize;
        for first in range_stepped(start + first_row, end, CUBE_COUNT_X as usize * config.rows) {
            let block =
                RowBlock { matrix: z, first, rows_after: end - 1 - first, expert_rows, routing, matrices_per_row };
            multiply(slices, &block, table.opaque_one(), comptime![config.clone()]);
        }
    } else if comptime![routing == RowRouting::PerRow] {
        let first = first_row * matrices_per_row + z;
        let matrix = (expert_rows[first] as usize).min(comptime![config.stack.matrices - 1]) - first_matrix;
        if matrix < comptime![config.stack.bound.len()] {
            multiply(
                slices,
                &RowBlock { matrix, first, rows_after: 0usize, expert_rows, routing, matrices_per_row },
                table.opaque_one(),
                config,
            );
        }
    } else {
        let matrix = if comptime![matrices_per_row == 1] { 0usize.runtime() } else { z };
        let first = first_row * matrices_per_row + first_matrix + matrix;
        let rows_after = if comptime![config.rows == 1] { 0usize.runtime() } else { rows - 1 - first_row };
        multiply(
            slices,
            &RowBlock { matrix, first, rows_after, expert_rows, routing, matrices_per_row },
            table.opaque_one(),
            config,
        );
    }
}

/// Computes this cube's outputs, for one block of rows.
#[cube]
fn multiply(slices: &mut Sequence<OutputSlice>, block: &RowBlock, one: f32, #[comptime] config: GridConfig) {
    let cube = CUBE_POS_Y as usize;
    let gemm_shared = GemmShared::new(config.buffers, config.rows);
    let mut partials = SharedMemory::<f32>::new(comptime![MAX_SPLITS * config.rows * TILE]);
    #[unroll]
    for index in 0..slices.len() {
        let first = comptime![config.cubes[..index].iter().sum::<usize>()];
        if cube - first < comptime![config.cubes[index]] {
            if comptime![config.is_gemm] {
                gemm::multiply(slices.index_mut(index), cube - first, block, one, &gemm_shared);
            } else {
                gemv::multiply(slices.index_mut(index), cube - first, block, one, &mut partials, config.rows);
            }
        }
    }
}
