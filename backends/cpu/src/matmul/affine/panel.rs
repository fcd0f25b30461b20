//! Reads the fields of a repacked block into vectors.

use bytemuck::cast_ref;

use crate::simd::{Lanes, Simd};

/// The scale and the offset of each lane.
pub(super) type Scale<S> = [<S as Simd>::Floats; 2];

/// One cache line of a repacked block, which is one byte for each of the tile's 64 rows.
pub(super) type Line = Lanes<u32>;

/// Sixteen rows of a repacked block, one for each lane of a vector. A field is addressed by the number of bytes that
/// one row has before it.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a, S> {
    pub(super) s: S,
    pub(super) block: &'a [Line],
    /// Which of the tile's four panels this is.
    pub(super) index: usize,
}

impl<'a, S: Simd> Panel<'a, S> {
    /// Narrows the panel to the fields of one group. Groups follow `header` bytes, and take `bytes` each.
    #[inline(always)]
    pub(super) fn group(self, header: usize, bytes: usize, group: usize) -> Self {
        Self { block: &self.block[header + bytes * group..][..bytes], ..self }
    }

    /// Loads the four-byte field at `at`.
    #[inline(always)]
    pub(super) fn word(self, at: usize) -> S::Ints {
        self.s.load_words(&self.block[at..at + 4][self.index])
    }

    #[inline(always)]
    fn halfwords(self, at: usize) -> &'a Lanes<u16> {
        &cast_ref::<Line, [Lanes<u16>; 2]>(&self.block[at + self.index / 2])[self.index % 2]
    }

    /// Loads the two-byte field at `at`, extended with zeros.
    #[inline(always)]
    pub(super) fn half(self, at: usize) -> S::Ints {
        self.s.load_halfwords(self.halfwords(at))
    }

    #[inline(always)]
    pub(super) fn f16(self, at: usize) -> S::Floats {
        self.s.load_f16(cast_ref(self.halfwords(at)))
    }

    #[inline(always)]
    pub(super) fn bytes(self, at: usize) -> &'a Lanes<u8> {
        &cast_ref::<Line, [Lanes<u8>; 4]>(&self.block[at])[self.index]
    }

    /// Loads the one-byte field at `at`, extended with zeros.
    #[inline(always)]
    pub(super) fn byte(self, at: usize) -> S::Ints {
        self.s.load_bytes(self.bytes(at))
    }

    /// Extracts a quad from the [plane](super::repack::RepackPlan::push_code_plane) of `width` bits at `at`, and moves
    /// it up to bit `to` of each byte.
    #[inline(always)]
    pub(super) fn plane(self, at: usize, width: usize, quad: usize, to: usize) -> S::Ints {
        let s = self.s;
        let word = self.word(at + 4 * (quad % width));
        let from = quad / width * width;
        let moved =
            if from < to { s.shift_left(word, (to - from) as u32) } else { s.shift_right(word, (from - to) as u32) };
        s.and(moved, s.splat_word(0x0101_0101 * (((1 << width) - 1) << to)))
    }

    /// Extracts a quad whose `high` upper bits are in a plane at `at`, and whose `low` bits are in the next plane.
    #[inline(always)]
    pub(super) fn planes(self, at: usize, [high, low]: [usize; 2], quad: usize) -> S::Ints {
        self.s.or(self.plane(at, high, quad, low), self.plane(at + 4 * high, low, quad, 0))
    }
}

/// Extracts `width` bits of each word, starting at bit `from`.
#[inline(always)]
pub(super) fn bits<S: Simd>(s: S, words: S::Ints, from: usize, width: u32) -> S::Ints {
    s.and(s.shift_right(words, from as u32), s.splat_word((1 << width) - 1))
}

/// Concatenates `high` above the `width` bits of `low`.
#[inline(always)]
pub(super) fn join<S: Simd>(s: S, high: S::Ints, low: S::Ints, width: u32) -> S::Ints {
    s.or(s.shift_left(high, width), low)
}

/// Computes a sub-block's scale as `d · (stored − bias)`.
#[inline(always)]
pub(super) fn biased<S: Simd>(s: S, d: S::Floats, stored: S::Ints, bias: f32) -> S::Floats {
    s.mul(d, s.sub(s.convert(stored), s.splat(bias)))
}

/// Makes a table for [`Simd::look_up`] that has each level plus `zero`.
pub(super) const fn shifted_levels(levels: [i8; 16], zero: u8) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut at = 0;
    while at < 16 {
        codes[at] = zero.wrapping_add_signed(levels[at]);
        at += 1;
    }
    codes
}
