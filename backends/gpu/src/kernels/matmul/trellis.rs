//! Decodes EXL3's trellis-coded weights in registers, as floats or as halves. Each weight is a hash of a 16-bit window
//! into a ring of bits, and a unit holds *runs* of those rings.

use cubecl::prelude::*;
use tensorweld_formats::{Codebook, Trellis};

use super::matrix::{Matrix, WeightCoord};
use crate::definition::Quad;
use crate::intrinsics::halves::{add_halves, byte_perm, fma_halves, mask_and_flip};
use crate::intrinsics::{dot_bytes, unpack_half};
use crate::weights::layout::{PAIRS, QUARTER_QUADS};

/// One member's four weights in a K quad, as floats.
#[cube]
pub(super) fn as_floats(
    halfwords: &Sequence<u32>,
    #[comptime] k_quad: usize,
    #[comptime] member: usize,
    #[comptime] format: Trellis,
) -> Quad<f32> {
    let windows = windows(halfwords, k_quad, member, format);
    decode(hashes(windows, comptime![format.codebook()]), comptime![format.codebook()])
}

/// A quarter's weights as a tensor core's A fragments: for each K quad, both members' inputs 0 and 2, and then 1 and 3.
#[cube]
pub(super) fn as_halves(halfwords: &Sequence<u32>, #[comptime] format: Trellis) -> Sequence<u32> {
    let codebook = comptime![format.codebook()];
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for index in 0..4 * QUARTER_QUADS {
        let hashes_of_quad = hashes(windows(halfwords, comptime![index / 4], comptime![index % 2], format), codebook);
        let odd = comptime![index / 2 % 2];
        operands.push(decode_halves(hashes_of_quad[odd], hashes_of_quad[comptime![odd + 2]], codebook));
    }
    operands
}

/// The windows of one member's four weights in a K quad.
#[cube]
fn windows(
    halfwords: &Sequence<u32>,
    #[comptime] k_quad: usize,
    #[comptime] member: usize,
    #[comptime] format: Trellis,
) -> Quad<u32> {
    let mut windows = Quad::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        let window = comptime![format.window(k_quad % 4 * 4 + lane, member)];
        let index = comptime![k_quad / 4 * (format.run_halfwords() + 1) + window[0]];
        windows[lane] = (halfwords[index] << 16 | halfwords[comptime![index + 1]]) >> comptime![window[1] as u32];
    }
    windows & Quad::new(0xffffu32)
}

/// Hashes four windows with the codebook's multiplier and addend.
#[cube]
fn hashes(windows: Quad<u32>, #[comptime] codebook: Codebook) -> Quad<u32> {
    let terms = comptime![codebook.hash_terms()];
    windows * Quad::new(comptime![terms[0]]) + Quad::new(comptime![terms[1]])
}

/// Turns two hashes into weights as halves, low first. Half-precision arithmetic rounds them just as the format
/// defines.
#[cube]
fn decode_halves(low: u32, high: u32, #[comptime] codebook: Codebook) -> u32 {
    if comptime![codebook == Codebook::Mul1] {
        // As a half, 0x6400 plus a sum of bytes is 1024 plus that sum. The dot product takes each byte less 128.
        let first = dot_bytes(low ^ 0x8080_8080u32, 0x0101_0101u32, 0x6600u32);
        let second = dot_bytes(high ^ 0x8080_8080u32, 0x0101_0101u32, 0x6600u32);
        let step = comptime![in_both_halves(Codebook::BYTE_TERMS[0])];
        let offset = comptime![in_both_halves(Codebook::BYTE_TERMS[1] - 1024.0 * Codebook::BYTE_TERMS[0])];
        fma_halves(byte_perm(first, second, 0x5410u32), step, offset)
    } else {
        let mask = comptime![Codebook::HALF_MASKS[0]];
        let flipped = comptime![Codebook::HALF_MASKS[1]];
        let first = mask_and_flip(low, mask, flipped);
        let second = mask_and_flip(high, mask, flipped);
        add_halves(byte_perm(first, second, 0x5410u32), byte_perm(first, second, 0x7632u32))
    }
}

fn in_both_halves(value: f32) -> u32 {
    u32::from(half::f16::from_f32(value).to_bits()) * 0x0001_0001
}

/// Loads the halfwords of a quarter's two runs, each after the last halfword of the run before it in its ring.
#[cube]
pub(super) fn load_runs(matrix: &Matrix, coord: WeightCoord, quarter: usize, #[comptime] size: usize) -> Sequence<u32> {
    let words = matrix.load(coord, quarter);
    let mut halfwords = Sequence::<u32>::new();
    let before =
        WeightCoord { tile: coord.tile, pair: (coord.pair + comptime![PAIRS - 1]) % PAIRS, k_block: coord.k_block };
    #[unroll]
    for index in 0..comptime![2 * size] {
        if comptime![index % size == 0] {
            let last = comptime![index + size - 1];
            halfwords.push(halfword(matrix.code_word(before, quarter, comptime![last / 2]), last));
        }
        halfwords.push(halfword(words[comptime![index / 2]], index));
    }
    halfwords
}

/// The `nth` halfword of a run, from the word that holds it. A word's first halfword is on top.
#[cube]
fn halfword(word: u32, #[comptime] nth: usize) -> u32 {
    if comptime![nth.is_multiple_of(2)] { word >> 16 } else { word & 0xffff }
}

/// Turns four hashes into weights as floats.
#[cube]
fn decode(hashes: Quad<u32>, #[comptime] codebook: Codebook) -> Quad<f32> {
    let mut int_sums = Quad::<f32>::empty();
    if comptime![codebook == Codebook::Mul1] {
        let bytes = Quad::new(0x00ff_00ffu32);
        let pairs = (hashes & bytes) + (hashes >> Quad::new(8u32) & bytes);
        let sums = Quad::<f32>::cast_from((pairs * Quad::new(0x0001_0001u32)) >> Quad::new(16u32));
        int_sums =
            fma(sums, Quad::new(comptime![Codebook::BYTE_TERMS[0]]), Quad::new(comptime![Codebook::BYTE_TERMS[1]]));
    } else {
        let halves =
            hashes & Quad::new(comptime![Codebook::HALF_MASKS[0]]) ^ Quad::new(comptime![Codebook::HALF_MASKS[1]]);
        #[unroll]
        for lane in 0..4usize {
            int_sums[lane] = unpack_half(halves[lane], 0u32) + unpack_half(halves[lane], 1u32);
        }
    }
    // To a half's precision, ties to even. Not every device's conversion rounds so.
    let bits = Quad::<u32>::reinterpret(int_sums);
    let raised = bits + Quad::new(0xfffu32) + (bits >> Quad::new(13u32) & Quad::new(1u32));
    Quad::<f32>::reinterpret(raised & Quad::new(0xffff_e000u32))
}
