//! The GEMV and GEMM of the affine formats.
//!
//! The GEMV multiplies codes as it unpacks them in registers. The GEMM unpacks 256 inputs at a time into L1, and all
//! its rows share that copy, through loops that know no format. In both, the integer sum under each scale is exact, and
//! [`Accumulation::fold`] adds those sums to the float result in ascending order, so both give the same bits. A format
//! with a zero point and no offsets has that taken off the integer sum, where it costs no float operation.
//!
//! Without VNNI, small codes accumulate in 16 bits. Every sum passes through [`Simd::settle`], without which the
//! compiler multiplies ahead and spills sums to the stack.

use bytemuck::{Pod, Zeroable, cast_slice};
use tensorweld_graph::DType;

use super::arithmetic;
use super::codec::{Codec, GROUP, QUADS, zero_point};
use super::panel::{Line, Panel, Scale};
use super::program::trace;
use super::repack::RepackPlan;
use crate::matmul::routines::{Int8Activations, Multiply, Routines};
use crate::matmul::unroll::{halves, panels, unrolled};
use crate::shared::carve;
use crate::simd::{Lanes, Simd};
use crate::tile::{self, PANELS, Prefetcher, TileRow, even_parts, max_tokens_in_registers, prefetch_ahead, with_shape};

/// The number of groups that the GEMM unpacks at a time. They are whole blocks in every format, and fill two thirds of
/// a small L1 cache.
const CHUNK: usize = 8;

/// The scratch memory that these matmuls need, in 32-bit words.
pub(crate) const SCRATCH_WORDS: usize = (CHUNK * size_of::<Unpacked>() + GROUP * size_of::<TileRow>()) / 4;

/// One token's int8 activations for a group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct InputGroup {
    quads: [u32; QUADS],
    scale: f32,
    /// The negated sum of the dequantised values.
    negated_sum: f32,
    /// The sum of the first 16 codes.
    first_half_sum: i32,
    /// The sum of all codes.
    sum: i32,
}

/// The routines for a format, or `None` unless the activations are floats, or int8 in groups of 32.
pub(crate) fn routines<S: Simd, C: Codec>(activations: DType) -> Option<Routines<S>> {
    let multiply: Multiply<S> = match activations {
        DType::Int8 { group: GROUP } => |s, tile, x, y, scratch| match y {
            [y] if const { S::REGISTERS >= 8 } => gemv::<S, C>(s, cast_slice(tile), x.int8(), y),
            _ => Unpacker::of::<C>(s).gemm(cast_slice(tile), x.int8(), y, scratch),
        },
        DType::F32 => |s, tile, x, y, scratch| {
            Unpacker::of::<C>(s).multiply_floats(cast_slice(tile), x.words, x.stride, y, scratch);
        },
        _ => return None,
    };
    // Small codes are the same whether wide ones are signed or not.
    let trace = if const { S::WIDE_BIAS == 0.0 || C::MAX_CODE <= 127 } { trace::<C, false> } else { trace::<C, true> };
    let trace = Box::new(move |_| trace(activations));
    Some(Routines { multiply, repack: RepackPlan::routine(C::FORMAT, C::plan_repack), trace })
}

/// One group of inputs for all 64 outputs of a tile, unpacked into the form that all formats share.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unpacked {
    quads: [TileRow<u32>; QUADS],
    /// The scale and the offset of each half. The second pair is unused if the halves share one.
    scales: [[TileRow; 2]; 2],
}

/// How the integer sum of a group is accumulated, which depends on the format and the instruction set.
#[derive(Clone, Copy)]
struct Accumulation {
    scale_per_16: bool,
    /// The number of quads that [`Simd::dot_narrow`] can add up without overflow, or 0 to use [`Simd::dot_wide`].
    narrow_quads: usize,
    /// The code that stands for zero, unless the format has offsets.
    zero_point: Option<u32>,
}

impl Accumulation {
    const fn of<S: Simd, C: Codec>() -> Self {
        let fitting = 128 / C::MAX_CODE as usize;
        let quads = if C::SCALE_PER_16 { QUADS / 2 } else { QUADS };
        let narrow_quads = match fitting {
            _ if !S::NARROW_IS_QUICKER || fitting == 0 => 0,
            _ if fitting >= quads => quads,
            _ => 1 << fitting.ilog2(),
        };
        Self { zero_point: zero_point::<S, C>(), ..Self::shaped(C::SCALE_PER_16, narrow_quads) }
    }

    /// One with only what decides the shape of a kernel.
    const fn shaped(scale_per_16: bool, narrow_quads: usize) -> Self {
        Self { scale_per_16, narrow_quads, zero_point: None }
    }

    /// The number of weight scales in a group.
    const fn halves(self) -> usize {
        1 + self.scale_per_16 as usize
    }

