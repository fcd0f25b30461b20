//! The inner loops of the portable matmul, each of which adds one K tile to a unit's accumulators.
//!
//! A unit has a pair of outputs in each of its weight tiles, and some rows. Its accumulators are indexed
//! `[tile, member, row]`.

use cubecl::prelude::*;
use tensorweld_formats::{Format, Trellis};

use super::rows::ActivationTile;
use crate::definition::Quad;
use crate::intrinsics::dot_bytes;
use crate::kernels::matmul::matrix::{Matrix, WeightCoord};
use crate::kernels::matmul::scales::ScaleOffset;
use crate::kernels::matmul::trellis;
use crate::kernels::quads::{filled, pick};
use crate::weights::layout::{K_BLOCK, QUARTER, QUARTER_QUADS};

/// The outputs and rows that one unit accumulates.
#[derive(CubeType, Clone)]
pub(crate) struct UnitTile {
    /// The weight tiles, counted from the first that is bound.
    pub tiles: Sequence<usize>,
    /// Which pair of outputs it takes of each weight tile.
    pub pair: usize,
    /// The rows, counted from the first of the block.
    pub rows: Sequence<usize>,
}

#[cube]
impl UnitTile {
    pub fn coord(&self, #[comptime] tile: usize, k_block: usize) -> WeightCoord {
        WeightCoord { tile: self.tiles[tile], pair: self.pair, k_block }
    }

    /// The number of accumulators: the outputs times the rows.
    pub fn size(&self) -> comptime_type!(usize) {
        comptime![2 * self.tiles.len() * self.rows.len()]
    }
}

/// Adds a K block of int8 by integer dot products. Each quantisation group's exact sum is scaled and added, first to
/// last.
///
/// If it is `unrolled`, all its loads are in flight together. Otherwise its code is a quarter as long.
#[cube]
pub(crate) fn add_dots(
    matrix: &Matrix,
    activations: &ActivationTile,
    k_block: usize,
    unit_tile: &UnitTile,
    sums: &mut Array<f32>,
    #[comptime] group: usize,
    #[comptime] unrolled: bool,
) {
    let rows = unit_tile.rows.len();
    let quarters = comptime![group / QUARTER];
    let size = unit_tile.size();
    let parts = comptime![matrix.layout.scheme().scaling.parts()];
    let mut group_index = 0usize;
    #[unroll(unrolled)]
    for _ in 0..comptime![K_BLOCK / group] {
        let mut dots = filled::<u32>(0u32, comptime![parts * size]);
        let mut quarter = group_index * quarters;
        #[unroll(unrolled)]
        for _ in 0..quarters {
            let mut weights = Sequence::<Sequence<u32>>::new();
            #[unroll]
            for tile in 0..unit_tile.tiles.len() {
                weights.push(matrix.unpack(&matrix.load(unit_tile.coord(tile, k_block), quarter)));
            }
            #[unroll]
            for row in 0..rows {
                #[unroll]
                for part in 0..2usize {
                    let codes = activations.quad(unit_tile.rows[row], 2 * quarter + part);
                    #[unroll]
                    for output in 0..comptime![2 * unit_tile.tiles.len()] {
                        let index = comptime![part % parts * size + output * rows + row];
                        #[unroll]
                        for word in 0..4usize {
                            let quad = comptime![2 * (4 * part + word) + output % 2];
                            dots[index] = dot_bytes(weights[comptime![output / 2]][quad], codes[word], dots[index]);
                        }
                    }
                }
            }
            quarter += 1;
        }
        let mut int_sums = Array::<f32>::new(comptime![parts * size]);
        #[unroll]
        for index in 0..comptime![parts * size] {
            int_sums[index] = i32::reinterpret(dots[index]) as f32;
        }
        fold_group(matrix, activations, k_block, group_index * quarters, unit_tile, &int_sums, sums);
        group_index += 1;
    }
}

