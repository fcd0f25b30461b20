//! The packed layout in which tensor cores take activations, and the kernel that rounds rows of floats into it.
//!
//! A *core* (NVIDIA's core matrix) is 8 rows of 16 bytes, and a *chunk* is the cores of 8 rows of one K block. The GEMM
//! reads `[K block][rows / 8][chunk]`, so a block of rows is one copy for each K block, and `wgmma` needs no swizzle.
//! The instruction for K step `s` takes cores `2s` and `2s + 1`, and word `q` of each belongs to quarter `q` of the
//! weights.
//!
//! With int8 or FP8, a further core has the scales as `[group][row]`. Int8 in groups of 32, which alone meets weights
//! with offsets, has another core with the groups' sums. With halves, each row's magnitude follows the last K block.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{DType, Reduction, Rows, Type};

use super::arithmetic::Arithmetic;
use super::row_order::{CORE_ROWS, RowOrder, packed_rows, whole_cores};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::halves::{nearest_e4m3, nearest_halves};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::matmul::activations::{self, Quantised, max_magnitude, quantise};
use crate::kernels::quads::{quad_of_run, view};
use crate::kernels::subwarp::SubWarps;
use crate::weights::layout::{K_BLOCK, QUARTER, QUARTER_QUADS};

const CORE_WORDS: usize = 4 * CORE_ROWS;
const K_BLOCK_QUADS: usize = K_BLOCK / 4;
/// A row of up to this many quads is read once, and held in a cube's registers.
const MAX_REGISTER_QUADS: usize = 7168;

/// The packed layout of rows of `width` activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedLayout {
    pub arithmetic: Arithmetic,
    pub width: usize,
}

impl PackedLayout {
    /// The layout of a value that a row program quantises to int8, or `None` for any other type.
    pub fn of(ty: Type) -> Option<Self> {
        let DType::Int8 { group } = ty.dtype else { return None };
        Some(Self { arithmetic: Arithmetic::Int8 { group }, width: ty.width() })
    }

    /// The words that one row of a value takes in the arena, on a device whose matmuls run on tensor cores.
    pub fn row_words(ty: Type) -> usize {
        Self::of(ty).map_or_else(|| activations::row_words(ty), |packed| packed.bytes(CORE_ROWS) / (4 * CORE_ROWS))
    }

    pub fn k_blocks(self) -> usize {
        self.width.div_ceil(K_BLOCK)
    }

    fn is_halves(self) -> bool {
        self.arithmetic == Arithmetic::Halves
    }

    /// Whether each group's sum is stored beside its scale.
    pub fn has_sums(self) -> bool {
        self.arithmetic == Arithmetic::Int8 { group: QUARTER }
    }

    /// The cores of a chunk.
    fn cores(self) -> usize {
        if self.is_halves() { 2 * QUARTER_QUADS } else { QUARTER_QUADS + 1 + usize::from(self.has_sums()) }
    }

    /// The size of a chunk: eight rows of one K block.
    pub fn chunk_bytes(self) -> usize {
        4 * CORE_WORDS * self.cores()
    }

    /// The size of `rows` packed rows, which must be a multiple of eight.
    pub fn bytes(self, rows: usize) -> usize {
        self.k_blocks() * rows / CORE_ROWS * self.chunk_bytes() + if self.is_halves() { 4 * rows } else { 0 }
    }

    /// The size of one K block of the row that the GEMV stages in shared memory.
    pub fn staged_k_block_bytes(self) -> usize {
        if self.is_halves() { 2 * K_BLOCK } else { K_BLOCK + 32 }
    }

    /// The size of the whole row that the GEMV stages.
    pub fn staged_bytes(self) -> usize {
        self.k_blocks() * self.staged_k_block_bytes() + 16
    }
}

