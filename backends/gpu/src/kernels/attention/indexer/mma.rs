//! The indexer's dot products on NVIDIA's tensor cores, by `mma.m16n8k16`.
//!
//! Keys go from the cache straight to the B fragment. A query is split into a half and the half of its remainder, which
//! keeps 22 bits. Those are the rows `g` and `g + 8` of A, so a *tile* is eight queries, and lane `4g + t` of a plane
//! adds both parts of query `g`'s results. A result depends on no other query.

use cubecl::prelude::*;

use crate::definition::Quad;
use crate::intrinsics::{next_mma_takes_halves, pack_halves, unpack_half};
use crate::kernels::mma::{Sums, accumulate};
use crate::kernels::quads::{filled, quad};

/// The queries of a tile, and the keys of one instruction.
pub(super) const SIDE: usize = 8;
/// The terms that one instruction sums.
pub(super) const MMA_K: usize = 16;

/// Four floats as a lane's A fragment: their nearest halves, and the halves of the remainders.
#[cube]
pub(super) fn split_in_halves(x: Quad<f32>) -> Quad<u32> {
    let first_pair = pack_halves(x[0], x[1]);
    let second_pair = pack_halves(x[2], x[3]);
    quad::<u32>(first_pair, remainders(x[0], x[1], first_pair), second_pair, remainders(x[2], x[3], second_pair))
}

/// What two floats lose in being rounded to `halves`, itself as halves.
#[cube]
fn remainders(a: f32, b: f32, halves: u32) -> u32 {
    pack_halves(a - unpack_half(halves, 0u32), b - unpack_half(halves, 1u32))
}

/// Where a query's `nth` A fragment lies among those of `count` queries. One instruction's are side by side.
#[cube]
pub(super) fn operand_at(query: usize, nth: usize, #[comptime] count: usize) -> usize {
    (nth / 4 * count + query) * 4 + nth % 4
}

/// Adds one `mma.m16n8k16` on halves to `sums`.
#[cube]
pub(super) fn multiply(a_fragment: Quad<u32>, b_first: u32, b_second: u32, sums: &mut Array<Sums>) {
    let mut a = Sequence::<u32>::new();
    let mut b = Sequence::<u32>::new();
    #[unroll]
    for register in 0..4usize {
        a.push(a_fragment[register]);
    }
    b.push(b_first);
    b.push(b_second);
    next_mma_takes_halves();
    accumulate(&a, &b, 0usize, sums);
}

/// The accumulators of `count` instructions, all zero.
#[cube]
pub(super) fn zeros(#[comptime] count: usize) -> Sequence<Array<Sums>> {
    let mut sums = Sequence::<Array<Sums>>::new();
    #[unroll]
    for _ in 0..count {
        sums.push(filled::<Sums>(Sums::new(0), 2usize));
    }
    sums
}

/// One of a lane's two columns of a result: the sum of what a query's two parts gave.
#[cube]
pub(super) fn joined_sum(sums: &Array<Sums>, #[comptime] column: usize) -> f32 {
    let high = sums[0][column];
    let low = sums[1][column];
    f32::reinterpret(high) + f32::reinterpret(low)
}
