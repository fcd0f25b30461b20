//! Matmuls with EXL3 weights and float activations.
//!
//! EXL3 has no unpack: the repack moves the halfwords of its trellis whole. The kernel hashes weights out of them in
//! registers, and for several rows into L1 a chunk at a time. The format's rotations are not done here: they are the graph's Hadamard
//! op, on both sides of the matmul.
//!
//! For each 16 inputs, a tile has a [`Line`] for each halfword of a run. A lane is one run, and so two outputs. The
//! outputs are therefore summed in the order `[half, run, band]`, and permuted back at the end. Each sum runs over the
//! inputs in ascending order.

use std::array::from_fn;

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut};
use tensorweld_codegen::offload::TileProgram;
use tensorweld_formats::{Codebook, Trellis};
use tensorweld_graph::DType;
use tensorweld_reference::host::TILE;

use super::programs::{AnyTracer, assemble_floats};
use super::routines::{Operand, Routines};
use super::unroll::unrolled;
use crate::shared::carve;
use crate::simd::tracer;
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, TileRow, prefetch_ahead};

const SIDE: usize = Trellis::SIDE;
const BANDS: usize = TILE / SIDE;
/// The inputs that are decoded at once.
const CHUNK: usize = 64;
pub(super) const SCRATCH_WORDS: usize = CHUNK * TILE;

/// One cache line of a tile: the same halfword of every run, as `[run, band]`.
type Line = [u16; 2 * LANES];

/// The routines for an EXL3 format, or `None` unless the activations are floats.
pub(super) fn routines<S: Simd>(format: Trellis, activations: DType) -> Option<Routines<S>> {
    // A multiplication is a plain function, so each format has its own, which only passes that format on.
    macro_rules! of {
        ($($size:literal)*) => {
            match format.run_halfwords() {
                $($size => Routines::new(
                    match format.codebook() {
                        Codebook::ThreeInst => |s, w, x, y, scratch| multiply(s, $size, Codebook::ThreeInst, w, x, y, scratch),
                        Codebook::Mcg => |s, w, x, y, scratch| multiply(s, $size, Codebook::Mcg, w, x, y, scratch),
                        Codebook::Mul1 => |s, w, x, y, scratch| multiply(s, $size, Codebook::Mul1, w, x, y, scratch),
                    },
                    |_, file, tile| repack($size, file, tile),
                    Box::new(move |_| trace(format)),
                ),)*
                _ => return None,
            }
        };
    }
    Some(of!(2 3 4 5 6 7 8 10 12 14 16)).filter(|_| activations == DType::F32)
}

fn repack(run_halfwords: usize, file: &[u8], tile: &mut [u8]) {
    for (band, rings) in file.chunks_exact(tile.len() / BANDS).take(BANDS).enumerate() {
        let groups = cast_slice_mut::<u8, Line>(tile).chunks_exact_mut(run_halfwords);
        for (lines, ring) in groups.zip(rings.chunks_exact(16 * run_halfwords)) {
            for (nth, line) in lines.iter_mut().enumerate() {
                for run in 0..8 {
                    line[run * BANDS + band] = Trellis::halfword(ring, run * run_halfwords + nth);
                }
            }
        }
    }
}

#[inline(never)]
fn multiply<S: Simd>(
    s: S,
    run_halfwords: usize,
    codebook: Codebook,
    tile: &[u8],
    x: &Operand<'_>,
    y: &mut [TileRow],
    mut scratch: &mut [f32],
) {
    let format = Trellis::new(run_halfwords, codebook).expect("the routines were chosen for a format");
    let &Operand { words: x, stride, .. } = x;
    let floats = carve(&mut scratch, CHUNK);
    let windows = from_fn(|at| format.window(at / 2, at % 2));
    permute(y, |place| place % BANDS * SIDE + place / BANDS);
    let lines = cast_slice::<u8, Line>(tile);
    match (&mut *y, codebook) {
        ([y], Codebook::Mul1) if const { S::REGISTERS >= 16 } => gemv::<S, true>(s, format, &windows, lines, x, y),
        ([y], _) if const { S::REGISTERS >= 16 } => gemv::<S, false>(s, format, &windows, lines, x, y),
        (y, _) => {
            let decode = if codebook == Codebook::Mul1 { decode::<S, true> } else { decode::<S, false> };
            for (at, lines) in lines.chunks(CHUNK / SIDE * run_halfwords).enumerate() {
                decode(s, format, &windows, lines, floats);
                tile::multiply::<S, f32>(s, floats, &x[at * CHUNK..], stride, y);
            }
        }
    }
    permute(y, |output| output % SIDE * BANDS + output / SIDE);
}

