//! A span on NVIDIA's tensor cores, by `mma.m16n8k32`: a tile of outputs, eight rows and 32 inputs at a time.
//!
//! Lane `4p + q` of a plane supplies pair `p`'s weights and row `p`'s activations, each for quarter `q`. It receives
//! pair `p`'s sums for rows `2q` and `2q + 1`.

use cubecl::prelude::*;

use super::activations::{SCALES_AT, Stage};
use super::engines::Share;
use super::matrix::Matrix;
use crate::definition::Quad;
use crate::kernels::quads::filled;
use crate::weights::layout::{QUARTER, SLOTS};

/// The rows of one instruction.
pub(crate) const ROWS: usize = 8;

pub(crate) type Sums = Vector<i32, Const<2>>;

/// A lane's packed codes for each of its tiles, each followed by the words of its scales.
#[cube]
pub(crate) fn load(matrix: &Matrix, span: usize, share: &Share) -> Sequence<Sequence<u32>> {
    let mut loaded = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..share.tiles.len() {
        let spot = share.spot(tile, span);
        let mut words = matrix.load(spot, UNIT_POS_X as usize % 4);
        matrix.load_scales(spot, &mut words);
        loaded.push(words);
    }
    loaded
}

/// What [`load`] gave, and each tile's weights as bytes.
#[derive(CubeType, Clone)]
pub(crate) struct Span {
    loaded: Sequence<Sequence<u32>>,
    weights: Sequence<Sequence<u32>>,
}

/// A lane's part of a stage, for one instruction's rows.
#[derive(CubeType)]
pub(crate) struct Eight {
    quads: Sequence<Quad<u32>>,
    /// Of the two rows whose sums it receives.
    row_scales: Sequence<Quad<f32>>,
    #[cube(comptime)]
    nth: usize,
}

#[cube]
impl Eight {
    /// The share's `nth`, some stages after `x`. Unless it is `wanted`, it counts as zeros.
    pub fn read(x: &Stage, share: &Share, wanted: bool, #[comptime] nth: usize, #[comptime] later: usize) -> Eight {
        let (own_row, quarter) = (share.rows[0] / ROWS * ROWS + share.pair, UNIT_POS_X as usize % 4);
        let (mut quads, mut row_scales) = (Sequence::<Quad<u32>>::new(), Sequence::<Quad<f32>>::new());
        #[unroll]
        for half in 0..2usize {
            quads.push(x.displaced_quad(own_row, 2 * quarter, later, comptime![ROWS * nth], half));
            let scales = x.displaced_quad(share.rows[0], 0usize, later, comptime![ROWS * nth + half], SCALES_AT);
            row_scales.push(select(wanted, Quad::<f32>::reinterpret(scales), Quad::new(0.0f32)));
        }
        Eight { quads, row_scales, nth }
    }

    /// Its codes, with zeros outside one of the `parts` of each 32 inputs. The first 16 are in the first two quarters.
    fn codes(&self, #[comptime] part: usize, #[comptime] parts: usize) -> Sequence<u32> {
        let (takes_part, mut codes) = (UNIT_POS_X as usize % 4 / comptime![4 / parts] == part, Sequence::<u32>::new());
        #[unroll]
        for slot in 0..SLOTS {
            let (quad, lane) = (self.quads[comptime![slot / 4]], comptime![slot % 4]);
            codes.push(if comptime![parts == 1] { quad[lane] } else { select(takes_part, quad[lane], 0u32) });
        }
        codes
    }
}

#[cube]
impl Span {
    pub fn unpack(matrix: &Matrix, loaded: Sequence<Sequence<u32>>) -> Span {
        let mut weights = Sequence::<Sequence<u32>>::new();
        #[unroll]
        for tile in 0..loaded.len() {
            weights.push(matrix.unpack(&loaded[tile]));
        }
        Span { loaded, weights }
    }

