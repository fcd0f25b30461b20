//! How each quantised format is repacked at load, and how it unpacks in registers.
//!
//! A block holds one group of inputs for the rows of one tile, in exactly the bytes that the file spends on them. Within
//! a panel, lane `r` of every vector belongs to row `r`. Unpacking yields *quads*: vectors with the codes of four
//! consecutive inputs in each lane, which is what the dot-product instructions take.

use bytemuck::{Pod, Zeroable};
use half::f16;

use crate::simd::{LANES, Simd};
use crate::tile::{PANELS, PREFETCH_DISTANCE, TileRow, panels_at_once, prefetch_ahead};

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

/// Takes a quad's index, and its codes for `P` panels.
pub(super) trait Sink<S: Simd, const P: usize>: FnMut(usize, [S::Ints; P]) {}

impl<S: Simd, const P: usize, F: FnMut(usize, [S::Ints; P])> Sink<S, P> for F {}

/// The codes of one tile that share their scales.
pub(super) trait Block {
    type Group: Group;
    /// The vectors that unpacking one panel keeps in registers.
    const LIVE_VECTORS: usize;
    /// How many groups of activations it spans.
    const PARTS: usize = 1;
    /// How often it can be unpacked in registers before a copy in L1 would be quicker.
    const MAX_PASSES: usize = 4;

    /// Passes each quad of one part of `P` panels, from panel `first`, to `sink` with its index in the part.
    ///
    /// With `STREAM`, each load also prefetches further along the tile. Spread out so, prefetches overlap the arithmetic.
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        sink: impl Sink<S, P>,
    );

    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats;
}

/// A block as stored.
pub(super) trait Packed: Block + Pod {
    /// Copies in one row's block from the file.
    fn insert<S: Simd>(&mut self, row: usize, file: &[u8]);

    /// Rearranges the bits, once all rows are in.
    fn arrange(&mut self) {}
}

/// The quads in a group of 32.
const FINE_QUADS: usize = 8;

/// A block of more than 32 inputs, whose zero point is 1, that can also unpack 32 at a time.
pub(super) trait Divisible: Packed {
    /// As [`Block::unpack`].
    fn unpack_fine<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        sink: impl Sink<S, P>,
    );
}

/// The same bytes, seen as parts of 32 inputs, for activations that have a scale for each.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Fine<B>(B);

impl<B: Divisible> Block for Fine<B> {
    type Group = Codes<{ FINE_QUADS + 2 }, 1>;
    const LIVE_VECTORS: usize = B::LIVE_VECTORS;
    const PARTS: usize = B::Group::QUADS / FINE_QUADS;
    const MAX_PASSES: usize = B::MAX_PASSES;

    #[inline(always)]
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        sink: impl Sink<S, P>,
    ) {
        self.0.unpack_fine::<S, P, STREAM>(s, first, part, sink);
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
        self.0.scales(s, panel)
    }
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

/// Evaluates `$body` for each listed value of `$index`. Unlike a loop, it is certain to make the index a constant.
macro_rules! unrolled {
    ($index:ident in quads => $body:expr) => { unrolled!($index in [0 1 2 3 4 5 6 7] => $body) };
    ($index:ident in [$($value:literal)*] => $body:expr) => {{ $({ let $index: usize = $value; $body; })* }};
}
pub(super) use {panels, unrolled};

/// `WORDS` words of codes for each row, then each row's scale. `LIVE` is the format's [`Block::LIVE_VECTORS`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Planes<const WORDS: usize, const LIVE: usize> {
    /// See [`Self::place`].
    words: [TileRow<u32>; WORDS],
    pub scales: TileRow<f16>,
}

#[allow(unsafe_code)]
// SAFETY: both fields are arrays of plain numbers whose sizes are multiples of 64 bytes, so there is no padding.
unsafe impl<const WORDS: usize, const LIVE: usize> Zeroable for Planes<WORDS, LIVE> {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl<const WORDS: usize, const LIVE: usize> Pod for Planes<WORDS, LIVE> {}

impl<const WORDS: usize, const LIVE: usize> Planes<WORDS, LIVE> {
    /// Vectors lie in the order in which one row loads them. Loads that hop about lose up to a fifth of the speed.
    #[inline(always)]
    fn place<S: Simd>(panel: usize, word: usize) -> usize {
        let together = const { panels_at_once::<S>(1 + LIVE) };
        (panel / together * WORDS + word) * together + panel % together
    }

