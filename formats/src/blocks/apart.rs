//! Blocks whose codes and scales are tensors of their own.

use std::ops::Range;

use crate::format::fp8::e8m0;
use crate::{Bytes, Format};

#[derive(Clone, Debug)]
pub(crate) struct Apart {
    pub format: Format,
    pub codes: Bytes,
    pub scales: Scales,
}

#[derive(Clone, Debug)]
pub(crate) enum Scales {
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
}

impl Grid {
    fn scale(&self, block: usize) -> f32 {
        let (row, column) = (block / self.blocks_per_row, block % self.blocks_per_row);
        let at = row / self.cell[0] * self.blocks_per_row.div_ceil(self.cell[1]) + column / self.cell[1];
        let Some(floats) = self.floats else { return e8m0(self.bytes[at]) };
        let mut scale = [0.0];
        floats.decode(&self.bytes[at * floats.block_bytes()..][..floats.block_bytes()], &mut scale);
        scale[0]
    }
}

impl Apart {
    /// The bytes that `codes` has for each block.
    fn code_bytes(&self) -> usize {
        match self.format {
            Format::Affine(affine) => affine.group() * affine.bits() / 8,
            format => format.block_weights() / if format.is_fp8() { 1 } else { 2 },
        }
    }

    /// Of blocks.
    pub fn count(&self) -> usize {
        self.codes.len() / self.code_bytes()
    }

    /// The codes of these blocks, and then their scales.
    pub fn parts(&self, blocks: Range<usize>) -> Vec<Bytes> {
        let cut = |part: &Bytes| {
            let each = part.len() / self.count().max(1);
            part.slice(blocks.start * each..blocks.end * each)
        };
        match &self.scales {
            Scales::Each(parts) => [&self.codes].into_iter().chain(parts).map(cut).collect(),
            Scales::Grid(grid) => vec![cut(&self.codes), grid.bytes.clone()],
        }
    }

    pub fn join(&self, range: Range<usize>) -> Vec<u8> {
        let (size, code_bytes, parts) = (self.format.block_bytes(), self.code_bytes(), self.parts(range.clone()));
        let mut blocks = vec![0; range.len() * size];
        for (block, codes) in blocks.chunks_exact_mut(size).zip(parts[0].chunks_exact(code_bytes)) {
            let to = &mut block[size - code_bytes..];
            match self.format {
                Format::MXFP4 => stripe_nibbles::<16>(codes, to),
                Format::NVFP4 => stripe_nibbles::<8>(codes, to),
                _ => to.copy_from_slice(codes),
            }
        }
        if let Scales::Grid(grid) = &self.scales {
            for (nth, block) in range.zip(blocks.chunks_exact_mut(size)) {
                block[..4].copy_from_slice(&grid.scale(nth).to_le_bytes());
            }
            return blocks;
        }
        let each = (size - code_bytes) / parts[1..].len();
        for (nth, part) in parts[1..].iter().enumerate() {
            for (block, share) in blocks.chunks_exact_mut(size).zip(part.chunks_exact(each)) {
                block[nth * each..][..each].copy_from_slice(share);
            }
        }
        blocks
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
