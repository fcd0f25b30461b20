//! Codebooks of more than 256 points, folded so that an index's low byte alone finds an entry.
//!
//! Scalar loads reach those bytes directly. A whole index would be joined in a vector and then extracted lane by lane,
//! which takes 1.7 times as long on Zen 3. So an entry holds every point with that byte, and vectors choose among them.
//!
//! A point takes a nibble in each of four bytes: the magnitude, if it has four weights, or else two bits for each quad.

use crate::matmul::unroll::halves;
use crate::simd::Simd;

/// The magnitudes of the IQ2 formats. A magnitude divided by 16 is its index here.
const LEVELS: [u8; 4] = [8, 25, 43, 0];

/// The entry for points `first` and `first + 256`. It has the later point in its low nibbles, and the XOR of both in
/// its high ones.
const fn pair<const WEIGHTS: usize>(points: &[[i8; WEIGHTS]], first: usize) -> u32 {
    let earlier = nibbles(points[first]);
    let later = nibbles(points[first + 256]);
    later | (earlier ^ later) << 4
}

/// Packs a point into the low nibbles of a word's four bytes.
const fn nibbles<const WEIGHTS: usize>(point: [i8; WEIGHTS]) -> u32 {
    let mut word = 0;
    let mut at = 0;
    while at < WEIGHTS {
        let level = point[at] as u8;
        assert!(if WEIGHTS == 4 { level < 16 } else { LEVELS[level as usize / 16] == level });
        word |= (if WEIGHTS == 4 { level } else { level / 16 } as u32) << (at % 4 * 8 + at / 4 * 2);
        at += 1;
    }
    word
}

/// Folds a codebook of 512 points into 256 entries of two points.
pub(super) const fn pairs<const WEIGHTS: usize>(points: &[[i8; WEIGHTS]; 512]) -> [u32; 256] {
    let mut entries = [0; 256];
    let mut at = 0;
    while at < 256 {
        entries[at] = pair(points, at);
        at += 1;
    }
    entries
}

/// Folds a codebook of 1,024 points into 256 entries. Each has the later pair in its low word, and the XOR of both
/// pairs in its high one.
pub(super) const fn pairs_of_pairs(points: &[[i8; 8]; 1024]) -> [u64; 256] {
    let mut entries = [0; 256];
    let mut at = 0;
    while at < 256 {
        let earlier = pair(points, at);
        let later = pair(points, at + 512);
        entries[at] = later as u64 | ((earlier ^ later) as u64) << 32;
        at += 1;
    }
    entries
}

/// Selects the later of two values where `bit` is 1, and the earlier where it is 0, given the later one and their XOR.
#[inline(always)]
pub(super) fn select<S: Simd>(s: S, [later, difference]: [S::Ints; 2], bit: S::Ints) -> S::Ints {
    s.xor(later, s.and(difference, s.add_words(bit, s.splat_word(!0))))
}

/// The nibbles of the point that `bit` chooses from each entry.
#[inline(always)]
pub(super) fn point_of<S: Simd>(s: S, entries: S::Ints, bit: S::Ints) -> S::Ints {
    s.and(select(s, [entries, s.shift_right(entries, 4)], bit), s.splat_word(0x0F0F_0F0F))
}

/// Expands the nibbles of a point of eight weights into two quads of magnitudes.
#[inline(always)]
pub(super) fn two_quads<S: Simd>(s: S, nibbles: S::Ints) -> [S::Ints; 2] {
    const TABLES: [[u8; 16]; 2] = {
        let mut tables = [[0; 16]; 2];
        let mut at = 0;
        while at < 16 {
            tables[0][at] = LEVELS[at % 4];
            tables[1][at] = LEVELS[at / 4];
            at += 1;
        }
        tables
    };
    halves!(quad => s.look_up(&TABLES[quad], nibbles))
}
