//! Reads a matrix in its [`Layout`], and unpacks it in registers.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_formats::Format;

use crate::definition::{Definition, Quad};
use crate::intrinsics::unpack_half;
use crate::kernels::quads::{pick, quad};
use crate::weights::layout::{Layout, PAIRS, Packing, SLOTS};

#[derive(CubeType)]
pub(crate) struct Matrix {
    codes: Array<Quad<u32>>,
    scales: Array<u32>,
    #[cube(comptime)]
    pub layout: Layout,
}

impl Matrix {
    pub fn declare(definition: &mut Definition, layout: Layout) -> MatrixExpand {
        MatrixExpand { codes: definition.buffer(Access::Constant), scales: definition.buffer(Access::Constant), layout }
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

    /// The word with a block's scale for both outputs.
    pub fn scale_word(&self, spot: Spot, block: usize) -> u32 {
        let span = spot.tile * comptime![self.layout.spans()] + spot.span;
        self.scales[(span * comptime![self.layout.scale_words()] + block) * PAIRS + spot.pair]
    }

    /// What an unpacked byte of one output is worth.
    pub fn scale(&self, word: u32, #[comptime] half: usize) -> f32 {
        unpack_half(word, comptime![half as u32]) * comptime![self.layout.byte_value()]
    }

    /// A quarter's codes, still packed. Floats are read by [`Self::floats`] instead.
    pub fn load(&self, spot: Spot, quarter: usize) -> Sequence<u32> {
        let words = comptime![self.layout.unit_words()];
        let mut packed = Sequence::<u32>::new();
        if comptime![words < 4] {
            #[unroll]
            for word in 0..words {
                packed.push(pick::<u32>(self.code_quad(spot, word), quarter));
            }
        } else {
            #[unroll]
            for nth in 0..comptime![words / 4] {
                let loaded = self.code_quad(spot, 4 * nth + quarter);
                #[unroll]
                for word in 0..4usize {
                    packed.push(loaded[word]);
                }
            }
        }
        if comptime![self.layout.packing() == Packing::BaseThree] {
            packed.push(self.scale_word(spot, 1usize) >> (8 * quarter as u32));
        }
        packed
    }

    /// A quarter's 16 quads, as signed bytes.
    pub fn unpack(&self, packed: &Sequence<u32>) -> Sequence<u32> {
        let mut quads = Sequence::<u32>::new();
        let packing = comptime![self.layout.packing()];
        if comptime![packing == Packing::BaseThree] {
            #[unroll]
            for word in 0..3usize {
                push_digits(packed[word], &mut quads);
            }
            let last = packed[3] & 0xff;
            quads.push(less_one((last | last << 6 | last << 12 | last << 18) & 0x0303_0303));
        } else {
            let bits = comptime![if let Packing::Fields(bits) = packing { bits } else { 1 }];
            let mask = comptime![u32::from_le_bytes([u8::MAX << (8 - bits); 4])];
            let set = comptime![if packing == Packing::Signs { 0x4040_4040u32 } else { 0 }];
            #[unroll]
            for nth in 0..comptime![2 * SLOTS] {
                quads.push((packed[comptime![nth * bits / 8]] << comptime![(nth * bits % 8) as u32]) & mask | set);
            }
        }
        quads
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

/// The five digits of each byte. Its first `n` digits are the whole part of the byte times `3ⁿ / 256`.
#[cube]
fn push_digits(word: u32, quads: &mut Sequence<u32>) {
    let (even, odd) = (word & 0x00ff_00ff, (word >> 8) & 0x00ff_00ff);
    let mut earlier = 0u32;
    #[unroll]
    for digit in 1..6u32 {
        let power = comptime![3u32.pow(digit)];
        let leading = ((even * power) >> 8) & 0x00ff_00ff | (odd * power) & 0xff00_ff00u32;
        quads.push(less_one(leading - 3 * earlier));
        earlier = leading;
    }
}

/// Subtracts 1 from each byte, with no borrow between them.
#[cube]
fn less_one(digits: u32) -> u32 {
    (digits + 0x7f7f_7f7f) ^ 0x8080_8080u32
}
