//! Reads a weight matrix on the device, in its [`Layout`].

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_formats::Format;

use crate::definition::{Definition, Quad};
use crate::intrinsics::unpack_half;
use crate::kernels::quads::quad;
use crate::weights::layout::{LINE_BYTES, Layout, PAIRS};
use crate::weights::scheme::Packing;

/// A kernel's view of a weight matrix, or of a stack of them.
#[derive(CubeType)]
pub(crate) struct Matrix {
    /// The weight tiles as quads, for reading codes.
    pub quads: Array<Quad<u32>>,
    /// The same memory as words, for reading scales.
    pub words: Array<u32>,
    /// The format's codebook, if its entries have four bytes. Otherwise the sequence is empty.
    pub codebook_4: Sequence<Array<u32>>,
    /// The format's codebook, if its entries have eight bytes. Otherwise the sequence is empty.
    pub codebook_8: Sequence<Array<Vector<u32, Const<2>>>>,
    #[cube(comptime)]
    pub layout: Layout,
}

impl Matrix {
    /// Declares the matrix's buffers: its weight tiles, twice, and any codebook.
    pub fn declare(definition: &mut Definition, layout: Layout) -> MatrixExpand {
        let quads = definition.buffer(Access::Constant);
        let words = definition.buffer(Access::Constant);
        let entry_bytes = match layout.scheme().packing {
            Packing::Levels => Some(4),
            Packing::Points { width, .. } => Some(width),
            _ => None,
        };
        let codebook_4 = definition
            .sequence(entry_bytes.filter(|&bytes| bytes == 4), |definition, _| definition.buffer(Access::Constant));
        let codebook_8 = definition
            .sequence(entry_bytes.filter(|&bytes| bytes == 8), |definition, _| definition.buffer(Access::Constant));
        MatrixExpand { quads, words, codebook_4, codebook_8, layout }
    }
}

/// The weights of one pair of outputs of one weight tile, in one K block.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct WeightCoord {
    pub tile: usize,
    pub pair: usize,
    pub k_block: usize,
}

#[cube]
impl Matrix {
    /// The first line of a weight tile.
    fn tile_at(&self, coord: WeightCoord) -> usize {
        coord.tile * comptime![self.layout.tile_bytes() / LINE_BYTES]
    }

    /// The first line of a K block's record.
    fn record_at(&self, coord: WeightCoord) -> usize {
        let lines = comptime![self.layout.lines()];
        self.tile_at(coord) + coord.k_block * comptime![lines.record()] + coord.k_block.div_ceil(2) * lines.shared
    }

    /// One of the quads of packed words that a quarter has.
    fn code_quad(&self, coord: WeightCoord, quarter: usize, index: usize) -> Quad<u32> {
        let strides = comptime![self.layout.quad_strides()];
        let offset = coord.pair * comptime![strides.0] + quarter * comptime![strides.1];
        self.quads[2 * self.record_at(coord) + offset + index * comptime![4 * PAIRS]]
    }

    /// One of the packed words that a quarter has.
    pub fn code_word(&self, coord: WeightCoord, quarter: usize, #[comptime] word: usize) -> u32 {
        if comptime![word / 4 < self.layout.unit_words() / 4] {
            self.code_quad(coord, quarter, comptime![word / 4])[comptime![word % 4]]
        } else {
            self.words[self.record_at(coord) * PAIRS + 4 * coord.pair + quarter + comptime![4 * PAIRS * word]]
        }
    }

    /// One of the pair's words of scales that its K block shares with the neighbouring one.
    pub fn shared_word(&self, coord: WeightCoord, index: usize) -> u32 {
        let lines = comptime![self.layout.lines()];
        let first = self.tile_at(coord) + coord.k_block / 2 * comptime![lines.run(2)] + comptime![lines.record()];
        self.words[(first + index) * PAIRS + coord.pair]
    }

    /// One of the pair's words of scales that belong to its K block alone. The block's side bits follow them.
    pub fn own_word(&self, coord: WeightCoord, index: usize) -> u32 {
        let codes = comptime![self.layout.lines().codes];
        self.words[(codes + self.record_at(coord) + index) * PAIRS + coord.pair]
    }

    /// Loads a quarter's codes, still packed, and then any of its bits that lie beside the scales. Float weights are
    /// read by [`Self::floats`] instead.
    pub fn load(&self, coord: WeightCoord, quarter: usize) -> Sequence<u32> {
        let words = comptime![self.layout.unit_words()];
        let side_bits = comptime![self.layout.scheme().packing.side_bits()];
        let mut packed = Sequence::<u32>::new();
        #[unroll]
        for index in 0..comptime![words / 4] {
            let loaded = self.code_quad(coord, quarter, index);
            #[unroll]
            for word in 0..4usize {
                packed.push(loaded[word]);
            }
        }
        #[unroll]
        for word in comptime![words / 4 * 4]..words {
            packed.push(self.code_word(coord, quarter, word));
        }
        if comptime![side_bits > 0] {
            let bit = quarter * side_bits;
            let own = comptime![self.layout.lines().own];
            packed.push(self.own_word(coord, own + bit / 32) >> (bit % 32) as u32);
        }
        packed
    }

    /// One K quad of a float matrix, for both members of the pair.
    pub fn floats(&self, coord: WeightCoord, quarter: usize, k_quad: usize) -> (Quad<f32>, Quad<f32>) {
        let format = comptime![self.layout.format];
        if comptime![format == Format::F32] {
            let first = self.code_quad(coord, quarter, 2 * k_quad);
            let second = self.code_quad(coord, quarter, 2 * k_quad + 1);
            (Quad::<f32>::reinterpret(first), Quad::<f32>::reinterpret(second))
        } else {
            let words = self.code_quad(coord, quarter, k_quad);
            (self.floats_of(coord, words, 0usize), self.floats_of(coord, words, 1usize))
        }
    }

    /// One member's weights in a K quad of 16-bit floats.
    fn floats_of(&self, coord: WeightCoord, words: Quad<u32>, #[comptime] member: usize) -> Quad<f32> {
        let is_rescaled = comptime![self.layout.is_rescaled()];
        let format = comptime![if is_rescaled { Format::F16 } else { self.layout.format }];
        let stored = widen(words[member], words[comptime![2 + member]], format);
        let ordered = quad::<f32>(stored[0], stored[2], stored[1], stored[3]);
        if is_rescaled {
            let line = comptime![self.layout.magnitudes_at()];
            let both = self.words[(line + self.tile_at(coord)) * PAIRS + coord.pair];
            ordered * Quad::new(f32::reinterpret(both >> comptime![16 * member as u32] << 16))
        } else {
            ordered
        }
    }
}

/// Widens four F16 or BF16 values, packed in two words, to floats.
#[cube]
pub(crate) fn widen(a: u32, b: u32, #[comptime] format: Format) -> Quad<f32> {
    if comptime![format == Format::BF16] {
        Quad::<f32>::reinterpret(quad::<u32>(a << 16, a & 0xffff_0000u32, b << 16, b & 0xffff_0000u32))
    } else {
        quad::<f32>(unpack_half(a, 0u32), unpack_half(a, 1u32), unpack_half(b, 0u32), unpack_half(b, 1u32))
    }
}

/// Widens the four signed bytes of a word to floats.
#[cube]
pub(crate) fn bytes_as_floats(word: u32) -> Quad<f32> {
    let raised = Quad::<i32>::reinterpret(quad::<u32>(word << 24, word << 16, word << 8, word));
    Quad::<f32>::cast_from(raised >> Quad::<i32>::new(24))
}
