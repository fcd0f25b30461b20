//! Repacks a block for all rows of a tile at once, in plain loops that the compiler vectorises.

use bytemuck::cast_slice_mut;
use tensorweld_formats::Format;

use super::super::matrix::prefetch_next_tile;
use super::QUADS;
use crate::simd::Simd;
use tensorweld_reference::host::TILE;

/// Room for the longest block, and for a word that starts in its last byte.
const ROW_BYTES: usize = 224;

/// One field of every row.
#[derive(Clone, Copy)]
pub(in super::super) struct Column([u32; TILE]);

impl Column {
    pub(super) const ZERO: Self = Self([0; TILE]);

    #[inline(always)]
    pub(super) fn map(mut self, change: impl Fn(u32) -> u32) -> Self {
        self.0.iter_mut().for_each(|x| *x = change(*x));
        self
    }

    /// Adds the bits of `source` that `mask` selects after a shift right by `from`, shifted left by `to`.
    #[inline(never)]
    pub(super) fn insert(&mut self, to: usize, source: &Self, from: usize, mask: u32) {
        assert!(from < 32 && to < 32);
        self.0.iter_mut().zip(&source.0).for_each(|(x, source)| *x |= (source >> from & mask) << to);
    }
}

/// Moves the bit at each position to the position that has bits `high` and `low` the other way round.
#[inline(always)]
pub(super) fn exchange_position_bits(word: u32, high: usize, low: usize) -> u32 {
    const POSITIONS_WITH_BIT: [u32; 5] = [0xAAAA_AAAA, 0xCCCC_CCCC, 0xF0F0_F0F0, 0xFF00_FF00, 0xFFFF_0000];
    let distance = (1 << high) - (1 << low);
    let differing = (word ^ word >> distance) & POSITIONS_WITH_BIT[low] & !POSITIONS_WITH_BIT[high];
    word ^ differing ^ differing << distance
}

/// One block of each row, as the file has it.
pub(in super::super) struct Rows([[u8; ROW_BYTES]; TILE]);

impl Rows {
    /// The four bytes from `at`. A shorter field is in the low bits.
    #[inline(never)]
    pub(super) fn at(&self, at: usize) -> Column {
        let mut column = Column::ZERO;
        for (word, row) in column.0.iter_mut().zip(&self.0) {
            *word = u32::from_le_bytes(*row[at..].first_chunk().expect("the field is in the block"));
        }
        column
    }

    /// `WORDS` words from `at`, whose fields of `width` bits run across `run` bytes at a time: first the lowest of each.
    pub(super) fn striped<const WORDS: usize>(&self, at: usize, width: usize, run: usize) -> Striped<WORDS> {
        Striped { words: std::array::from_fn(|word| self.at(at + 4 * word)), width, run: run / 4 }
    }
}

/// See [`Rows::striped`].
pub(super) struct Striped<const WORDS: usize> {
    words: [Column; WORDS],
    width: usize,
    /// In words.
    run: usize,
}

/// The part of a repacked block that is still to be written.
pub(in super::super) struct Fields<'a>(&'a mut [u8]);

impl Fields<'_> {
    #[inline(always)]
    fn push<T: bytemuck::Pod>(&mut self, column: &Column, narrow: impl Fn(u32) -> T) {
        let field = self.0.split_off_mut(..TILE * size_of::<T>()).expect("the fields fit the block");
        cast_slice_mut(field).iter_mut().zip(&column.0).for_each(|(to, &x)| *to = narrow(x));
    }

    #[inline(never)]
    pub(super) fn word(&mut self, column: &Column) {
        self.push(column, |x| x);
    }

    /// Keeps the low 16 bits.
    #[inline(never)]
    pub(super) fn half(&mut self, column: &Column) {
        self.push(column, |x| x as u16);
    }

    /// Makes a field of each of the `count` lowest bytes.
    #[inline(never)]
    pub(super) fn bytes(&mut self, column: &Column, count: usize) {
        (0..count.min(4)).for_each(|byte| self.push(column, |x| (x >> (8 * byte)) as u8));
    }

    /// Copies `count` words from `at`.
    pub(super) fn words(&mut self, file: &Rows, at: usize, count: usize) {
        (0..count).for_each(|word| self.word(&file.at(at + 4 * word)));
    }

    /// Writes one group's share of `source` as a [plane](Self::plane_of).
    pub(super) fn plane<const WORDS: usize>(&mut self, source: &Striped<WORDS>, group: usize) {
        let &Striped { ref words, width, run } = source;
        self.plane_of(width, |quad| {
            let (quad, per_byte) = (group * QUADS + quad, 8 / width);
            let stripe = quad / run;
            (&words[stripe / per_byte * run + quad % run], stripe % per_byte * width)
        });
    }

    /// Writes a *plane*: as many words as a field has bits, in which the bytes of word `quad % width` hold a quad in
    /// their field `quad / width`. `source` gives the column that has a quad, and its lowest bit in each byte.
    pub(super) fn plane_of<'c>(&mut self, width: usize, source: impl Fn(usize) -> (&'c Column, usize)) {
        for word in 0..width {
            let mut column = Column::ZERO;
            for field in 0..8 / width {
                let (from, bit) = source(field * width + word);
                column.insert(field * width, from, bit, 0x0101_0101 * ((1 << width) - 1));
            }
            self.word(&column);
        }
    }
}

/// Fills a tile from up to [`TILE`] rows of the file.
pub(super) fn repack<S: Simd>(s: S, format: Format, block: fn(&Rows, &mut Fields<'_>), file: &[u8], tile: &mut [u8]) {
    let (row_bytes, block_bytes, mut rows) = (tile.len() / TILE, format.block_bytes(), Rows([[0; ROW_BYTES]; TILE]));
    for (at, packed) in tile.chunks_mut(TILE * block_bytes).enumerate() {
        for (nth, (row, bytes)) in rows.0.iter_mut().zip(file.chunks_exact(row_bytes)).enumerate() {
            prefetch_next_tile(s, file, at * TILE + nth, block_bytes);
            row[..block_bytes].copy_from_slice(&bytes[at * block_bytes..][..block_bytes]);
        }
        let mut fields = Fields(packed);
        block(&rows, &mut fields);
        assert!(fields.0.is_empty(), "the fields of {format} fill its block");
    }
}
