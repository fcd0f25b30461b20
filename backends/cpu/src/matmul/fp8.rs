//! Matmuls with FP8 weights. E4M3 codes span too many powers of two for int8, so they always meet float activations.
//!
//! A repacked block has its rows' scales, of `SCALE` bytes each, and then one cache line of codes for each of its
//! `INPUTS`. Scales and codes are moved whole. A chunk of inputs is summed in ascending order and only then scaled,
//! since converting codes already competes with the FMAs for their ports. The GEMV converts in registers, and the
//! GEMM's rows share a copy in L1.

use bytemuck::{cast_ref, cast_slice};
use tensorweld_codegen::offload::{InputLayout, TileProgram};
use tensorweld_formats::Format;
use tensorweld_graph::DType;
use tensorweld_reference::host::TILE;

use super::programs::assemble;
use super::routines::{Operand, Routines, prefetch_next_tile};
use crate::shared::carve;
use crate::simd::tracer::{Tracer, trace_panels};
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, PANELS, TileRow, ZERO_ROW, prefetch_ahead};

/// The most inputs in a sum. As floats, a tile of them takes half of a small L1 cache.
const CHUNK: usize = 64;
/// The number of rows that the GEMM multiplies at a time.
const ROWS: usize = 6;
pub(super) const SCRATCH_WORDS: usize = CHUNK * TILE;

/// One byte for each row of a tile.
type Line = TileRow<u8>;

/// The routines for an FP8 format, or `None` unless the activations are floats.
pub(super) fn routines<S: Simd, const SCALE: usize, const INPUTS: usize>(
    format: Format,
    activations: DType,
) -> Option<Routines<S>> {
    let layout = format.block_layout()?;
    let scale_field = if layout.d.count() > 0 { layout.d } else { layout.scales };
    let offsets = FieldOffsets { scale: scale_field.byte_range()?.start, codes: layout.codes.byte_range()?.start };
    let routines = Routines::new(
        multiply::<S, SCALE, INPUTS>,
        move |s, file, tile| repack::<S, SCALE, INPUTS>(s, offsets, file, tile),
        Box::new(|_| trace::<S, SCALE, INPUTS>()),
    );
    (activations == DType::F32).then_some(routines)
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

fn multiply<S: Simd, const SCALE: usize, const INPUTS: usize>(
    s: S,
    tile: &[u8],
    x: &Operand<'_>,
    y: &mut [TileRow],
    mut scratch: &mut [f32],
) {
    let &Operand { words: x, stride } = x;
    let length = CHUNK.min(INPUTS);
    let floats = carve(&mut scratch, length);
    for (at, block) in cast_slice::<u8, Line>(tile).chunks_exact(SCALE + INPUTS).enumerate() {
        let (scales, lines) = block.split_at(SCALE);
        for (first, lines) in (at * INPUTS..).step_by(length).zip(lines.chunks_exact(length)) {
            if let [y] = y {
                gemv::<S, SCALE>(s, scales, lines, &x[first..], y);
                continue;
            }
            convert_to_floats(s, lines, floats);
            for (row, y) in (0..).step_by(ROWS).zip(y.chunks_mut(ROWS)) {
                let sums = &mut [ZERO_ROW; ROWS][..y.len()];
                tile::multiply::<S, f32>(s, floats, &x[row * stride + first..], stride, sums);
                add_scaled::<S, SCALE>(s, scales, sums, y);
            }
        }
    }
}

fn gemv<S: Simd, const SCALE: usize>(s: S, scales: &[Line], lines: &[Line], x: &[f32], y: &mut TileRow) {
    s.enter(
        #[inline(always)]
        move || {
            let mut sums = [s.splat(0.0); PANELS];
            for (line, &x) in lines.iter().zip(x) {
                prefetch_ahead(s, line);
                for (sum, codes) in sums.iter_mut().zip(line) {
                    *sum = s.mul_add(s.load_e4m3(codes), s.splat(x), *sum);
                }
            }
            for (panel, y) in y.iter_mut().enumerate() {
                s.store(s.mul_add(sums[panel], scale::<S, SCALE>(s, scales, panel), s.load(y)), y);
            }
        },
    );
}

fn convert_to_floats<S: Simd>(s: S, lines: &[Line], floats: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for (line, floats) in lines.iter().zip(floats) {
                prefetch_ahead(s, line);
                for (codes, floats) in line.iter().zip(floats) {
                    s.store(s.load_e4m3(codes), floats);
                }
            }
        },
    );
}

fn add_scaled<S: Simd, const SCALE: usize>(s: S, scales: &[Line], sums: &[TileRow], y: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for panel in 0..PANELS {
                let scale = scale::<S, SCALE>(s, scales, panel);
                for (sums, y) in sums.iter().zip(&mut *y) {
                    s.store(s.mul_add(s.load(&sums[panel]), scale, s.load(&y[panel])), &mut y[panel]);
                }
            }
        },
    );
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