    /// The number of vectors in a sum. A narrow sum needs a total beside it, unless it takes all the quads under a
    /// scale.
    const fn vectors(self) -> usize {
        if self.narrow_quads == 0 || self.narrow_quads == QUADS >> self.scale_per_16 as usize { 1 } else { 2 }
    }

    /// The most tokens that are multiplied at once.
    const fn tokens<S: Simd>(self) -> usize {
        match self.narrow_quads {
            0 if S::NARROW_IS_QUICKER => 4,
            _ => max_tokens_in_registers::<S>() / self.vectors(),
        }
    }

    /// Adds quad number `quad` to a sum, which is a narrow part and a total, and settles it.
    #[inline(always)]
    fn add<S: Simd>(self, s: S, [part, total]: &mut [S::Ints; 2], quad: usize, codes: S::Ints, bytes: S::Ints) {
        if self.narrow_quads == 0 {
            *total = s.settle(s.dot_wide(*total, codes, bytes));
        } else if (quad + 1).is_multiple_of(self.narrow_quads) {
            let finished = s.finish_narrow(s.dot_narrow(*part, codes, bytes));
            *part = s.splat_word(0);
            *total = s.settle(s.add_words(*total, finished));
        } else {
            *part = s.settle(s.dot_narrow(*part, codes, bytes));
        }
    }

    /// What the zero point adds to the sum under one of the group's weight scales.
    #[inline(always)]
    fn correction<S: Simd>(self, s: S, input: &InputGroup, half: usize) -> S::Ints {
        let sum = match (self.scale_per_16, half) {
            (false, _) => input.sum,
            (true, 0) => input.first_half_sum,
            (true, _) => input.sum.wrapping_sub(input.first_half_sum),
        };
        s.splat_word(self.zero_point.unwrap_or(0).wrapping_neg().wrapping_mul(sum as u32))
    }

    /// An empty sum. One that has a total from the start begins with the correction, for nothing.
    #[inline(always)]
    fn begin<S: Simd>(self, s: S, input: &InputGroup, half: usize) -> [S::Ints; 2] {
        [s.splat_word(0), if self.has_total() { self.correction(s, input, half) } else { s.splat_word(0) }]
    }

    /// The value of a sum that has all of its quads.
    #[inline(always)]
    fn end<S: Simd>(self, s: S, [_, total]: [S::Ints; 2], input: &InputGroup, half: usize) -> S::Ints {
        if self.has_total() { total } else { s.add_words(total, self.correction(s, input, half)) }
    }

    /// Whether a sum's total takes a register while its quads are added.
    const fn has_total(self) -> bool {
        self.narrow_quads == 0 || self.vectors() == 2
    }

    /// Adds one token's group to `y`, given the sum under each of the group's weight scales.
    #[inline(always)]
    fn fold<S: Simd>(
        self,
        s: S,
        y: &mut Lanes,
        sums: [[S::Ints; 2]; 2],
        scales: [Scale<S>; 2],
        has_offsets: bool,
        input: &InputGroup,
    ) {
        let mut scaled = arithmetic::scaled(s, None, self.end(s, sums[0], input, 0), scales[0][0]);
        let mut negated_sums = [input.negated_sum; 2];
        if self.scale_per_16 {
            scaled = arithmetic::scaled(s, Some(scaled), self.end(s, sums[1], input, 1), scales[1][0]);
            let first = input.scale * input.first_half_sum.wrapping_neg() as f32;
            negated_sums = [first, input.negated_sum - first];
        }
        let mut result = s.mul_add(scaled, s.splat(input.scale), s.load(y));
        unrolled!(half in [0 1] => if has_offsets && half < self.halves() {
            result = s.mul_add(s.splat(negated_sums[half]), scales[half][1], result);
        });
        s.store(result, y);
    }
}

/// Prefetches one panel's and group's share of the lines further along the tile, in address order.
#[inline(always)]
fn prefetch_stream<S: Simd, C: Codec>(panel: Panel<'_, S>, group: usize) {
    let share = const { C::BYTES.div_ceil(C::GROUPS * PANELS) };
    let first = (group * PANELS + panel.index) * C::BYTES / (C::GROUPS * PANELS);
    for line in &panel.block[first..][..share] {
        prefetch_ahead(panel.s, line);
    }
}

