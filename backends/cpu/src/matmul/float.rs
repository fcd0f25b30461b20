//! Matmuls with F32, F16 and BF16 weights.
//!
//! These formats need no unpack: the repack moves whole elements, and only transposes them. A tile is one row of 64
//! weights for each input. A matrix of at most 32 outputs fills and reads only the first half of its tile. Sums run
//! over the inputs in ascending order, with one FMA each.
//!
//! With a BF16 dot product, the activations are rounded, and two BF16 weights or inputs take the place of one F32.

use bytemuck::cast_slice;
use tensorweld_codegen::offload::TileProgram;
use tensorweld_graph::DType;
use tensorweld_reference::host::TILE;

use super::programs::{AnyTracer, assemble_floats};
use super::routines::{Operand, OperandProduct, Routines, prefetch_next_tile};
use crate::simd::tracer::trace_panels;
use crate::simd::{Bf16Dot, LANES, Lanes, Simd};
use crate::tile::{self, Activations, Element, Fma, NARROW, PANELS, TileRow};

/// The bytes of a tile that stay in L1 while a GEMM's rows pass over them.
const FLOAT_CHUNK_BYTES: usize = 16 << 10;

/// The routines for a matrix with this many outputs, or `None` unless the activations are floats.
pub(super) fn routines<S: Simd, E: Element>(outputs: usize, activations: DType) -> Option<Routines<S>> {
    (activations == DType::F32).then(|| routines_with::<S, E, Fma>(outputs))
}

/// The routines for a BF16 matrix with this many outputs, and activations that are paired.
pub(super) fn paired_routines<S: Simd>(outputs: usize) -> Routines<S> {
    routines_with::<S, f32, Bf16Dot>(outputs).untraced()
}

fn routines_with<S: Simd, E: Element, D: OperandProduct>(outputs: usize) -> Routines<S> {
    if outputs <= NARROW * LANES {
        Routines::new(
            |s, w, x, y, _| multiply_float(s, w, x, y, tile::multiply_narrow::<S, E, D>),
            repack_float::<S, E, { NARROW * LANES }>,
            Box::new(trace::<E, NARROW>),
        )
    } else {
        Routines::new(
            |s, w, x, y, _| multiply_float(s, w, x, y, |s, w, x, y| tile::multiply_scaled::<S, E, D>(s, w, x, None, y)),
            repack_float::<S, E, TILE>,
            Box::new(trace::<E, PANELS>),
        )
    }
}

/// The program for tiles that store `STORED` panels. The lanes of the others repeat those.
fn trace<E: Element, const STORED: usize>(inputs: usize) -> TileProgram {
    const MAX_GROUP: usize = 32;
    let group = MAX_GROUP.min(1 << inputs.trailing_zeros());
    let block = vec![[[E::zeroed(); LANES]; STORED]; group];
    let bytes: &[u8] = cast_slice(block.as_flattened());
    let weights = |panel: usize| block.iter().map(|row| E::load(AnyTracer::new(), &row[panel % STORED])).collect();
    assemble_floats(bytes.len(), vec![trace_panels(bytes, &weights)])
}

/// A function with the contract of [`tile::multiply`], for tiles that store `STORED` panels.
type MultiplyChunk<S, E, D, const STORED: usize> = fn(S, &[[Lanes<E>; STORED]], Activations<'_, D>, &mut [TileRow]);

/// Passes a tile that stores this many panels to `multiply`, a chunk at a time.
fn multiply_float<S: Simd, E: Element, D: OperandProduct, const STORED: usize>(
    s: S,
    tile: &[u8],
    x: &Operand<'_>,
    y: &mut [TileRow],
    multiply: MultiplyChunk<S, E, D, STORED>,
) {
    let x = D::activations(x);
    let tile = cast_slice(&tile[..tile.len() / PANELS * STORED]);
    let chunk = if y.len() == 1 { tile.len() } else { FLOAT_CHUNK_BYTES / size_of::<[Lanes<E>; STORED]>() };
    for (at, w) in tile.chunks(chunk).enumerate() {
        multiply(s, w, x.skip(0, at * chunk), y);
    }
}

/// Transposes up to `ROWS` rows of the file into a tile. With fewer `ROWS` than a tile has, only its start is filled.
fn repack_float<S: Simd, E: Element, const ROWS: usize>(s: S, file: &[u8], tile: &mut [u8]) {
    // A cache line of each row at a time, so that reads and writes both stay in L1.
    const RUN: usize = 32;
    let row_bytes = tile.len() / TILE;
    let size = size_of::<E>();
    let columns = bytemuck::cast_slice_mut::<u8, [E; ROWS]>(&mut tile[..ROWS * row_bytes]);
    for (run, columns) in columns.chunks_mut(RUN).enumerate() {
        for (row, bytes) in file.chunks_exact(row_bytes).take(ROWS).enumerate() {
            prefetch_next_tile(s, file, run * TILE + row, RUN * size);
            for (column, element) in columns.iter_mut().zip(bytes[run * RUN * size..].chunks_exact(size)) {
                column[row] = bytemuck::pod_read_unaligned(element);
            }
        }
    }
}