/// The addressing of one row of packed activations.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct PackedRow {
    row: usize,
    /// The number of packed rows, a multiple of eight.
    rows: usize,
    /// Whether it is the GEMV's staged row, whose layout `gemv.cuh` describes.
    #[cube(comptime)]
    is_staged: bool,
    #[cube(comptime)]
    packed: PackedLayout,
}

#[cube]
impl PackedRow {
    /// One of `rows` rows in the GEMM's layout.
    pub fn in_gemm(row: usize, rows: usize, #[comptime] packed: PackedLayout) -> PackedRow {
        PackedRow { row, rows: whole_cores(rows), is_staged: false, packed }
    }

    /// The GEMV's row in shared memory.
    pub fn staged(#[comptime] packed: PackedLayout) -> PackedRow {
        PackedRow { row: 0usize, rows: CORE_ROWS, is_staged: true, packed }
    }

    /// The first word of the row's chunk of a K block, or of the staged K block.
    fn k_block_at(&self, k_block: usize) -> usize {
        if comptime![self.is_staged] {
            k_block * comptime![self.packed.staged_k_block_bytes() / 4]
        } else {
            (k_block * (self.rows / CORE_ROWS) + self.row / CORE_ROWS) * comptime![self.packed.chunk_bytes() / 4]
        }
    }

    /// The row's word of one core of a K block that belongs to `quarter`.
    fn word_at(&self, k_block: usize, core: usize, quarter: usize) -> usize {
        let within = if comptime![self.is_staged] {
            core / 4 * 16 + 4 * quarter + core % 4
        } else {
            core * CORE_WORDS + self.row % CORE_ROWS * 4 + quarter
        };
        self.k_block_at(k_block) + within
    }

    /// The word that holds the row's `quad`th four codes.
    fn codes_at(&self, quad: usize) -> usize {
        let in_block = quad % K_BLOCK_QUADS;
        self.word_at(quad / K_BLOCK_QUADS, in_block / QUARTER_QUADS * 2 + in_block % 2, in_block % QUARTER_QUADS / 2)
    }

    /// The word that holds the scale (`term` 0) or the sum (1) of that quad's group.
    fn term_at(&self, quad: usize, #[comptime] term: usize) -> usize {
        let index = 4 * term + quad % K_BLOCK_QUADS / comptime![self.packed.arithmetic.group() / 4];
        let within = if comptime![self.is_staged] {
            K_BLOCK_QUADS + index
        } else {
            QUARTER_QUADS * CORE_WORDS + index * CORE_ROWS + self.row % CORE_ROWS
        };
        self.k_block_at(quad / K_BLOCK_QUADS) + within
    }

    /// The word that holds the row's magnitude, if it is in halves.
    fn magnitude_at(&self) -> usize {
        let k_blocks = comptime![self.packed.k_blocks()];
        if comptime![self.is_staged] {
            self.k_block_at(k_blocks)
        } else {
            self.rows * comptime![k_blocks * self.packed.chunk_bytes() / (4 * CORE_ROWS)] + self.row
        }
    }

    pub fn store_quantised(&self, output: &mut Array<u32>, quad: usize, quantised: Quantised) {
        output[self.codes_at(quad)] = quantised.codes;
        if quad % comptime![self.packed.arithmetic.group() / 4] == 0 {
            output[self.term_at(quad, 0usize)] = u32::reinterpret(quantised.scale);
            if comptime![self.packed.has_sums()] {
                output[self.term_at(quad, 1usize)] = u32::reinterpret(quantised.sum);
            }
        }
    }

    fn load_quantised(&self, input: &Array<u32>, quad: usize) -> Quantised {
        let sum_term = comptime![usize::from(self.packed.has_sums())];
        Quantised {
            codes: input[self.codes_at(quad)],
            scale: f32::reinterpret(input[self.term_at(quad, 0usize)]),
            sum: f32::reinterpret(input[self.term_at(quad, sum_term)]),
        }
    }

