//! A span on NVIDIA's tensor cores, by `mma.m16n8k32`: a tile of outputs, eight rows and 32 inputs at a time.
//!
//! Lane `4p + q` of a plane supplies pair `p`'s weights and row `p`'s activations, each for quarter `q`. It receives
//! pair `p`'s sums for rows `2q` and `2q + 1`.

use cubecl::prelude::*;

use super::activations::Stage;
use super::engines::Share;
use super::matrix::Matrix;
use crate::definition::Quad;
use crate::kernels::quads::filled;
use crate::weights::layout::QUARTER;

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
        #[unroll]
        for block in 0..comptime![matrix.layout.blocks()] {
            words.push(matrix.scale_word(spot, block));
        }
        loaded.push(words);
    }
    loaded
}

/// Adds what [`load`] gave, unless `wanted` is false. A block's groups are folded first to last, and then the block.
#[cube]
pub(crate) fn add(
    matrix: &Matrix,
    loaded: &Sequence<Sequence<u32>>,
    x: &Stage,
    wanted: bool,
    share: &Share,
    sums: &mut Array<f32>,
    #[comptime] group: usize,
) {
    let (blocks, rows) = (comptime![matrix.layout.blocks()], share.rows.len());
    let (steps, groups) = (comptime![group / QUARTER], comptime![matrix.layout.format.block_weights() / group]);
    let mut weights = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..share.tiles.len() {
        weights.push(matrix.unpack(&loaded[tile]));
    }
    #[unroll]
    for eight in 0..comptime![rows / 2] {
        let own_row = share.rows[comptime![2 * eight]] / ROWS * ROWS + share.pair;
        let (mut codes, mut row_scales) = (Sequence::<u32>::new(), Sequence::<Quad<f32>>::new());
        #[unroll]
        for part in 0..2usize {
            let quad = x.quad(own_row, UNIT_POS_X as usize % 4 * 2 + part);
            #[unroll]
            for word in 0..4usize {
                codes.push(quad[word]);
            }
            row_scales.push(x.scales(share.rows[comptime![2 * eight + part]]));
        }
        #[unroll]
        for nth in 0..comptime![share.tiles.len() * blocks] {
            let (tile, block) = (comptime![nth / blocks], comptime![nth % blocks]);
            let mut inner = Array::<f32>::new(4usize);
            #[unroll]
            for index in 0..groups {
                let first = comptime![(block * groups + index) * steps];
                let exact = multiply(&weights[tile], &codes, first, steps);
                #[unroll]
                for at in 0..4usize {
                    let (half, scales) = (exact[comptime![at / 2]], row_scales[comptime![at % 2]]);
                    let (sum, scale) = (half[comptime![at % 2]] as f32, scales[first]);
                    inner[at] = if comptime![index == 0] { sum * scale } else { fma(sum, scale, inner[at]) };
                }
            }
            let words = &loaded[tile];
            let scale_at = comptime![words.len() - blocks + block];
            let word = select(wanted, words[scale_at], 0u32);
            #[unroll]
            for at in 0..4usize {
                let sum = comptime![(2 * tile + at / 2) * rows + 2 * eight + at % 2];
                sums[sum] = fma(inner[at], matrix.scale(word, comptime![at / 2]), sums[sum]);
            }
        }
    }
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
