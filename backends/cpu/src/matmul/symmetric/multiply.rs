//! The GEMV and GEMM of the symmetric formats.
//!
//! A few rows of int8 activations unpack the weights in registers. More rows share a copy that is unpacked into L1, 256
//! inputs at a time. Each group's integer sum is exact, and groups are folded into the float result in ascending order
//! with two FMAs each, so both ways give the same bits.
//!
//! Without VNNI, small codes accumulate in 16 bits, and 8-bit codes move their signs onto the activations so that
//! nothing saturates.

use std::marker::PhantomData;

use super::blocks::{Block, Group, Sink};
use crate::matmul::routines::Int8Activations;
use crate::matmul::unroll::{panels, unrolled};
use crate::shared::carve;
use crate::simd::{LANES, Simd};
use crate::tile::{self, PANELS, Prefetcher, TileRow, even_parts, max_tokens_in_registers, with_shape};

/// The number of inputs that the GEMM unpacks at a time. As bytes, a tile of them takes half of a small L1 cache.
const CHUNK: usize = 256;
/// The bytes of packed weights that stay in L1 while the GEMV passes over them several times.
const PACKED_CHUNK_BYTES: usize = 9 << 10;

/// The scratch memory that these matmuls need, in 32-bit words.
pub(crate) const SCRATCH_WORDS: usize = (CHUNK + 16) * PANELS * LANES;

/// One group in the GEMM's unpacked copy: a row for each of its quads, and then a row of scales.
struct Unpacked<'a, G>(&'a [TileRow<u32>], PhantomData<G>);

impl<G: Group> Block for Unpacked<'_, G> {
    type Group = G;
    const LIVE_VECTORS: usize = 1;

    #[inline(always)]
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        _: usize,
        mut sink: impl Sink<S, P>,
    ) {
        for run in 0..G::QUADS / 8 {
            unrolled!(nth_quad in quads => {
                let quad = 8 * run + nth_quad;
                sink(quad, panels!(s, |p| s.load_words(&self.0[quad][first + p])));
            });
        }
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
        s.as_floats(s.load_words(&self.0[G::QUADS][panel]))
    }
}

/// The unpacked code that stands for zero.
#[inline(always)]
const fn zero_point<S: Simd, G: Group>() -> f32 {
    if G::WIDE { S::WIDE_BIAS } else { G::ZERO }
}

/// The most tokens that are multiplied with unpacked codes at once. Wide codes without VNNI need spare registers.
const fn max_gemm_tokens<S: Simd, G: Group>() -> usize {
    if G::WIDE && S::WIDE_BIAS == 0.0 { max_gemv_tokens::<S>() } else { max_tokens_in_registers::<S>() }
}

/// The most tokens for which unpacking in registers is quicker.
const fn max_gemv_tokens<S: Simd>() -> usize {
    if max_tokens_in_registers::<S>() < 4 { 1 } else { 4 }
}

/// Adds the tile's product with each row of `x` to that row of `y`.
pub(super) fn multiply<S: Simd, B: Block>(
    s: S,
    tile: &[B],
    x: Int8Activations<'_>,
    y: &mut [TileRow],
    mut scratch: &mut [f32],
) {
    let passes = y.len().div_ceil(max_gemv_tokens::<S>());
    if passes <= B::MAX_PASSES {
        let blocks = if passes == 1 { tile.len() } else { PACKED_CHUNK_BYTES / size_of::<B>() };
        for (chunk, packed) in tile.chunks(blocks).enumerate() {
            for rows in even_parts(y.len(), passes) {
                let x = x.skip(chunk * blocks * B::PARTS * x.rows + rows.start);
                let y = &mut y[rows];
                with_shape!(S, y.len(), up to max_gemv_tokens::<S>(), extra B::LIVE_VECTORS, |P, T| {
                    gemv::<S, B, P, T>(s, packed, x, y)
                });
            }
        }
        return;
    }
    let quads = B::Group::QUADS;
    let passes = y.len().div_ceil(max_gemm_tokens::<S, B::Group>());
    let groups = CHUNK / 4 / quads;
    let buffer = carve(&mut scratch, groups * (quads + 1));
    for (chunk, blocks) in tile.chunks(groups / B::PARTS).enumerate() {
        let unpacked = &mut buffer[..blocks.len() * B::PARTS * (quads + 1)];
        unpack_into(s, blocks, unpacked);
        for (rows, prefetcher) in even_parts(y.len(), passes).zip(Prefetcher::shares(blocks, passes, groups * PANELS)) {
            gemm_chunk::<S, B::Group>(
                s,
                unpacked,
                x.skip(chunk * groups * x.rows + rows.start),
                &mut y[rows],
                prefetcher,
            );
        }
    }
}