    /// Stores the row's `quad`th four values as halves: the even two in one core, and the odd two in the next.
    fn store_halves(&self, output: &mut Array<u32>, quad: usize, values: Quad<f32>) {
        let in_block = quad % K_BLOCK_QUADS;
        #[unroll]
        for odd in 0..2usize {
            let at = self.word_at(quad / K_BLOCK_QUADS, 2 * (in_block % QUARTER_QUADS) + odd, in_block / QUARTER_QUADS);
            output[at] = nearest_halves(values[odd], values[comptime![odd + 2]]);
        }
    }
}

/// Rounds a row of floats into the packed layout. All `units` of the cube call it, and `warp_max` is shared memory for
/// a float from each warp.
///
/// Halves are first divided by the row's magnitude: the power of two that brings its largest element to between 2¹⁴ and
/// 2¹⁵.
#[cube]
pub(super) fn pack_row(
    input: &Array<Quad<f32>>,
    row: usize,
    output: &mut Array<u32>,
    packed_row: PackedRow,
    warp_max: &mut SliceMut<f32>,
    #[comptime] units: usize,
) {
    let packed = comptime![packed_row.packed];
    let quads = comptime![packed.k_blocks() * K_BLOCK_QUADS];
    let iterations = comptime![quads.div_ceil(units)];
    let fits_registers = comptime![quads <= MAX_REGISTER_QUADS];
    let unit = UNIT_POS_X as usize;
    let subwarps = SubWarps::new(32usize);
    let mut registers = Array::<Quad<f32>>::new(comptime![if fits_registers { iterations } else { 1 }]);
    let mut abs_max = 0.0f32.runtime();
    if comptime![fits_registers || packed.is_halves()] {
        #[unroll(fits_registers)]
        for iteration in 0..iterations {
            let values = quad_of_run::<f32>(
                &view::<f32>(input),
                row,
                (iteration * units + unit).min(quads - 1),
                packed.width,
                quads,
            );
            registers[iteration * comptime![usize::from(fits_registers)]] = values;
            abs_max = abs_max.max(max_magnitude(values));
        }
    }
    let mut inverse = 1.0f32.runtime();
    if comptime![packed.is_halves()] {
        abs_max = subwarps.reduce(abs_max, 32usize, comptime![Reduction::Max]);
        if unit % 32 == 0 {
            warp_max[unit / 32] = abs_max;
        }
        sync_cube();
        abs_max =
            subwarps.reduce(warp_max[(unit % 32).min(comptime![units / 32 - 1])], 32usize, comptime![Reduction::Max]);
        let exponent = (u32::reinterpret(abs_max) >> 23).max(15) - 14;
        inverse = f32::reinterpret((254 - exponent) << 23);
        if unit == 0 {
            output[packed_row.magnitude_at()] = exponent << 23;
        }
    }
    #[unroll(fits_registers)]
    for iteration in 0..iterations {
        let quad = iteration * units + unit;
        if quad < quads {
            let values = if fits_registers {
                registers[iteration]
            } else {
                quad_of_run::<f32>(&view::<f32>(input), row, quad, packed.width, quads)
            };
            if comptime![packed.is_halves()] {
                packed_row.store_halves(output, quad, values * Quad::new(inverse));
            } else if comptime![packed.arithmetic.is_fp8()] {
                packed_row.store_quantised(
                    output,
                    quad,
                    round_to_e4m3(values, &subwarps, comptime![packed.arithmetic.group()]),
                );
            } else {
                packed_row.store_quantised(
                    output,
                    quad,
                    quantise(values, &subwarps, comptime![packed.arithmetic.group()], comptime![packed.has_sums()]),
                );
            }
        }
    }
}

/// Quantises to FP8 with one scale for each `group` values, whose largest becomes 448, the largest E4M3 float.
#[cube]
fn round_to_e4m3(values: Quad<f32>, subwarps: &SubWarps, #[comptime] group: usize) -> Quantised {
    let abs_max = subwarps.reduce(max_magnitude(values), comptime![group / 4], comptime![Reduction::Max]);
    let scaled = values * Quad::new(448.0 / abs_max);
    let codes = nearest_e4m3(scaled[0], scaled[1]) | nearest_e4m3(scaled[2], scaled[3]) << 16;
    Quantised { codes, scale: abs_max / 448.0, sum: 0.0f32 }
}

