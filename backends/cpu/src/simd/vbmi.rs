//! Codebook lookups with AVX-512 VBMI (Ice Lake, Zen 4 and later).
//!
//! Its three instructions are written as assembly, so that no kernel has to be compiled a second time for them.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Lanes, SmallCodebook};

/// Proof that the CPU has AVX-512 F, BW and VBMI.
#[derive(Clone, Copy)]
pub(super) struct Vbmi(());

/// Picks, for each lane, the low and high byte of its entry for two runs of [`LANES`] indices.
const fn pairing(first_run: usize) -> [u8; 64] {
    let mut places = [0; 64];
    let mut at = 0;
    while at < 64 {
        places[at] = (at % 2 * 64 + (first_run + at / 2 % 2) * LANES + at / 4) as u8;
        at += 1;
    }
    places
}

impl Vbmi {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi");
        present.then_some(Self(()))
    }

    /// Implements [`Simd::permute_points`](super::Simd::permute_points).
    #[inline(always)]
    pub fn points<const QUADS: usize>(
        self,
        book: &SmallCodebook,
        indices: [&Lanes<u8>; 4],
        signs: [__m512i; QUADS],
    ) -> [__m512i; QUADS] {
        // SAFETY: `self` exists only if the CPU has the instructions.
        unsafe {
            let all = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(load_run(indices[0])), load_run(indices[1]));
            let all = _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(all, load_run(indices[2])), load_run(indices[3]));
            let low = look_up(&book.planes[0], all);
            let high = look_up(&book.planes[1], all);
            let pairs = [
                permute_two(load(&const { pairing(0) }), low, high),
                permute_two(load(&const { pairing(2) }), low, high),
            ];

            let mut quads = signs;
            let per_point = QUADS / 4;
            for (quad, codes) in quads.iter_mut().enumerate() {
                let first_bit = quad / per_point % 2 * 16 + quad % per_point * 4 * book.field_bits;
                let starts =
                    0x2020_2020_0000_0000 + 0x0101_0101_0101_0101 * first_bit + 0x0302_0100_0302_0100 * book.field_bits;
                let fields = extract(_mm512_set1_epi64(starts as i64), pairs[quad / per_point / 2]);
                const FIRST_PICKS: i32 = 0xCA;
                let signed = _mm512_ternarylogic_epi32::<FIRST_PICKS>(
                    _mm512_set1_epi8(1 << SmallCodebook::SIGN_BIT),
                    *codes,
                    fields,
                );
                *codes = permute(signed, load(&book.codes));
            }
            quads
        }
    }
}

#[inline(always)]
fn load(bytes: &[u8; 64]) -> __m512i {
    // SAFETY: any 64 bytes are a vector.
    unsafe { transmute(*bytes) }
}

#[inline(always)]
fn load_run(bytes: &Lanes<u8>) -> __m128i {
    bytemuck::cast(*bytes)
}

/// Replaces each byte by that entry of the table.
///
/// # Safety
/// The CPU has VBMI.
#[inline(always)]
unsafe fn look_up(table: &[u8; 256], indices: __m512i) -> __m512i {
    // SAFETY: VBMI comes with F and BW.
    unsafe {
        let parts = table.as_chunks().0;
        let first = permute_two(indices, load(&parts[0]), load(&parts[1]));
        let second = permute_two(indices, load(&parts[2]), load(&parts[3]));
        _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), first, second)
    }
}

/// Replaces each byte by one of 128 entries, which its low seven bits choose.
///
/// # Safety
/// The CPU has VBMI.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn permute_two(mut indices: __m512i, first: __m512i, second: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpermi2b {}, {}, {}", inout(zmm_reg) indices, in(zmm_reg) first, in(zmm_reg) second, options(nomem, nostack, preserves_flags));
    }
    indices
}

macro_rules! of_two_registers {
    ($($(#[$doc:meta])* $name:ident = $code:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// The CPU has VBMI.
        #[target_feature(enable = "avx512f")]
        #[inline]
        unsafe fn $name(control: __m512i, source: __m512i) -> __m512i {
            let result;
            // SAFETY: it touches only these registers.
            unsafe {
                asm!($code, lateout(zmm_reg) result, in(zmm_reg) control, in(zmm_reg) source, options(nomem, nostack, preserves_flags));
            }
            result
        }
    )*};
}

of_two_registers! {
    /// Each control byte's entry among 64, by its low six bits.
    permute = "vpermb {}, {}, {}";
    /// Each control byte names the bit, among the 64 around it, from which to take eight.
    extract = "vpmultishiftqb {}, {}, {}";
}
