//! Adds one stage to a unit's sums, by whichever arithmetic the product uses.
//!
//! A unit has a pair of outputs in each of its tiles, and some rows. Its sums are indexed `[tile, half, row]`.

use cubecl::prelude::*;
use tensorweld_formats::Format;

use super::activations::Stage;
use super::matrix::{Matrix, Spot};
use super::scales::Terms;
use super::trellis::add_runs;
use crate::definition::Quad;
use crate::intrinsics::dot_bytes;
use crate::kernels::quads::{filled, pick};
use crate::weights::layout::{QUARTER, SLOTS, SPAN};

/// A unit's share of a product.
#[derive(CubeType, Clone)]
pub(crate) struct Share {
    pub tiles: Sequence<usize>,
    pub pair: usize,
    /// Counted from the stage's first.
    pub rows: Sequence<usize>,
}

#[cube]
impl Share {
    pub fn spot(&self, #[comptime] tile: usize, span: usize) -> Spot {
        Spot { tile: self.tiles[tile], pair: self.pair, span }
    }

    /// The outputs of the share times its rows.
    pub fn size(&self) -> comptime_type!(usize) {
        comptime![2 * self.tiles.len() * self.rows.len()]
    }
}

/// A span by integer dot products. Each group's exact sum is folded in, first to last.
///
/// Unrolled, all its loads are in flight together. Rolled, its code is a quarter as long.
#[cube]
pub(crate) fn add_dots(
    matrix: &Matrix,
    x: &Stage,
    span: usize,
    share: &Share,
    sums: &mut Array<f32>,
    #[comptime] group: usize,
    #[comptime] unrolled: bool,
) {
    let (rows, quarters, size) = (share.rows.len(), comptime![group / QUARTER], share.size());
    let parts = comptime![matrix.layout.scheme().scaling.parts()];
    let mut nth = 0usize;
    #[unroll(unrolled)]
    for _ in 0..comptime![SPAN / group] {
        let mut dots = filled::<u32>(0u32, comptime![parts * size]);
        let mut quarter = nth * quarters;
        #[unroll(unrolled)]
        for _ in 0..quarters {
            let mut weights = Sequence::<Sequence<u32>>::new();
            #[unroll]
            for tile in 0..share.tiles.len() {
                weights.push(matrix.unpack(&matrix.load(share.spot(tile, span), quarter)));
            }
            #[unroll]
            for row in 0..rows {
                #[unroll]
                for part in 0..2usize {
                    let codes = x.quad(share.rows[row], 2 * quarter + part);
                    #[unroll]
                    for output in 0..comptime![2 * share.tiles.len()] {
                        let at = comptime![part % parts * size + output * rows + row];
                        #[unroll]
                        for word in 0..4usize {
                            let quad = comptime![2 * (4 * part + word) + output % 2];
                            dots[at] = dot_bytes(weights[comptime![output / 2]][quad], codes[word], dots[at]);
                        }
                    }
                }
            }
            quarter += 1;
        }
        let mut exact = Array::<f32>::new(comptime![parts * size]);
        #[unroll]
        for at in 0..comptime![parts * size] {
            exact[at] = i32::reinterpret(dots[at]) as f32;
        }
        fold_group(matrix, x, span, nth * quarters, share, &exact, sums);
        nth += 1;
    }
}

/// Folds in the integer sums, part after part, of the group that starts at `quarter`, each followed by its offset.
#[cube]
pub(crate) fn fold_group(
    matrix: &Matrix,
    x: &Stage,
    span: usize,
    quarter: usize,
    share: &Share,
    exact: &Array<f32>,
    sums: &mut Array<f32>,
) {
    let (rows, size, scaling) = (share.rows.len(), share.size(), comptime![matrix.layout.scheme().scaling]);
    let (mut row_scales, mut words) = (Sequence::<f32>::new(), Sequence::<Sequence<u32>>::new());
    #[unroll]
    for row in 0..rows {
        row_scales.push(pick::<f32>(x.scales(share.rows[row]), quarter));
    }
    #[unroll]
    for tile in 0..share.tiles.len() {
        words.push(matrix.load_group_scales(share.spot(tile, span), quarter));
    }
    #[unroll]
    for part in 0..comptime![scaling.parts()] {
        let mut plain = Sequence::<f32>::new();
        #[unroll]
        for row in 0..comptime![if scaling.has_offset { rows } else { 0 }] {
            plain.push(
                sum_of_codes(x, share.rows[row], 2 * quarter + part, comptime![2 / scaling.parts()]) * row_scales[row],
            );
        }
        #[unroll]
        for output in 0..comptime![2 * share.tiles.len()] {
            let terms = matrix.terms(&words[comptime![output / 2]], quarter, part, comptime![output % 2]);
            #[unroll]
            for row in 0..rows {
                let at = comptime![output * rows + row];
                sums[at] = fma(exact[comptime![part * size + at]] * row_scales[row], terms.scale, sums[at]);
                if comptime![scaling.has_offset] {
                    sums[at] = fma(plain[row], terms.offset, sums[at]);
                }
            }
        }
    }
}

