//! Makes a value strip by strip, and stores it as floats or as int8.

use cubecl::prelude::*;

use super::elements::{Values, elements};
use super::schedule::Strips;
use crate::definition::{Quad, UNITS};
use crate::kernels::product::activations::{quantise, store_in_stage};
use crate::kernels::product::pipeline::packed::{Packed, Place};
use crate::kernels::quads::{UNMEASURED, quad};
use crate::weights::layout::SPAN;

/// The index in its row of the quad that this unit has in a strip's layer.
#[cube]
fn own_quad(strip: usize, #[comptime] layer: usize, #[comptime] strips: Strips) -> usize {
    (strip * comptime![strips.layers()] + layer) * UNITS + UNIT_POS_X as usize
}

/// This unit's quads of a strip. Those past the row's end mean nothing.
#[cube]
fn make(values: &Values, strip: usize, #[comptime] strips: Strips) -> Array<Quad<f32>> {
    let (layers, last) = (comptime![strips.layers()], comptime![strips.padded_width() - 4]);
    let mut quads = Array::<Quad<f32>>::new(layers);
    #[unroll]
    for layer in 0..layers {
        let padded = (4 * own_quad(strip, layer, strips)).min(last);
        let at = if comptime![strips.run == strips.padded_run] {
            padded
        } else {
            padded / strips.padded_run * strips.run + (padded % strips.padded_run).min(strips.run - 4)
        };
        let run = elements(values, at, comptime![strips.source], 4usize, comptime![strips.is_ready]);
        quads[layer] = quad::<f32>(run[0], run[1], run[2], run[3]);
    }
    if comptime![strips.block > 1] {
        rotate(values, &mut quads, comptime![strips.block], layers);
    }
    quads
}

/// The Hadamard transform. Its butterflies go from near to far: within a quad, between units, and between layers.
#[cube]
fn rotate(values: &Values, quads: &mut Array<Quad<f32>>, #[comptime] block: usize, #[comptime] layers: usize) {
    #[unroll]
    for layer in 0..layers {
        let x = quads[layer] * Quad::new(comptime![(block as f32).sqrt().recip()]);
        let mut y = quad::<f32>(x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]);
        if comptime![block > 2] {
            y = quad::<f32>(y[0] + y[2], y[1] + y[3], y[0] - y[2], y[1] - y[3]);
        }
        #[unroll]
        for level in 0..comptime![(block / 4).clamp(1, UNITS).ilog2()] {
            let distance = comptime![1usize << level];
            let sign = select(UNIT_POS_X as usize & distance == 0, 1.0f32, -1.0f32);
            y = fma(y, Quad::new(sign), values.teams.swap(y, distance));
        }
        quads[layer] = y;
    }
    #[unroll]
    for level in 0..comptime![layers.ilog2()] {
        #[unroll]
        for low in 0..layers {
            let high = comptime![low | 1 << level];
            if comptime![low != high] {
                let (sum, difference) = (quads[low] + quads[high], quads[low] - quads[high]);
                quads[low] = sum;
                quads[high] = difference;
            }
        }
    }
}

/// Makes all strips, and stages them from `offset`.
#[cube]
pub(super) fn stage(values: &mut Values, #[comptime] strips: Strips, #[comptime] offset: usize) {
    for strip in 0..comptime![strips.count()] {
        let quads = make(values, strip, strips);
        scatter(&quads, strip, &mut values.staged, offset, strips);
    }
}

#[cube]
fn scatter(quads: &Array<Quad<f32>>, strip: usize, to: &mut SliceMut<f32>, first: usize, #[comptime] strips: Strips) {
    #[unroll]
    for layer in 0..comptime![strips.layers()] {
        let (at, quad) = (4 * own_quad(strip, layer, strips), quads[layer]);
        #[unroll]
        for lane in 0..4usize {
            if at + lane < comptime![strips.width] {
                to[first + at + lane] = quad[lane];
            }
        }
    }
}

/// This cube's first strip of a result, when `earlier` strips of other results have been shared out.
#[cube]
fn first_strip(#[comptime] earlier: usize) -> usize {
    let cubes = CUBE_COUNT_Y as usize;
    (CUBE_POS_Y as usize + cubes - earlier % cubes) % cubes
}

/// For a result of any width.
#[cube]
pub(super) fn write_floats(
    values: &Values,
    to: &mut Array<f32>,
    #[comptime] strips: Strips,
    #[comptime] earlier: usize,
) {
    for strip in range_stepped(first_strip(earlier), comptime![strips.count()], CUBE_COUNT_Y as usize) {
        let quads = make(values, strip, strips);
        scatter(&quads, strip, &mut to.slice_mut(0usize, UNMEASURED), values.row * comptime![strips.width], strips);
    }
}

/// For a result of whole quads.
#[cube]
pub(super) fn write_quads(
    values: &Values,
    to: &mut Array<Quad<f32>>,
    #[comptime] strips: Strips,
    #[comptime] earlier: usize,
) {
    let row_quads = comptime![strips.width / 4];
    for strip in range_stepped(first_strip(earlier), comptime![strips.count()], CUBE_COUNT_Y as usize) {
        let quads = make(values, strip, strips);
        #[unroll]
        for layer in 0..comptime![strips.layers()] {
            let at = own_quad(strip, layer, strips);
            if at < row_quads {
                to[values.row * row_quads + at] = quads[layer];
            }
        }
    }
}

/// Quantises into what products read: portable stages, or if it is `packed`, the GEMM's form for a step of `rows`. Along
/// the last axis, the last span is padded with zeros.
#[cube]
pub(super) fn write_int8(
    values: &Values,
    to: &mut Array<u32>,
    rows: usize,
    #[comptime] strips: Strips,
    #[comptime] earlier: usize,
    #[comptime] group: usize,
    #[comptime] packed: Option<Packed>,
) {
    for strip in range_stepped(first_strip(earlier), comptime![strips.count()], CUBE_COUNT_Y as usize) {
        let quads = make(values, strip, strips);
        #[unroll]
        for layer in 0..comptime![strips.layers()] {
            let at = own_quad(strip, layer, strips);
            let x = select(4 * at % strips.padded_run < strips.run, quads[layer], Quad::new(0.0f32));
            let bytes = quantise(x, &values.teams, group, comptime![packed.is_some_and(Packed::has_sums)]);
            if at < comptime![strips.padded_width() / 4] {
                if comptime![packed.is_some()] {
                    Place::among(values.row, rows, comptime![packed.unwrap()]).store_bytes(to, at, bytes);
                } else {
                    store_in_stage(to, values.row, at, bytes, comptime![strips.padded_width() / SPAN]);
                }
            }
        }
    }
}
