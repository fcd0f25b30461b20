//! Makes a value strip by strip, and stores it as floats or as int8.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;

use super::elements::{Values, elements};
use super::schedule::Strips;
use crate::definition::{Quad, UNITS};
use crate::kernels::product::activations::{SCALES_AT, STAGE_QUADS};
use crate::kernels::quads::{UNMEASURED, quad};
use crate::weights::layout::{SLOTS, SPAN};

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

/// Quantises into the stages that products read. Along the last axis, the last stage is padded with zeros.
#[cube]
pub(super) fn write_int8(
    values: &Values,
    to: &mut Array<u32>,
    #[comptime] strips: Strips,
    #[comptime] earlier: usize,
    #[comptime] group: usize,
    #[comptime] interleaved: bool,
) {
    let (spans, span_quads) = (comptime![strips.padded_width() / SPAN], comptime![SPAN / 4]);
    let nth = UNIT_POS_X as usize % span_quads;
    let word = if interleaved { nth % SLOTS / 2 * SLOTS + nth / SLOTS * 2 + nth % 2 } else { nth };
    for strip in range_stepped(first_strip(earlier), comptime![strips.count()], CUBE_COUNT_Y as usize) {
        let quads = make(values, strip, strips);
        #[unroll]
        for layer in 0..comptime![strips.layers()] {
            let at = own_quad(strip, layer, strips);
            let x = select(4 * at % strips.padded_run < strips.run, quads[layer], Quad::new(0.0f32));
            let peak = values.teams.fold(magnitude(x), comptime![group / 4], comptime![Reduction::Max]);
            let codes = Quad::<u32>::reinterpret(Quad::<i32>::cast_from((x * Quad::new(127.0 / peak)).round()));
            if at < comptime![spans * span_quads] {
                let stage = (values.row * spans + at / span_quads) * comptime![4 * STAGE_QUADS];
                to[stage + word] = codes[0] & 0xff | (codes[1] & 0xff) << 8 | (codes[2] & 0xff) << 16 | codes[3] << 24;
                if nth % SLOTS == 0 {
                    to[stage + comptime![4 * SCALES_AT] + nth / SLOTS] = u32::reinterpret(peak / 127.0);
                }
            }
        }
    }
}

/// The largest magnitude, but enough to keep `127 / magnitude` finite. A NaN, which a maximum would drop, is infinite.
#[cube]
fn magnitude(x: Quad<f32>) -> f32 {
    let bits = Quad::<u32>::reinterpret(x) & Quad::new(0x7fff_ffffu32);
    let largest = bits[0].max(bits[1]).max(bits[2].max(bits[3]));
    f32::reinterpret(largest.clamp(comptime![(f32::MIN_POSITIVE * 127.0).to_bits()], 0x7f80_0000u32))
}
