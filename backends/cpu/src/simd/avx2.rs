//! AVX2 with FMA and F16C (Haswell, Zen and later), optionally with AVX-VNNI (Alder Lake and later).

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::{Index, Lanes, Simd};

/// Proof that the CPU has AVX2, FMA and F16C, and AVX-VNNI if `VNNI` is set. A vector is two registers.
#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// Evaluates an expression for each half of a vector.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0usize;
                $body
            },
            {
                let $half = 1usize;
                $body
            },
        ]
    };
}

/// Hides a running sum from the compiler, which would otherwise regroup a long chain of additions and spill its terms.
#[target_feature(enable = "avx")]
#[inline]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags)) };
    sum
}

/// Implements [`Simd::settle`]. The assembly is not `pure`, so the compiler moves no load across it.
#[target_feature(enable = "avx")]
#[inline]
fn settled([mut low, mut high]: Ints) -> Ints {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nostack, preserves_flags)) };
    [low, high]
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const WIDE_BIAS: f32 = if VNNI { 128.0 } else { 0.0 };
    const NARROW_IS_QUICKER: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(kernel) } else { plain(kernel) } }
    }

    // Single loads are quicker than the gather instructions on Zen, and on Intel since its microcode fixed Downfall.
    #[inline(always)]
    fn gather<const N: usize, I: Index>(self, table: &[u32; N], indices: &Lanes<I>) -> Ints {
        let at = |index: u32| table[index.modulo(N)] as i32;
        // SAFETY: `self` exists only if the CPU has the instructions.
        unsafe {
            halves!(|h| {
                let [low, high] = halves!(|q| {
                    let [a, b, c, d] = I::four(indices, 2 * h + q);
                    _mm_setr_epi32(at(a), at(b), at(c), at(d))
                });
                _mm256_setr_m128i(low, high)
            })
        }
    }

    #[inline(always)]
    fn gather_pairs<const N: usize, I: Index>(self, table: &[u64; N], indices: &Lanes<I>) -> [Ints; 2] {
        let at = |index: u32| f64::from_bits(table[index.modulo(N)]);
        // SAFETY: as above.
        unsafe {
            let [first, second] = halves!(|h| {
                let [low, high] = halves!(|q| I::four(indices, 2 * h + q));
                // The shuffles work within 128 bits, so these hold lanes 0, 1, 4, 5 and 2, 3, 6, 7.
                let [a, b] = halves!(|q| {
                    let pairs =
                        _mm256_setr_pd(at(low[2 * q]), at(low[2 * q + 1]), at(high[2 * q]), at(high[2 * q + 1]));
                    _mm256_castsi256_ps(in_order(_mm256_castpd_si256(pairs)))
                });
                [_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b)]
            });
            halves!(|word| [_mm256_castps_si256(first[word]), _mm256_castps_si256(second[word])])
        }
    }

    /// Interleaves the lanes of the two registers, so that each halfword has one byte for each. That spares shuffles.
    #[inline(always)]
    fn e4m3_place(lane: usize) -> usize {
        lane % 8 * 2 + lane / 8
    }

    intrinsics! {
        fn splat(x: f32) -> Floats { [_mm256_set1_ps(x); 2] }
        fn load(from: &Lanes) -> Floats { halves!(|h| _mm256_loadu_ps(from.as_ptr().add(8 * h))) }
        fn load_f16(from: &Lanes<f16>) -> Floats { halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().add(8 * h).cast()))) }
        fn load_e4m3(from: &Lanes<u8>) -> Floats {
            // Each signed byte times 128 has its bits in place, and a copy of its sign atop the exponent.
            let pairs = _mm_loadu_si128(from.as_ptr().cast());
            let moved = [_mm_maddubs_epi16(_mm_set1_epi16(128), pairs), _mm_srai_epi16::<1>(pairs)];
            halves!(|h| _mm256_cvtph_ps(_mm_and_si128(moved[h], _mm_set1_epi16(!0x407F))))
        }
        fn store(x: Floats, to: &mut Lanes) { halves!(|h| _mm256_storeu_ps(to.as_mut_ptr().add(8 * h), x[h])); }
        fn store_f16(x: Floats, to: &mut Lanes<f16>) {
            let rounded = halves!(|h| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x[h]));
            halves!(|h| _mm_storeu_si128(to.as_mut_ptr().add(8 * h).cast(), rounded[h]));
        }
        fn add(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_add_ps(a[h], b[h])) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_mul_ps(a[h], b[h])) }
        fn div(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_div_ps(a[h], b[h])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_max_ps(a[h], b[h])) }
        fn min(a: Floats, b: Floats) -> Floats { halves!(|h| _mm256_min_ps(a[h], b[h])) }
        fn sqrt(x: Floats) -> Floats { halves!(|h| _mm256_sqrt_ps(x[h])) }
        fn swap_lanes(x: Floats, distance: usize) -> Floats {
            match distance {
                1 => halves!(|h| _mm256_permute_ps::<0b10_11_00_01>(x[h])),
                2 => halves!(|h| _mm256_permute_ps::<0b01_00_11_10>(x[h])),
                4 => halves!(|h| _mm256_permute2f128_ps::<1>(x[h], x[h])),
                _ => [x[1], x[0]],
            }
        }

        fn as_ints(x: Floats) -> Ints { halves!(|h| _mm256_castps_si256(x[h])) }
        fn as_floats(x: Ints) -> Floats { halves!(|h| _mm256_castsi256_ps(x[h])) }
        fn convert(x: Ints) -> Floats { halves!(|h| _mm256_cvtepi32_ps(x[h])) }

        fn splat_word(x: u32) -> Ints { [_mm256_set1_epi32(x as i32); 2] }
        fn load_words(from: &Lanes<u32>) -> Ints { halves!(|h| _mm256_loadu_si256(from.as_ptr().add(8 * h).cast())) }
        fn load_halfwords(from: &Lanes<u16>) -> Ints {
            halves!(|h| _mm256_cvtepu16_epi32(_mm_loadu_si128(from.as_ptr().add(8 * h).cast())))
        }
        fn load_bytes(from: &Lanes<u8>) -> Ints { halves!(|h| _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * h).cast()))) }
        fn store_words(x: Ints, to: &mut Lanes<u32>) { halves!(|h| _mm256_storeu_si256(to.as_mut_ptr().add(8 * h).cast(), x[h])); }
        fn store_low_bytes(x: Ints, to: &mut Lanes<u8>) {
            let [a, b] = halves!(|h| _mm256_and_si256(x[h], _mm256_set1_epi32(0xFF)));
            // Packing works within 128 bits, which leaves the runs of four in the order 0, 2, 1, 3.
            let halfwords = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(a, b));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(halfwords), _mm256_extracti128_si256::<1>(halfwords));
            _mm_storeu_si128(to.as_mut_ptr().cast(), bytes)
        }
        fn and(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_and_si256(a[h], b[h])) }
        fn or(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_or_si256(a[h], b[h])) }
        fn xor(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_xor_si256(a[h], b[h])) }
        fn add_words(a: Ints, b: Ints) -> Ints { halves!(|h| in_order(_mm256_add_epi32(a[h], b[h]))) }
        fn mul_words(a: Ints, b: Ints) -> Ints { halves!(|h| _mm256_mullo_epi32(a[h], b[h])) }
        fn shift_left(x: Ints, bits: u32) -> Ints { halves!(|h| _mm256_sllv_epi32(x[h], _mm256_set1_epi32(bits as i32))) }
        fn shift_right_signed(x: Ints, bits: u32) -> Ints {
            halves!(|h| _mm256_srav_epi32(x[h], _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(x: Ints, bits: u32) -> Ints { halves!(|h| _mm256_srlv_epi32(x[h], _mm256_set1_epi32(bits as i32))) }

        fn times_low_byte(x: Ints, factor: u8) -> Ints { halves!(|h| _mm256_maddubs_epi16(x[h], _mm256_set1_epi16(factor.into()))) }
        fn times_high_byte(x: Ints, factor: u8) -> Ints {
            halves!(|h| _mm256_maddubs_epi16(x[h], _mm256_set1_epi16(i16::from(factor) << 8)))
        }
        fn join_high_bytes(low: Ints, high: Ints) -> Ints {
            halves!(|h| _mm256_blendv_epi8(_mm256_srli_epi16::<8>(low[h]), high[h], _mm256_set1_epi16(-256)))
        }
        fn add_bytes(a: Ints, b: Ints) -> Ints { halves!(|h| in_order(_mm256_add_epi8(a[h], b[h]))) }
        fn with_signs(x: Ints, signs: Ints) -> Ints { halves!(|h| _mm256_sign_epi8(x[h], signs[h])) }
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(|h| _mm256_shuffle_epi8(table, indices[h]))
        }

        fn dot_narrow(sum: Ints, codes: Ints, bytes: Ints) -> Ints {
            if VNNI {
                halves!(|h| _mm256_dpbusd_avx_epi32(sum[h], codes[h], bytes[h]))
            } else {
                halves!(|h| in_order(_mm256_add_epi16(sum[h], _mm256_maddubs_epi16(codes[h], bytes[h]))))
            }
        }
        fn finish_narrow(sum: Ints) -> Ints { if VNNI { sum } else { halves!(|h| _mm256_madd_epi16(sum[h], _mm256_set1_epi16(1))) } }
        fn wide_codes(signed: Ints) -> Ints {
            if VNNI { halves!(|h| _mm256_xor_si256(signed[h], _mm256_set1_epi8(i8::MIN))) } else { signed }
        }
        fn dot_wide(sum: Ints, codes: Ints, bytes: Ints) -> Ints {
            if VNNI {
                return halves!(|h| _mm256_dpbusd_avx_epi32(sum[h], codes[h], bytes[h]));
            }
            // Biased codes would saturate a pair's sum, so the codes' signs move onto the bytes instead.
            let pairs = halves!(|h| _mm256_maddubs_epi16(_mm256_abs_epi8(codes[h]), _mm256_sign_epi8(bytes[h], codes[h])));
            halves!(|h| in_order(_mm256_add_epi32(sum[h], _mm256_madd_epi16(pairs[h], _mm256_set1_epi16(1)))))
        }

        fn settle(x: Ints) -> Ints { settled(x) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_to_l2(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
