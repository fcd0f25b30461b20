//! Matmuls with FP8 weights. E4M3 codes span too many powers of two for int8, so they always meet float activations.
//!
//! A repacked block has its rows' scales, of `SCALE` bytes each, and then one cache line of codes for each of its
//! `INPUTS`. Scales and codes are moved whole. A chunk of inputs is summed in ascending order and only then scaled,
//! since converting codes already competes with the FMAs for their ports. The GEMV converts in registers, and the
//! GEMM's rows share a copy in L1. With a BF16 dot product, the codes of two inputs become one word, and a chunk is twice
//! as long.

use std::slice::ChunksExact;

use bytemuck::{cast_ref, cast_slice};
use tensorweld_codegen::offload::{InputLayout, TileProgram};
use tensorweld_formats::Format;
use tensorweld_graph::DType;
use tensorweld_reference::host::TILE;

use super::programs::assemble;
use super::routines::{Operand, OperandProduct, Routines, prefetch_next_tile};
use crate::shared::carve;
use crate::simd::tracer::{Tracer, trace_panels};
use crate::simd::{Bf16Dot, LANES, Lanes, Simd};
use crate::tile::{self, Activations, Fma, PANELS, Product, TileRow, ZERO_ROW, prefetch_ahead};

/// The most words of inputs in a sum. A tile of them takes half of a small L1 cache.
const CHUNK: usize = 64;
pub(super) const SCRATCH_WORDS: usize = CHUNK * TILE;

/// One byte for each row of a tile.
type Line = TileRow<u8>;

/// The routines for an FP8 format, or `None` unless the activations are floats.
pub(super) fn routines<S: Simd, const SCALE: usize, const INPUTS: usize>(
    format: Format,
    activations: DType,
) -> Option<Routines<S>> {
    routines_with::<S, Fma, 1, SCALE, INPUTS>(format).filter(|_| activations == DType::F32)
}

/// The routines for an FP8 format, and activations that are paired.
pub(super) fn paired_routines<S: Simd, const SCALE: usize, const INPUTS: usize>(format: Format) -> Option<Routines<S>> {
    routines_with::<S, Bf16Dot, 2, SCALE, INPUTS>(format).map(Routines::untraced)
}

/// The routines for a product that takes `PER_WORD` inputs in a word.
fn routines_with<S: Simd, D: OperandProduct, const PER_WORD: usize, const SCALE: usize, const INPUTS: usize>(
    format: Format,
) -> Option<Routines<S>> {
    let layout = format.block_layout()?;
    let scale_field = if layout.d.count() > 0 { layout.d } else { layout.scales };
    let offsets = FieldOffsets { scale: scale_field.byte_range()?.start, codes: layout.codes.byte_range()?.start };
    Some(Routines::new(
        multiply::<S, D, PER_WORD, SCALE, INPUTS>,
        move |s, file, tile| repack::<S, SCALE, INPUTS>(s, offsets, file, tile),
        Box::new(|_| trace::<S, SCALE, INPUTS>()),
    ))
}

/// The program, whose group is a chunk. It unpacks to its weights and then their scale.
fn trace<S: Simd, const SCALE: usize, const INPUTS: usize>() -> TileProgram {
    let s = Tracer::<S, false>::new();
    let length = CHUNK.min(INPUTS);
    let words = vec![[0u32; LANES]; SCALE + INPUTS];
    let block: &[u8] = cast_slice(&words);
    let (scales, lines) = cast_slice::<u8, Line>(block).split_at(SCALE);
    let unpack = lines.chunks(length).map(|lines| {
        trace_panels(block, &|panel| {
            lines.iter().map(|line| s.load_e4m3(&line[panel])).chain([scale::<_, SCALE>(s, scales, panel)]).collect()
        })
    });
    assemble(InputLayout::Floats(length), block.len(), unpack.collect(), &|fold| {
        s.mul_add(fold.add_floats(s.splat(0.0), length), fold.weights[length], fold.sum)
    })
}

/// Where a file's block has its scale and its codes, in bytes.
#[derive(Clone, Copy)]
struct FieldOffsets {
    scale: usize,
    codes: usize,
}

fn repack<S: Simd, const SCALE: usize, const INPUTS: usize>(s: S, offsets: FieldOffsets, file: &[u8], tile: &mut [u8]) {
    let row_bytes = tile.len() / TILE;
    let size = SCALE + INPUTS;
    for (at, block) in tile.chunks_exact_mut(TILE * size).enumerate() {
        let (scales, lines) = block.split_at_mut(TILE * SCALE);
        for (row, bytes) in file.chunks_exact(row_bytes).take(TILE).enumerate() {
            prefetch_next_tile(s, file, at * TILE + row, size);
            let block = &bytes[at * size..][..size];
            let scale = &block[offsets.scale..][..SCALE];
            let codes = &block[offsets.codes..][..INPUTS];
            scales[row * SCALE..][..SCALE].copy_from_slice(scale);
            let place = row - row % LANES + S::e4m3_place(row % LANES);
            for (line, &code) in lines.as_chunks_mut::<TILE>().0.iter_mut().zip(codes) {
                line[place] = code;
            }
        }
    }
}