/// Permutes each row: element `i` takes the value of element `source(i)`.
fn permute(rows: &mut [TileRow], source: impl Fn(usize) -> usize) {
    for row in rows {
        *row = cast(from_fn::<f32, TILE, _>(|at| row.as_flattened()[source(at)]));
    }
}

/// For each line of a group of 16 inputs, its halfwords, each below the one before it in its run.
type Pairs = [[Lanes<u32>; 2]; 16];

#[inline(always)]
fn pair_up<S: Simd>(s: S, lines: &[Line], pairs: &mut Pairs) {
    let last = &lines[lines.len() - 1];
    let wrapped: Line = from_fn(|lane| last[(lane + 2 * LANES - BANDS) % (2 * LANES)]);
    let mut before = &wrapped;
    for (line, pairs) in lines.iter().zip(pairs) {
        prefetch_ahead(s, line);
        for ((high, low), pair) in before.as_chunks().0.iter().zip(line.as_chunks().0).zip(pairs) {
            s.store_words(s.or(s.shift_left(s.load_halfwords(high), 16), s.load_halfwords(low)), pair);
        }
        before = line;
    }
}

/// The factor and the addend of the codebook's hash, in every lane.
#[inline(always)]
fn hash_terms<S: Simd>(s: S, format: Trellis) -> [S::Ints; 2] {
    let [factor, addend] = format.codebook().hash_terms();
    [s.splat_word(factor), s.splat_word(addend)]
}

/// The window at `shift` in each of these pairs of halfwords, times the hash's factor.
#[inline(always)]
fn hash<S: Simd>(s: S, pair: &Lanes<u32>, shift: usize, factor: S::Ints) -> S::Ints {
    s.mul_words(s.and(s.shift_right(s.load_words(pair), shift as u32), s.splat_word(0xFFFF)), factor)
}

/// Multiplies one row as it decodes the weights, which then never pass through memory. It needs many registers.
fn gemv<S: Simd, const SUMS_BYTES: bool>(
    s: S,
    format: Trellis,
    windows: &[[usize; 2]; 2 * SIDE],
    tile: &[Line],
    x: &[f32],
    y: &mut TileRow,
) {
    s.enter(
        #[inline(always)]
        move || {
            let [factor, addend] = hash_terms(s, format);
            let mut pairs = [[[0; LANES]; 2]; 16];
            let mut sums = [s.load(&y[0]), s.load(&y[1]), s.load(&y[2]), s.load(&y[3])];
            for (lines, x) in tile.chunks_exact(format.run_halfwords()).zip(x.chunks_exact(SIDE)) {
                pair_up(s, lines, &mut pairs);
                for (windows, &x) in windows.as_chunks::<2>().0.iter().zip(x) {
                    unrolled!(panel in [0 1 2 3] => {
                        let [nth, shift] = windows[panel / 2];
                        let hash = hash(s, &pairs[nth % 16][panel % 2], shift, factor);
                        sums[panel] = s.mul_add(weight_of_hash(s, hash, addend, SUMS_BYTES), s.splat(x), sums[panel]);
                    });
                }
            }
            unrolled!(panel in [0 1 2 3] => s.store(sums[panel], &mut y[panel]));
        },
    );
}

