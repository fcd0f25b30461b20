//! Reads a matrix in its [`Layout`].

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_formats::Format;

use crate::definition::{Definition, Quad};
use crate::intrinsics::unpack_half;
use crate::kernels::quads::{pick, quad};
use crate::weights::layout::{Layout, PAIRS};
use crate::weights::scheme::Packing;

#[derive(CubeType)]
pub(crate) struct Matrix {
    codes: Array<Quad<u32>>,
    scales: Array<u32>,
    /// Its codebook, if that has entries of four bytes.
    pub quad_points: Sequence<Array<u32>>,
    /// Its codebook, if that has entries of eight.
    pub long_points: Sequence<Array<Vector<u32, Const<2>>>>,
    #[cube(comptime)]
    pub layout: Layout,
}

impl Matrix {
    /// Its buffers are the codes, the scales and any codebook.
    pub fn declare(definition: &mut Definition, layout: Layout) -> MatrixExpand {
        let (codes, scales) = (definition.buffer(Access::Constant), definition.buffer(Access::Constant));
        let entry_bytes = match layout.scheme().packing {
            Packing::Levels => Some(4),
            Packing::Points { width, .. } => Some(width),
            _ => None,
        };
        let quad_points =
            definition.sequence(entry_bytes.filter(|&bytes| bytes == 4), |it, _| it.buffer(Access::Constant));
        let long_points =
            definition.sequence(entry_bytes.filter(|&bytes| bytes == 8), |it, _| it.buffer(Access::Constant));
        MatrixExpand { codes, scales, quad_points, long_points, layout }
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
    fn code_quad(&self, spot: Spot, nth: usize) -> Quad<u32> {
        let span = spot.tile * comptime![self.layout.spans()] + spot.span;
        self.codes[(span * comptime![self.layout.unit_words()] + nth) * PAIRS + spot.pair]
    }

    /// One of a quarter's words.
    pub fn code_word(&self, spot: Spot, quarter: usize, #[comptime] word: usize) -> u32 {
        if comptime![word / 4 < self.layout.unit_words() / 4] {
            self.code_quad(spot, comptime![word / 4 * 4] + quarter)[comptime![word % 4]]
        } else {
            pick::<u32>(self.code_quad(spot, word), quarter)
        }
    }

    /// A word of the pair's, counted through the tile's plane of scales.
    pub fn scale_word(&self, spot: Spot, word: usize) -> u32 {
        let tile_words = comptime![self.layout.tile_bytes()[1] / (4 * PAIRS)];
        self.scales[(spot.tile * tile_words + word) * PAIRS + spot.pair]
    }

    /// One of the words there that belong to the span alone.
    pub fn own_word(&self, spot: Spot, nth: usize) -> u32 {
        let plane = comptime![self.layout.scale_plane()];
        self.scale_word(spot, spot.span * comptime![plane.own + plane.side] + (spot.span / 2 + 1) * plane.shared + nth)
    }

    /// A quarter's codes, still packed, and then any bits of its own from beside the scales. Floats are read by
    /// [`Self::floats`] instead.
    pub fn load(&self, spot: Spot, quarter: usize) -> Sequence<u32> {
        let (words, side_bits) =
            (comptime![self.layout.unit_words()], comptime![self.layout.scheme().packing.side_bits()]);
        let mut packed = Sequence::<u32>::new();
        #[unroll]
        for nth in 0..comptime![words / 4] {
            let loaded = self.code_quad(spot, 4 * nth + quarter);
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
            let (bit, own) = (quarter * side_bits, comptime![self.layout.scale_plane().own]);
            packed.push(self.own_word(spot, own + bit / 32) >> (bit % 32) as u32);
        }
        packed
    }

    /// One slot of a float matrix, for both outputs.
    pub fn floats(&self, spot: Spot, quarter: usize, slot: usize) -> (Quad<f32>, Quad<f32>) {
        let format = comptime![self.layout.format];
        if comptime![format == Format::F32] {
            let (first, second) =
                (self.code_quad(spot, 8 * slot + quarter), self.code_quad(spot, 8 * slot + quarter + 4));
            (Quad::<f32>::reinterpret(first), Quad::<f32>::reinterpret(second))
        } else {
            let words = self.code_quad(spot, 4 * slot + quarter);
            (widen(words[0], words[1], format), widen(words[2], words[3], format))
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
