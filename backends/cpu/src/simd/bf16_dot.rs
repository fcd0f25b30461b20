//! The dot product of pairs of BF16 floats, from AVX-512 BF16.
//!
//! Its instructions are written as assembly, so that no kernel has to be compiled a second time for them.

#[cfg(target_arch = "x86_64")]
use std::{
    arch::asm,
    arch::x86_64::{__cpuid, __m512},
    sync::LazyLock,
};

/// Proof that the CPU has a BF16 dot product that is quicker than the two FMAs that it stands for.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 makes one"))]
pub(crate) struct Bf16Dot(());

#[cfg(target_arch = "x86_64")]
impl Bf16Dot {
    /// AMD's cores issue it as often as an FMA. Intel's take several operations for it, and gain nothing.
    pub(super) fn detect() -> Option<Self> {
        // In a virtual machine, asking takes microseconds.
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
        (*IS_AMD && is_x86_feature_detected!("avx512bf16")).then_some(Self(()))
    }

    /// Implements [`Simd::dot_bf16`](super::Simd::dot_bf16).
    #[target_feature(enable = "avx512f")]
    #[inline]
    pub(super) fn dot(self, mut sum: __m512, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` exists only if the CPU has the instruction, which touches only registers.
        unsafe {
            asm!(
                "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    /// Implements [`Simd::round_bf16`](super::Simd::round_bf16).
    #[target_feature(enable = "avx512f")]
    #[inline]
    pub(super) fn round(self, first: __m512, second: __m512) -> __m512 {
        let pairs;
        // SAFETY: as above.
        unsafe {
            asm!(
                "vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) pairs, in(zmm_reg) second, in(zmm_reg) first,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        pairs
    }
}
