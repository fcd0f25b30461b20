//! NEON with the dot-product extension: Apple silicon, Graviton 2, Cortex-A76 and later.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::f16;

use super::{Lanes, Simd};

/// Proof that the CPU has NEON's dot-product extension. A vector is four registers.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

type Floats = [float32x4_t; 4];
type Ints = [uint32x4_t; 4];

/// Evaluates an expression for each quarter of a vector.
macro_rules! quarters {
    (|$q:ident| $body:expr) => {
        [
            {
                let $q = 0usize;
                $body
            },
            {
                let $q = 1usize;
                $body
            },
            {
                let $q = 2usize;
                $body
            },
            {
                let $q = 3usize;
                $body
            },
        ]
    };
}

/// Signed `sdot`. Its intrinsic is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
fn dot(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction is enabled here, and touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

impl Simd for Neon {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const WIDE_BIAS: f32 = 0.0;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the feature.
        unsafe { compiled(kernel) }
    }

    intrinsics! {
        fn splat(x: f32) -> Floats { [vdupq_n_f32(x); 4] }
        fn load(from: &Lanes) -> Floats { quarters!(|q| vld1q_f32(from.as_ptr().add(4 * q))) }
        fn load_f16(from: &Lanes<f16>) -> Floats {
            quarters!(|q| vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.as_ptr().add(4 * q).cast()))))
        }
        fn store(x: Floats, to: &mut Lanes) { quarters!(|q| vst1q_f32(to.as_mut_ptr().add(4 * q), x[q])); }
        fn store_f16(x: Floats, to: &mut Lanes<f16>) {
            quarters!(|q| vst1_u16(to.as_mut_ptr().add(4 * q).cast(), vreinterpret_u16_f16(vcvt_f16_f32(x[q]))));
        }
        fn add(a: Floats, b: Floats) -> Floats { quarters!(|q| vaddq_f32(a[q], b[q])) }
        fn sub(a: Floats, b: Floats) -> Floats { quarters!(|q| vsubq_f32(a[q], b[q])) }
        fn mul(a: Floats, b: Floats) -> Floats { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn div(a: Floats, b: Floats) -> Floats { quarters!(|q| vdivq_f32(a[q], b[q])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { quarters!(|q| vfmaq_f32(c[q], a[q], b[q])) }
        fn max(a: Floats, b: Floats) -> Floats { quarters!(|q| vmaxq_f32(a[q], b[q])) }
        fn min(a: Floats, b: Floats) -> Floats { quarters!(|q| vminq_f32(a[q], b[q])) }
        fn sqrt(x: Floats) -> Floats { quarters!(|q| vsqrtq_f32(x[q])) }
        fn swap_lanes(x: Floats, distance: usize) -> Floats {
            match distance {
                1 => quarters!(|q| vrev64q_f32(x[q])),
                2 => quarters!(|q| vextq_f32::<2>(x[q], x[q])),
                _ => quarters!(|q| x[q ^ (distance / 4)]),
            }
        }

        fn as_ints(x: Floats) -> Ints { quarters!(|q| vreinterpretq_u32_f32(x[q])) }
        fn as_floats(x: Ints) -> Floats { quarters!(|q| vreinterpretq_f32_u32(x[q])) }
        fn convert(x: Ints) -> Floats { quarters!(|q| vcvtq_f32_s32(vreinterpretq_s32_u32(x[q]))) }

        fn splat_word(x: u32) -> Ints { [vdupq_n_u32(x); 4] }
        fn load_words(from: &Lanes<u32>) -> Ints { quarters!(|q| vld1q_u32(from.as_ptr().add(4 * q))) }
        fn load_halfwords(from: &Lanes<u16>) -> Ints { quarters!(|q| vmovl_u16(vld1_u16(from.as_ptr().add(4 * q)))) }
        fn load_bytes(from: &Lanes<u8>) -> Ints {
            let bytes = vld1q_u8(from.as_ptr());
            let low = vmovl_u8(vget_low_u8(bytes));
            let high = vmovl_high_u8(bytes);
            [vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)]
        }
        fn store_words(x: Ints, to: &mut Lanes<u32>) { quarters!(|q| vst1q_u32(to.as_mut_ptr().add(4 * q), x[q])); }
        fn store_low_bytes(x: Ints, to: &mut Lanes<u8>) {
            let [a, b, c, d] = quarters!(|q| vreinterpretq_u8_u32(x[q]));
            vst1q_u8(to.as_mut_ptr(), vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d)))
        }
        fn and(a: Ints, b: Ints) -> Ints { quarters!(|q| vandq_u32(a[q], b[q])) }
        fn or(a: Ints, b: Ints) -> Ints { quarters!(|q| vorrq_u32(a[q], b[q])) }
        fn xor(a: Ints, b: Ints) -> Ints { quarters!(|q| veorq_u32(a[q], b[q])) }
        fn add_words(a: Ints, b: Ints) -> Ints { quarters!(|q| vaddq_u32(a[q], b[q])) }
        fn mul_words(a: Ints, b: Ints) -> Ints { quarters!(|q| vmulq_u32(a[q], b[q])) }
        fn shift_left(x: Ints, bits: u32) -> Ints { quarters!(|q| vshlq_u32(x[q], vdupq_n_s32(bits as i32))) }
        fn shift_right_signed(x: Ints, bits: u32) -> Ints {
            quarters!(|q| vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(x[q]), vdupq_n_s32(-(bits as i32)))))
        }
        fn shift_right(x: Ints, bits: u32) -> Ints { quarters!(|q| vshlq_u32(x[q], vdupq_n_s32(-(bits as i32)))) }

        fn times_low_byte(x: Ints, factor: u8) -> Ints {
            let low = quarters!(|q| vandq_u16(vreinterpretq_u16_u32(x[q]), vdupq_n_u16(0xFF)));
            quarters!(|q| vreinterpretq_u32_u16(vmulq_n_u16(low[q], factor.into())))
        }
        fn times_high_byte(x: Ints, factor: u8) -> Ints {
            let high = quarters!(|q| vshrq_n_u16::<8>(vreinterpretq_u16_u32(x[q])));
            quarters!(|q| vreinterpretq_u32_u16(vmulq_n_u16(high[q], factor.into())))
        }
        fn join_high_bytes(low: Ints, high: Ints) -> Ints {
            quarters!(|q| vreinterpretq_u32_u8(vtrn2q_u8(vreinterpretq_u8_u32(low[q]), vreinterpretq_u8_u32(high[q]))))
        }
        fn add_bytes(a: Ints, b: Ints) -> Ints {
            quarters!(|q| vreinterpretq_u32_u8(vaddq_u8(vreinterpretq_u8_u32(a[q]), vreinterpretq_u8_u32(b[q]))))
        }
        fn with_signs(x: Ints, signs: Ints) -> Ints {
            quarters!(|q| {
                let x = vreinterpretq_s8_u32(x[q]);
                let negative = vcltzq_s8(vreinterpretq_s8_u32(signs[q]));
                vreinterpretq_u32_s8(vbslq_s8(negative, vnegq_s8(x), x))
            })
        }
        fn look_up(table: &[u8; 16], indices: Ints) -> Ints {
            quarters!(|q| vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(indices[q]))))
        }

        fn dot_narrow(sum: Ints, codes: Ints, bytes: Ints) -> Ints { quarters!(|q| dot(sum[q], codes[q], bytes[q])) }
        fn finish_narrow(sum: Ints) -> Ints { sum }
        fn wide_codes(signed: Ints) -> Ints { signed }
        fn dot_wide(sum: Ints, codes: Ints, bytes: Ints) -> Ints { quarters!(|q| dot(sum[q], codes[q], bytes[q])) }

        fn prefetch(address: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
    }
}
