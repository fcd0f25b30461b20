//! How each quantised format is repacked at load, and how it unpacks in registers.
//!
//! A block holds one group of inputs for the rows of one tile, in exactly the bytes that the file spends on them. Within
//! a panel, lane `r` of every vector belongs to row `r`. Unpacking yields *quads*: vectors with the codes of four
//! consecutive inputs in each lane, which is what the dot-product instructions take.

use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::cpu::tile::{PANELS, TileRow, prefetch_ahead};

/// What the integer kernel must know about unpacked codes. A weight is `(code − ZERO) · scale`.
pub(super) trait Group: 'static {
    /// Quads that share a scale.
    const QUADS: usize;
    const ZERO: f32;
    /// Whether the codes are signed bytes, too large for [`Simd::dot_narrow`].
    const WIDE: bool = false;
    /// One token's int8 activations for the group: its quads, its scale, and minus the sum of what they stand for.
    type Input: Pod + AsRef<[u32]>;
}

/// A group of `INPUT − 2` quads. A zero point of 0 means signed bytes.
pub(super) struct Codes<const INPUT: usize, const ZERO: u8>;

impl<const INPUT: usize, const ZERO: u8> Group for Codes<INPUT, ZERO> {
    const QUADS: usize = INPUT - 2;
    const ZERO: f32 = ZERO as f32;
    const WIDE: bool = ZERO == 0;
    type Input = [u32; INPUT];
}

/// The codes and scales of one group of one tile.
pub(super) trait Block {
    type Group: Group;
    /// The vectors that unpacking one panel keeps in registers.
    const LIVE_VECTORS: usize;

    /// Passes each quad of `P` panels, from panel `first`, to `sink` with its index in the group.
    ///
    /// With `STREAM`, each load also prefetches further along the tile. Spread out so, prefetches overlap the arithmetic.
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        sink: impl FnMut(usize, [S::Ints; P]),
    );

    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats;
}

/// A block as stored.
pub(super) trait Packed: Block + Pod {
    /// Copies in one row's block from the file.
    fn insert(&mut self, row: usize, file: &[u8]);

    /// Rearranges the bits, once all rows are in.
    fn arrange(&mut self) {}
}

/// `[body; P]`, with `$p` counting the panels. Unlike `array::from_fn`, it is certain to be inlined.
macro_rules! panels {
    ($s:expr, |$p:ident| $body:expr) => {{
        let mut vectors = [$s.splat_word(0); P];
        for ($p, vector) in vectors.iter_mut().enumerate() {
            *vector = $body;
        }
        vectors
    }};
}
pub(super) use panels;

/// `WORDS` words of codes for each row, then each row's scale.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Planes<const WORDS: usize> {
    words: [[Lanes<u32>; WORDS]; PANELS],
    scales: TileRow<f16>,
}

#[allow(unsafe_code)]
// SAFETY: both fields are arrays of plain numbers whose sizes are multiples of 64 bytes, so there is no padding.
unsafe impl<const WORDS: usize> Zeroable for Planes<WORDS> {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl<const WORDS: usize> Pod for Planes<WORDS> {}

impl<const WORDS: usize> Planes<WORDS> {
    #[inline(always)]
    fn insert(&mut self, row: usize, scale: &[u8], codes: &[u8]) {
        let (panel, lane) = (row / LANES % PANELS, row % LANES);
        self.scales[panel][lane] = f16::from_le_bytes([scale[0], scale[1]]);
        for (vector, word) in self.words[panel].iter_mut().zip(&codes.as_chunks().0[..WORDS]) {
            vector[lane] = u32::from_le_bytes(*word);
        }
    }

    /// In every word, exchanges the bits whose positions differ by having bits `high` and `low` the other way round.
    #[inline(always)]
    fn exchange_position_bits<const HIGH: u32, const LOW: u32>(&mut self) {
        const POSITIONS_WITH_BIT: [u32; 5] = [0xAAAA_AAAA, 0xCCCC_CCCC, 0xF0F0_F0F0, 0xFF00_FF00, 0xFFFF_0000];
        let mask = POSITIONS_WITH_BIT[LOW as usize] & !POSITIONS_WITH_BIT[HIGH as usize];
        let distance = (1 << HIGH) - (1 << LOW);
        for word in self.words.as_flattened_mut().as_flattened_mut() {
            let differing = (*word ^ *word >> distance) & mask;
            *word ^= differing | differing << distance;
        }
    }

