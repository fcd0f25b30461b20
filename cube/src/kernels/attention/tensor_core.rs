//! A page of halves on NVIDIA's tensor cores, by `mma.m16n8k16`.
//!
//! Keys and values go from the cache straight to the instruction. A query, or its weights, is the sum of two halves,
//! which keeps 22 bits. Those are the instruction's rows `g` and `g + 8`, so a *tile* is eight queries, and lane `4g + t`
//! of a plane adds both parts of query `g`'s results. A result depends on no other query.

use cubecl::prelude::*;
use tensorweld_graph::PAGE_TOKENS;

use super::Tiling;
use super::cache::{Cache, Halves};
use super::page::{Board, SCORES, TEAM};
use crate::definition::{Quad, UNITS};
use crate::intrinsics::{displace_next_index, next_product_takes_halves, pack_halves, unpack_half};
use crate::kernels::mma::{Sums, accumulate};
use crate::kernels::quads::{filled, quad};

const PLANES: usize = UNITS / 32;
/// The queries of a tile, the tokens that a plane scores, and the quads of a *chunk* of the values.
pub(super) const SIDE: usize = 8;
/// The terms that one instruction sums.
pub(super) const DEPTH: usize = 16;
/// The quads of keys that a lane requests before it uses any.
const IN_FLIGHT: usize = 18;

/// Whether keys and values of these widths fill whole instructions.
pub(super) fn takes(key_width: usize, value_width: usize) -> bool {
    key_width.is_multiple_of(DEPTH) && value_width.is_multiple_of(4 * SIDE)
}

/// How planes share out the sums of values. A lane's sums are `[chunk, tile, 2]`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Shares {
    /// The planes that take different chunks. Runs of that many take turns among the tiles.
    across: usize,
    chunks: usize,
    tiles: usize,
}

impl Shares {
    pub fn sums(self) -> usize {
        2 * self.chunks * self.tiles
    }
}

impl Tiling {
    pub(super) fn shares(self) -> Shares {
        let chunks = self.value_quads().div_ceil(SIDE);
        let across = chunks.next_power_of_two().min(PLANES);
        Shares { across, chunks: chunks.div_ceil(across), tiles: self.queries().div_ceil(SIDE * PLANES / across) }
    }
}

/// The query of one of this lane's sums. It may be past the last.
#[cube]
pub(super) fn query(#[comptime] own: usize, #[comptime] shares: Shares) -> usize {
    let (unit, first) = (UNIT_POS_X as usize, comptime![own / 2 % shares.tiles * PLANES / shares.across]);
    (first + unit / 32 / shares.across) * SIDE + unit / 4 % SIDE
}

/// Its quad of the values, which may be past the last too.
#[cube]
pub(super) fn value_quad(#[comptime] own: usize, #[comptime] shares: Shares) -> usize {
    let (unit, first) = (UNIT_POS_X as usize, comptime![own / 2 / shares.tiles * shares.across]);
    (first + unit / 32 % shares.across) * SIDE + unit % 4 * 2 + comptime![own % 2]
}

/// Four floats as a lane's left operand.
#[cube]
pub(super) fn split(x: Quad<f32>) -> Quad<u32> {
    let (early, late) = (pack_halves(x[0], x[1]), pack_halves(x[2], x[3]));
    quad::<u32>(early, remainders(x[0], x[1], early), late, remainders(x[2], x[3], late))
}

#[cube]
fn remainders(a: f32, b: f32, halves: u32) -> u32 {
    pack_halves(a - unpack_half(halves, 0u32), b - unpack_half(halves, 1u32))
}

/// Where a query's `nth` operand lies among those of `count` queries. One instruction's are side by side.
#[cube]
pub(super) fn operand_at(query: usize, nth: usize, #[comptime] count: usize) -> usize {
    (nth / 4 * count + query) * 4 + nth % 4
}

#[cube]
pub(super) fn multiply(left: Quad<u32>, first: u32, second: u32, sums: &mut Array<Sums>) {
    let (mut a, mut b) = (Sequence::<u32>::new(), Sequence::<u32>::new());
    #[unroll]
    for register in 0..4usize {
        a.push(left[register]);
    }
    b.push(first);
    b.push(second);
    next_product_takes_halves();
    accumulate(&a, &b, 0usize, sums);
}

#[cube]
pub(super) fn zeros(#[comptime] count: usize) -> Sequence<Array<Sums>> {
    let mut sums = Sequence::<Array<Sums>>::new();
    #[unroll]
    for _ in 0..count {
        sums.push(filled::<Sums>(Sums::new(0), 2usize));
    }
    sums
}

/// One of a lane's two columns of a result.
#[cube]
pub(super) fn joined(sums: &Array<Sums>, #[comptime] column: usize) -> f32 {
    let (high, low) = (sums[0][column], sums[1][column]);
    f32::reinterpret(high) + f32::reinterpret(low)
}

/// A quad of a token's key or value, or of its latent.
#[cube]
fn read(
    board: &Board,
    cache: &Cache,
    page: usize,
    head: usize,
    token: usize,
    nth: usize,
    #[comptime] is_key: bool,
    #[comptime] tiling: Tiling,
) -> Halves {
    if comptime![tiling.attention.has_latents()] {
        let place = board.places[token] as usize;
        let start = comptime![if is_key { tiling.attention.key_start() / 4 } else { 0 }];
        cache.halves(place / PAGE_TOKENS, head, place % PAGE_TOKENS, nth + start, false)
    } else {
        cache.halves(page, head, token, nth, is_key)
    }
}

