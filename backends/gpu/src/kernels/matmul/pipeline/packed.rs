//! Activations as tensor cores take them, and the kernel that rounds rows of floats into that form.
//!
//! A *core* is 8 rows of 16 bytes, and a *chunk* is the cores of 8 rows of one span. The GEMM reads `[span][rows / 8]
//! [chunk]`, so a block of rows is one copy for each span, and `wgmma` needs no swizzle. Step `s` of an instruction takes
//! cores `2s` and `2s + 1`, and word `q` of each belongs to quarter `q` of the weights.
//!
//! With bytes, a further core has the scales as `[group][row]`. Groups of 32 in int8, which alone meet weights with
//! offsets, have another with their sums. With halves, each row's magnitude follows the last span.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{DType, Reduction, Rows, Type};

use super::Arithmetic;
use super::sort::{RowOrder, packed_rows};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::halves::{nearest_e4m3, nearest_halves};
use crate::kernels::matmul::activations::{self, Quantised, magnitude, quantise};
use crate::kernels::quads::{quad_of_run, view};
use crate::kernels::table::Table;
use crate::kernels::team::Teams;
use crate::weights::layout::{QUARTER, SLOTS, SPAN};

/// The rows of a core.
pub(crate) const CORE_ROWS: usize = 8;
const CORE_WORDS: usize = 4 * CORE_ROWS;
const SPAN_QUADS: usize = SPAN / 4;
/// A row of up to this many quads is read once, and held in a cube's registers.
const MAX_HELD_QUADS: usize = 7168;

/// The form of some activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Packed {
    pub arithmetic: Arithmetic,
    pub width: usize,
}

impl Packed {
    /// That of a value which a row program quantises.
    pub fn of(ty: Type) -> Option<Self> {
        let DType::Int8 { group } = ty.dtype else { return None };
        Some(Self { arithmetic: Arithmetic::Int8 { group }, width: ty.width() })
    }

    /// The 32-bit words of a value's row, on a device whose products are pipelines.
    pub fn row_words(ty: Type) -> usize {
        Self::of(ty).map_or_else(|| activations::row_words(ty), |packed| packed.bytes(CORE_ROWS) / (4 * CORE_ROWS))
    }

    pub fn spans(self) -> usize {
        self.width.div_ceil(SPAN)
    }

    fn is_halves(self) -> bool {
        self.arithmetic == Arithmetic::Halves
    }

    pub fn has_sums(self) -> bool {
        self.arithmetic == Arithmetic::Int8 { group: QUARTER }
    }

    fn cores(self) -> usize {
        if self.is_halves() { 2 * SLOTS } else { SLOTS + 1 + usize::from(self.has_sums()) }
    }

    pub fn chunk_bytes(self) -> usize {
        4 * CORE_WORDS * self.cores()
    }

    /// For a multiple of eight rows.
    pub fn bytes(self, rows: usize) -> usize {
        self.spans() * rows / CORE_ROWS * self.chunk_bytes() + if self.is_halves() { 4 * rows } else { 0 }
    }

    /// The size of a span of the one row that the GEMV keeps in shared memory.
    pub fn staged_span_bytes(self) -> usize {
        if self.is_halves() { 2 * SPAN } else { SPAN + 32 }
    }

    /// That of the whole row.
    pub fn staged_bytes(self) -> usize {
        self.spans() * self.staged_span_bytes() + 16
    }
}

/// Where one row's words lie.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Place {
    row: usize,
    /// How many there are, a multiple of eight.
    rows: usize,
    /// Whether it is the GEMV's row, which `gemv.cuh` describes.
    #[cube(comptime)]
    is_staged: bool,
    #[cube(comptime)]
    packed: Packed,
}

#[cube]
impl Place {
    /// One of `rows` in the GEMM's form.
    pub fn among(row: usize, rows: usize, #[comptime] packed: Packed) -> Place {
        Place { row, rows: whole_cores(rows), is_staged: false, packed }
    }

    pub fn staged(#[comptime] packed: Packed) -> Place {
        Place { row: 0usize, rows: CORE_ROWS, is_staged: true, packed }
    }

    /// The first word of the row's chunk, or of its staged span.
    fn span_at(&self, span: usize) -> usize {
        if comptime![self.is_staged] {
            span * comptime![self.packed.staged_span_bytes() / 4]
        } else {
            (span * (self.rows / CORE_ROWS) + self.row / CORE_ROWS) * comptime![self.packed.chunk_bytes() / 4]
        }
    }

    fn word_at(&self, span: usize, core: usize, quarter: usize) -> usize {
        let within = if comptime![self.is_staged] {
            core / 4 * 16 + 4 * quarter + core % 4
        } else {
            core * CORE_WORDS + self.row % CORE_ROWS * 4 + quarter
        };
        self.span_at(span) + within
    }

