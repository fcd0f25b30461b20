//! Chooses an instruction set at run time.

use std::fmt;

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::simd::{Portable, Simd};

/// An instruction set that has kernels, slowest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// Plain Rust.
    Portable,
    /// NEON with the dot-product extension.
    Neon,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX2, FMA and F16C, with AVX-VNNI.
    AvxVnni,
    /// AVX-512 F, BW and VL.
    Avx512,
    /// AVX-512 F, BW and VL, with VNNI.
    Avx512Vnni,
}

/// Work that is generic over the instruction set.
pub(crate) trait WithSimd {
    type Output;

    fn with<S: Simd>(self, s: S) -> Self::Output;
}

impl Isa {
    /// The instruction sets that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        struct Probe;
        impl WithSimd for Probe {
            type Output = ();

            fn with<S: Simd>(self, _: S) {}
        }
        let all = [Self::Portable, Self::Neon, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Avx512Vnni];
        all.into_iter().filter(|isa| isa.dispatch(Probe).is_some()).collect()
    }

    /// The fastest instruction set that this CPU has, going no higher than `cap`.
    pub fn best(cap: Option<Self>) -> Self {
        Self::available().into_iter().rfind(|&isa| cap.is_none_or(|cap| isa <= cap)).unwrap_or(Self::Portable)
    }

    /// Whether this CPU has it, together with a dot product of BF16 floats that is quicker than FMAs.
    pub fn has_bf16_dot(self) -> bool {
        struct Probe;
        impl WithSimd for Probe {
            type Output = bool;

            fn with<S: Simd>(self, s: S) -> bool {
                s.bf16_dot().is_some()
            }
        }
        self.dispatch(Probe) == Some(true)
    }

    /// Runs `work` with this instruction set, or returns `None` if this CPU lacks it.
    pub(crate) fn dispatch<W: WithSimd>(self, work: W) -> Option<W::Output> {
        match self {
            Self::Portable => Some(work.with(Portable)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::<false>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Avx2::<true>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::<false>::detect().map(|s| work.with(s)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Avx512::<true>::detect().map(|s| work.with(s)),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
        })
    }
}
