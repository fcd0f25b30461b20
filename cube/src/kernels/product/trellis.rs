//! Hashes a unit's EXL3 runs into weights, in registers, and multiplies by them.

use cubecl::prelude::*;
use tensorweld_formats::{Codebook, Trellis};

use super::activations::Stage;
use super::engines::{Share, add_slot};
use super::matrix::{Matrix, Spot};
use crate::definition::Quad;
use crate::intrinsics::unpack_half;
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
            let (halfwords, mut windows) = (&runs[comptime![output / 2]], Quad::<u32>::empty());
            #[unroll]
            for lane in 0..4usize {
                let window = comptime![format.window(slot % 4 * 4 + lane, output % 2)];
                let at = comptime![slot / 4 * (format.run_halfwords() + 1) + window[0]];
                windows[lane] = (halfwords[at] << 16 | halfwords[comptime![at + 1]]) >> comptime![window[1] as u32];
            }
            weights.push(decode(windows & Quad::new(0xffffu32), comptime![format.codebook()]));
        }
        add_slot(&weights, x, slot, share, sums);
    }
}

/// The halfwords of a quarter's two runs, each after the last one of the run before it in its ring.
#[cube]
fn load_runs(matrix: &Matrix, spot: Spot, quarter: usize, #[comptime] size: usize) -> Sequence<u32> {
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
fn decode(windows: Quad<u32>, #[comptime] codebook: Codebook) -> Quad<f32> {
    let terms = comptime![codebook.hash_terms()];
    let (hashes, mut exact) =
        (windows * Quad::new(comptime![terms[0]]) + Quad::new(comptime![terms[1]]), Quad::<f32>::empty());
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