    /// The groups of activations in a run of weights are folded first to last, then the run, and then its offset.
    pub fn add(&self, matrix: &Matrix, x: &Eight, share: &Share, sums: &mut Array<f32>, #[comptime] group: usize) {
        let (scaling, rows, eight) = (comptime![matrix.layout.scheme().scaling], share.rows.len(), comptime![x.nth]);
        let (steps, groups) = (comptime![group / QUARTER], comptime![scaling.run.div_ceil(group)]);
        let (ones, offsets) = (ones(), comptime![if scaling.has_offset { groups } else { 0 }]);
        #[unroll]
        for part in 0..comptime![scaling.parts()] {
            let codes = x.codes(part, comptime![scaling.parts()]);
            #[unroll]
            for run in 0..comptime![4 / (groups * steps)] {
                let first = comptime![run * groups * steps];
                let plain = scaled_sums(&ones, &codes, &x.row_scales, first, offsets, steps);
                let words = comptime![matrix.layout.loaded_words()[0] + scaling.halves()[0] * first / 4];
                #[unroll]
                for tile in 0..share.tiles.len() {
                    let inner = scaled_sums(&self.weights[tile], &codes, &x.row_scales, first, groups, steps);
                    #[unroll]
                    for half in 0..2usize {
                        let terms = matrix.terms(&self.loaded[tile], words, first, part, half);
                        #[unroll]
                        for row in 0..2usize {
                            let sum = comptime![(2 * tile + half) * rows + 2 * eight + row];
                            sums[sum] = fma(inner[comptime![2 * half + row]], terms.scale, sums[sum]);
                            if comptime![scaling.has_offset] {
                                sums[sum] = fma(plain[row], terms.offset, sums[sum]);
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Weights that are all 1.
#[cube]
fn ones() -> Sequence<u32> {
    // C++ cannot reinterpret a literal, so this is a variable.
    let (mut one_in_each_byte, mut ones) = (0u32, Sequence::<u32>::new());
    one_in_each_byte |= 0x0101_0101;
    #[unroll]
    for _ in 0..2 * SLOTS {
        ones.push(one_in_each_byte);
    }
    ones
}

/// `[half, row]`: the sums of some groups of `steps` times 32 inputs, each times its row's scale.
#[cube]
fn scaled_sums(
    weights: &Sequence<u32>,
    codes: &Sequence<u32>,
    row_scales: &Sequence<Quad<f32>>,
    #[comptime] first: usize,
    #[comptime] groups: usize,
    #[comptime] steps: usize,
) -> Array<f32> {
    let mut sums = Array::<f32>::new(4usize);
    #[unroll]
    for group in 0..groups {
        let step = comptime![first + group * steps];
        let exact = multiply(weights, codes, step, steps);
        #[unroll]
        for at in 0..4usize {
            let (half, scales) = (exact[comptime![at / 2]], row_scales[comptime![at % 2]]);
            let (sum, scale) = (half[comptime![at % 2]], scales[comptime![step]]);
            sums[at] = if comptime![group == 0] { sum as f32 * scale } else { fma(sum as f32, scale, sums[at]) };
        }
    }
    sums
}

/// The integer sums over some runs of 32 inputs, for each half of the pair.
#[cube]
fn multiply(
    weights: &Sequence<u32>,
    codes: &Sequence<u32>,
    #[comptime] first: usize,
    #[comptime] steps: usize,
) -> Array<Sums> {
    let mut sums = filled::<Sums>(Sums::new(0), 2usize);
    #[unroll]
    for step in first..comptime![first + steps] {
        accumulate(weights, codes, step, &mut sums);
    }
    sums
}

/// One instruction, on the `step`th four words of weights and two of activations.
#[cube]
pub(crate) fn accumulate(
    weights: &Sequence<u32>,
    codes: &Sequence<u32>,
    #[comptime] step: usize,
    sums: &mut Array<Sums>,
) {
    let (mut a, mut b) = (Array::<Quad<i8>>::new(4usize), Array::<Quad<i8>>::new(2usize));
    #[unroll]
    for register in 0..4usize {
        a[register] = Quad::<i8>::reinterpret(weights[comptime![4 * step + register]]);
    }
    #[unroll]
    for register in 0..2usize {
        b[register] = Quad::<i8>::reinterpret(codes[comptime![2 * step + register]]);
    }
    cmma::MmaDefinition::<i8, i8, i32>::new(16usize, ROWS, 32usize).execute_inplace(&a, &b, sums);
}

/// The rows whose sums this lane receives, when its plane takes `count` from `first`, a multiple of eight.
#[cube]
pub(crate) fn rows_of_lane(first: usize, #[comptime] count: usize) -> Sequence<usize> {
    let mut rows = Sequence::<usize>::new();
    #[unroll]
    for nth in 0..comptime![2 * count.div_ceil(ROWS)] {
        rows.push(first + UNIT_POS_X as usize % 4 * 2 + comptime![nth / 2 * ROWS + nth % 2]);
    }
    rows
}
