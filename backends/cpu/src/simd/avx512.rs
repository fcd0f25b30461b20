//! AVX-512 (Skylake servers and later), optionally with VNNI (Cascade Lake, Zen 4 and later).

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::vbmi::Vbmi;
use super::{Avx2, Bf16Dot, Index, Lanes, Simd, SmallCodebook};

/// Proof that the CPU has AVX-512 F, BW and VL, and VNNI if `VNNI` is set. A vector is one register.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool> {
    avx2: Avx2<false>,
    vbmi: Option<Vbmi>,
}

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        Avx2::detect().filter(|_| present).map(|avx2| Self { avx2, vbmi: Vbmi::detect() })
    }

    #[inline(always)]
    fn join(self, [low, high]: [__m256i; 2]) -> __m512i {
        // SAFETY: `self` exists only if the CPU has the instructions.
        unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
    }
}

/// Hides a running sum from the compiler, which would otherwise regroup a long chain of additions and spill its terms.
#[target_feature(enable = "avx512f")]
#[inline]
fn in_order(mut sum: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

/// Implements [`Simd::settle`]. The assembly is not `pure`, so the compiler moves no load across it.
#[target_feature(enable = "avx512f")]
#[inline]
fn settled(mut x: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {} */", inout(zmm_reg) x, options(nostack, preserves_flags)) };
    x
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = __m512;
    type Ints = __m512i;

    const REGISTERS: usize = 32;
    const WIDE_BIAS: f32 = if VNNI { 128.0 } else { 0.0 };
    const NARROW_IS_QUICKER: bool = !VNNI;
    const MAY_HAVE_BF16_DOT: bool = VNNI;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        #[inline(never)]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(kernel) } else { plain(kernel) } }
    }

    // AVX2's reasons for single loads hold here too.
    #[inline(always)]
    fn gather<const N: usize, I: Index>(self, table: &[u32; N], indices: &Lanes<I>) -> __m512i {
        self.join(self.avx2.gather(table, indices))
    }

    #[inline(always)]
    fn gather_pairs<const N: usize, I: Index>(self, table: &[u64; N], indices: &Lanes<I>) -> [__m512i; 2] {
        let [low, high] = self.avx2.gather_pairs(table, indices);
        [self.join(low), self.join(high)]
    }

    /// Uses VBMI only together with VNNI, since every CPU with VBMI that is still made has both.
    #[inline(always)]
    fn permute_points<const QUADS: usize>(
        self,
        book: &SmallCodebook,
        indices: [&Lanes<u8>; 4],
        signs: [__m512i; QUADS],
    ) -> Option<[__m512i; QUADS]> {
        if VNNI { Some(self.vbmi?.points(book, indices, signs)) } else { None }
    }

    fn bf16_dot(self) -> Option<Bf16Dot> {
        Bf16Dot::detect().filter(|_| VNNI)
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn load(from: &Lanes) -> __m512 { _mm512_loadu_ps(from.as_ptr()) }
        fn load_e4m3(from: &Lanes<u8>) -> __m512 {
            // Each signed byte times 128 has its bits in place, and a copy of its sign atop the exponent.
            let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.as_ptr().cast())));
            _mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(!0x4000)))
        }
        fn load_f16(from: &Lanes<f16>) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
        fn store(x: __m512, to: &mut Lanes) { _mm512_storeu_ps(to.as_mut_ptr(), x) }
        fn store_f16(x: __m512, to: &mut Lanes<f16>) {
            _mm256_storeu_si256(to.as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sqrt(x: __m512) -> __m512 { _mm512_sqrt_ps(x) }
        fn swap_lanes(x: __m512, distance: usize) -> __m512 {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(x),
                2 => _mm512_permute_ps::<0b01_00_11_10>(x),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(x, x),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(x, x),
            }
        }

        fn as_ints(x: __m512) -> __m512i { _mm512_castps_si512(x) }
        fn as_floats(x: __m512i) -> __m512 { _mm512_castsi512_ps(x) }
        fn convert(x: __m512i) -> __m512 { _mm512_cvtepi32_ps(x) }

        fn splat_word(x: u32) -> __m512i { _mm512_set1_epi32(x as i32) }
        fn load_words(from: &Lanes<u32>) -> __m512i { _mm512_loadu_si512(from.as_ptr().cast()) }
        fn load_halfwords(from: &Lanes<u16>) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast())) }
        fn load_bytes(from: &Lanes<u8>) -> __m512i { _mm512_cvtepu8_epi32(_mm_loadu_si128(from.as_ptr().cast())) }
        fn store_words(x: __m512i, to: &mut Lanes<u32>) { _mm512_storeu_si512(to.as_mut_ptr().cast(), x) }
        fn store_low_bytes(x: __m512i, to: &mut Lanes<u8>) { _mm_storeu_si128(to.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(x)) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { in_order(_mm512_add_epi32(a, b)) }
        fn mul_words(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn shift_left(x: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn shift_right_signed(x: __m512i, bits: u32) -> __m512i { _mm512_srav_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(x: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(x, _mm512_set1_epi32(bits as i32)) }

        fn times_low_byte(x: __m512i, factor: u8) -> __m512i { _mm512_maddubs_epi16(x, _mm512_set1_epi16(factor.into())) }
        fn times_high_byte(x: __m512i, factor: u8) -> __m512i {
            _mm512_maddubs_epi16(x, _mm512_set1_epi16(i16::from(factor) << 8))
        }
        fn join_high_bytes(low: __m512i, high: __m512i) -> __m512i {
            _mm512_mask_blend_epi8(0xAAAA_AAAA_AAAA_AAAA, _mm512_srli_epi16::<8>(low), high)
        }
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi8(a, b) }
        fn with_signs(x: __m512i, signs: __m512i) -> __m512i {
            _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x)
        }
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
        }

        fn dot_narrow(sum: __m512i, codes: __m512i, bytes: __m512i) -> __m512i {
            if VNNI {
                return _mm512_dpbusd_epi32(sum, codes, bytes);
            }
            in_order(_mm512_add_epi16(sum, _mm512_maddubs_epi16(codes, bytes)))
        }
        fn finish_narrow(sum: __m512i) -> __m512i { if VNNI { sum } else { _mm512_madd_epi16(sum, _mm512_set1_epi16(1)) } }
        fn wide_codes(signed: __m512i) -> __m512i { if VNNI { _mm512_xor_si512(signed, _mm512_set1_epi8(i8::MIN)) } else { signed } }
        fn dot_wide(sum: __m512i, codes: __m512i, bytes: __m512i) -> __m512i {
            if VNNI {
                return _mm512_dpbusd_epi32(sum, codes, bytes);
            }
            // Biased codes would saturate a pair's sum, so the codes' signs move onto the bytes instead.
            let signed = _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), bytes);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(codes), signed);
            in_order(_mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
        }

        fn round_bf16(proof: Bf16Dot, x: [__m512; 2]) -> __m512 { proof.round(x[0], x[1]) }
        fn dot_bf16(proof: Bf16Dot, sum: __m512, a: __m512, b: __m512) -> __m512 { proof.dot(sum, a, b) }

        fn settle(x: __m512i) -> __m512i { settled(x) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_to_l2(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
