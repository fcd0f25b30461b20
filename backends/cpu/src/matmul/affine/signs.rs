//! The 32 signs of a group in the IQ formats, as one word.
//!
//! Byte `b` has the signs of input `b` of every quad: those of the odd quads in its high nibble and those of the even
//! ones in its low nibble, with the first on top. So doubling the bytes brings each quad's signs to their sign bits.
//!
//! Where the file stores seven of eight signs and the eighth makes their parity even, the word carries a *passenger* of
//! four other bits: each is added to an eighth sign, and so is the parity of what is stored.

use super::columns::exchange_position_bits;
use super::unrolled;
use crate::simd::{Simd, SmallCodebook};

/// Arranges a byte of signs for each eight inputs, the first of which is the highest.
#[inline(always)]
pub(super) fn arrange(bytes: u32) -> u32 {
    exchange_position_bits(exchange_position_bits(bytes, 4, 1), 3, 0)
}

/// Arranges four times seven signs, the first lowest, and the passenger above them.
#[inline(always)]
pub(super) fn arrange_with_passenger(stored: u32) -> u32 {
    let sevens = (stored & 0x7F) << 24 | (stored << 9) & 0x7F_0000 | (stored >> 6) & 0x7F00 | (stored >> 21) & 0x7F;
    let word = arrange(sevens);
    let halves = word ^ word << 16;
    let bytes = halves ^ halves << 8;
    word | (bytes ^ bytes << 4 ^ stored) & 0xF000_0000
}

/// The signs that are still to be applied.
pub(super) struct Signs<S: Simd> {
    s: S,
    word: S::Ints,
    /// For even and for odd quads. A spare bit keeps every byte from being zero.
    next: [S::Ints; 2],
    zero: u8,
}

impl<S: Simd> Signs<S> {
    /// Codes will be `zero` plus or minus a magnitude.
    #[inline(always)]
    pub fn new(s: S, word: S::Ints, zero: u8) -> Self {
        let spare = s.splat_word(0x0101_0101);
        Self { s, word, next: [s.or(s.shift_left(word, 4), spare), s.or(word, spare)], zero }
    }

    /// Also returns the passenger.
    #[inline(always)]
    pub fn with_passenger(s: S, word: S::Ints, zero: u8) -> (Self, S::Ints) {
        let halves = s.xor(word, s.shift_left(word, 16));
        let bytes = s.xor(halves, s.shift_left(halves, 8));
        let parities = s.and(s.xor(bytes, s.shift_left(bytes, 4)), s.splat_word(0xF000_0000));
        (Self::new(s, s.xor(word, parities), zero), s.shift_right(parities, 28))
    }

    /// Those of some quads from `first`, as [`Simd::permute_points`] takes them.
    #[inline(always)]
    pub fn for_permutes<const QUADS: usize>(&self, first: usize) -> [S::Ints; QUADS] {
        let (s, to, mut moved) = (self.s, SmallCodebook::SIGN_BIT, [self.word; QUADS]);
        for (quad, word) in (first..).zip(&mut moved) {
            let from = 3 + quad % 2 * 4 - quad / 2;
            *word = if from < to {
                s.shift_left(*word, (to - from) as u32)
            } else {
                s.shift_right(*word, (from - to) as u32)
            };
        }
        moved
    }

    /// Passes the codes of the next two quads, which are pair number `pair`.
    #[inline(always)]
    pub fn apply(&mut self, pair: usize, magnitudes: [S::Ints; 2], sink: &mut impl FnMut(usize, S::Ints)) {
        let (s, zero) = (self.s, self.s.splat_word(u32::from_ne_bytes([self.zero; 4])));
        unrolled!(half in [0 1] => {
            sink(2 * pair + half, s.add_bytes(s.with_signs(magnitudes[half], self.next[half]), zero));
            self.next[half] = s.add_bytes(self.next[half], self.next[half]);
        });
    }
}