    /// Where the row's `quad`th four bytes lie.
    fn codes_at(&self, quad: usize) -> usize {
        let nth = quad % SPAN_QUADS;
        self.word_at(quad / SPAN_QUADS, nth / SLOTS * 2 + nth % 2, nth % SLOTS / 2)
    }

    /// Where the scale (0) or the sum (1) of that quad's group lies.
    fn term_at(&self, quad: usize, #[comptime] term: usize) -> usize {
        let index = 4 * term + quad % SPAN_QUADS / comptime![self.packed.arithmetic.group() / 4];
        let within = if comptime![self.is_staged] {
            SPAN_QUADS + index
        } else {
            SLOTS * CORE_WORDS + index * CORE_ROWS + self.row % CORE_ROWS
        };
        self.span_at(quad / SPAN_QUADS) + within
    }

    fn magnitude_at(&self) -> usize {
        let spans = comptime![self.packed.spans()];
        if comptime![self.is_staged] {
            self.span_at(spans)
        } else {
            self.rows * comptime![spans * self.packed.chunk_bytes() / (4 * CORE_ROWS)] + self.row
        }
    }

    pub fn store_bytes(&self, to: &mut Array<u32>, quad: usize, bytes: Quantised) {
        to[self.codes_at(quad)] = bytes.codes;
        if quad % comptime![self.packed.arithmetic.group() / 4] == 0 {
            to[self.term_at(quad, 0usize)] = u32::reinterpret(bytes.scale);
            if comptime![self.packed.has_sums()] {
                to[self.term_at(quad, 1usize)] = u32::reinterpret(bytes.sum);
            }
        }
    }

    fn load_bytes(&self, from: &Array<u32>, quad: usize) -> Quantised {
        let sum_term = comptime![usize::from(self.packed.has_sums())];
        Quantised {
            codes: from[self.codes_at(quad)],
            scale: f32::reinterpret(from[self.term_at(quad, 0usize)]),
            sum: f32::reinterpret(from[self.term_at(quad, sum_term)]),
        }
    }

    fn store_halves(&self, to: &mut Array<u32>, quad: usize, x: Quad<f32>) {
        let nth = quad % SPAN_QUADS;
        #[unroll]
        for odd in 0..2usize {
            let at = self.word_at(quad / SPAN_QUADS, 2 * (nth % SLOTS) + odd, nth / SLOTS);
            to[at] = nearest_halves(x[odd], x[comptime![odd + 2]]);
        }
    }
}

/// A number of rows, rounded up to whole cores.
#[cube]
pub(super) fn whole_cores(rows: usize) -> usize {
    (rows + comptime![CORE_ROWS - 1]) / CORE_ROWS * CORE_ROWS
}

/// Rounds a row of floats. All `units` of the cube call it, and `peaks` is shared memory for a float from each warp.
///
/// Halves are divided by the power of two that brings the row's largest to between 2¹⁴ and 2¹⁵.
#[cube]
pub(super) fn pack_row(
    from: &Array<Quad<f32>>,
    row: usize,
    to: &mut Array<u32>,
    place: Place,
    peaks: &mut SliceMut<f32>,
    #[comptime] units: usize,
) {
    let packed = comptime![place.packed];
    let quads = comptime![packed.spans() * SPAN_QUADS];
    let turns = comptime![quads.div_ceil(units)];
    let is_held = comptime![quads <= MAX_HELD_QUADS];
    let unit = UNIT_POS_X as usize;
    let teams = Teams::new(32usize);
    let mut held = Array::<Quad<f32>>::new(comptime![if is_held { turns } else { 1 }]);
    let mut peak = 0.0f32.runtime();
    if comptime![is_held || packed.is_halves()] {
        #[unroll(is_held)]
        for turn in 0..turns {
            let x =
                quad_of_run::<f32>(&view::<f32>(from), row, (turn * units + unit).min(quads - 1), packed.width, quads);
            held[turn * comptime![usize::from(is_held)]] = x;
            peak = peak.max(magnitude(x));
        }
    }
    let mut inverse = 1.0f32.runtime();
    if comptime![packed.is_halves()] {
        peak = teams.fold(peak, 32usize, comptime![Reduction::Max]);
        if unit % 32 == 0 {
            peaks[unit / 32] = peak;
        }
        sync_cube();
        peak = teams.fold(peaks[(unit % 32).min(comptime![units / 32 - 1])], 32usize, comptime![Reduction::Max]);
        let exponent = (u32::reinterpret(peak) >> 23).max(15) - 14;
        inverse = f32::reinterpret((254 - exponent) << 23);
        if unit == 0 {
            to[place.magnitude_at()] = exponent << 23;
        }
    }
    #[unroll(is_held)]
    for turn in 0..turns {
        let quad = turn * units + unit;
        if quad < quads {
            let x = if is_held {
                held[turn]
            } else {
                quad_of_run::<f32>(&view::<f32>(from), row, quad, packed.width, quads)
            };
            if comptime![packed.is_halves()] {
                place.store_halves(to, quad, x * Quad::new(inverse));
            } else if comptime![packed.arithmetic.is_fp8()] {
                place.store_bytes(to, quad, round_to_e4m3(x, &teams, comptime![packed.arithmetic.group()]));
            } else {
                place.store_bytes(
                    to,
                    quad,
                    quantise(x, &teams, comptime![packed.arithmetic.group()], comptime![packed.has_sums()]),
                );
            }
        }
    }
}