/// Scales the integer sums of the group that starts at `quarter`, and adds them to `sums`. If the weights have several
/// scales in a group, it goes part by part. Each part is followed by its offset's term.
#[cube]
pub(crate) fn fold_group(
    matrix: &Matrix,
    activations: &ActivationTile,
    k_block: usize,
    quarter: usize,
    unit_tile: &UnitTile,
    int_sums: &Array<f32>,
    sums: &mut Array<f32>,
) {
    let rows = unit_tile.rows.len();
    let size = unit_tile.size();
    let scaling = comptime![matrix.layout.scheme().scaling];
    let mut row_scales = Sequence::<f32>::new();
    let mut words = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for row in 0..rows {
        row_scales.push(pick::<f32>(activations.scales(unit_tile.rows[row]), quarter));
    }
    #[unroll]
    for tile in 0..unit_tile.tiles.len() {
        words.push(matrix.load_group_scales(unit_tile.coord(tile, k_block), quarter));
    }
    #[unroll]
    for part in 0..comptime![scaling.parts()] {
        let mut activation_sums = Sequence::<f32>::new();
        #[unroll]
        for row in 0..comptime![if scaling.has_offset { rows } else { 0 }] {
            activation_sums.push(
                sum_of_codes(activations, unit_tile.rows[row], 2 * quarter + part, comptime![2 / scaling.parts()])
                    * row_scales[row],
            );
        }
        #[unroll]
        for output in 0..comptime![2 * unit_tile.tiles.len()] {
            let scale_offset = matrix.scale_offset(&words[comptime![output / 2]], quarter, part, comptime![output % 2]);
            #[unroll]
            for row in 0..rows {
                let index = comptime![output * rows + row];
                sums[index] =
                    fma(int_sums[comptime![part * size + index]] * row_scales[row], scale_offset.scale, sums[index]);
                if comptime![scaling.has_offset] {
                    sums[index] = fma(activation_sums[row], scale_offset.offset, sums[index]);
                }
            }
        }
    }
}

/// The sum of `quads` quads of a row's int8 codes, from `first` on.
#[cube]
fn sum_of_codes(activations: &ActivationTile, row: usize, first: usize, #[comptime] quads: usize) -> f32 {
    let mut sum = 0u32.runtime();
    #[unroll]
    for nth in 0..quads {
        let codes = activations.quad(row, first + nth);
        #[unroll]
        for word in 0..4usize {
            sum = dot_bytes(0x0101_0101u32, codes[word], sum);
        }
    }
    i32::reinterpret(sum) as f32
}

/// Adds a K tile of floats, which is a quarter of a K block, with one FMA for each input in ascending order.
#[cube]
pub(crate) fn add_floats(
    matrix: &Matrix,
    activations: &ActivationTile,
    k_tile: usize,
    unit_tile: &UnitTile,
    sums: &mut Array<f32>,
    #[comptime] unrolled: bool,
) {
    let trellis = comptime![if let Format::Trellis(trellis) = matrix.layout.format { Some(trellis) } else { None }];
    if comptime![trellis.is_some()] {
        add_trellis(matrix, activations, k_tile, unit_tile, sums, comptime![trellis.unwrap()]);
    } else {
        add_dequantised(matrix, activations, k_tile, unit_tile, sums, unrolled);
    }
}