    #[inline(always)]
    fn load<S: Simd, const P: usize, const STREAM: bool>(&self, s: S, first: usize, word: usize) -> [S::Ints; P] {
        if STREAM {
            // In address order, not in the order of the loads, or the hardware's own prefetcher loses the stream.
            for line in &self.words.as_flattened()[first * WORDS + word * P..][..P] {
                prefetch_ahead(s, line);
            }
            if first + P == PANELS && word + 1 == WORDS {
                prefetch_ahead(s, &self.scales[0]);
                prefetch_ahead(s, &self.scales[2]);
            }
        }
        panels!(s, |p| s.load_words(&self.words[first + p][word]))
    }
}

/// The field of every byte that `mask` selects after shifting right.
#[inline(always)]
fn field<S: Simd, const P: usize>(s: S, words: [S::Ints; P], shift: u32, mask: u8) -> [S::Ints; P] {
    panels!(s, |p| s.and(s.shift_right(words[p], shift), s.splat_word(u32::from_ne_bytes([mask; 4]))))
}

/// Declares a format whose file block is a scale and then its codes, and whose words unpack one by one.
macro_rules! scale_first {
    ($(#[$doc:meta])* $name:ident: $words:literal words of $group:ty, arranged by [$($high:literal <-> $low:literal),*],
     |$s:ident, $word:ident, $loaded:ident, $sink:ident| $unpack:block) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        pub(super) struct $name(Planes<$words>);

        impl Block for $name {
            type Group = $group;
            const LIVE_VECTORS: usize = 2;

            #[inline(always)]
            fn unpack<S: Simd, const P: usize, const STREAM: bool>(
                &self,
                $s: S,
                first: usize,
                mut $sink: impl FnMut(usize, [S::Ints; P]),
            ) {
                for $word in 0..$words {
                    let $loaded = self.0.load::<S, P, STREAM>($s, first, $word);
                    $unpack
                }
            }

            #[inline(always)]
            fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
                s.load_f16(&self.0.scales[panel])
            }
        }

        impl Packed for $name {
            #[inline(always)]
            fn insert(&mut self, row: usize, file: &[u8]) {
                self.0.insert(row, file, &file[2..]);
            }

            #[inline(always)]
            fn arrange(&mut self) {
                $(self.0.exchange_position_bits::<$high, $low>();)*
            }
        }
    };
}

scale_first! {
    /// Q8_0.
    EightBit: 8 words of Codes<10, 0>, arranged by [],
    |s, word, bytes, sink| { sink(word, panels!(s, |p| s.wide_codes(bytes[p]))) }
}

scale_first! {
    /// Q4_0. The file's low nibbles are the first half of the group.
    FourBit: 4 words of Codes<10, 8>, arranged by [],
    |s, word, nibbles, sink| {
        sink(word, field(s, nibbles, 0, 15));
        sink(word + 4, field(s, nibbles, 4, 15));
    }
}

