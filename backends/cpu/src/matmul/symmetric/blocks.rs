//! The tile layouts of the symmetric formats: how each is repacked at load, and how it unpacks in registers.
//!
//! A repacked block holds one group of inputs for the 64 rows of a tile, in exactly the bytes that the file spends on
//! them. Within a panel, lane `r` of every vector belongs to row `r`. Unpacking yields *quads*: vectors with the codes
//! of four consecutive inputs in each lane, which is what the dot-product instructions take.

use bytemuck::{Pod, Zeroable};
use half::f16;
use tensorweld_formats::Format;
use tensorweld_formats::unpack::Field;

use crate::matmul::routines::swap_position_bits;
use crate::matmul::unroll::panels;
use crate::simd::{LANES, Simd};
use crate::tile::{PANELS, PREFETCH_DISTANCE, TileRow, panels_at_once, prefetch_ahead};

/// What the integer kernel must know about unpacked codes. A weight is `(code − ZERO) · scale`.
pub(crate) trait Group: 'static {
    /// The number of quads that share a scale.
    const QUADS: usize;
    /// The code of a zero weight.
    const ZERO: f32;
    /// Whether the codes are signed bytes, too large for [`Simd::dot_narrow`].
    const WIDE: bool = false;
    /// One token's int8 activations for the group: its quads, its scale, the negated sum of its dequantised values, and
    /// two integer sums.
    type Input: Pod + AsRef<[u32]>;
}

/// A group of `INPUT − 4` quads, whose zero point is `ZERO`. A zero point of 0 means that the codes are signed bytes.
pub(crate) struct Codes<const INPUT: usize, const ZERO: u8>;

impl<const INPUT: usize, const ZERO: u8> Group for Codes<INPUT, ZERO> {
    const QUADS: usize = INPUT - 4;
    const ZERO: f32 = ZERO as f32;
    const WIDE: bool = ZERO == 0;
    type Input = [u32; INPUT];
}

/// A closure that receives a quad's index, and its codes for `P` panels.
pub(crate) trait Sink<S: Simd, const P: usize>: FnMut(usize, [S::Ints; P]) {}

impl<S: Simd, const P: usize, F: FnMut(usize, [S::Ints; P])> Sink<S, P> for F {}

/// One block of each of a tile's rows, in a form that the kernels can unpack.
pub(crate) trait Block {
    type Group: Group;
    /// The vectors that unpacking one panel keeps in registers.
    const LIVE_VECTORS: usize;
    /// The number of groups of activations that the block covers.
    const PARTS: usize = 1;
    /// How many times the block can be unpacked in registers before a copy in L1 would be quicker.
    const MAX_PASSES: usize = 4;

    /// Passes each quad of one part of `P` panels, from panel `first`, to `sink` with its index in the part.
    ///
    /// With `STREAM`, each load also prefetches further along the tile. Spread out so, prefetches overlap the
    /// arithmetic.
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        sink: impl Sink<S, P>,
    );

    /// The block's scale for each row of a panel.
    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats;
}

/// A block in the form in which a tile stores it.
pub(crate) trait Packed: Block + Pod {
    /// Copies in one row's block from the file.
    fn insert<S: Simd>(&mut self, row: usize, file: &[u8]);

    /// Rearranges the bits, once all rows are in.
    fn arrange(&mut self) {}
}

/// The quads in a group of 32.
const FINE_QUADS: usize = 8;

/// A block of more than 32 inputs, whose zero point is 1, that can also unpack 32 at a time.
pub(crate) trait Divisible: Packed {
    /// Does what [`Block::unpack`] does, for parts of 32 inputs.
    fn unpack_fine<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        sink: impl Sink<S, P>,
    );
}

/// A block that is seen as parts of 32 inputs, for activations that have a scale for each 32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Fine<B>(B);

impl<B: Divisible> Block for Fine<B> {
    type Group = Codes<{ FINE_QUADS + 4 }, 1>;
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

/// The storage of a block: `WORDS` words of codes for each row, and then each row's scale. `LIVE` is the format's
/// [`Block::LIVE_VECTORS`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Planes<const WORDS: usize, const LIVE: usize> {
    /// The vectors of codes, in the order that [`Self::place`] gives.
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
    /// The index of a vector of codes. Vectors lie in the order in which this instruction set's GEMV loads them,
    /// because loads that hop about make the hardware's prefetcher lose the stream, which costs up to a fifth of the
    /// speed.
    #[inline(always)]
    fn place<S: Simd>(panel: usize, word: usize) -> usize {
        let together = const { panels_at_once::<S>(1 + LIVE) };
        (panel / together * WORDS + word) * together + panel % together
    }

    /// Stores one row's block, given the bits of its scale and each word of its codes.
    #[inline(always)]
    pub fn insert<S: Simd>(&mut self, row: usize, scale: u32, codes: impl Fn(usize) -> u32) {
        let panel = row / LANES % PANELS;
        let lane = row % LANES;
        self.scales[panel][lane] = f16::from_bits(scale as u16);
        for word in 0..WORDS {
            self.words.as_flattened_mut()[Self::place::<S>(panel, word)][lane] = codes(word);
        }
    }

    /// Applies [`swap_position_bits`] to every word of codes.
    #[inline(always)]
    fn swap_position_bits<const HIGH: usize, const LOW: usize>(&mut self) {
        for word in self.words.as_flattened_mut().as_flattened_mut() {
            *word = swap_position_bits(*word, HIGH, LOW);
        }
    }