/// Decodes lines of halfwords into one row of float weights for each input. `windows` has [`Trellis::window`] for each
/// input and half.
fn decode<S: Simd, const SUMS_BYTES: bool>(
    s: S,
    format: Trellis,
    windows: &[[usize; 2]; 2 * SIDE],
    lines: &[Line],
    floats: &mut [TileRow],
) {
    s.enter(
        #[inline(always)]
        move || {
            let [factor, addend] = hash_terms(s, format);
            let mut pairs = [[[0; LANES]; 2]; 16];
            for (lines, floats) in lines.chunks_exact(format.run_halfwords()).zip(floats.chunks_exact_mut(SIDE)) {
                pair_up(s, lines, &mut pairs);
                // Hashing and summing are separate passes: as one chain, they wait on the multiplier.
                for (&[nth, shift], hashes) in windows.iter().zip(cast_slice_mut::<_, [Lanes<u32>; 2]>(floats)) {
                    for (pair, hashes) in pairs[nth % 16].iter().zip(hashes) {
                        s.store_words(hash(s, pair, shift, factor), hashes);
                    }
                }
                for floats in cast_slice_mut::<_, Lanes>(floats) {
                    let hash = s.load_words(cast_ref(floats));
                    s.store(weight_of_hash(s, hash, addend, SUMS_BYTES), floats);
                }
            }
        },
    );
}

/// The weight for a window times the hash's factor.
#[inline(always)]
fn weight_of_hash<S: Simd>(s: S, hash: S::Ints, addend: S::Ints, sums_bytes: bool) -> S::Floats {
    let exact = if sums_bytes { sum_bytes(s, hash) } else { sum_halves(s, s.add_words(hash, addend)) };
    // Veltkamp's split, which keeps a half's 11 bits.
    s.mul_add(exact, s.splat(-8192.0), s.mul(exact, s.splat(8193.0)))
}

/// The program, whose block is the lines of 16 inputs. Its lanes are in the order of the outputs.
fn trace(format: Trellis) -> TileProgram {
    const RUNS: usize = SIDE / 2;
    let s = AnyTracer::new();
    let lines = format.run_halfwords();
    let halfword = |line: usize, runs_back: usize| {
        let lane = |output: usize| (output + RUNS - runs_back) % RUNS * BANDS + output / SIDE;
        tracer::load_field(2, |output| line * size_of::<Line>() + 2 * lane(output))
    };
    let window = |input: usize, half: usize| {
        let [line, shift] = format.window(input, half);
        let before = if line == 0 { halfword(lines - 1, 1) } else { halfword(line - 1, 0) };
        let pair = s.or(s.shift_left(before, 16), halfword(line, 0));
        let mask = tracer::per_output(|output| if output % SIDE / RUNS == half { 0xFFFF } else { 0 });
        s.and(s.shift_right(pair, shift as u32), mask)
    };
    let weight = |input: usize| {
        let [factor, addend] = format.codebook().hash_terms().map(|term| s.splat_word(term));
        let hash = s.mul_words(s.or(window(input, 0), window(input, 1)), factor);
        weight_of_hash(s, hash, addend, format.codebook() == Codebook::Mul1)
    };
    assemble_floats(lines * size_of::<Line>(), vec![tracer::trace(|| (0..SIDE).map(weight).collect())])
}

/// Adds the two masked halves of each hash. A masked half keeps only the two lowest bits of its exponent, and those are
/// the same in single precision.
#[inline(always)]
fn sum_halves<S: Simd>(s: S, hash: S::Ints) -> S::Floats {
    const KEPT: u32 = 1 << 31 | (Codebook::HALF_MASKS[0] & 0x7FFF) << 13;
    const FLIPPED: u32 = half::f16::from_bits(Codebook::HALF_MASKS[1] as u16).to_f32_const().to_bits();
    let kept = s.splat_word(KEPT);
    let flipped = s.splat_word(FLIPPED);
    let high = s.xor(s.and(s.shift_right_signed(hash, 3), kept), flipped);
    let low = s.xor(s.and(s.shift_right_signed(s.shift_left(hash, 16), 3), kept), flipped);
    s.add(s.as_floats(high), s.as_floats(low))
}

/// Adds the four bytes of each hash, and centres and scales the sum.
#[inline(always)]
fn sum_bytes<S: Simd>(s: S, hash: S::Ints) -> S::Floats {
    let [step, offset] = Codebook::BYTE_TERMS;
    let signed = s.xor(hash, s.splat_word(0x8080_8080));
    let sum = s.finish_narrow(s.dot_narrow(s.splat_word(0), s.splat_word(0x0101_0101), signed));
    s.mul_add(s.convert(sum), s.splat(step), s.splat(offset + 512.0 * step))
}
