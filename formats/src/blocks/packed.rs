//! Puts the integer packings of AWQ, GPTQ and compressed-tensors together as blocks of an [`Affine`] format, losslessly.

use std::ops::Range;

use half::{bf16, f16};

use crate::format::affine::code_at;
use crate::{Affine, Bytes, Format, Offset};

/// The place in its word at which AWQ keeps each of eight consecutive outputs.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How a file lays out a layer's codes, scales and zero points. Words have 32 bits, and are filled from the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Codes are `[inputs, outputs / 8]` and zero points `[groups, outputs / 8]`, both in the order of [`AWQ_PLACES`].
    /// Scales are `[groups, outputs]`.
    Awq,
    /// Codes are `[words, outputs]`, scales `[groups, outputs]`, and zero points a stream of bits for each group.
    Gptq {
        /// Whether a zero point is stored less one, as in the first version of the format.
        lowers_zeros: bool,
    },
    /// compressed-tensors' `pack-quantized`. Codes are `[outputs, words]`, scales `[outputs, groups]`, and zero points
    /// `[words, groups]`, packed along the outputs.
    PackQuantised,
    /// compressed-tensors' `int-quantized`. Codes are `[outputs, inputs]` and zero points `[outputs, groups]`, both as
    /// signed bytes.
    Int8,
}

/// A layer in one of the packings. Its tensors' sizes have been checked.
#[derive(Debug)]
pub(crate) struct PackedIntegers {
    pub packing: Packing,
    /// The format of the blocks that it is read as. Their size divides that of the file's groups.
    pub format: Affine,
    pub rows: usize,
    pub inputs: usize,
    /// The number of the file's groups in a row.
    pub groups: usize,
    pub codes: Bytes,
    /// A scale for each group of each row, or one for the whole layer.
    pub scales: Bytes,
    pub scale_floats: Format,
    /// `None` if every zero point is the middle of the codes' range.
    pub zeros: Option<Bytes>,
    /// The input that each place of a row takes, if a group's inputs are scattered (`desc_act`).
    pub input_order: Option<Vec<u32>>,
}

impl PackedIntegers {
    /// The bytes of one row's blocks.
    pub fn row_bytes(&self) -> usize {
        Format::Affine(self.format).row_bytes(self.inputs)
    }

    /// The bytes of one row's codes.
    fn code_bytes(&self) -> usize {
        self.inputs * self.format.bits() / 8
    }

    /// The ranges of the file that hold these rows. What is spread over all rows is counted with the last.
    pub fn parts(&self, rows: Range<usize>) -> Vec<Bytes> {
        match self.packing {
            _ if rows.end == self.rows => [&self.codes, &self.scales].into_iter().chain(&self.zeros).cloned().collect(),
            Packing::Awq | Packing::Gptq { .. } => Vec::new(),
            _ => vec![self.codes.slice(rows.start * self.code_bytes()..rows.end * self.code_bytes())],
        }
    }

    /// The blocks of these rows.
    pub fn read(&self, rows: Range<usize>) -> Vec<u8> {
        let format = self.format;
        let blocks_per_group = self.inputs / self.groups / format.group();
        let codes = self.code_streams(rows.clone());
        let mut blocks = Vec::with_capacity(rows.len() * self.row_bytes());
        for (row, codes) in rows.zip(codes.chunks_exact(self.code_bytes())) {
            let reordered = self.input_order.as_ref().map(|order| reorder(codes, order, format.bits()));
            let codes = reordered.as_deref().unwrap_or(codes);
            for (block, codes) in codes.chunks_exact(format.group() * format.bits() / 8).enumerate() {
                self.push_header(row, block / blocks_per_group, &mut blocks);
                blocks.extend_from_slice(codes);
            }
        }
        blocks
    }

