//! The indexer's products on NVIDIA's tensor cores, by `mma.m16n8k16`.
//!
//! Keys go from the cache straight to the instruction. A query is the sum of two halves, which keeps 22 bits. Those are
//! the instruction's rows `g` and `g + 8`, so a *tile* is eight queries, and lane `4g + t` of a plane adds both parts
//! of query `g`'s results. A result depends on no other query.

use cubecl::prelude::*;

use crate::definition::Quad;
use crate::intrinsics::{next_product_takes_halves, pack_halves, unpack_half};
use crate::kernels::mma::{Sums, accumulate};
use crate::kernels::quads::{filled, quad};

/// The queries of a tile, and the keys of one instruction.
pub(super) const SIDE: usize = 8;
/// The terms that one instruction sums.
pub(super) const DEPTH: usize = 16;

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
