//! The GEMV and GEMM of the affine formats.
//!
//! The GEMV multiplies codes as it unpacks them in registers. The GEMM unpacks 256 inputs at a time into L1, and all
//! its rows share that copy, through loops that know no format. In both, the integer sum under each scale is exact, and
//! [`arithmetic::fold`] adds those sums to the float result in ascending order, so both give the same bits.
//!
//! Without VNNI, small codes accumulate in 16 bits. Every sum passes through [`Simd::settle`], without which the
//! compiler multiplies ahead and spills sums to the stack.

use bytemuck::{Pod, Zeroable, cast_slice};
use tensorweld_graph::DType;

use super::arithmetic;
use super::codec::{Codec, GROUP, QUADS};
use super::panel::{Line, Panel, Scale};
use super::program::trace;
use super::repack::RepackPlan;
use crate::matmul::routines::{Int8Activations, Multiply, Routines};
use crate::matmul::unroll::{panels, unrolled};
use crate::shared::carve;
use crate::simd::Simd;
use crate::tile::{self, PANELS, Prefetcher, TileRow, even_parts, max_tokens_in_registers, prefetch_ahead, with_shape};

/// The number of groups that the GEMM unpacks at a time. They are whole blocks in every format, and fill two thirds of
/// a small L1 cache.
const CHUNK: usize = 8;

/// The scratch memory that these matmuls need, in 32-bit words.
pub(crate) const SCRATCH_WORDS: usize = (CHUNK * size_of::<Unpacked>() + GROUP * size_of::<TileRow>()) / 4;

/// One token's int8 activations for a group: its eight quads, its scale, and the negated sum of its dequantised values.
type InputGroup = [u32; QUADS + 2];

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
        Self { scale_per_16: C::SCALE_PER_16, narrow_quads }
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

    /// The negated sum of the dequantised activations under each of the group's weight scales. It multiplies the
    /// offset.
    #[inline(always)]
    fn negated_sums(self, input: &InputGroup) -> [f32; 2] {
        let scale = f32::from_bits(input[QUADS]);
        let whole = f32::from_bits(input[QUADS + 1]);
        if !self.scale_per_16 {
            return [whole, 0.0];
        }
        // Each byte is biased by 128 and joins one of four halfwords, which a multiplication then adds up in the
        // highest.
        const EVEN_BYTES: u64 = 0x00FF_00FF_00FF_00FF;
        let pairs = |quad: usize| {
            let biased = (u64::from(input[quad + 1]) << 32 | u64::from(input[quad])) ^ 0x8080_8080_8080_8080;
            (biased & EVEN_BYTES) + (biased >> 8 & EVEN_BYTES)
        };
        let biased = ((pairs(0) + pairs(2)).wrapping_mul(0x0001_0001_0001_0001) >> 48) as i32;
        let first = scale * (GROUP as i32 / 2 * 128 - biased) as f32;
        [first, whole - first]
    }
}

/// Does what [`arithmetic::fold`] does, for one token's group.
#[inline(always)]
fn fold<S: Simd>(s: S, y: S::Floats, sum: S::Ints, scale: Scale<S>, input: &InputGroup, negated_sum: f32) -> S::Floats {
    arithmetic::fold(s, y, sum, scale, s.splat(f32::from_bits(input[QUADS])), s.splat(negated_sum))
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
                    let negated_sums = accumulation.negated_sums(input);
                    for (index, y) in y.iter_mut().enumerate() {
                        let panel = Panel { s, block, index };
                        let mut sums = [[s.splat_word(0); 2]; 2];
                        prefetch_stream::<S, C>(panel, group);
                        let scales = C::unpack(
                            panel,
                            group,
                            #[inline(always)]
                            |quad, codes| {
                                let sum = &mut sums[usize::from(C::SCALE_PER_16 && quad >= QUADS / 2)];
                                accumulation.add(s, sum, quad, codes, s.splat_word(input[quad]));
                            },
                        );
                        let mut result = fold(s, s.load(y), sums[0][1], scales[0], input, negated_sums[0]);
                        if C::SCALE_PER_16 {
                            result = fold(s, result, sums[1][1], scales[1], input, negated_sums[1]);
                        }
                        s.store(result, y);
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
                multiply(self.s, unpacked, &inputs[rows.start..], x.rows, &mut y[rows], prefetcher);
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

/// Multiplies unpacked groups by as many tokens as fit in registers. Each group's `inputs` lie `stride` entries after
/// the previous group's.
fn gemm_chunk<S: Simd, const SCALE_PER_16: bool, const NARROW_QUADS: usize>(
    s: S,
    chunk: &[Unpacked],
    inputs: &[InputGroup],
    stride: usize,
    y: &mut [TileRow],
    prefetcher: Prefetcher,
) {
    with_shape!(
        S, y.len(), up to Accumulation { scale_per_16: SCALE_PER_16, narrow_quads: NARROW_QUADS }.tokens::<S>(),
        extra 1 + (Accumulation { scale_per_16: SCALE_PER_16, narrow_quads: NARROW_QUADS }.vectors() - 1) * T,
        |P, T| gemm_in_registers::<S, SCALE_PER_16, NARROW_QUADS, P, T>(s, chunk, inputs, stride, y, prefetcher)
    );
}

/// The GEMM's microkernel. It keeps the sums of `T` tokens and `P` panels in registers.
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn gemm_in_registers<S: Simd, const SCALE_PER_16: bool, const NARROW_QUADS: usize, const P: usize, const T: usize>(
    s: S,
    chunk: &[Unpacked],
    inputs: &[InputGroup],
    stride: usize,
    y: &mut [TileRow],
    mut prefetcher: Prefetcher,
) {
    s.enter(
        #[inline(always)]
        move || {
            let accumulation = Accumulation { scale_per_16: SCALE_PER_16, narrow_quads: NARROW_QUADS };
            let y = &mut y[..T];
            for (group, Unpacked { quads, scales }) in chunk.iter().enumerate() {
                let inputs = &inputs[group * stride..][..T];
                let mut negated_sums = [[0.0; 2]; T];
                for line in 0..size_of_val(inputs).div_ceil(64) {
                    s.prefetch(inputs.as_ptr_range().end.cast::<u8>().wrapping_add(64 * line + 32));
                }
                for t in 0..T {
                    negated_sums[t] = accumulation.negated_sums(&inputs[t]);
                }
                for pass in 0..PANELS / P {
                    prefetcher.advance(s, P);
                    for half in 0..1 + usize::from(SCALE_PER_16) {
                        let mut sums = [[[s.splat_word(0); 2]; P]; T];
                        unrolled!(nth_quad in quads => if !SCALE_PER_16 || nth_quad < QUADS / 2 {
                            let quad = half * QUADS / 2 + nth_quad;
                            let codes = panels!(s, |p| s.load_words(&quads[quad][pass * P + p]));
                            // A loop would be too large to unroll, and would keep the sums in memory.
                            unrolled!(t in [0 1 2 3 4 5] => if t < T {
                                let bytes = s.splat_word(inputs[t][quad]);
                                for p in 0..P {
                                    accumulation.add(s, &mut sums[t][p], nth_quad, codes[p], bytes);
                                }
                            });
                        });
                        for p in 0..P {
                            let [scale, offset] = &scales[half];
                            let weights = [s.load(&scale[pass * P + p]), s.load(&offset[pass * P + p])];
                            for t in 0..T {
                                let y = &mut y[t][pass * P + p];
                                s.store(
                                    fold(s, s.load(y), sums[t][p][1], weights, &inputs[t], negated_sums[t][half]),
                                    y,
                                );
                            }
                        }
                    }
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