    /// Each row's unsigned codes, as one stream of bits in the order of the inputs.
    fn code_streams(&self, rows: Range<usize>) -> Vec<u8> {
        let row_words = self.code_bytes() / 4;
        let words = self.codes.as_chunks::<4>().0;
        let in_rows = || &self.codes[rows.start * self.code_bytes()..rows.end * self.code_bytes()];
        let mut streams = Vec::new();
        match self.packing {
            Packing::PackQuantised => return in_rows().to_vec(),
            Packing::Int8 => return in_rows().iter().map(|code| code ^ 0x80).collect(),
            Packing::Gptq { .. } => {
                streams.resize(rows.len() * row_words, [0; 4]);
                for (index, of_all_rows) in words.chunks_exact(self.rows).enumerate() {
                    for (row, &word) in of_all_rows[rows.clone()].iter().enumerate() {
                        streams[row * row_words + index] = word;
                    }
                }
            }
            Packing::Awq => {
                streams.resize(rows.len() * row_words, [0; 4]);
                let octets = self.rows / 8;
                for (index, of_eight_inputs) in words.chunks_exact(8 * octets).enumerate() {
                    for octet in rows.start / 8..rows.end.div_ceil(8) {
                        let by_input =
                            std::array::from_fn(|nth| u32::from_le_bytes(of_eight_inputs[nth * octets + octet]));
                        let by_place = transpose_nibbles(by_input);
                        for row in rows.start.max(8 * octet)..rows.end.min(8 * octet + 8) {
                            streams[(row - rows.start) * row_words + index] =
                                by_place[AWQ_PLACES[row % 8]].to_le_bytes();
                        }
                    }
                }
            }
        }
        streams.into_flattened()
    }

    /// Appends the floats in front of a block's codes. A scale of 16 bits times a zero point is exact as a bias in F32.
    fn push_header(&self, row: usize, group: usize, block: &mut Vec<u8>) {
        let float_bytes = self.scale_floats.block_bytes();
        let index = match self.packing {
            _ if self.scales.len() == float_bytes => 0,
            Packing::Awq | Packing::Gptq { .. } => group * self.rows + row,
            Packing::PackQuantised | Packing::Int8 => row * self.groups + group,
        };
        let stored_scale = &self.scales[index * float_bytes..][..float_bytes];
        let zero = || f32::from(self.zero_point(row, group));
        if self.format.offset() == Offset::Bias {
            let mut scale = [0.0];
            self.scale_floats.decode(stored_scale, &mut scale);
            return block.extend([scale[0], -zero() * scale[0]].map(f32::to_le_bytes).as_flattened());
        }
        block.extend_from_slice(stored_scale);
        match (self.format.offset(), self.scale_floats) {
            (Offset::ZeroPoint, Format::BF16) => block.extend(bf16::from_f32(zero()).to_le_bytes()),
            (Offset::ZeroPoint, _) => block.extend(f16::from_f32(zero()).to_le_bytes()),
            _ => {}
        }
    }

    /// The unsigned code of a zero weight.
    fn zero_point(&self, row: usize, group: usize) -> u8 {
        let Some(zeros) = &self.zeros else { return self.format.midpoint() };
        let bits = self.format.bits();
        match self.packing {
            Packing::Awq => code_at(zeros, group * self.rows + row / 8 * 8 + AWQ_PLACES[row % 8], bits),
            Packing::Gptq { lowers_zeros } => {
                let stored = code_at(zeros, group * self.rows + row, bits);
                stored.wrapping_add(lowers_zeros.into()) & u8::MAX >> (8 - bits)
            }
            Packing::PackQuantised => {
                let byte = |bit: usize| zeros[(bit / 32 * self.groups + group) * 4 + bit % 32 / 8];
                let first_bit = row * bits;
                let window = u16::from_le_bytes([byte(first_bit), byte(first_bit + bits - 1)]);
                (window >> (first_bit % 8)) as u8 & u8::MAX >> (8 - bits)
            }
            Packing::Int8 => zeros[(row * self.groups + group).min(zeros.len() - 1)] ^ 0x80,
        }
    }
}

/// Transposes a matrix of 8 × 8 nibbles, whose rows are words, by exchanging ever smaller blocks.
fn transpose_nibbles(mut words: [u32; 8]) -> [u32; 8] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for upper in (0..8).filter(|row| row & distance == 0) {
            let differing = (words[upper] >> (4 * distance) ^ words[upper + distance]) & mask;
            words[upper] ^= differing << (4 * distance);
            words[upper + distance] ^= differing;
        }
    }
    words
}

/// A stream of codes, in which place `i` has the code of the input `order[i]`.
fn reorder(codes: &[u8], order: &[u32], bits: usize) -> Vec<u8> {
    let mut reordered = Vec::with_capacity(codes.len());
    for inputs in order.as_chunks::<8>().0 {
        let place = |word: u64, &input: &u32| word << bits | u64::from(code_at(codes, input as usize, bits));
        reordered.extend_from_slice(&inputs.iter().rev().fold(0, place).to_le_bytes()[..bits]);
    }
    reordered
}
