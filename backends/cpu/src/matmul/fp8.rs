//! The product of an FP8 tile, whose codes span too many powers of two for integers, with float activations.
//!
//! A block is its rows' scales, of `SCALE` bytes each, and then a line of codes for each of its `INPUTS`. A chunk of
//! inputs is summed in ascending order, and then scaled, since converting codes already competes with FMAs for their
//! ports. One row converts in registers; more share a copy in L1.

use bytemuck::{cast_ref, cast_slice};
use tensorweld_graph::DType;

use super::matrix::{Operand, Routines, prefetch_next_tile};
use crate::shared::carve;
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, PANELS, TileRow, ZERO_ROW, prefetch_ahead};
use tensorweld_reference::host::TILE;

/// The most inputs in a sum. As floats, a tile of them takes half of a small L1 cache.
const CHUNK: usize = 64;
/// The rows whose sums are taken together.
const ROWS: usize = 6;
pub(super) const SCRATCH_WORDS: usize = CHUNK * TILE;

type Line = TileRow<u8>;

/// `None` unless the activations are floats.
pub(super) fn routines<S: Simd, const SCALE: usize, const INPUTS: usize>(activations: DType) -> Option<Routines<S>> {
    let routines = Routines { multiply: multiply::<S, SCALE, INPUTS>, repack: repack::<S, SCALE, INPUTS> };
    (activations == DType::F32).then_some(routines)
}

fn repack<S: Simd, const SCALE: usize, const INPUTS: usize>(s: S, file: &[u8], tile: &mut [u8]) {
    let (row_bytes, size) = (tile.len() / TILE, SCALE + INPUTS);
    for (at, block) in tile.chunks_exact_mut(TILE * size).enumerate() {
        let (scales, lines) = block.split_at_mut(TILE * SCALE);
        for (row, bytes) in file.chunks_exact(row_bytes).take(TILE).enumerate() {
            prefetch_next_tile(s, file, at * TILE + row, size);
            let (scale, codes) = bytes[at * size..][..size].split_at(SCALE);
            scales[row * SCALE..][..SCALE].copy_from_slice(scale);
            let place = row - row % LANES + S::e4m3_place(row % LANES);
            lines.as_chunks_mut::<TILE>().0.iter_mut().zip(codes).for_each(|(line, &code)| line[place] = code);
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
    let ((x, stride), length) = (x.floats(), CHUNK.min(INPUTS));
    let floats = carve(&mut scratch, length);
    for (at, block) in cast_slice::<u8, Line>(tile).chunks_exact(SCALE + INPUTS).enumerate() {
        let (scales, lines) = block.split_at(SCALE);
        for (first, lines) in (at * INPUTS..).step_by(length).zip(lines.chunks_exact(length)) {
            if let [y] = y {
                one_row::<S, SCALE>(s, scales, lines, &x[first..], y);
                continue;
            }
            decode(s, lines, floats);
            for (row, y) in (0..).step_by(ROWS).zip(y.chunks_mut(ROWS)) {
                let sums = &mut [ZERO_ROW; ROWS][..y.len()];
                tile::multiply::<S, f32>(s, floats, &x[row * stride + first..], stride, sums);
                add_scaled::<S, SCALE>(s, scales, sums, y);
            }
        }
    }
}

fn one_row<S: Simd, const SCALE: usize>(s: S, scales: &[Line], lines: &[Line], x: &[f32], y: &mut TileRow) {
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

fn decode<S: Simd>(s: S, lines: &[Line], floats: &mut [TileRow]) {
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

/// It makes up for the factor that [`Simd::load_e4m3`] leaves out.
#[inline(always)]
fn scale<S: Simd, const SCALE: usize>(s: S, scales: &[Line], panel: usize) -> S::Floats {
    prefetch_ahead(s, &scales[panel % SCALE]);
    let stored = match SCALE {
        1 => s.as_floats(s.shift_left(s.load_bytes(&scales[0][panel]), 23)),
        _ => s.load(cast_ref::<Line, Lanes>(&scales[panel])),
    };
    s.mul(stored, s.splat(256.0))
}