/// Adds the tile's product with the first row of `x` to `y`.
fn gemv<S: Simd, C: Codec>(s: S, tile: &[Line], x: Int8Activations<'_>, y: &mut TileRow) {
    s.enter(
        #[inline(always)]
        move || {
            let accumulation = const { Accumulation::of::<S, C>() };
            let inputs = cast_slice::<u32, InputGroup>(x.words);
            for (block_index, block) in tile.chunks_exact(C::BYTES).enumerate() {
                for group in 0..C::GROUPS {
                    let input = &inputs[(block_index * C::GROUPS + group) * x.rows + x.first];
                    for (index, y) in y.iter_mut().enumerate() {
                        let panel = Panel { s, block, index };
                        let mut sums = halves!(half => accumulation.begin(s, input, half));
                        prefetch_stream::<S, C>(panel, group);
                        let scales = C::unpack(
                            panel,
                            group,
                            #[inline(always)]
                            |quad, codes| {
                                let sum = &mut sums[usize::from(C::SCALE_PER_16 && quad >= QUADS / 2)];
                                accumulation.add(s, sum, quad, codes, s.splat_word(input.quads[quad]));
                            },
                        );
                        accumulation.fold(s, y, sums, scales, C::ZERO.is_none(), input);
                    }
                }
            }
        },
    );
}

/// Unpacks whole blocks into `buffer`, with one entry for each group.
fn unpack<S: Simd, C: Codec>(s: S, blocks: &[Line], buffer: &mut [Unpacked]) {
    s.enter(
        #[inline(always)]
        move || {
            let blocks = blocks.chunks_exact(C::BYTES);
            for (block, buffer) in blocks.zip(buffer.chunks_exact_mut(C::GROUPS)) {
                for (group, Unpacked { quads, scales }) in buffer.iter_mut().enumerate() {
                    for index in 0..PANELS {
                        let panel = Panel { s, block, index };
                        let halves = C::unpack(
                            panel,
                            group,
                            #[inline(always)]
                            |quad, codes| s.store_words(codes, &mut quads[quad][index]),
                        );
                        for half in 0..=usize::from(C::SCALE_PER_16) {
                            s.store(halves[half][0], &mut scales[half][0][index]);
                            s.store(halves[half][1], &mut scales[half][1][index]);
                        }
                    }
                }
            }
        },
    );
}

/// What the GEMM needs to know about a format. It has no type parameter for the format, so the GEMM is compiled once.
struct Unpacker<S> {
    s: S,
    unpack: fn(S, &[Line], &mut [Unpacked]),
    accumulation: Accumulation,
    /// The lines that unpack to [`CHUNK`] groups.
    chunk_lines: usize,
}

impl<S: Simd> Unpacker<S> {
    pub fn of<C: Codec>(s: S) -> Self {
        let accumulation = const { Accumulation::of::<S, C>() };
        let chunk_lines = const { C::FORMAT.row_bytes(CHUNK * GROUP) };
        Self { s, unpack: unpack::<S, C>, accumulation, chunk_lines }
    }

    fn unpack<'a>(&self, lines: &[Line], buffer: &'a mut [Unpacked]) -> &'a [Unpacked] {
        (self.unpack)(self.s, lines, buffer);
        &buffer[..lines.len() * CHUNK / self.chunk_lines]
    }

    /// Adds the tile's product with each row of `x` to that row of `y`.
    #[inline(never)]
    pub fn gemm(&self, tile: &[Line], x: Int8Activations<'_>, y: &mut [TileRow], mut scratch: &mut [f32]) {
        let multiply = match (self.accumulation.scale_per_16, self.accumulation.narrow_quads) {
            (false, 8) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, false, 8>,
            (false, 4) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, false, 4>,
            (false, 1..) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, false, 1>,
            (true, 4) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, true, 4>,
            (true, 2) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, true, 2>,
            (true, 1..) if const { S::NARROW_IS_QUICKER } => gemm_chunk::<S, true, 1>,
            (false, _) => gemm_chunk::<S, false, 0>,
            (true, _) => gemm_chunk::<S, true, 0>,
        };
        let buffer = carve(&mut scratch, CHUNK);
        let passes = y.len().div_ceil(self.accumulation.tokens::<S>());
        for (chunk, lines) in tile.chunks(self.chunk_lines).enumerate() {
            let unpacked = self.unpack(lines, buffer);
            let inputs = &cast_slice(x.words)[chunk * CHUNK * x.rows + x.first..];
            for (rows, prefetcher) in even_parts(y.len(), passes).zip(Prefetcher::shares(lines, passes, CHUNK * PANELS))
            {
                let chunk = Chunk { groups: unpacked, zero_point: self.accumulation.zero_point };
                multiply(self.s, chunk, &inputs[rows.start..], x.rows, &mut y[rows], prefetcher);
            }
        }
    }

    /// Multiplies the tile by float activations, whose rows are `stride` apart. Each group is dequantised into L1
    /// first.
    #[inline(never)]
    pub fn multiply_floats(&self, tile: &[Line], x: &[f32], stride: usize, y: &mut [TileRow], mut scratch: &mut [f32]) {
        let buffer = carve(&mut scratch, CHUNK);
        let floats = carve(&mut scratch, GROUP);
        for (chunk, lines) in tile.chunks(self.chunk_lines).enumerate() {
            for (group, unpacked) in self.unpack(lines, buffer).iter().enumerate() {
                dequantise(self.s, unpacked, self.accumulation.scale_per_16, floats);
                tile::multiply::<S, f32>(self.s, floats, &x[(chunk * CHUNK + group) * GROUP..], stride, y);
            }
        }
    }
}