/// Multiplies `T` tokens by packed blocks, which it unpacks in registers, `P` panels at a time.
fn gemv<S: Simd, B: Block, const P: usize, const T: usize>(
    s: S,
    tile: &[B],
    x: Int8Activations<'_>,
    y: &mut [TileRow],
) {
    s.enter(
        #[inline(always)]
        move || {
            let inputs = bytemuck::cast_slice(x.words);
            let y = &mut y[..T];
            for (block_index, block) in tile.iter().enumerate() {
                for pass in 0..PANELS / P {
                    for part in 0..B::PARTS {
                        let inputs = &inputs[(block_index * B::PARTS + part) * x.rows + x.first..][..T];
                        accumulate::<S, B, P, T>(s, block, pass * P, part, inputs, y);
                    }
                }
            }
        },
    );
}

/// Multiplies unpacked groups by as many tokens as fit in registers.
fn gemm_chunk<S: Simd, G: Group>(
    s: S,
    unpacked: &[TileRow<u32>],
    x: Int8Activations<'_>,
    y: &mut [TileRow],
    prefetcher: Prefetcher,
) {
    with_shape!(S, y.len(), up to max_gemm_tokens::<S, G>(), extra Unpacked::<G>::LIVE_VECTORS, |P, T| {
        gemm_in_registers::<S, G, P, T>(s, unpacked, x, y, prefetcher)
    });
}

/// The GEMM's microkernel. It keeps the sums of `T` tokens and `P` panels in registers.
fn gemm_in_registers<S: Simd, G: Group, const P: usize, const T: usize>(
    s: S,
    unpacked: &[TileRow<u32>],
    x: Int8Activations<'_>,
    y: &mut [TileRow],
    mut prefetcher: Prefetcher,
) {
    s.enter(
        #[inline(always)]
        move || {
            let inputs = bytemuck::cast_slice::<u32, G::Input>(x.words);
            let y = &mut y[..T];
            for (group, block) in unpacked.chunks_exact(G::QUADS + 1).enumerate() {
                let inputs = &inputs[group * x.rows + x.first..][..T];
                for line in 0..size_of_val(inputs).div_ceil(64) {
                    s.prefetch(inputs.as_ptr_range().end.cast::<u8>().wrapping_add(64 * line));
                }
                for pass in 0..PANELS / P {
                    prefetcher.advance(s, P);
                    accumulate::<S, _, P, T>(s, &Unpacked::<G>(block, PhantomData), pass * P, 0, inputs, y);
                }
            }
        },
    );
}

/// Multiplies one part of `P` panels of a block by `T` tokens, and adds the scaled sums to `y`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn accumulate<S: Simd, B: Block, const P: usize, const T: usize>(
    s: S,
    block: &B,
    first: usize,
    part: usize,
    inputs: &[<B::Group as Group>::Input],
    y: &mut [TileRow],
) {
    let wide = B::Group::WIDE;
    let mut sums = [[s.splat_word(0); P]; T];
    block.unpack::<S, P, true>(
        s,
        first,
        part,
        #[inline(always)]
        |quad: usize, codes: [S::Ints; P]| {
            for t in 0..T {
                let bytes = s.splat_word(inputs[t].as_ref()[quad]);
                for p in 0..P {
                    sums[t][p] = if wide {
                        s.dot_wide(sums[t][p], codes[p], bytes)
                    } else {
                        s.dot_narrow(sums[t][p], codes[p], bytes)
                    };
                    // Left alone, the compiler multiplies several quads together, and spills sums to make room.
                    if const { T > 1 } {
                        sums[t][p] = s.settle(sums[t][p]);
                    }
                }
            }
        },
    );
    for p in 0..P {
        let weight_scales = block.scales(s, first + p);
        for t in 0..T {
            let trailer = &inputs[t].as_ref()[B::Group::QUADS..];
            let scale = s.splat(f32::from_bits(trailer[0]));
            let negated_sum = s.splat(f32::from_bits(trailer[1]));
            let sum = if wide { sums[t][p] } else { s.finish_narrow(sums[t][p]) };
            let y = &mut y[t][first + p];
            s.store(fold::<S, B::Group>(s, s.load(y), sum, weight_scales, scale, negated_sum), y);
        }
    }
}