/// [`add_floats`] for float weights, and for codes that are dequantised by their scales.
#[cube]
fn add_dequantised(
    matrix: &Matrix,
    activations: &ActivationTile,
    k_tile: usize,
    unit_tile: &UnitTile,
    sums: &mut Array<f32>,
    #[comptime] unrolled: bool,
) {
    let k_block = k_tile / 4;
    let quarter = k_tile % 4;
    let tiles = unit_tile.tiles.len();
    let is_float = comptime![matrix.layout.format.is_float()];
    // The codes, as `[K quad, tile, member]`. They move down after each K quad, so that a rolled loop needs no index
    // into registers.
    let mut codes = Array::<u32>::new(comptime![2 * tiles * QUARTER_QUADS]);
    let mut scales = Sequence::<ScaleOffset>::new();
    let scaling = comptime![matrix.layout.scheme().scaling];
    if comptime![!is_float] {
        #[unroll]
        for tile in 0..tiles {
            let coord = unit_tile.coord(tile, k_block);
            let quads = matrix.unpack(&matrix.load(coord, quarter));
            let words = matrix.load_group_scales(coord, quarter);
            #[unroll]
            for nth in 0..comptime![2 * QUARTER_QUADS] {
                codes[comptime![2 * (nth / 2 * tiles + tile) + nth % 2]] = quads[nth];
            }
            #[unroll]
            for nth in 0..comptime![2 * scaling.parts()] {
                scales.push(matrix.scale_offset(
                    &words,
                    quarter,
                    comptime![nth % scaling.parts()],
                    comptime![nth / scaling.parts()],
                ));
            }
        }
    }
    let mut k_quad = 0usize;
    #[unroll(unrolled)]
    for _ in 0..QUARTER_QUADS {
        let mut weights = Sequence::<Quad<f32>>::new();
        if is_float {
            #[unroll]
            for tile in 0..tiles {
                let (first, second) = matrix.floats(unit_tile.coord(tile, k_block), quarter, k_quad);
                weights.push(first);
                weights.push(second);
            }
        } else {
            #[unroll]
            for output in 0..comptime![2 * tiles] {
                let first_part = scales[comptime![output * scaling.parts()]];
                let last_part = scales[comptime![(output + 1) * scaling.parts() - 1]];
                weights.push(
                    first_part
                        .select_if(last_part, k_quad < QUARTER_QUADS / 2)
                        .weights(codes[output], comptime![matrix.layout]),
                );
            }
            #[unroll]
            for index in 0..comptime![2 * tiles * (QUARTER_QUADS - 1)] {
                codes[index] = codes[comptime![index + 2 * tiles]];
            }
        }
        add_k_quad(&weights, activations, k_quad, unit_tile, sums);
        k_quad += 1;
    }
}

/// [`add_floats`] for EXL3's trellis-coded weights.
#[cube]
fn add_trellis(
    matrix: &Matrix,
    activations: &ActivationTile,
    k_tile: usize,
    unit_tile: &UnitTile,
    sums: &mut Array<f32>,
    #[comptime] format: Trellis,
) {
    let mut runs = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..unit_tile.tiles.len() {
        runs.push(trellis::load_runs(
            matrix,
            unit_tile.coord(tile, k_tile / 4),
            k_tile % 4,
            comptime![format.run_halfwords()],
        ));
    }
    #[unroll]
    for k_quad in 0..QUARTER_QUADS {
        let mut weights = Sequence::<Quad<f32>>::new();
        #[unroll]
        for output in 0..comptime![2 * unit_tile.tiles.len()] {
            weights.push(trellis::as_floats(&runs[comptime![output / 2]], k_quad, comptime![output % 2], format));
        }
        add_k_quad(&weights, activations, k_quad, unit_tile, sums);
    }
}

/// Adds four inputs: one K quad of each output's `weights`, times the same quad of each row.
#[cube]
fn add_k_quad(
    weights: &Sequence<Quad<f32>>,
    activations: &ActivationTile,
    k_quad: usize,
    unit_tile: &UnitTile,
    sums: &mut Array<f32>,
) {
    let rows = unit_tile.rows.len();
    #[unroll]
    for row in 0..rows {
        let inputs = Quad::<f32>::reinterpret(activations.quad(unit_tile.rows[row], k_quad));
        #[unroll]
        for output in 0..weights.len() {
            let index = comptime![output * rows + row];
            let weight = weights[output];
            #[unroll]
            for lane in 0..4usize {
                sums[index] = fma(weight[lane], inputs[lane], sums[index]);
            }
        }
    }
}