/// The sum of some quads of a row's int8 values.
#[cube]
fn sum_of_codes(x: &Stage, row: usize, first: usize, #[comptime] quads: usize) -> f32 {
    let mut sum = 0u32.runtime();
    #[unroll]
    for nth in 0..quads {
        let codes = x.quad(row, first + nth);
        #[unroll]
        for word in 0..4usize {
            sum = dot_bytes(0x0101_0101u32, codes[word], sum);
        }
    }
    i32::reinterpret(sum) as f32
}

/// A quarter of a span in floats, with one FMA for each input in ascending order.
#[cube]
pub(crate) fn add_floats(
    matrix: &Matrix,
    x: &Stage,
    stage: usize,
    share: &Share,
    sums: &mut Array<f32>,
    #[comptime] unrolled: bool,
) {
    let trellis = comptime![if let Format::Trellis(trellis) = matrix.layout.format { Some(trellis) } else { None }];
    if comptime![trellis.is_some()] {
        add_runs(matrix, x, stage, share, sums, comptime![trellis.unwrap()]);
    } else {
        add_scaled(matrix, x, stage, share, sums, unrolled);
    }
}

/// The same for floats, and for codes with scales.
#[cube]
fn add_scaled(
    matrix: &Matrix,
    x: &Stage,
    stage: usize,
    share: &Share,
    sums: &mut Array<f32>,
    #[comptime] unrolled: bool,
) {
    let (span, quarter, tiles) = (stage / 4, stage % 4, share.tiles.len());
    let is_float = comptime![matrix.layout.format.is_float()];
    // As `[slot, tile, half]`. They move down after each slot, so that a rolled loop needs no index into registers.
    let (mut codes, mut scales) = (Array::<u32>::new(comptime![2 * tiles * SLOTS]), Sequence::<Terms>::new());
    let scaling = comptime![matrix.layout.scheme().scaling];
    if comptime![!is_float] {
        #[unroll]
        for tile in 0..tiles {
            let spot = share.spot(tile, span);
            let quads = matrix.unpack(&matrix.load(spot, quarter));
            let words = matrix.load_group_scales(spot, quarter);
            #[unroll]
            for nth in 0..comptime![2 * SLOTS] {
                codes[comptime![2 * (nth / 2 * tiles + tile) + nth % 2]] = quads[nth];
            }
            #[unroll]
            for nth in 0..comptime![2 * scaling.parts()] {
                scales.push(matrix.terms(
                    &words,
                    quarter,
                    comptime![nth % scaling.parts()],
                    comptime![nth / scaling.parts()],
                ));
            }
        }
    }
    let mut slot = 0usize;
    #[unroll(unrolled)]
    for _ in 0..SLOTS {
        let mut weights = Sequence::<Quad<f32>>::new();
        if is_float {
            #[unroll]
            for tile in 0..tiles {
                let (first, second) = matrix.floats(share.spot(tile, span), quarter, slot);
                weights.push(first);
                weights.push(second);
            }
        } else {
            #[unroll]
            for output in 0..comptime![2 * tiles] {
                let (early, late) = (
                    scales[comptime![output * scaling.parts()]],
                    scales[comptime![(output + 1) * scaling.parts() - 1]],
                );
                weights.push(early.or(late, slot < SLOTS / 2).weights(codes[output], comptime![matrix.layout]));
            }
            #[unroll]
            for at in 0..comptime![2 * tiles * (SLOTS - 1)] {
                codes[at] = codes[comptime![at + 2 * tiles]];
            }
        }
        add_slot(&weights, x, slot, share, sums);
        slot += 1;
    }
}

#[cube]
pub(super) fn add_slot(weights: &Sequence<Quad<f32>>, x: &Stage, slot: usize, share: &Share, sums: &mut Array<f32>) {
    let rows = share.rows.len();
    #[unroll]
    for row in 0..rows {
        let inputs = Quad::<f32>::reinterpret(x.quad(share.rows[row], slot));
        #[unroll]
        for output in 0..weights.len() {
            let (at, weight) = (comptime![output * rows + row], weights[output]);
            #[unroll]
            for lane in 0..4usize {
                sums[at] = fma(weight[lane], inputs[lane], sums[at]);
            }
        }
    }
}
