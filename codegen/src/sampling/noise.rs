//! Gumbel noise as a function of (seed, position, token id).
//!
//! With no generator state, a token does not depend on what was sampled before it, in which batch, or by a drafter.
//! The hash uses only 32-bit operations, which every GPU language has.

use std::ops::Range;

/// The noise of one position.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    key: u32,
}

impl Noise {
    /// No value of [`of`](Self::of) is larger.
    pub const MAX: f32 = 16.7;

    /// The noise for the token at this position of a sequence.
    pub const fn new(seed: u64, position: usize) -> Self {
        Self { key: absorb(absorb(absorb(0, seed as u32), (seed >> 32) as u32), position as u32) }
    }

    /// The hash of seed and position, from which a device makes the same noise.
    pub fn key(self) -> u32 {
        self.key
    }

    /// The noise of one token.
    #[inline]
    pub fn of(self, token: u32) -> f32 {
        gumbel(absorb(self.key, token))
    }

    /// An upper bound on the noise of these tokens. Noise grows with the hash, apart from the logarithms' rounding.
    #[inline(always)]
    pub fn bound(self, tokens: Range<u32>) -> f32 {
        let mut highest = 0;
        for token in tokens {
            highest = highest.max(absorb(self.key, token));
        }
        gumbel(highest) + 1e-3
    }
}

/// The word is mixed before it meets the key, so that nearby keys and nearby words cannot cancel out.
#[inline(always)]
const fn absorb(key: u32, word: u32) -> u32 {
    mix(key.wrapping_add(0x9e37_79b9) ^ mix(word))
}

/// The finaliser of MurmurHash3.
#[inline(always)]
const fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// 23 bits and a half are exact in an f32, and never reach 0 or 1.
#[inline]
fn gumbel(hash: u32) -> f32 {
    let uniform = ((hash >> 9) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change here changes every seeded reply. The values were computed in Python with 64-bit floats.
    #[test]
    fn noise_is_a_fixed_function_of_its_key() {
        let pinned = [(0, 0, 0, 0.75839), (1, 7, 42, -1.07584), (u64::MAX, 262143, 248319, 0.34332)];
        for (seed, position, token, expected) in pinned {
            let noise = Noise::new(seed, position).of(token);
            assert!((noise - expected).abs() < 1e-5, "{noise} for ({seed}, {position}, {token})");
        }
    }

    #[test]
    fn noise_is_finite_and_bounded() {
        assert!(gumbel(0).is_finite());
        assert!(gumbel(u32::MAX) <= Noise::MAX);
    }
}
