//! The tile layout of PTQ1_0. Its bytes of digits are moved whole, so it stays in base 3 in memory.
//!
//! A byte is five digits, as a base-3 fraction of 256. Nine times the byte has its next two digits in the high byte,
//! and the remaining fraction in the low one. Digit `n` of words 0 to 3 is quad `4n + word`, and digit `n` of words 4
//! and 5 is quad `2n + 16 + word`. The last two quads, 30 and 31, are stored as two-bit codes.

use bytemuck::{Pod, Zeroable};
use tensorweld_formats::Format;

use super::blocks::{Block, Codes, Divisible, Packed, Planes, Sink, consecutive_codes, field};
use crate::matmul::unroll::panels;
use crate::simd::{LANES, Simd};
use crate::tile::{PANELS, TileRow, prefetch_ahead};

const LIVE_VECTORS: usize = 5;

/// A block of PTQ1_0. Its first 24 bytes of digits stay as they are. Its last eight digits become two-bit codes, in the
/// same two bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BaseThree {
    planes: Planes<6, LIVE_VECTORS>,
    last_quads: TileRow<u16>,
}

/// One word of `P` panels, part-way through its digits. `even` and `odd` widen alternate bytes to halfwords, whose high
/// bytes hold the current digits.
#[derive(Clone, Copy)]
struct Digits<S: Simd, const P: usize> {
    s: S,
    even: [S::Ints; P],
    odd: [S::Ints; P],
}

impl<S: Simd, const P: usize> Digits<S, P> {
    /// Starts at digits 0 and 1.
    #[inline(always)]
    fn first_pair(s: S, bytes: [S::Ints; P]) -> Self {
        Self {
            s,
            even: panels!(s, |p| s.times_low_byte(bytes[p], 9)),
            odd: panels!(s, |p| s.times_high_byte(bytes[p], 9)),
        }
    }

    /// Moves on to the next two digits with a `radix` of 9, or to the next one with 3.
    #[inline(always)]
    fn advance(self, radix: u8) -> Self {
        let Self { s, even, odd } = self;
        Self {
            s,
            even: panels!(s, |p| s.times_low_byte(even[p], radix)),
            odd: panels!(s, |p| s.times_low_byte(odd[p], radix)),
        }
    }

    #[inline(always)]
    fn value(self) -> [S::Ints; P] {
        panels!(self.s, |p| self.s.join_high_bytes(self.even[p], self.odd[p]))
    }

    /// Passes two digits, as the quads of these indices.
    #[inline(always)]
    fn pair(self, [first, second]: [usize; 2], sink: &mut impl Sink<S, P>) {
        const FIRST: [u8; 16] = [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0];
        const SECOND: [u8; 16] = [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0];
        let s = self.s;
        let pairs = self.value();
        sink(first, panels!(s, |p| s.look_up(&FIRST, pairs[p])));
        sink(second, panels!(s, |p| s.look_up(&SECOND, pairs[p])));
    }

    /// Passes all five digits, as the quads from `quad` that are `step` apart.
    #[inline(always)]
    fn all(self, quad: usize, step: usize, sink: &mut impl Sink<S, P>) {
        let second = self.advance(9);
        self.pair([quad, quad + step], sink);
        second.pair([quad + 2 * step, quad + 3 * step], sink);
        sink(quad + 4 * step, second.advance(3).value());
    }
}

impl BaseThree {
    #[inline(always)]
    fn word<S: Simd, const P: usize, const STREAM: bool>(&self, s: S, first: usize, word: usize) -> Digits<S, P> {
        Digits::first_pair(s, self.planes.load::<S, <Self as Block>::Group, P, STREAM>(s, first, word))
    }