/// Copies the one row that a row program has quantised into the GEMV's shared memory.
#[cube]
pub(super) fn copy_row(
    input: &Array<u32>,
    output: &mut Array<u32>,
    #[comptime] packed: PackedLayout,
    #[comptime] units: usize,
) {
    let quads = comptime![packed.k_blocks() * K_BLOCK_QUADS];
    let iterations = comptime![quads.div_ceil(units)];
    let unit = UNIT_POS_X as usize;
    let mut loaded = Sequence::<Quantised>::new();
    #[unroll]
    for iteration in 0..iterations {
        loaded.push(
            PackedRow::in_gemm(0usize, 1usize, packed).load_quantised(input, (iteration * units + unit).min(quads - 1)),
        );
    }
    #[unroll]
    for iteration in 0..iterations {
        if iteration * units + unit < quads {
            PackedRow::staged(packed).store_quantised(output, iteration * units + unit, loaded[iteration]);
        }
    }
}

/// One input of a [`PackActivations`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedInput {
    pub packed: PackedLayout,
    /// The matrices that each of the input's rows is multiplied by.
    pub uses: usize,
}

/// Rounds the float inputs of a GEMM, and puts their rows in its order. A cube takes one expanded row of one input.
///
/// Its buffers are the batch table; if rows are routed, each expanded row's packed row from
/// [`SortRows`](super::SortRows); and each input, followed by its packed form.
#[derive(Debug)]
pub(crate) struct PackActivations {
    pub inputs: Vec<PackedInput>,
    pub order: RowOrder,
    pub axis: Rows,
}

impl Kernel for PackActivations {
    fn name(&self) -> &'static str {
        "pack_activations"
    }

    fn describe(&self) -> String {
        let forms = Vec::from_iter(self.inputs.iter().map(|input| input.packed.arithmetic.to_string()));
        format!("rounds rows to {}", forms.join(" and "))
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let packed_row_of = if self.order.is_routed { definition.buffer(Access::Read) } else { table.words.clone() };
        let buffers = Vec::from_iter(self.inputs.iter().map(|_| {
            let floats = definition.buffer(Access::Read);
            (floats, definition.buffer(Access::Write))
        }));
        let scope = definition.scope();
        let warp_max = SharedMemory::__expand_new(scope, UNITS / 32);
        for (index, (&input, (floats, output))) in self.inputs.iter().zip(buffers).enumerate() {
            pack_activations::expand(
                scope,
                table.clone(),
                packed_row_of.clone(),
                floats,
                output,
                warp_max.clone(),
                input,
                index,
                self.order,
                self.axis,
            );
        }
    }
}

#[cube]
fn pack_activations(
    table: &BatchTable,
    packed_row_of: &Array<u32>,
    floats: &Array<Quad<f32>>,
    output: &mut Array<u32>,
    warp_max: &mut SharedMemory<f32>,
    #[comptime] input: PackedInput,
    #[comptime] index: usize,
    #[comptime] order: RowOrder,
    #[comptime] axis: Rows,
) {
    let row = table.cube_row(axis);
    if CUBE_POS_Z as usize == index {
        let rows = table.rows(axis);
        let expanded_row = row * order.matrices_per_row + CUBE_POS_Y as usize;
        let row_index = if comptime![order.is_routed] {
            packed_row_of[expanded_row] as usize
        } else {
            CUBE_POS_Y as usize * whole_cores(rows) + row
        };
        let packed_row = PackedRow::in_gemm(row_index, packed_rows(rows, order), input.packed);
        pack_row(floats, expanded_row / input.uses, output, packed_row, &mut warp_max.to_slice_mut(), UNITS);
    }
}