/// The groups that the GEMM has unpacked, with their format's [zero point](Accumulation::zero_point).
#[derive(Clone, Copy)]
struct Chunk<'a> {
    groups: &'a [Unpacked],
    zero_point: Option<u32>,
}

/// Multiplies unpacked groups by as many tokens as fit in registers. Each group's `inputs` lie `stride` entries after
/// the previous group's.
fn gemm_chunk<S: Simd, const SCALE_PER_16: bool, const NARROW_QUADS: usize>(
    s: S,
    chunk: Chunk<'_>,
    inputs: &[InputGroup],
    stride: usize,
    y: &mut [TileRow],
    prefetcher: Prefetcher,
) {
    with_shape!(
        S, y.len(), up to Accumulation::shaped(SCALE_PER_16, NARROW_QUADS).tokens::<S>(),
        extra 1 + (Accumulation::shaped(SCALE_PER_16, NARROW_QUADS).vectors() - 1 + SCALE_PER_16 as usize) * T,
        |P, T| gemm_in_registers::<S, SCALE_PER_16, NARROW_QUADS, P, T>(s, chunk, inputs, stride, y, prefetcher)
    );
}

/// The GEMM's microkernel. It keeps the sums of `T` tokens and `P` panels in registers.
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn gemm_in_registers<S: Simd, const SCALE_PER_16: bool, const NARROW_QUADS: usize, const P: usize, const T: usize>(
    s: S,
    chunk: Chunk<'_>,
    inputs: &[InputGroup],
    stride: usize,
    y: &mut [TileRow],
    mut prefetcher: Prefetcher,
) {
    s.enter(
        #[inline(always)]
        move || {
            let accumulation =
                Accumulation { zero_point: chunk.zero_point, ..Accumulation::shaped(SCALE_PER_16, NARROW_QUADS) };
            let y = &mut y[..T];
            for (group, Unpacked { quads, scales }) in chunk.groups.iter().enumerate() {
                let inputs = &inputs[group * stride..][..T];
                for line in 0..size_of_val(inputs).div_ceil(64) {
                    s.prefetch(inputs.as_ptr_range().end.cast::<u8>().wrapping_add(64 * line + 32));
                }
                for pass in 0..PANELS / P {
                    prefetcher.advance(s, P);
                    let mut sums = [[[[s.splat_word(0); 2]; P]; T]; 2];
                    // Loops would be too large to unroll, and would keep the sums in memory.
                    unrolled!(quad in quads => {
                        let per_half = QUADS / accumulation.halves();
                        let codes = panels!(s, |p| s.load_words(&quads[quad][pass * P + p]));
                        unrolled!(t in tokens => if t < T {
                            let sums = &mut sums[quad / per_half][t];
                            if quad.is_multiple_of(per_half) {
                                *sums = [accumulation.begin(s, &inputs[t], quad / per_half); P];
                            }
                            let bytes = s.splat_word(inputs[t].quads[quad]);
                            for p in 0..P {
                                accumulation.add(s, &mut sums[p], quad % per_half, codes[p], bytes);
                            }
                        });
                    });
                    // Each way has code of its own, so that one branch serves all sums.
                    unrolled!(has_offsets in [0 1] => if (has_offsets == 1) == chunk.zero_point.is_none() {
                        unrolled!(p in [0 1 2 3] => if p < P {
                            let panel = pass * P + p;
                            let scales = halves!(half => halves!(term => s.load(&scales[half][term][panel])));
                            unrolled!(t in tokens => if t < T {
                                let sums = halves!(half => sums[half][t][p]);
                                accumulation.fold(s, &mut y[t][panel], sums, scales, has_offsets == 1, &inputs[t]);
                            });
                        });
                    });
                }
            }
        },
    );
}

/// Turns an unpacked group into one row of float weights for each input.
fn dequantise<S: Simd>(s: S, unpacked: &Unpacked, scale_per_16: bool, floats: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for (input, row) in floats.iter_mut().enumerate() {
                let [scale, offset] = &unpacked.scales[usize::from(scale_per_16 && input >= GROUP / 2)];
                for (panel, weights) in row.iter_mut().enumerate() {
                    let quad = s.load_words(&unpacked.quads[input / 4][panel]);
                    let scale = [s.load(&scale[panel]), s.load(&offset[panel])];
                    s.store(arithmetic::weight(s, quad, input % 4, scale), weights);
                }
            }
        },
    );
}
