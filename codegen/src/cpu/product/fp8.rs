//! The product of an FP8 tile, whose codes span too many powers of two for integers, with float activations.
//!
//! A block is its rows' scales, of `SCALE` bytes each, and then a line of codes for each of its `INPUTS`. Each weight is
//! scaled and then added with one FMA, in ascending order. One row does so in registers; more share a copy in L1.

use bytemuck::{cast_ref, cast_slice};
use tensorweld_graph::DType;

use super::matrix::{Operand, Routines, prefetch_next_tile};
use crate::cpu::shared::carve;
use crate::cpu::simd::{Lanes, Simd};
use crate::cpu::tile::{self, PANELS, TileRow, prefetch_ahead};
use crate::host::TILE;

/// The most inputs that are decoded at a time: half of a small L1 cache.
const CHUNK: usize = 64;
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
            lines.as_chunks_mut::<TILE>().0.iter_mut().zip(codes).for_each(|(line, &code)| line[row] = code);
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
    let ((x, stride), blocks) = (x.floats(), cast_slice::<u8, Line>(tile).chunks_exact(SCALE + INPUTS));
    if let [y] = y {
        return s.enter(
            #[inline(always)]
            move || {
                let mut sums = [s.load(&y[0]), s.load(&y[1]), s.load(&y[2]), s.load(&y[3])];
                for (block, x) in blocks.zip(x.chunks_exact(INPUTS)) {
                    let scales = scales::<S, SCALE>(s, block);
                    for (line, &x) in block[SCALE..].iter().zip(x) {
                        prefetch_ahead(s, line);
                        for (panel, sum) in sums.iter_mut().enumerate() {
                            *sum = s.mul_add(weights(s, line, &scales, panel), s.splat(x), *sum);
                        }
                    }
                }
                for (sum, y) in sums.into_iter().zip(y) {
                    s.store(sum, y);
                }
            },
        );
    }
    let floats = carve(&mut scratch, CHUNK.min(INPUTS));
    for (at, block) in blocks.enumerate() {
        for first in (0..INPUTS).step_by(CHUNK) {
            decode::<S, SCALE>(s, block, first, floats);
            tile::multiply::<S, f32>(s, floats, &x[at * INPUTS + first..], stride, y);
        }
    }
}

fn decode<S: Simd, const SCALE: usize>(s: S, block: &[Line], first: usize, floats: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            let scales = scales::<S, SCALE>(s, block);
            for (line, floats) in block[SCALE + first..].iter().zip(floats) {
                prefetch_ahead(s, line);
                for (panel, floats) in floats.iter_mut().enumerate() {
                    s.store(weights(s, line, &scales, panel), floats);
                }
            }
        },
    );
}

/// A block's scales, which make up for the factor that [`Simd::load_e4m3`] leaves out.
#[inline(always)]
fn scales<S: Simd, const SCALE: usize>(s: S, block: &[Line]) -> [S::Floats; PANELS] {
    let mut scales = [s.splat(256.0); PANELS];
    for (panel, scale) in scales.iter_mut().enumerate() {
        prefetch_ahead(s, &block[panel % SCALE]);
        let stored = match SCALE {
            1 => s.as_floats(s.shift_left(s.load_bytes(&block[0][panel]), 23)),
            _ => s.load(cast_ref::<Line, Lanes>(&block[panel])),
        };
        *scale = s.mul(*scale, stored);
    }
    scales
}

#[inline(always)]
fn weights<S: Simd>(s: S, line: &Line, scales: &[S::Floats; PANELS], panel: usize) -> S::Floats {
    s.mul(s.load_e4m3(&line[panel]), scales[panel])
}