fn multiply<S: Simd, D: OperandProduct, const PER_WORD: usize, const SCALE: usize, const INPUTS: usize>(
    s: S,
    tile: &[u8],
    x: &Operand<'_>,
    y: &mut [TileRow],
    mut scratch: &mut [f32],
) {
    let x = D::activations(x);
    let blocks = cast_slice::<u8, Line>(tile).chunks_exact(SCALE + INPUTS);
    if let [y] = y {
        return gemv::<S, D, PER_WORD, SCALE>(s, blocks, x, y);
    }
    let words = carve(&mut scratch, CHUNK.min(INPUTS / PER_WORD));
    let mut scales = ZERO_ROW;
    let mut first = 0;
    for block in blocks {
        let (stored_scales, lines) = block.split_at(SCALE);
        for lines in lines.as_chunks::<PER_WORD>().0.chunks_exact(words.len()) {
            convert::<S, PER_WORD, SCALE>(s, stored_scales, lines, &mut scales, words);
            tile::multiply_scaled::<S, f32, D>(s, words, x.skip(0, first), Some(&scales), y);
            first += words.len();
        }
    }
}

fn gemv<S: Simd, D: Product, const PER_WORD: usize, const SCALE: usize>(
    s: S,
    blocks: ChunksExact<'_, Line>,
    x: Activations<'_, D>,
    y: &mut TileRow,
) {
    s.enter(
        #[inline(always)]
        move || {
            let mut inputs = x.words;
            for block in blocks {
                let (scales, lines) = block.split_at(SCALE);
                for chunk in lines.as_chunks::<PER_WORD>().0.chunks(CHUNK) {
                    let mut sums = [s.splat(0.0); PANELS];
                    for (lines, &input) in chunk.iter().zip(inputs) {
                        for (panel, sum) in sums.iter_mut().enumerate() {
                            *sum = x.product.add(s, *sum, load_weights(s, lines, panel), s.splat(input));
                        }
                    }
                    for (panel, y) in y.iter_mut().enumerate() {
                        s.store(s.mul_add(sums[panel], scale::<S, SCALE>(s, scales, panel), s.load(y)), y);
                    }
                    inputs = &inputs[chunk.len()..];
                }
            }
        },
    );
}

/// Turns a chunk's scales and codes into what the GEMM multiplies.
fn convert<S: Simd, const PER_WORD: usize, const SCALE: usize>(
    s: S,
    stored_scales: &[Line],
    lines: &[[Line; PER_WORD]],
    scales: &mut TileRow,
    words: &mut [TileRow],
) {
    s.enter(
        #[inline(always)]
        move || {
            for (panel, scales) in scales.iter_mut().enumerate() {
                s.store(scale::<S, SCALE>(s, stored_scales, panel), scales);
            }
            for (lines, words) in lines.iter().zip(words) {
                for (panel, words) in words.iter_mut().enumerate() {
                    s.store(load_weights(s, lines, panel), words);
                }
            }
        },
    );
}

/// Loads a panel's weights for one input as floats, or for two as pairs of BF16. The lower half of such a float is zero.
#[inline(always)]
fn load_weights<S: Simd, const PER_WORD: usize>(s: S, lines: &[Line; PER_WORD], panel: usize) -> S::Floats {
    if let Some(line) = lines.get(panel) {
        prefetch_ahead(s, line);
    }
    let first = s.load_e4m3(&lines[0][panel]);
    match lines.get(1) {
        None => first,
        Some(second) => s.as_floats(s.or(s.shift_right(s.as_ints(first), 16), s.as_ints(s.load_e4m3(&second[panel])))),
    }
}

/// Loads a panel's scales, multiplied by the factor of 256 that [`Simd::load_e4m3`] leaves out.
#[inline(always)]
fn scale<S: Simd, const SCALE: usize>(s: S, scales: &[Line], panel: usize) -> S::Floats {
    prefetch_ahead(s, &scales[panel % SCALE]);
    let stored = match SCALE {
        1 => s.as_floats(s.shift_left(s.load_bytes(&scales[0][panel]), 23)),
        _ => s.load(cast_ref::<Line, Lanes>(&scales[panel])),
    };
    s.mul(stored, s.splat(256.0))
}