scale_first! {
    /// PQ2_0 and legacy Q2_0. Each word is transposed, so that field `i` of its four bytes is quad `i`.
    TwoBit128: 8 words of Codes<34, 1>, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

scale_first! {
    /// Q2_0, arranged as [`TwoBit128`].
    TwoBit64: 4 words of Codes<18, 1>, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

scale_first! {
    /// Q1_0, as the codes 0 and 2. The low nibbles of a word's bytes hold its even quads, and the high ones its odd quads.
    OneBit: 4 words of Codes<34, 1>, arranged by [4 <-> 1, 3 <-> 0],
    |s, word, bits, sink| {
        sink(8 * word, field(s, panels!(s, |p| s.shift_left(bits[p], 1)), 0, 2));
        for bit in 1..8 {
            sink(8 * word + bit % 4 * 2 + bit / 4, field(s, bits, bit as u32 - 1, 2));
        }
    }
}

#[inline(always)]
fn two_bit_quads<S: Simd, const P: usize>(
    s: S,
    word: usize,
    fields: [S::Ints; P],
    sink: &mut impl FnMut(usize, [S::Ints; P]),
) {
    sink(4 * word, field(s, fields, 0, 3));
    sink(4 * word + 1, field(s, fields, 2, 3));
    sink(4 * word + 2, field(s, fields, 4, 3));
    sink(4 * word + 3, field(s, fields, 6, 3));
}

/// PTQ1_0. The file's 24 bytes of five base-3 digits stay as they are. Its last eight digits become two-bit fields, which
/// take the same two bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BaseThree {
    planes: Planes<6>,
    tails: TileRow<u16>,
}

impl BaseThree {
    /// Passes the five quads of one word, whose indices start at `quad` and rise by `step`.
    ///
    /// A byte is a base-3 fraction of 256. Nine times it has its next two digits in the high byte, and the remaining
    /// fraction in the low one.
    #[inline(always)]
    fn digits<S: Simd, const P: usize>(
        s: S,
        bytes: [S::Ints; P],
        quad: usize,
        step: usize,
        sink: &mut impl FnMut(usize, [S::Ints; P]),
    ) {
        const FIRST: [u8; 16] = [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0];
        const SECOND: [u8; 16] = [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0];
        let mut even = panels!(s, |p| s.times_low_byte(bytes[p], 9));
        let mut odd = panels!(s, |p| s.times_high_byte(bytes[p], 9));
        for (digit, next) in [(0, 9), (2, 3)] {
            let pairs = panels!(s, |p| s.join_high_bytes(even[p], odd[p]));
            even = panels!(s, |p| s.times_low_byte(even[p], next));
            odd = panels!(s, |p| s.times_low_byte(odd[p], next));
            sink(quad + digit * step, panels!(s, |p| s.look_up(&FIRST, pairs[p])));
            sink(quad + (digit + 1) * step, panels!(s, |p| s.look_up(&SECOND, pairs[p])));
        }
        sink(quad + 4 * step, panels!(s, |p| s.join_high_bytes(even[p], odd[p])));
    }
}

impl Block for BaseThree {
    type Group = Codes<34, 1>;
    const LIVE_VECTORS: usize = 5;

    #[inline(always)]
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        mut sink: impl FnMut(usize, [S::Ints; P]),
    ) {
        for word in 0..4 {
            Self::digits(s, self.planes.load::<S, P, STREAM>(s, first, word), word, 4, &mut sink);
        }
        for word in 4..6 {
            Self::digits(s, self.planes.load::<S, P, STREAM>(s, first, word), 16 + word, 2, &mut sink);
        }
        if STREAM && first + P == PANELS {
            prefetch_ahead(s, &self.tails[0]);
            prefetch_ahead(s, &self.tails[2]);
        }
        // Spread a tail's four nibbles over the four bytes of its lane, in the order 0, 2, 1, 3.
        let tails = panels!(s, |p| s.load_halfwords(&self.tails[first + p]));
        let tails = panels!(s, |p| s.or(tails[p], s.shift_left(tails[p], 12)));
        sink(30, field(s, tails, 0, 3));
        sink(31, field(s, tails, 2, 3));
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
        s.load_f16(&self.planes.scales[panel])
    }
}

impl Packed for BaseThree {
    #[inline(always)]
    fn insert(&mut self, row: usize, file: &[u8]) {
        self.planes.insert(row, &file[26..], file);
        self.tails[row / LANES % PANELS][row % LANES] = u16::from_le_bytes([file[24], file[25]]);
    }

    #[inline(always)]
    fn arrange(&mut self) {
        // Digit `n` of a tail's byte `b` is weight `120 + 2n + b`: quad `n / 2`, in the lane's byte `2 (n % 2) + b`.
        let fields = |mut fraction: u16| {
            [0, 4, 2, 6].into_iter().fold(0, |fields, shift| {
                fraction = (fraction & 0xFF) * 3;
                fields | fraction >> 8 << shift
            })
        };
        self.tails.as_flattened_mut().iter_mut().for_each(|tail| *tail = fields(*tail) | fields(*tail >> 8) << 8);
    }
}