    #[inline(always)]
    pub fn insert<S: Simd>(&mut self, row: usize, scale: &[u8], codes: &[u8]) {
        let (panel, lane) = (row / LANES % PANELS, row % LANES);
        self.scales[panel][lane] = f16::from_le_bytes([scale[0], scale[1]]);
        for (word, bytes) in codes.as_chunks().0[..WORDS].iter().enumerate() {
            self.words.as_flattened_mut()[Self::place::<S>(panel, word)][lane] = u32::from_le_bytes(*bytes);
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
    pub fn load<S: Simd, G: Group, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        word: usize,
    ) -> [S::Ints; P] {
        if STREAM {
            // In address order, not in the order of the loads, or the hardware's own prefetcher loses the stream.
            for line in &self.words.as_flattened()[first * WORDS + word * P..][..P] {
                stream::<S, G, _>(s, line);
            }
            if first + P == PANELS && word + 1 == WORDS {
                stream::<S, G, _>(s, &self.scales[0]);
                stream::<S, G, _>(s, &self.scales[2]);
            }
        }
        panels!(s, |p| s.load_words(&self.words.as_flattened()[Self::place::<S>(first + p, word)]))
    }
}

/// On Zen 4, formats of four bits or more stream quicker with prefetches to L2, and the others do not.
#[inline(always)]
fn stream<S: Simd, G: Group, T>(s: S, item: &T) {
    if G::QUADS == FINE_QUADS {
        s.prefetch_to_l2(std::ptr::from_ref(item).cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
    } else {
        prefetch_ahead(s, item);
    }
}

/// The field of every byte that `mask` selects after shifting right.
#[inline(always)]
pub(super) fn field<S: Simd, const P: usize>(s: S, words: [S::Ints; P], shift: u32, mask: u8) -> [S::Ints; P] {
    panels!(s, |p| s.and(s.shift_right(words[p], shift), s.splat_word(u32::from_ne_bytes([mask; 4]))))
}

/// A loaded word, and a quad of it.
const PLAIN_LIVE_VECTORS: usize = 2;

/// Declares a format whose file block is a scale and then its codes, and whose words unpack one by one.
macro_rules! scale_first {
    ($(#[$doc:meta])* $name:ident: $words:literal words of $group:ty, $(in $parts:literal parts,)?
     arranged by [$($high:literal <-> $low:literal),*],
     |$s:ident, $word:ident, $loaded:ident, $sink:ident| $unpack:block) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        pub(super) struct $name(Planes<$words, PLAIN_LIVE_VECTORS>);

        impl $name {
            /// Unpacks one of `PARTS` equal runs of words. Quads count from the run's start.
            #[inline(always)]
            fn run<S: Simd, const P: usize, const STREAM: bool, const PARTS: usize>(
                &self,
                $s: S,
                (first, part): (usize, usize),
                mut $sink: impl Sink<S, P>,
            ) {
                for $word in 0..$words / PARTS {
                    let $loaded = self.0.load::<S, $group, P, STREAM>($s, first, part * ($words / PARTS) + $word);
                    $unpack
                }
            }
        }

        $(impl Divisible for $name {
            #[inline(always)]
            fn unpack_fine<S: Simd, const P: usize, const STREAM: bool>(&self, s: S, first: usize, part: usize, sink: impl Sink<S, P>) {
                self.run::<S, P, STREAM, $parts>(s, (first, part), sink);
            }
        })?

        impl Block for $name {
            type Group = $group;
            const LIVE_VECTORS: usize = PLAIN_LIVE_VECTORS;

            #[inline(always)]
            fn unpack<S: Simd, const P: usize, const STREAM: bool>(&self, s: S, first: usize, _: usize, sink: impl Sink<S, P>) {
                self.run::<S, P, STREAM, 1>(s, (first, 0), sink);
            }

            #[inline(always)]
            fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
                s.load_f16(&self.0.scales[panel])
            }
        }

        impl Packed for $name {
            #[inline(always)]
            fn insert<S: Simd>(&mut self, row: usize, file: &[u8]) {
                self.0.insert::<S>(row, file, &file[2..]);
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
    TwoBit128: 8 words of Codes<34, 1>, in 4 parts, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

scale_first! {
    /// Q2_0, arranged as [`TwoBit128`].
    TwoBit64: 4 words of Codes<18, 1>, in 2 parts, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

scale_first! {
    /// Q1_0, as the codes 0 and 2. The low nibbles of a word's bytes hold its even quads, and the high ones its odd quads.
    OneBit: 4 words of Codes<34, 1>, in 4 parts, arranged by [4 <-> 1, 3 <-> 0],
    |s, word, bits, sink| {
        sink(8 * word, field(s, panels!(s, |p| s.shift_left(bits[p], 1)), 0, 2));
        for bit in 1..8 {
            sink(8 * word + bit % 4 * 2 + bit / 4, field(s, bits, bit as u32 - 1, 2));
        }
    }
}

#[inline(always)]
fn two_bit_quads<S: Simd, const P: usize>(s: S, word: usize, fields: [S::Ints; P], sink: &mut impl Sink<S, P>) {
    sink(4 * word, field(s, fields, 0, 3));
    sink(4 * word + 1, field(s, fields, 2, 3));
    sink(4 * word + 2, field(s, fields, 4, 3));
    sink(4 * word + 3, field(s, fields, 6, 3));
}
