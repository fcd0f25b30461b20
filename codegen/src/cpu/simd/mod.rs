//! One vector trait for every instruction set, so that each algorithm is written once.
//!
//! A vector always has 16 lanes of 32 bits: one AVX-512 register, two of AVX2 or four of NEON. So weights and state have
//! one layout, and sums have one order, on every machine.

#![allow(unsafe_code)]

/// Implements trait methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only if the CPU has the instructions. Each load and store is unaligned, and goes
            // through a reference to an array of exactly the size that it touches.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::f16;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) const LANES: usize = 16;

/// A vector in memory.
pub(crate) type Lanes<T = f32> = [T; LANES];

/// Proof that the CPU has an instruction set, and the operations on its vectors.
///
/// Methods compile to single instructions only inside [`Simd::enter`], and only if everything between is inlined.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// 16 floats.
    type Floats: Copy;
    /// 16 words, also seen as 32 halfwords or 64 bytes.
    type Ints: Copy;

    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// What [`Simd::wide_codes`] adds to each code.
    const WIDE_BIAS: f32;

    /// Runs `kernel`, which must be `#[inline(always)]`, in a function compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::Floats;
    fn load(self, from: &Lanes) -> Self::Floats;
    fn load_f16(self, from: &Lanes<f16>) -> Self::Floats;
    fn store(self, x: Self::Floats, to: &mut Lanes);
    fn store_f16(self, x: Self::Floats, to: &mut Lanes<f16>);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a · b + c`, with one rounding wherever the hardware can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// NaN where `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN where `b` is.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sqrt(self, x: Self::Floats) -> Self::Floats;
    /// Lane `i` takes lane `i ^ distance`, for a distance of 1, 2, 4 or 8.
    fn swap_lanes(self, x: Self::Floats, distance: usize) -> Self::Floats;

    fn as_ints(self, x: Self::Floats) -> Self::Ints;
    fn as_floats(self, x: Self::Ints) -> Self::Floats;
    /// Converts signed words.
    fn convert(self, x: Self::Ints) -> Self::Floats;

    fn splat_word(self, x: u32) -> Self::Ints;
    fn load_words(self, from: &Lanes<u32>) -> Self::Ints;
    /// Extends each halfword with zeros.
    fn load_halfwords(self, from: &Lanes<u16>) -> Self::Ints;
    fn store_words(self, x: Self::Ints, to: &mut Lanes<u32>);
    /// Stores the lowest byte of each word.
    fn store_low_bytes(self, x: Self::Ints, to: &mut Lanes<u8>);
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, x: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right(self, x: Self::Ints, bits: u32) -> Self::Ints;

    /// Each halfword becomes its low byte times `factor`, which is below 128.
    fn times_low_byte(self, x: Self::Ints, factor: u8) -> Self::Ints;
    /// Each halfword becomes its high byte times `factor`, which is below 128.
    fn times_high_byte(self, x: Self::Ints, factor: u8) -> Self::Ints;
    /// Each halfword takes the high byte of `low` as its low byte, and that of `high` as its high byte.
    fn join_high_bytes(self, low: Self::Ints, high: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn look_up(self, table: &[u8; 16], indices: Self::Ints) -> Self::Ints;

    /// Adds to each lane the dot product of its four small unsigned `codes` with its four signed `bytes`.
    ///
    /// The sum starts as zeros and is read through [`Simd::finish_narrow`]. It may be held in 16 bits, so the number of
    /// calls times the largest code must not exceed 128.
    fn dot_narrow(self, sum: Self::Ints, codes: Self::Ints, bytes: Self::Ints) -> Self::Ints;
    fn finish_narrow(self, sum: Self::Ints) -> Self::Ints;
    /// Prepares signed bytes for [`Simd::dot_wide`].
    fn wide_codes(self, signed: Self::Ints) -> Self::Ints;
    /// As `dot_narrow`, for codes of any size, into signed words. No entry of `bytes` may be −128.
    fn dot_wide(self, sum: Self::Ints, codes: Self::Ints, bytes: Self::Ints) -> Self::Ints;

    /// Asks for a cache line. The address may be invalid.
    fn prefetch(self, address: *const u8);
}
