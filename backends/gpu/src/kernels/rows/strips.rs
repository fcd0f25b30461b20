//! Rotates a unit's quads of a strip, and stores them as floats or as int8.

use cubecl::prelude::*;

use super::Values;
use super::expand::elements;
use super::schedule::Strips;
use crate::definition::{Quad, UNITS};
use crate::kernels::matmul::activations::{quantise, store_in_stage};
use crate::kernels::matmul::pipeline::packed::{Packed, Place};
use crate::kernels::quads::{UNMEASURED, quad};
use crate::kernels::team::Teams;
use crate::weights::layout::SPAN;

/// A unit's part of a finished strip.
#[derive(CubeType)]
pub(super) struct Made {
    /// One for each layer. Those past the row's end mean nothing.
    pub quads: Array<Quad<f32>>,
    pub row: usize,
    strip: usize,
    teams: Teams,
    #[cube(comptime)]
    pub strips: Strips,
}

#[cube]
impl Made {
    /// The index in its row of the quad in a layer.
    pub fn own_quad(&self, #[comptime] layer: usize) -> usize {
        own_quad(self.strip, layer, comptime![self.strips])
    }
}

#[cube]
fn own_quad(strip: usize, #[comptime] layer: usize, #[comptime] strips: Strips) -> usize {
    (strip * comptime![strips.layers()] + layer) * UNITS + UNIT_POS_X as usize
}

/// Finishes a strip by its Hadamard transform, if it has one. The butterflies go from near to far: within a quad, between
/// units, and between layers.
#[cube]
pub(super) fn make(values: &Values, sources: Sequence<Quad<f32>>, strip: usize, #[comptime] strips: Strips) -> Made {
    let layers = comptime![strips.layers()];
    let mut quads = Array::<Quad<f32>>::new(layers);
    #[unroll]
    for layer in 0..layers {
        if comptime![strips.block > 1] {
            quads[layer] = rotate_in_team(&values.teams, sources[layer], strips.block);
        } else {
            quads[layer] = sources[layer];
        }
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
    Made { quads, row: values.row, strip, teams: values.teams.clone(), strips }
}

/// The scaling of a Hadamard block, and its butterflies within a quad and between units.
#[cube]
pub(super) fn rotate_in_team(teams: &Teams, source: Quad<f32>, #[comptime] block: usize) -> Quad<f32> {
    let x = source * Quad::new(comptime![(block as f32).sqrt().recip()]);
    let mut y = quad::<f32>(x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]);
    if comptime![block > 2] {
        y = quad::<f32>(y[0] + y[2], y[1] + y[3], y[0] - y[2], y[1] - y[3]);
    }
    #[unroll]
    for level in 0..comptime![(block / 4).clamp(1, UNITS).ilog2()] {
        let distance = comptime![1usize << level];
        let sign = select(UNIT_POS_X as usize & distance == 0, 1.0f32, -1.0f32);
        y = fma(y, Quad::new(sign), teams.swap(y, distance));
    }
    y
}

/// Makes all strips of floats, and stages them from `offset`.
#[cube]
pub(super) fn stage(values: &mut Values, #[comptime] strips: Strips, #[comptime] offset: usize) {
    for strip in 0..comptime![strips.count()] {
        let mut sources = Sequence::<Quad<f32>>::new();
        #[unroll]
        for layer in 0..comptime![strips.layers()] {
            let at = (4 * own_quad(strip, layer, strips)).min(comptime![strips.padded_width() - 4]);
            let run = elements(values, at, strips.source, 4usize);
            sources.push(quad::<f32>(run[0], run[1], run[2], run[3]));
        }
        let made = make(values, sources, strip, strips);
        scatter(&made, &mut values.staged, offset);
    }
}

#[cube]
fn scatter(made: &Made, to: &mut SliceMut<f32>, first: usize) {
    #[unroll]
    for layer in 0..comptime![made.strips.layers()] {
        let at = 4 * made.own_quad(layer);
        let quad = made.quads[layer];
        #[unroll]
        for lane in 0..4usize {
            if at + lane < comptime![made.strips.width] {
                to[first + at + lane] = quad[lane];
            }
        }
    }
}

/// For a result of any width.
#[cube]
pub(super) fn write_floats(made: &Made, to: &mut Array<f32>) {
    scatter(made, &mut to.slice_mut(0usize, UNMEASURED), made.row * comptime![made.strips.width]);
}

/// For a result of whole quads.
#[cube]
pub(super) fn write_quads(made: &Made, to: &mut Array<Quad<f32>>) {
    let row_quads = comptime![made.strips.width / 4];
    #[unroll]
    for layer in 0..comptime![made.strips.layers()] {
        let at = made.own_quad(layer);
        if at < row_quads {
            to[made.row * row_quads + at] = made.quads[layer];
        }
    }
}

/// Quantises into what products read: portable stages, or if it is `packed`, the GEMM's form for a step of `rows`. Along
/// the last axis, the last span is padded with zeros.
#[cube]
pub(super) fn write_int8(
    made: &Made,
    to: &mut Array<u32>,
    rows: usize,
    #[comptime] group: usize,
    #[comptime] packed: Option<Packed>,
) {
    let strips = comptime![made.strips];
    #[unroll]
    for layer in 0..comptime![strips.layers()] {
        let at = made.own_quad(layer);
        let x = select(4 * at % strips.padded_run < strips.run, made.quads[layer], Quad::new(0.0f32));
        let bytes = quantise(x, &made.teams, group, comptime![packed.is_some_and(Packed::has_sums)]);
        if at < comptime![strips.padded_width() / 4] {
            if comptime![packed.is_some()] {
                Place::among(made.row, rows, comptime![packed.unwrap()]).store_bytes(to, at, bytes);
            } else {
                store_in_stage(to, made.row, at, bytes, comptime![strips.padded_width() / SPAN]);
            }
        }
    }
}