    /// Passes the block's last two quads to `sink`, under the indices `quad` and `quad + 1`.
    #[inline(always)]
    fn unpack_last_quads<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        quad: usize,
        sink: &mut impl Sink<S, P>,
    ) {
        if STREAM && first + P == PANELS {
            prefetch_ahead(s, &self.last_quads[0]);
            prefetch_ahead(s, &self.last_quads[2]);
        }
        // Spread its four nibbles over the four bytes of its lane, in the order 0, 2, 1, 3.
        let last_quads = panels!(s, |p| s.load_halfwords(&self.last_quads[first + p]));
        let last_quads = panels!(s, |p| s.or(last_quads[p], s.shift_left(last_quads[p], 12)));
        sink(quad, field(s, last_quads, 0, 3));
        sink(quad + 1, field(s, last_quads, 2, 3));
    }
}

impl Block for BaseThree {
    type Group = Codes<36, 1>;
    const LIVE_VECTORS: usize = LIVE_VECTORS;
    const MAX_PASSES: usize = 1;

    #[inline(always)]
    fn unpack<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        _: usize,
        mut sink: impl Sink<S, P>,
    ) {
        for word in 0..4 {
            self.word::<S, P, STREAM>(s, first, word).all(word, 4, &mut sink);
        }
        for word in 4..6 {
            self.word::<S, P, STREAM>(s, first, word).all(16 + word, 2, &mut sink);
        }
        self.unpack_last_quads::<S, P, STREAM>(s, first, 30, &mut sink);
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, s: S, panel: usize) -> S::Floats {
        s.load_f16(&self.planes.scales[panel])
    }
}

impl Divisible for BaseThree {
    /// Unpacks 32 inputs. A word's digits belong to several parts, so each part starts from the stored bytes again.
    #[inline(always)]
    fn unpack_fine<S: Simd, const P: usize, const STREAM: bool>(
        &self,
        s: S,
        first: usize,
        part: usize,
        mut sink: impl Sink<S, P>,
    ) {
        match part {
            0 => {
                for word in 0..4 {
                    self.word::<S, P, STREAM>(s, first, word).pair([word, word + 4], &mut sink);
                }
            }
            1 => {
                for word in 0..4 {
                    self.word::<S, P, false>(s, first, word).advance(9).pair([word, word + 4], &mut sink);
                }
            }
            2 => {
                for word in 0..4 {
                    sink(word, self.word::<S, P, false>(s, first, word).advance(9).advance(3).value());
                }
                for word in 4..6 {
                    self.word::<S, P, STREAM>(s, first, word).pair([word, word + 2], &mut sink);
                }
            }
            _ => {
                for word in 4..6 {
                    let second = self.word::<S, P, false>(s, first, word).advance(9);
                    second.pair([word - 4, word - 2], &mut sink);
                    sink(word, second.advance(3).value());
                }
                self.unpack_last_quads::<S, P, STREAM>(s, first, 6, &mut sink);
            }
        }
    }
}

impl Packed for BaseThree {
    #[inline(always)]
    fn insert<S: Simd>(&mut self, row: usize, file: &[u8]) {
        let layout = const { &Format::PTQ1_0.block_layout().expect("the format is quantised") };
        self.planes.insert::<S>(
            row,
            layout.d.read(file, 0),
            #[inline(always)]
            |word| consecutive_codes(&layout.codes, file, word),
        );
        self.last_quads[row / LANES % PANELS][row % LANES] = layout.codes.read_packed(file, 24, 2) as u16;
    }

    #[inline(always)]
    fn arrange(&mut self) {
        // Digit `n` of byte `b` here is weight `120 + 2n + b`: quad `n / 2`, in the lane's byte `2 (n % 2) + b`.
        let fields = |mut fraction: u16| {
            [0, 4, 2, 6].into_iter().fold(0, |fields, shift| {
                fraction = (fraction & 0xFF) * 3;
                fields | fraction >> 8 << shift
            })
        };
        for bytes in self.last_quads.as_flattened_mut() {
            *bytes = fields(*bytes) | fields(*bytes >> 8) << 8;
        }
    }
}
