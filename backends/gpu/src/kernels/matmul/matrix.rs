//! Reads a matrix in its [`Layout`].

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_formats::Format;

use crate::definition::{Definition, Quad};
use crate::intrinsics::unpack_half;
use crate::kernels::quads::quad;
use crate::weights::layout::{LINE_BYTES, Layout, PAIRS};
use crate::weights::scheme::Packing;

#[derive(CubeType)]
pub(crate) struct Matrix {
    /// The tiles, for reading codes.
    pub quads: Array<Quad<u32>>,
    /// The same tiles, for reading scales.
    pub words: Array<u32>,
    /// Its codebook, if that has entries of four bytes.
    pub quad_points: Sequence<Array<u32>>,
    /// Its codebook, if that has entries of eight.
    pub long_points: Sequence<Array<Vector<u32, Const<2>>>>,
    #[cube(comptime)]
    pub layout: Layout,
}

impl Matrix {
    /// Its buffers are the tiles, twice, and any codebook.
    pub fn declare(definition: &mut Definition, layout: Layout) -> MatrixExpand {
        let quads = definition.buffer(Access::Constant);
        let words = definition.buffer(Access::Constant);
        let entry_bytes = match layout.scheme().packing {
            Packing::Levels => Some(4),
            Packing::Points { width, .. } => Some(width),
            _ => None,
        };
        let quad_points =
            definition.sequence(entry_bytes.filter(|&bytes| bytes == 4), |it, _| it.buffer(Access::Constant));
        let long_points =
            definition.sequence(entry_bytes.filter(|&bytes| bytes == 8), |it, _| it.buffer(Access::Constant));
        MatrixExpand { quads, words, quad_points, long_points, layout }
    }
}

/// One pair of outputs in one span.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Spot {
    pub tile: usize,
    pub pair: usize,
    pub span: usize,
}

#[cube]
impl Matrix {
    /// The first line of a tile.
    fn tile_at(&self, spot: Spot) -> usize {
        spot.tile * comptime![self.layout.tile_bytes() / LINE_BYTES]
    }

    /// The first line of a span's record.
    fn record_at(&self, spot: Spot) -> usize {
        let lines = comptime![self.layout.lines()];
        self.tile_at(spot) + spot.span * comptime![lines.record()] + spot.span.div_ceil(2) * lines.shared
    }

    /// The `nth` quad of a quarter's words.
    fn code_quad(&self, spot: Spot, quarter: usize, nth: usize) -> Quad<u32> {
        let strides = comptime![self.layout.quad_strides()];
        let own = spot.pair * comptime![strides.0] + quarter * comptime![strides.1];
        self.quads[2 * self.record_at(spot) + own + nth * comptime![4 * PAIRS]]
    }

    /// One of a quarter's words.
    pub fn code_word(&self, spot: Spot, quarter: usize, #[comptime] word: usize) -> u32 {
        if comptime![word / 4 < self.layout.unit_words() / 4] {
            self.code_quad(spot, quarter, comptime![word / 4])[comptime![word % 4]]
        } else {
            self.words[self.record_at(spot) * PAIRS + 4 * spot.pair + quarter + comptime![4 * PAIRS * word]]
        }
    }

    /// One of the pair's words of scales that its span shares with the one beside it.
    pub fn shared_word(&self, spot: Spot, nth: usize) -> u32 {
        let lines = comptime![self.layout.lines()];
        let first = self.tile_at(spot) + spot.span / 2 * comptime![lines.run(2)] + comptime![lines.record()];
        self.words[(first + nth) * PAIRS + spot.pair]
    }

    /// One of those that belong to the span alone. Its side bits follow them.
    pub fn own_word(&self, spot: Spot, nth: usize) -> u32 {
        let codes = comptime![self.layout.lines().codes];
        self.words[(codes + self.record_at(spot) + nth) * PAIRS + spot.pair]
    }

    /// A quarter's codes, still packed, and then any bits of its own from beside the scales. Floats are read by
    /// [`Self::floats`] instead.
    pub fn load(&self, spot: Spot, quarter: usize) -> Sequence<u32> {
        let (words, side_bits) =
            (comptime![self.layout.unit_words()], comptime![self.layout.scheme().packing.side_bits()]);
        let mut packed = Sequence::<u32>::new();
        #[unroll]
        for nth in 0..comptime![words / 4] {
            let loaded = self.code_quad(spot, quarter, nth);
            #[unroll]
            for word in 0..4usize {
                packed.push(loaded[word]);
            }
        }
        #[unroll]
        for word in comptime![words / 4 * 4]..words {
            packed.push(self.code_word(spot, quarter, word));
        }
        if comptime![side_bits > 0] {
            let bit = quarter * side_bits;
            let own = comptime![self.layout.lines().own];
            packed.push(self.own_word(spot, own + bit / 32) >> (bit % 32) as u32);
        }
        packed
    }

    /// One slot of a float matrix, for both outputs.
    pub fn floats(&self, spot: Spot, quarter: usize, slot: usize) -> (Quad<f32>, Quad<f32>) {
        let format = comptime![self.layout.format];
        if comptime![format == Format::F32] {
            let (first, second) =
                (self.code_quad(spot, quarter, 2 * slot), self.code_quad(spot, quarter, 2 * slot + 1));
            (Quad::<f32>::reinterpret(first), Quad::<f32>::reinterpret(second))
        } else {
            let words = self.code_quad(spot, quarter, slot);
            (self.floats_of(spot, words, 0usize), self.floats_of(spot, words, 1usize))
        }
    }

    /// One output's weights in a slot of 16-bit floats.
    fn floats_of(&self, spot: Spot, words: Quad<u32>, #[comptime] half: usize) -> Quad<f32> {
        let is_rescaled = comptime![self.layout.is_rescaled()];
        let format = comptime![if is_rescaled { Format::F16 } else { self.layout.format }];
        let stored = widen(words[half], words[comptime![2 + half]], format);
        let ordered = quad::<f32>(stored[0], stored[2], stored[1], stored[3]);
        if is_rescaled {
            let line = comptime![self.layout.magnitudes_at()];
            let both = self.words[(line + self.tile_at(spot)) * PAIRS + spot.pair];
            ordered * Quad::new(f32::reinterpret(both >> comptime![16 * half as u32] << 16))
        } else {
            ordered
        }
    }
}

/// Four floats of 16 bits.
#[cube]
pub(crate) fn widen(a: u32, b: u32, #[comptime] format: Format) -> Quad<f32> {
    if comptime![format == Format::BF16] {
        Quad::<f32>::reinterpret(quad::<u32>(a << 16, a & 0xffff_0000u32, b << 16, b & 0xffff_0000u32))
    } else {
        quad::<f32>(unpack_half(a, 0u32), unpack_half(a, 1u32), unpack_half(b, 0u32), unpack_half(b, 1u32))
    }
}

/// Four signed bytes.
#[cube]
pub(crate) fn bytes_as_floats(word: u32) -> Quad<f32> {
    let raised = Quad::<i32>::reinterpret(quad::<u32>(word << 24, word << 16, word << 8, word));
    Quad::<f32>::cast_from(raised >> Quad::<i32>::new(24))
}
