//! Hashes a unit's EXL3 runs into weights, in registers: as floats that it multiplies by, or as halves.

use cubecl::prelude::*;
use tensorweld_formats::{Codebook, Trellis};

use super::activations::Stage;
use super::engines::{Share, add_slot};
use super::matrix::{Matrix, Spot};
use crate::definition::Quad;
use crate::intrinsics::halves::{add_halves, fma_halves, mask_and_flip, pick_bytes};
use crate::intrinsics::{dot_bytes, unpack_half};
use crate::weights::layout::{PAIRS, SLOTS};

/// As [`add_floats`](super::engines::add_floats).
#[cube]
pub(super) fn add_runs(
    matrix: &Matrix,
    x: &Stage,
    stage: usize,
    share: &Share,
    sums: &mut Array<f32>,
    #[comptime] format: Trellis,
) {
    let mut runs = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..share.tiles.len() {
        runs.push(load_runs(matrix, share.spot(tile, stage / 4), stage % 4, comptime![format.run_halfwords()]));
    }
    #[unroll]
    for slot in 0..SLOTS {
        let mut weights = Sequence::<Quad<f32>>::new();
        #[unroll]
        for output in 0..comptime![2 * share.tiles.len()] {
            let windows = windows(&runs[comptime![output / 2]], slot, comptime![output % 2], format);
            weights.push(decode(hashes(windows, comptime![format.codebook()]), comptime![format.codebook()]));
        }
        add_slot(&weights, x, slot, share, sums);
    }
}

/// A quarter's runs as a tensor core's operands: for each slot, both outputs' inputs 0 and 2, and then 1 and 3.
#[cube]
pub(super) fn as_halves(halfwords: &Sequence<u32>, #[comptime] format: Trellis) -> Sequence<u32> {
    let codebook = comptime![format.codebook()];
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for at in 0..4 * SLOTS {
        let four = hashes(windows(halfwords, comptime![at / 4], comptime![at % 2], format), codebook);
        let odd = comptime![at / 2 % 2];
        operands.push(decode_halves(four[odd], four[comptime![odd + 2]], codebook));
    }
    operands
}

/// The windows of one output's four weights in a slot.
#[cube]
fn windows(
    halfwords: &Sequence<u32>,
    #[comptime] slot: usize,
    #[comptime] half: usize,
    #[comptime] format: Trellis,
) -> Quad<u32> {
    let mut windows = Quad::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        let window = comptime![format.window(slot % 4 * 4 + lane, half)];
        let at = comptime![slot / 4 * (format.run_halfwords() + 1) + window[0]];
        windows[lane] = (halfwords[at] << 16 | halfwords[comptime![at + 1]]) >> comptime![window[1] as u32];
    }
    windows & Quad::new(0xffffu32)
}

#[cube]
fn hashes(windows: Quad<u32>, #[comptime] codebook: Codebook) -> Quad<u32> {
    let terms = comptime![codebook.hash_terms()];
    windows * Quad::new(comptime![terms[0]]) + Quad::new(comptime![terms[1]])
}

/// Two weights, low first. Half-precision arithmetic rounds them just as the format defines.
#[cube]
fn decode_halves(low: u32, high: u32, #[comptime] codebook: Codebook) -> u32 {
    if comptime![codebook == Codebook::Mul1] {
        // As a half, 0x6400 plus a sum of bytes is 1024 plus that sum. The dot product takes each byte less 128.
        let first = dot_bytes(low ^ 0x8080_8080u32, 0x0101_0101u32, 0x6600u32);
        let second = dot_bytes(high ^ 0x8080_8080u32, 0x0101_0101u32, 0x6600u32);
        let step = comptime![in_both_halves(Codebook::BYTE_TERMS[0])];
        let offset = comptime![in_both_halves(Codebook::BYTE_TERMS[1] - 1024.0 * Codebook::BYTE_TERMS[0])];
        fma_halves(pick_bytes(first, second, 0x5410u32), step, offset)
    } else {
        let mask = comptime![Codebook::HALF_MASKS[0]];
        let flipped = comptime![Codebook::HALF_MASKS[1]];
        let (first, second) = (mask_and_flip(low, mask, flipped), mask_and_flip(high, mask, flipped));
        add_halves(pick_bytes(first, second, 0x5410u32), pick_bytes(first, second, 0x7632u32))
    }
}

fn in_both_halves(value: f32) -> u32 {
    u32::from(half::f16::from_f32(value).to_bits()) * 0x0001_0001
}

/// The halfwords of a quarter's two runs, each after the last one of the run before it in its ring.
#[cube]
pub(super) fn load_runs(matrix: &Matrix, spot: Spot, quarter: usize, #[comptime] size: usize) -> Sequence<u32> {
    let (words, mut halfwords) = (matrix.load(spot, quarter), Sequence::<u32>::new());
    let before = Spot { tile: spot.tile, pair: (spot.pair + comptime![PAIRS - 1]) % PAIRS, span: spot.span };
    #[unroll]
    for at in 0..comptime![2 * size] {
        if comptime![at % size == 0] {
            let last = comptime![at + size - 1];
            halfwords.push(halfword(matrix.code_word(before, quarter, comptime![last / 2]), last));
        }
        halfwords.push(halfword(words[comptime![at / 2]], at));
    }
    halfwords
}

#[cube]
fn halfword(word: u32, #[comptime] nth: usize) -> u32 {
    if comptime![nth.is_multiple_of(2)] { word >> 16 } else { word & 0xffff }
}

#[cube]
fn decode(hashes: Quad<u32>, #[comptime] codebook: Codebook) -> Quad<f32> {
    let mut exact = Quad::<f32>::empty();
    if comptime![codebook == Codebook::Mul1] {
        let bytes = Quad::new(0x00ff_00ffu32);
        let pairs = (hashes & bytes) + (hashes >> Quad::new(8u32) & bytes);
        let sums = Quad::<f32>::cast_from((pairs * Quad::new(0x0001_0001u32)) >> Quad::new(16u32));
        exact = fma(sums, Quad::new(comptime![Codebook::BYTE_TERMS[0]]), Quad::new(comptime![Codebook::BYTE_TERMS[1]]));
    } else {
        let halves =
            hashes & Quad::new(comptime![Codebook::HALF_MASKS[0]]) ^ Quad::new(comptime![Codebook::HALF_MASKS[1]]);
        #[unroll]
        for lane in 0..4usize {
            exact[lane] = unpack_half(halves[lane], 0u32) + unpack_half(halves[lane], 1u32);
        }
    }
    // To a half's precision, ties to even. Not every device's conversion rounds so.
    let bits = Quad::<u32>::reinterpret(exact);
    let raised = bits + Quad::new(0xfffu32) + (bits >> Quad::new(13u32) & Quad::new(1u32));
    Quad::<f32>::reinterpret(raised & Quad::new(0xffff_e000u32))
}