    /// Loads one word of `P` panels, starting at panel `first`. With `STREAM`, it also prefetches as much further along
    /// the tile.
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
                prefetch_stream::<S, G, _>(s, line);
            }
            if first + P == PANELS && word + 1 == WORDS {
                prefetch_stream::<S, G, _>(s, &self.scales[0]);
                prefetch_stream::<S, G, _>(s, &self.scales[2]);
            }
        }
        panels!(s, |p| s.load_words(&self.words.as_flattened()[Self::place::<S>(first + p, word)]))
    }
}

/// Prefetches further along the tile. On Zen 4, formats of four bits or more stream quicker with prefetches to L2, and
/// the others do not.
#[inline(always)]
fn prefetch_stream<S: Simd, G: Group, T>(s: S, item: &T) {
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

/// The vectors that are live while a plain format unpacks: a loaded word, and one quad of it.
const PLAIN_LIVE_VECTORS: usize = 2;

/// Declares a format whose words of codes unpack one by one. The repack reads each word from the format's codes with
/// the named function, and then swaps the listed pairs of [position bits](swap_position_bits).
macro_rules! word_by_word {
    ($(#[$doc:meta])* $name:ident: $words:literal words of $group:ty, $(in $parts:literal parts,)?
     read from $format:ident by $read_word:ident,
     arranged by [$($high:literal <-> $low:literal),*],
     |$s:ident, $word:ident, $loaded:ident, $sink:ident| $unpack:block) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(transparent)]
        pub(crate) struct $name(Planes<$words, PLAIN_LIVE_VECTORS>);

        impl $name {
            /// Unpacks one of `PARTS` equal runs of words. Quads count from the run's start.
            #[inline(always)]
            fn run<S: Simd, const P: usize, const STREAM: bool, const PARTS: usize>(
                &self,
                $s: S,
                first: usize,
                part: usize,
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
                self.run::<S, P, STREAM, $parts>(s, first, part, sink);
            }
        })?

        impl Block for $name {
            type Group = $group;
            const LIVE_VECTORS: usize = PLAIN_LIVE_VECTORS;

            #[inline(always)]
            fn unpack<S: Simd, const P: usize, const STREAM: bool>(&self, s: S, first: usize, _: usize, sink: impl Sink<S, P>) {
                self.run::<S, P, STREAM, 1>(s, first, 0, sink);
            }

            #[inline(always)]
            fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
                s.load_f16(&self.0.scales[panel])
            }
        }

        impl Packed for $name {
            #[inline(always)]
            fn insert<S: Simd>(&mut self, row: usize, file: &[u8]) {
                let layout = const { &Format::$format.block_layout().expect("the format is quantised") };
                let scale = layout.d.read(file, 0);
                self.0.insert::<S>(row, scale, #[inline(always)] |word| $read_word(&layout.codes, file, word));
            }

            #[inline(always)]
            fn arrange(&mut self) {
                $(self.0.swap_position_bits::<$high, $low>();)*
            }
        }
    };
}

/// Reads as many consecutive codes as fill a word, the first lowest.
#[inline(always)]
pub(super) fn consecutive_codes(codes: &Field, block: &[u8], word: usize) -> u32 {
    let per_word = 32 / codes.width();
    codes.read_packed(block, word * per_word, per_word)
}

/// Reads quad `word` of four-bit codes into the low nibbles of a word, and quad `word + 4` into the high ones.
#[inline(always)]
fn two_quads(codes: &Field, block: &[u8], word: usize) -> u32 {
    codes.read_quad(block, word) | codes.read_quad(block, word + 4) << 4
}

word_by_word! {
    /// Q8_0, with one quad in each word.
    EightBit: 8 words of Codes<12, 0>, read from Q8_0 by consecutive_codes, arranged by [],
    |s, word, bytes, sink| { sink(word, panels!(s, |p| s.wide_codes(bytes[p]))) }
}

word_by_word! {
    /// Q4_0. The low nibbles of its words are the first half of the group.
    FourBit: 4 words of Codes<12, 8>, read from Q4_0 by two_quads, arranged by [],
    |s, word, nibbles, sink| {
        sink(word, field(s, nibbles, 0, 15));
        sink(word + 4, field(s, nibbles, 4, 15));
    }
}

word_by_word! {
    /// PQ2_0 and legacy Q2_0. Each word is transposed, so that field `i` of its four bytes is quad `i`.
    TwoBit128: 8 words of Codes<36, 1>, in 4 parts,
    read from PQ2_0 by consecutive_codes, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

word_by_word! {
    /// Q2_0, arranged as [`TwoBit128`].
    TwoBit64: 4 words of Codes<20, 1>, in 2 parts,
    read from Q2_0 by consecutive_codes, arranged by [4 <-> 2, 3 <-> 1],
    |s, word, fields, sink| { two_bit_quads(s, word, fields, &mut sink) }
}

word_by_word! {
    /// Q1_0, as the codes 0 and 2. The low nibbles of a word's bytes hold its even quads, and the high ones its odd
    /// quads.
    OneBit: 4 words of Codes<36, 1>, in 4 parts,
    read from Q1_0 by consecutive_codes, arranged by [4 <-> 1, 3 <-> 0],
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
