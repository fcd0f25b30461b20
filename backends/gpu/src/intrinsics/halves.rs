//! Arithmetic on pairs of halves that are packed in a word (`f16x2`), and conversions to narrow floats. Only CUDA cards
//! with tensor cores have these.

use cubecl::prelude::*;

use super::{Name, call};

/// The halves nearest to two floats, low first. Larger values become infinite.
#[cube]
pub(crate) fn nearest_halves(low: f32, high: f32) -> u32 {
    call(comptime![Name("nearest_halves")], u32::reinterpret(low), u32::reinterpret(high), 0u32)
}

/// The FP8 (E4M3) floats nearest to two floats, as the two low bytes of a word. It needs a card with FP8 tensor cores.
#[cube]
pub(crate) fn nearest_e4m3(low: f32, high: f32) -> u32 {
    call(comptime![Name("nearest_e4m3")], u32::reinterpret(low), u32::reinterpret(high), 0u32)
}

#[cube]
pub(crate) fn add_halves(a: u32, b: u32) -> u32 {
    call(comptime![Name("add_halves")], a, b, 0u32)
}

#[cube]
pub(crate) fn mul_halves(a: u32, b: u32) -> u32 {
    call(comptime![Name("mul_halves")], a, b, 0u32)
}

/// `a · b + c` for both halves, rounded once.
#[cube]
pub(crate) fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
    call(comptime![Name("fma_halves")], a, b, c)
}

/// `word & mask ^ flipped` as one `lop3`. Given two constants, the compiler would make it two instructions.
#[cube]
pub(crate) fn mask_and_flip(word: u32, mask: u32, flipped: u32) -> u32 {
    call(comptime![Name("mask_and_flip")], word, mask, flipped)
}

/// CUDA's `__byte_perm`: four of the eight bytes of `low` and `high`, each named by a nibble of `selector`.
#[cube]
pub(crate) fn byte_perm(low: u32, high: u32, selector: u32) -> u32 {
    call(comptime![Name("__byte_perm")], low, high, selector)
}
