//! The 32 signs of a group in the IQ formats, as one word.
//!
//! Byte `b` has the signs of input `b` of every quad: those of the odd quads in its high nibble and those of the even
//! ones in its low nibble, with the first on top. So doubling the bytes brings each quad's signs to their sign bits.
//!
//! Where the file stores seven of eight signs and the eighth makes their parity even, the word carries a *payload* of
//! four other bits: each is added to an eighth sign, and so is the parity of what is stored.

use super::repack::{Bits, RepackPlan, map};
use crate::matmul::routines::swap_position_bits;
use crate::matmul::unroll::unrolled;
use crate::simd::{Simd, SmallCodebook};

/// Appends the word for a group whose 32 signs are all stored.
pub(super) fn push_signs(plan: &mut RepackPlan, group: usize) {
    plan.push_mapped(plan.signs(group), |column| map(column, |signs| arrange(signs.swap_bytes())));
}

/// Appends the word for a group that stores seven of each eight signs, with four other bits as its payload.
pub(super) fn push_signs_with_payload(plan: &mut RepackPlan, group: usize, payload: Bits) {
    plan.push_mapped(Bits::join([plan.signs(group), payload]), |column| map(column, arrange_with_payload));
}

/// Arranges a byte of signs for each eight inputs, the first of which is the highest.
#[inline(always)]
fn arrange(bytes: u32) -> u32 {
    swap_position_bits(swap_position_bits(bytes, 4, 1), 3, 0)
}

/// Arranges four times seven signs, the first lowest, and the payload above them.
#[inline(always)]
fn arrange_with_payload(stored: u32) -> u32 {
    let sevens = (stored & 0x7F) << 24 | (stored << 9) & 0x7F_0000 | (stored >> 6) & 0x7F00 | (stored >> 21) & 0x7F;
    let word = arrange(sevens);
    let halves = word ^ word << 16;
    let bytes = halves ^ halves << 8;
    word | (bytes ^ bytes << 4 ^ stored) & 0xF000_0000
}

/// The signs of a group, as they are applied to its quads in order.
pub(super) struct Signs<S: Simd> {
    s: S,
    word: S::Ints,
    /// The signs of the next even quad and of the next odd one, in the top bit of each byte. A spare bit keeps every
    /// byte from being zero.
    next: [S::Ints; 2],
    zero: u8,
}

impl<S: Simd> Signs<S> {
    /// Starts on a word of signs. Unpacked codes will be `zero` plus or minus a magnitude.
    #[inline(always)]
    pub fn new(s: S, word: S::Ints, zero: u8) -> Self {
        let spare = s.splat_word(0x0101_0101);
        Self { s, word, next: [s.or(s.shift_left(word, 4), spare), s.or(word, spare)], zero }
    }

    /// Starts on a word that carries a payload, and returns the payload too.
    #[inline(always)]
    pub fn with_payload(s: S, word: S::Ints, zero: u8) -> (Self, S::Ints) {
        let halves = s.xor(word, s.shift_left(word, 16));
        let bytes = s.xor(halves, s.shift_left(halves, 8));
        let parities = s.and(s.xor(bytes, s.shift_left(bytes, 4)), s.splat_word(0xF000_0000));
        (Self::new(s, s.xor(word, parities), zero), s.shift_right(parities, 28))
    }

    /// The signs of `QUADS` quads from `first` on, in the form that [`Simd::permute_points`] takes.
    #[inline(always)]
    pub fn for_permutes<const QUADS: usize>(&self, first: usize) -> [S::Ints; QUADS] {
        let s = self.s;
        let to = SmallCodebook::SIGN_BIT;
        let mut moved = [self.word; QUADS];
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

    /// Applies the signs to the magnitudes of quads `2 · pair` and `2 · pair + 1`, and passes their codes to `sink`.
    /// Pairs must come in order.
    #[inline(always)]
    pub fn apply(&mut self, pair: usize, magnitudes: [S::Ints; 2], sink: &mut impl FnMut(usize, S::Ints)) {
        let s = self.s;
        let zero = self.s.splat_word(u32::from_ne_bytes([self.zero; 4]));
        unrolled!(half in [0 1] => {
            sink(2 * pair + half, s.add_bytes(s.with_signs(magnitudes[half], self.next[half]), zero));
            self.next[half] = s.add_bytes(self.next[half], self.next[half]);
        });
    }
}
