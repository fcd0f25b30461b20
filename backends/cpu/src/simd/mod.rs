//! One vector trait for every instruction set, so that each algorithm is written once.
//!
//! A vector always has 16 lanes of 32 bits: one AVX-512 register, two of AVX2 or four of NEON. So state has one layout,
//! and sums have one order, on every machine, and an instruction set is one file of mostly one-line methods.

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
mod bf16_dot;
mod codebook;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
pub(crate) mod tracer;
#[cfg(target_arch = "x86_64")]
mod vbmi;

pub(crate) use bf16_dot::Bf16Dot;
pub(crate) use codebook::SmallCodebook;
use half::f16;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) const LANES: usize = 16;

/// A vector in memory.
pub(crate) type Lanes<T = f32> = [T; LANES];

/// An index into a table.
pub(crate) trait Index: Copy + Into<u32> {
    #[inline(always)]
    fn modulo(self, length: usize) -> usize {
        self.into() as usize % length
    }

    /// The indices in lane `4 · quarter` and the next three.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX2 gathers so"))]
    fn four(indices: &Lanes<Self>, quarter: usize) -> [u32; 4] {
        let [a, b, c, d] = indices.as_chunks().0[quarter];
        [a.into(), b.into(), c.into(), d.into()]
    }
}

impl Index for u8 {
    /// Uses one load and some shifts, since loads are what a gather runs out of.
    #[inline(always)]
    fn four(indices: &Lanes<u8>, quarter: usize) -> [u32; 4] {
        let word = u32::from_le_bytes(indices.as_chunks().0[quarter]);
        [word & 0xFF, word >> 8 & 0xFF, word >> 16 & 0xFF, word >> 24]
    }
}

impl Index for u32 {}

#[inline]
fn gather_each<const N: usize, I: Index>(table: &[u32; N], indices: &Lanes<I>) -> Lanes<u32> {
    indices.map(|index| table[index.modulo(N)])
}

#[inline]
fn gather_each_pair<const N: usize, I: Index>(table: &[u64; N], indices: &Lanes<I>) -> [Lanes<u32>; 2] {
    let pairs = indices.map(|index| table[index.modulo(N)]);
    [pairs.map(|pair| pair as u32), pairs.map(|pair| (pair >> 32) as u32)]
}

/// Turns the byte in each lane into what [`Simd::load_e4m3`] gives.
#[inline(always)]
fn decode_e4m3<S: Simd>(s: S, bytes: S::Ints) -> S::Floats {
    let magnitude = s.shift_left(s.and(bytes, s.splat_word(0x7F)), 20);
    // Read as if it were normal, a subnormal has a spurious leading one. Only then is the corrected value,
    // `2 · normal − 2⁻¹⁴`, the smaller of the two.
    let normal = s.as_floats(s.add_words(magnitude, s.splat_word((127 - 15) << 23)));
    let unsigned = s.min(normal, s.sub(s.add(normal, normal), s.splat(1.0 / 16384.0)));
    s.as_floats(s.or(s.as_ints(unsigned), s.shift_left(s.shift_right(bytes, 7), 31)))
}

