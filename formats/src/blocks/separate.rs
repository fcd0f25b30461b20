//! Blocks whose codes and scales are separate tensors, as in quantised safetensors.

use std::ops::Range;

use crate::format::fp8::e8m0;
use crate::{Bytes, Format};

/// A quantised tensor, as its codes and its scales.
#[derive(Clone, Debug)]
pub(crate) struct SeparateScales {
    pub format: Format,
    pub codes: Bytes,
    pub scales: Scales,
}

#[derive(Clone, Debug)]
pub(crate) enum Scales {
    /// Tensors that have some bytes for each block, such as MLX's scales and biases. A joined block begins with its
    /// bytes from each in turn.
    PerBlock(Vec<Bytes>),
    Grid(BlockScaleGrid),
}

/// FP8's block scales: one for each rectangle of a matrix. The rectangles on the edges may be cut short.
#[derive(Clone, Debug)]
pub(crate) struct BlockScaleGrid {
    pub bytes: Bytes,
    /// The format of the scales, or `None` for E8M0.
    pub floats: Option<Format>,
    /// The number of rows that share a scale.
    pub rows_per_scale: usize,
    /// The number of blocks along a row that share a scale.
    pub blocks_per_scale: usize,
    pub blocks_per_row: usize,
}

impl BlockScaleGrid {
    fn scale(&self, block: usize) -> f32 {
        let row = block / self.blocks_per_row;
        let column = block % self.blocks_per_row;
        let scales_per_row = self.blocks_per_row.div_ceil(self.blocks_per_scale);
        let at = row / self.rows_per_scale * scales_per_row + column / self.blocks_per_scale;
        let Some(floats) = self.floats else { return e8m0(self.bytes[at]) };
        let mut scale = [0.0];
        floats.decode(&self.bytes[at * floats.block_bytes()..][..floats.block_bytes()], &mut scale);
        scale[0]
    }
}

impl SeparateScales {
    /// The bytes that `codes` has for each block.
    fn code_bytes(&self) -> usize {
        match self.format {
            Format::Affine(affine) => affine.group() * affine.bits() / 8,
            format => format.block_weights() / if format.is_fp8() { 1 } else { 2 },
        }
    }

    /// The number of blocks.
    pub fn count(&self) -> usize {
        self.codes.len() / self.code_bytes()
    }

    /// The bytes of the file that hold the codes of these blocks, and then those that hold their scales.
    pub fn parts(&self, blocks: Range<usize>) -> Vec<Bytes> {
        let cut = |part: &Bytes| {
            let bytes_per_block = part.len() / self.count().max(1);
            part.slice(blocks.start * bytes_per_block..blocks.end * bytes_per_block)
        };
        match &self.scales {
            Scales::PerBlock(parts) => [&self.codes].into_iter().chain(parts).map(cut).collect(),
            Scales::Grid(grid) => vec![cut(&self.codes), grid.bytes.clone()],
        }
    }

    /// Puts these blocks together, in the layout of their [`Format`].
    pub fn join(&self, range: Range<usize>) -> Vec<u8> {
        let size = self.format.block_bytes();
        let code_bytes = self.code_bytes();
        let parts = self.parts(range.clone());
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
        let bytes_per_block = (size - code_bytes) / parts[1..].len();
        for (nth, part) in parts[1..].iter().enumerate() {
            for (block, bytes) in blocks.chunks_exact_mut(size).zip(part.chunks_exact(bytes_per_block)) {
                block[nth * bytes_per_block..][..bytes_per_block].copy_from_slice(bytes);
            }
        }
        blocks
    }
}

/// Reorders four-bit codes from two neighbours in each byte to ggml's order: runs of `BYTES` bytes, whose low nibbles
/// hold the first half of the run's weights.
fn stripe_nibbles<const BYTES: usize>(from: &[u8], to: &mut [u8]) {
    for (from, to) in from.as_chunks::<BYTES>().0.iter().zip(to.as_chunks_mut::<BYTES>().0) {
        for (nth, pair) in to.as_chunks_mut().0.iter_mut().enumerate() {
            let early = from[nth];
            let late = from[BYTES / 2 + nth];
            *pair = [early & 15 | late << 4, early >> 4 | late & 0xF0];
        }
    }
}