/// The largest of a group becomes 448, the largest E4M3 float.
#[cube]
fn round_to_e4m3(x: Quad<f32>, teams: &Teams, #[comptime] group: usize) -> Quantised {
    let peak = teams.fold(magnitude(x), comptime![group / 4], comptime![Reduction::Max]);
    let scaled = x * Quad::new(448.0 / peak);
    let codes = nearest_e4m3(scaled[0], scaled[1]) | nearest_e4m3(scaled[2], scaled[3]) << 16;
    Quantised { codes, scale: peak / 448.0, sum: 0.0f32 }
}

/// Copies the only row that a row program has quantised to where the GEMV stages it.
#[cube]
pub(super) fn copy_row(from: &Array<u32>, to: &mut Array<u32>, #[comptime] packed: Packed, #[comptime] units: usize) {
    let quads = comptime![packed.spans() * SPAN_QUADS];
    let turns = comptime![quads.div_ceil(units)];
    let unit = UNIT_POS_X as usize;
    let mut loaded = Sequence::<Quantised>::new();
    #[unroll]
    for turn in 0..turns {
        loaded.push(Place::among(0usize, 1usize, packed).load_bytes(from, (turn * units + unit).min(quads - 1)));
    }
    #[unroll]
    for turn in 0..turns {
        if turn * units + unit < quads {
            Place::staged(packed).store_bytes(to, turn * units + unit, loaded[turn]);
        }
    }
}

/// One input of a [`Pack`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PackedInput {
    pub packed: Packed,
    /// The slots that each of its rows serves.
    pub uses: usize,
}

/// Rounds the inputs of a GEMM, and puts their rows in its order. A cube takes one slot of one row of one input.
///
/// Its buffers are the table, the places that [`SortRows`](super::sort::SortRows) gave if rows are routed, and each
/// input with its packed form.
#[derive(Debug)]
pub(crate) struct Pack {
    pub inputs: Vec<PackedInput>,
    pub order: RowOrder,
    pub axis: Rows,
}

impl Kernel for Pack {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn describe(&self) -> String {
        let forms = Vec::from_iter(self.inputs.iter().map(|input| input.packed.arithmetic.to_string()));
        format!("rounds rows to {}", forms.join(" and "))
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let places = if self.order.is_routed { definition.buffer(Access::Read) } else { table.words.clone() };
        let buffers = Vec::from_iter(self.inputs.iter().map(|_| {
            let from = definition.buffer(Access::Read);
            (from, definition.buffer(Access::Write))
        }));
        let scope = definition.scope();
        let peaks = SharedMemory::__expand_new(scope, UNITS / 32);
        for (index, (&input, (from, to))) in self.inputs.iter().zip(buffers).enumerate() {
            pack::expand(
                scope,
                table.clone(),
                places.clone(),
                from,
                to,
                peaks.clone(),
                input,
                index,
                self.order,
                self.axis,
            );
        }
    }
}

#[cube]
fn pack(
    table: &Table,
    places: &Array<u32>,
    from: &Array<Quad<f32>>,
    to: &mut Array<u32>,
    peaks: &mut SharedMemory<f32>,
    #[comptime] input: PackedInput,
    #[comptime] index: usize,
    #[comptime] order: RowOrder,
    #[comptime] axis: Rows,
) {
    let row = table.own_row(axis);
    if CUBE_POS_Z as usize == index {
        let rows = table.rows(axis);
        let pair = row * order.slots + CUBE_POS_Y as usize;
        let packed_row = if comptime![order.is_routed] {
            places[pair] as usize
        } else {
            CUBE_POS_Y as usize * whole_cores(rows) + row
        };
        let place = Place::among(packed_row, packed_rows(rows, order), input.packed);
        pack_row(from, pair / input.uses, to, place, &mut peaks.to_slice_mut(), UNITS);
    }
}
