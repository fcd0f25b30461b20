//! Loads a weight matrix's scales and offsets, and decodes them to floats.

use cubecl::prelude::*;
use tensorweld_formats::Format;

use super::matrix::{Matrix, MatrixExpand, WeightCoord, bytes_as_floats};
use crate::definition::Quad;
use crate::intrinsics::unpack_half;
use crate::kernels::quads::quad;
use crate::weights::layout::{Layout, QUARTER};
use crate::weights::scheme::Coding;

/// The dequantisation of a run of weights: each is its signed byte times `scale`, plus `offset` if the format has one.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct ScaleOffset {
    pub scale: f32,
    pub offset: f32,
}

#[cube]
impl ScaleOffset {
    /// Returns `self` if `condition` holds, and otherwise `other`.
    pub fn select_if(&self, other: ScaleOffset, condition: bool) -> ScaleOffset {
        ScaleOffset {
            scale: select(condition, self.scale, other.scale),
            offset: select(condition, self.offset, other.offset),
        }
    }

    /// Dequantises four bytes.
    pub fn weights(&self, bytes: u32, #[comptime] layout: Layout) -> Quad<f32> {
        let levels = if comptime![layout.format.is_fp8()] {
            quad::<f32>(e4m3(bytes), e4m3(bytes >> 8), e4m3(bytes >> 16), e4m3(bytes >> 24))
        } else {
            bytes_as_floats(bytes)
        };
        if comptime![layout.scheme().scaling.has_offset] {
            fma(levels, Quad::new(self.scale), Quad::new(self.offset))
        } else {
            levels * Quad::new(self.scale)
        }
    }
}

#[cube]
impl Matrix {
    /// Loads the words that hold the scales of both members of a pair, for one group of 32 inputs.
    pub fn load_group_scales(&self, coord: WeightCoord, group: usize) -> Sequence<u32> {
        let scheme = comptime![self.layout.scheme()];
        let scaling = comptime![scheme.scaling];
        let lines = comptime![self.layout.lines()];
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for nth in 0..lines.shared {
            words.push(self.shared_word(coord, nth));
        }
        if comptime![scaling.halves()[0] > 0] {
            #[unroll]
            for nth in 0..comptime![scaling.block_halves()] {
                let block = group / comptime![scaling.block / QUARTER];
                words.push(self.own_word(coord, block * comptime![scaling.block_halves()] + nth));
            }
        } else if comptime![scheme.packing.holds_scales()] {
            let size = comptime![scheme.packing.unit_words() / 2];
            let first = self.code_word(coord, group, comptime![size - 1]);
            let second = self.code_word(coord, group, comptime![2 * size - 1]);
            words.push((first >> 28 | second >> 28 << 16) << (4 * group) as u32);
        } else {
            #[unroll]
            for nth in 0..lines.own {
                words.push(self.own_word(coord, nth));
            }
        }
        words
    }

    /// Decodes one member's scale and offset for one part of a group of 32 inputs, from that group's `words`.
    pub fn scale_offset(
        &self,
        words: &Sequence<u32>,
        group: usize,
        #[comptime] part: usize,
        #[comptime] member: usize,
    ) -> ScaleOffset {
        let scheme = comptime![self.layout.scheme()];
        let scale = self.scale_or_offset(words, group, part, member, 0usize, comptime![scheme.byte_value]);
        let offset = if comptime![scheme.scaling.has_offset] {
            self.scale_or_offset(words, group, part, member, 1usize, 1.0f32)
        } else {
            scale
        };
        if comptime![scheme.has_zero_point] {
            ScaleOffset { scale, offset: -offset * scale }
        } else if comptime![scheme.lowered_by > 0.0] {
            ScaleOffset { scale, offset: offset + scale * comptime![scheme.lowered_by] }
        } else {
            ScaleOffset { scale, offset }
        }
    }

    /// Decodes the scale (`term` 0) or the offset (1), times `factor`: the block's float times the run's own field.
    fn scale_or_offset(
        &self,
        words: &Sequence<u32>,
        group: usize,
        #[comptime] part: usize,
        #[comptime] member: usize,
        #[comptime] term: usize,
        #[comptime] factor: f32,
    ) -> f32 {
        let scaling = comptime![self.layout.scheme().scaling];
        let mut value = factor.runtime();
        if comptime![scaling.block > 0] {
            value *= block_float(words, comptime![term * scaling.floats.block_bytes() / 2], member, scaling.floats);
        }
        if comptime![scaling.bits > 0] {
            let bit = comptime![scaling.field_bit(term, part)];
            let at = comptime![scaling.halves()[1] + bit / 16];
            let shift = comptime![16 * member as u32];
            let mut bits = words[at] >> shift & 0xffff;
            if comptime![scaling.bits > 4] {
                bits |= words[comptime![at + 1]] >> shift << 16;
            }
            let field =
                bits >> (comptime![bit % 16] + group * scaling.bits) as u32 & comptime![(1u32 << scaling.bits) - 1];
            value *= decode(field, comptime![scaling.coding]);
        }
        value
    }
}

/// One member's float, from its half of word `at` and, if it has single precision, of the next word.
#[cube]
fn block_float(
    words: &Sequence<u32>,
    #[comptime] at: usize,
    #[comptime] member: usize,
    #[comptime] format: Format,
) -> f32 {
    let shift = comptime![16 * member as u32];
    if comptime![format == Format::F16] {
        unpack_half(words[at], comptime![member as u32])
    } else if comptime![format == Format::BF16] {
        f32::reinterpret(words[at] >> shift << 16)
    } else {
        f32::reinterpret(words[at] >> shift & 0xffff | words[comptime![at + 1]] >> shift << 16)
    }
}

/// Decodes the FP8 (E4M3) float in the lowest byte.
#[cube]
fn e4m3(bytes: u32) -> f32 {
    // Read as if it were normal, a subnormal has a leading one too many, and only then is the other less.
    let normal = f32::reinterpret(((bytes & 0x7f) << 20) + 0x3c00_0000);
    f32::reinterpret(u32::reinterpret(normal.min(normal + normal - 0.015625)) | (bytes & 0x80) << 24)
}

/// Decodes a run's field of a scale or an offset.
#[cube]
fn decode(field: u32, #[comptime] coding: Coding) -> f32 {
    if comptime![coding == Coding::Odd] {
        (2 * field + 1) as f32
    } else if comptime![coding == Coding::Exponent] {
        // The highest means NaN, which no quantiser writes.
        f32::reinterpret(field.min(254) << 23)
    } else if comptime![coding == Coding::SmallFloat] {
        e4m3(field & 0x7f)
    } else {
        field as f32 - comptime![if let Coding::Biased(bias) = coding { bias as f32 } else { 0.0 }]
    }
}
