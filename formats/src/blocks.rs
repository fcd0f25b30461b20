//! A tensor's weights as a run of blocks, whether a file holds them so or keeps codes and scales apart.

use std::borrow::Cow;
use std::ops::Range;

use crate::format::fp8::e8m0;
use crate::{Bytes, Format};

/// Some blocks of a tensor. It is cheap to clone. Ranges are bytes of blocks, and must hold whole ones.
///
/// Blocks whose parts lie apart are put together only while they are read, so the weights are never held twice.
#[derive(Clone, Debug)]
pub struct Blocks {
    format: Format,
    /// Whole blocks, or else their codes.
    codes: Bytes,
    scales: Scales,
}

#[derive(Clone, Debug)]
pub(crate) enum Scales {
    /// In the blocks.
    Inside,
    /// Tensors with a share for each block, which begins with those shares in turn.
    Each(Vec<Bytes>),
    Grid(Grid),
}

/// One scale for each rectangle of a matrix. Those on the edges may be cut short.
#[derive(Clone, Debug)]
pub(crate) struct Grid {
    pub bytes: Bytes,
    /// `None` for exponents of a byte each.
    pub floats: Option<Format>,
    /// The rows of a rectangle, and the blocks along it.
    pub cell: [usize; 2],
    pub blocks_per_row: usize,
    /// The block of the matrix at which the codes start.
    pub first: usize,
}

impl Grid {
    fn scale(&self, block: usize) -> f32 {
        let (row, column) = ((self.first + block) / self.blocks_per_row, (self.first + block) % self.blocks_per_row);
        let at = row / self.cell[0] * self.blocks_per_row.div_ceil(self.cell[1]) + column / self.cell[1];
        let Some(floats) = self.floats else { return e8m0(self.bytes[at]) };
        let mut scale = [0.0];
        floats.decode(&self.bytes[at * floats.block_bytes()..][..floats.block_bytes()], &mut scale);
        scale[0]
    }
}

impl Blocks {
    pub(crate) fn new(format: Format, codes: Bytes, scales: Scales) -> Self {
        Self { format, codes, scales }
    }

    /// The bytes that `codes` has for each block.
    fn code_bytes(&self) -> usize {
        match (&self.scales, self.format) {
            (Scales::Inside, format) => format.block_bytes(),
            (_, Format::Affine(affine)) => affine.group() * affine.bits() / 8,
            (_, format) => format.block_weights() / if format.is_fp8() { 1 } else { 2 },
        }
    }

    fn count(&self) -> usize {
        self.codes.len() / self.code_bytes()
    }

    /// The bytes that the blocks fill.
    pub fn byte_len(&self) -> usize {
        self.count() * self.format.block_bytes()
    }

    /// Some of the blocks, without copying.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let [start, end] = [range.start, range.end].map(|bytes| bytes / self.format.block_bytes());
        let cut = |part: &Bytes| {
            let each = part.len() / self.count().max(1);
            part.slice(start * each..end * each)
        };
        let scales = match &self.scales {
            Scales::Inside => Scales::Inside,
            Scales::Each(parts) => Scales::Each(parts.iter().map(cut).collect()),
            Scales::Grid(grid) => Scales::Grid(Grid { first: grid.first + start, ..grid.clone() }),
        };
        Self { format: self.format, codes: cut(&self.codes), scales }
    }

    /// The bytes of some blocks, which are copied only if their parts lie apart.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match self.scales {
            Scales::Inside => Cow::Borrowed(&self.codes[range]),
            _ => Cow::Owned(self.slice(range).joined()),
        }
    }

    /// All the blocks, likewise.
    pub fn to_bytes(&self) -> Bytes {
        if matches!(self.scales, Scales::Inside) { self.codes.clone() } else { self.joined().into() }
    }

    fn joined(&self) -> Vec<u8> {
        let (size, code_bytes, mut blocks) = (self.format.block_bytes(), self.code_bytes(), vec![0; self.byte_len()]);
        for (block, codes) in blocks.chunks_exact_mut(size).zip(self.codes.chunks_exact(code_bytes)) {
            let to = &mut block[size - code_bytes..];
            match self.format {
                Format::MXFP4 => stripe_nibbles::<16>(codes, to),
                Format::NVFP4 => stripe_nibbles::<8>(codes, to),
                _ => to.copy_from_slice(codes),
            }
        }
        match &self.scales {
            Scales::Inside => {}
            Scales::Each(parts) => {
                let each = (size - code_bytes) / parts.len();
                for (nth, part) in parts.iter().enumerate() {
                    for (block, share) in blocks.chunks_exact_mut(size).zip(part.chunks_exact(each)) {
                        block[nth * each..][..each].copy_from_slice(share);
                    }
                }
            }
            Scales::Grid(grid) => {
                for (nth, block) in blocks.chunks_exact_mut(size).enumerate() {
                    block[..4].copy_from_slice(&grid.scale(nth).to_le_bytes());
                }
            }
        }
        blocks
    }

    /// What the file holds for these blocks.
    pub fn parts(&self) -> impl Iterator<Item = &Bytes> {
        let scales = match &self.scales {
            Scales::Inside => &[],
            Scales::Each(parts) => &parts[..],
            Scales::Grid(grid) => std::slice::from_ref(&grid.bytes),
        };
        std::iter::once(&self.codes).chain(scales)
    }

    /// As [`Bytes::populate`].
    pub fn populate(&self) {
        self.parts().for_each(Bytes::populate);
    }

    /// As [`Bytes::release`].
    pub fn release(&self) {
        self.parts().for_each(Bytes::release);
    }
}

/// From neighbours in each byte to runs of `BYTES`, whose low nibbles hold the first half of the run's weights.
fn stripe_nibbles<const BYTES: usize>(from: &[u8], to: &mut [u8]) {
    for (from, to) in from.as_chunks::<BYTES>().0.iter().zip(to.as_chunks_mut::<BYTES>().0) {
        for (nth, pair) in to.as_chunks_mut().0.iter_mut().enumerate() {
            let (early, late) = (from[nth], from[BYTES / 2 + nth]);
            *pair = [early & 15 | late << 4, early >> 4 | late & 0xF0];
        }
    }
}
