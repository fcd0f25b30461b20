//! Arithmetic on words of two halves, and conversions to narrow floats. They are for CUDA cards with tensor cores.

use cubecl::prelude::*;

use super::{Name, call};

/// The halves nearest to two floats, low first. Larger values become infinite.
#[cube]
pub(crate) fn nearest_halves(low: f32, high: f32) -> u32 {
    call(comptime![Name("nearest_halves")], u32::reinterpret(low), u32::reinterpret(high), 0u32)
}

/// The E4M3 floats nearest to two floats, as the two low bytes. It needs FP8 tensor cores.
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

/// `a · b + c`, rounded once.
#[cube]
pub(crate) fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
    call(comptime![Name("fma_halves")], a, b, c)
}

/// `word & mask ^ flipped` in one instruction. Given two constants, the compiler would make it two.
#[cube]
pub(crate) fn mask_and_flip(word: u32, mask: u32, flipped: u32) -> u32 {
    call(comptime![Name("mask_and_flip")], word, mask, flipped)
}

/// Four of the eight bytes of `low` and `high`, each named by a nibble of `selector`.
#[cube]
pub(crate) fn pick_bytes(low: u32, high: u32, selector: u32) -> u32 {
    call(comptime![Name("__byte_perm")], low, high, selector)
}