/// A plane scores eight tokens for all queries. The scores of tokens that are not written mean nothing.
#[cube]
pub(super) fn score(board: &Board, cache: &Cache, page: usize, head: usize, #[comptime] tiling: Tiling) {
    let (count, steps) = (comptime![tiling.queries()], comptime![tiling.attention.key_width / DEPTH]);
    let together = comptime![(1..=IN_FLIGHT).rfind(|&run| steps.is_multiple_of(run)).unwrap()];
    let (token, lane, tiles) = (UNIT_POS_X as usize / 4, UNIT_POS_X as usize % 4, comptime![count.div_ceil(SIDE)]);
    let (mut sums, mut weights) = (zeros(tiles), board.weights);
    for round in 0..comptime![steps / together] {
        let (first, mut keys) = (4 * round * together + lane, Sequence::<Halves>::new());
        #[unroll]
        for step in 0..together {
            keys.push(read(board, cache, page, head, token, first + 4 * step, true, tiling));
        }
        #[unroll]
        for step in 0..together {
            #[unroll]
            for tile in 0..tiles {
                let (at, key) = (operand_at((tile * SIDE + token % SIDE).min(count - 1), first, count), keys[step]);
                displace_next_index(comptime![4 * step * count]);
                multiply(Quad::<u32>::reinterpret(board.queries[at]), key[0], key[1], sums.index_mut(tile));
            }
        }
    }
    #[unroll]
    for tile in 0..tiles {
        let own = tile * SIDE + token % SIDE;
        if own < count {
            #[unroll]
            for column in 0..2usize {
                weights[own * SCORES + token / SIDE * SIDE + 2 * lane + column] =
                    joined(&sums[tile], column) * board.scale;
            }
        }
    }
}

/// Posts a unit's weights, which are those of every eighth token from `member`, as two operands.
#[cube]
pub(super) fn post_weights(board: &Board, weights: &Array<f32>, query: usize, member: usize, #[comptime] count: usize) {
    let mut operands = board.operands;
    #[unroll]
    for half in 0..2usize {
        let at = comptime![4 * half];
        let four = quad::<f32>(weights[at], weights[at + 1], weights[at + 2], weights[at + 3]);
        operands[operand_at(query, half * TEAM + member, count)] = split(four);
    }
}

/// Lane `4g + t` supplies quad `g` of a chunk for four tokens, and each element of that quad goes to an instruction of
/// its own. So the lane's results make two whole quads.
#[cube]
pub(super) fn sum_values(
    board: &Board,
    cache: &Cache,
    page: usize,
    head: usize,
    written: usize,
    results: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
) {
    let (shares, count, unit) = (comptime![tiling.shares()], comptime![tiling.queries()], UNIT_POS_X as usize);
    #[unroll]
    for chunk in 0..shares.chunks {
        let first = comptime![2 * chunk * shares.tiles];
        let nth = (value_quad(first, shares) / SIDE * SIDE + unit / 4 % SIDE).min(comptime![tiling.value_quads() - 1]);
        let (mut values, mut sums) = (Sequence::<Halves>::new(), zeros(comptime![4 * shares.tiles]));
        #[unroll]
        for at in 0..PAGE_TOKENS / 4 {
            // As `post_weights` orders them. Past the written ones a page holds whatever its last owner left.
            let token = comptime![at / 8 * 32 + at % 4 * TEAM + at / 4 % 2 * 4] + unit % 4;
            values.push(read(board, cache, page, head, token.min(written - 1), nth, false, tiling));
        }
        #[unroll]
        for step in 0..PAGE_TOKENS / DEPTH {
            #[unroll]
            for at in 0..comptime![4 * shares.tiles] {
                let own = query(comptime![at / 4 * 2], shares).min(count - 1);
                displace_next_index(comptime![4 * step * count]);
                let weights = board.operands[operand_at(own, unit % 4, count)];
                let early = elements(&values, comptime![4 * step], comptime![at % 4]);
                multiply(
                    weights,
                    early,
                    elements(&values, comptime![4 * step + 2], comptime![at % 4]),
                    sums.index_mut(at),
                );
            }
        }
        #[unroll]
        for own in 0..comptime![2 * shares.tiles] {
            let mut result = Quad::<f32>::empty();
            #[unroll]
            for lane in 0..4usize {
                result[lane] = joined(&sums[comptime![own / 2 * 4 + lane]], comptime![own % 2]);
            }
            results[first + own] = result;
        }
    }
}

/// The same element of two neighbouring quads.
#[cube]
fn elements(quads: &Sequence<Halves>, #[comptime] first: usize, #[comptime] element: usize) -> u32 {
    let (low, high) = (quads[first], quads[comptime![first + 1]]);
    let (low, high) = (low[comptime![element / 2]], high[comptime![element / 2]]);
    if comptime![element % 2 == 0] { low & 0xffff | high << 16 } else { low >> 16 | high & 0xffff_0000u32 }
}