/// Proof that the CPU has an instruction set, and the operations on its vectors.
///
/// Methods compile to single instructions only inside [`Simd::enter`], and only if everything between is inlined.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// A vector of 16 floats.
    type Floats: Copy;
    /// A vector of 16 words, also seen as 32 halfwords or 64 bytes.
    type Ints: Copy;

    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// What [`Simd::wide_codes`] adds to each code.
    const WIDE_BIAS: f32;
    /// Whether [`Simd::dot_narrow`] is quicker than [`Simd::dot_wide`].
    const NARROW_IS_QUICKER: bool = false;
    /// Whether [`Simd::bf16_dot`] can ever give a proof, so that kernels must be compiled for it.
    const MAY_HAVE_BF16_DOT: bool = false;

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
    /// The larger of each pair of lanes. It is NaN where `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The smaller of each pair of lanes. It is NaN where `b` is.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sqrt(self, x: Self::Floats) -> Self::Floats;
    /// Lane `i` takes lane `i ^ distance`, for a distance of 1, 2, 4 or 8.
    fn swap_lanes(self, x: Self::Floats, distance: usize) -> Self::Floats;

    /// Reinterprets the bits of floats as words.
    fn as_ints(self, x: Self::Floats) -> Self::Ints;
    fn as_floats(self, x: Self::Ints) -> Self::Floats;
    /// Converts signed words to floats.
    fn convert(self, x: Self::Ints) -> Self::Floats;

    fn splat_word(self, x: u32) -> Self::Ints;
    fn load_words(self, from: &Lanes<u32>) -> Self::Ints;
    /// Extends each halfword with zeros.
    fn load_halfwords(self, from: &Lanes<u16>) -> Self::Ints;
    /// Extends each byte with zeros.
    fn load_bytes(self, from: &Lanes<u8>) -> Self::Ints;
    fn store_words(self, x: Self::Ints, to: &mut Lanes<u32>);
    /// Stores the lowest byte of each word.
    fn store_low_bytes(self, x: Self::Ints, to: &mut Lanes<u8>);
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Adds words, wrapping around.
    fn add_words(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Multiplies words, wrapping around.
    fn mul_words(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, x: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right_signed(self, x: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right(self, x: Self::Ints, bits: u32) -> Self::Ints;

    /// Each halfword becomes its low byte times `factor`, which is below 128.
    fn times_low_byte(self, x: Self::Ints, factor: u8) -> Self::Ints;
    /// Each halfword becomes its high byte times `factor`, which is below 128.
    fn times_high_byte(self, x: Self::Ints, factor: u8) -> Self::Ints;
    /// Each halfword takes the high byte of `low` as its low byte, and that of `high` as its high byte.
    fn join_high_bytes(self, low: Self::Ints, high: Self::Ints) -> Self::Ints;
    /// Adds bytes, wrapping around in each.
    fn add_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Negates each byte of `x` where that of `signs`, which must not be zero, is negative.
    fn with_signs(self, x: Self::Ints, signs: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn look_up(self, table: &[u8; 16], indices: Self::Ints) -> Self::Ints;

    /// The byte from which [`Simd::load_e4m3`] fills a lane.
    #[inline(always)]
    fn e4m3_place(lane: usize) -> usize {
        lane
    }

    /// Loads E4M3 floats divided by 256, which is what their bits are worth in half precision.
    #[inline(always)]
    fn load_e4m3(self, from: &Lanes<u8>) -> Self::Floats {
        decode_e4m3(self, self.load_bytes(from))
    }

    /// Looks up the entry at each index, modulo `N`, which is a power of two.
    #[inline(always)]
    fn gather<const N: usize, I: Index>(self, table: &[u32; N], indices: &Lanes<I>) -> Self::Ints {
        self.load_words(&gather_each(table, indices))
    }

    /// Looks up entries of two words, and returns all the low words and all the high ones.
    #[inline(always)]
    fn gather_pairs<const N: usize, I: Index>(self, table: &[u64; N], indices: &Lanes<I>) -> [Self::Ints; 2] {
        let [low, high] = gather_each_pair(table, indices);
        [self.load_words(&low), self.load_words(&high)]
    }

    /// The codes of four points for each lane, as quads, if this CPU has permutes that are quicker than gathers. Each
    /// byte of `signs` has its weight's sign in bit [`SmallCodebook::SIGN_BIT`].
    #[inline(always)]
    fn permute_points<const QUADS: usize>(
        self,
        _: &SmallCodebook,
        _indices: [&Lanes<u8>; 4],
        _signs: [Self::Ints; QUADS],
    ) -> Option<[Self::Ints; QUADS]> {
        None
    }

    /// Adds to each lane the dot product of its four small unsigned `codes` with its four signed `bytes`.
    ///
    /// The sum starts as zeros and is read through [`Simd::finish_narrow`]. It may be held in 16 bits, so the number of
    /// calls times the largest code must not exceed 128.
    fn dot_narrow(self, sum: Self::Ints, codes: Self::Ints, bytes: Self::Ints) -> Self::Ints;
    /// Turns a sum from [`Simd::dot_narrow`] into signed words.
    fn finish_narrow(self, sum: Self::Ints) -> Self::Ints;
    /// Prepares signed bytes for [`Simd::dot_wide`].
    fn wide_codes(self, signed: Self::Ints) -> Self::Ints;
    /// Adds the same dot product as [`Simd::dot_narrow`], for codes of any size, into signed words. No entry of `bytes`
    /// may be −128.
    fn dot_wide(self, sum: Self::Ints, codes: Self::Ints, bytes: Self::Ints) -> Self::Ints;

    /// Proof that the two methods below can be used, if they can.
    fn bf16_dot(self) -> Option<Bf16Dot> {
        None
    }

    /// Rounds 32 floats to the nearest BF16, and returns them in order, two to a lane.
    fn round_bf16(self, _: Bf16Dot, _: [Self::Floats; 2]) -> Self::Floats {
        unreachable!("this instruction set gives no such proof")
    }

    /// Adds to each lane of `sum` the dot product of that lane's two BF16 floats in `a` and in `b`.
    fn dot_bf16(self, _: Bf16Dot, _sum: Self::Floats, _a: Self::Floats, _b: Self::Floats) -> Self::Floats {
        unreachable!("this instruction set gives no such proof")
    }

    /// Returns `x`, but keeps the compiler from starting later loads before it is computed, and spilling their results.
    #[inline(always)]
    fn settle(self, x: Self::Ints) -> Self::Ints {
        x
    }

    /// Prefetches a cache line into L1. The address may be invalid.
    fn prefetch(self, address: *const u8);

    /// Prefetches a cache line, which need come no nearer than L2.
    #[inline(always)]
    fn prefetch_to_l2(self, address: *const u8) {
        self.prefetch(address);
    }
}