/// Adds to `y` the product of one group, given the sum of its codes' products, the scales of the weights and of the
/// activations, and the negated sum of the dequantised activations.
#[inline(always)]
pub(super) fn fold<S: Simd, G: Group>(
    s: S,
    y: S::Floats,
    sum: S::Ints,
    weight_scale: S::Floats,
    input_scale: S::Floats,
    negated_sum: S::Floats,
) -> S::Floats {
    let zero = zero_point::<S, G>();
    let sum = s.convert(sum);
    let sum = if zero == 0.0 {
        s.mul(sum, input_scale)
    } else {
        s.mul_add(sum, input_scale, s.mul(negated_sum, s.splat(zero)))
    };
    s.mul_add(sum, weight_scale, y)
}

/// The weight of one byte of a quad of codes.
#[inline(always)]
pub(super) fn weight<S: Simd, G: Group>(s: S, quad: S::Ints, byte: usize, scale: S::Floats) -> S::Floats {
    // A dot product with a one in this byte picks out its code, whatever the instruction set.
    let code = s.convert(s.dot_wide(s.splat_word(0), quad, s.splat_word(1 << (8 * byte))));
    s.mul(s.sub(code, s.splat(zero_point::<S, G>())), scale)
}

/// Unpacks blocks into `buffer`, as a run of [`Unpacked`] groups.
#[allow(clippy::needless_range_loop, reason = "the panel indexes every row")]
fn unpack_into<S: Simd, B: Block>(s: S, blocks: &[B], buffer: &mut [TileRow<u32>]) {
    s.enter(
        #[inline(always)]
        move || {
            for (group, rows) in buffer.chunks_exact_mut(B::Group::QUADS + 1).enumerate() {
                let block = &blocks[group / B::PARTS];
                for panel in 0..PANELS {
                    block.unpack::<S, 1, false>(
                        s,
                        panel,
                        group % B::PARTS,
                        #[inline(always)]
                        |quad: usize, [codes]: [S::Ints; 1]| s.store_words(codes, &mut rows[quad][panel]),
                    );
                    s.store_words(s.as_ints(block.scales(s, panel)), &mut rows[B::Group::QUADS][panel]);
                }
            }
        },
    );
}

/// Multiplies the tile by float activations, whose rows are `stride` apart. Each group is dequantised into L1 first.
pub(super) fn multiply_floats<S: Simd, B: Block>(
    s: S,
    tile: &[B],
    x: &[f32],
    stride: usize,
    y: &mut [TileRow],
    mut scratch: &mut [f32],
) {
    const { assert!(B::PARTS == 1) };
    let quads = B::Group::QUADS;
    let unpacked = carve(&mut scratch, quads + 1);
    let floats = carve(&mut scratch, 4 * quads);
    for (group, block) in tile.chunks(1).enumerate() {
        unpack_into(s, block, unpacked);
        dequantise::<S, B::Group>(s, unpacked, floats);
        tile::multiply::<S, f32>(s, floats, &x[group * 4 * quads..], stride, y);
    }
}

/// Turns an unpacked group into one row of float weights for each input.
fn dequantise<S: Simd, G: Group>(s: S, unpacked: &[TileRow<u32>], floats: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for (input, row) in floats.iter_mut().enumerate() {
                for (panel, weights) in row.iter_mut().enumerate() {
                    let quad = s.load_words(&unpacked[input / 4][panel]);
                    let scales = s.as_floats(s.load_words(&unpacked[G::QUADS][panel]));
                    s.store(weight::<S, G>(s, quad, input % 4, scales), weights);
                }
            }
        },
    );
}
