//! Loads a matrix's scales, and decodes those of a run.

use cubecl::prelude::*;
use tensorweld_formats::Format;

use super::matrix::{Matrix, MatrixExpand, Spot, bytes_as_floats};
use crate::definition::Quad;
use crate::intrinsics::unpack_half;
use crate::kernels::quads::quad;
use crate::weights::layout::{Layout, QUARTER};
use crate::weights::scheme::Coding;

/// A run's weights are their bytes times `scale`, plus `offset` if the format has one.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Terms {
    pub scale: f32,
    pub offset: f32,
}

#[cube]
impl Terms {
    /// These terms if `condition` holds, and otherwise the other.
    pub fn or(&self, other: Terms, condition: bool) -> Terms {
        Terms {
            scale: select(condition, self.scale, other.scale),
            offset: select(condition, self.offset, other.offset),
        }
    }

    /// The weights that four bytes stand for.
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
    /// The words with both outputs' scales for one group of 32 inputs.
    pub fn load_group_scales(&self, spot: Spot, group: usize) -> Sequence<u32> {
        let scheme = comptime![self.layout.scheme()];
        let scaling = comptime![scheme.scaling];
        let lines = comptime![self.layout.lines()];
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for nth in 0..lines.shared {
            words.push(self.shared_word(spot, nth));
        }
        if comptime![scaling.halves()[0] > 0] {
            #[unroll]
            for nth in 0..comptime![scaling.block_halves()] {
                let block = group / comptime![scaling.block / QUARTER];
                words.push(self.own_word(spot, block * comptime![scaling.block_halves()] + nth));
            }
        } else if comptime![scheme.packing.holds_scales()] {
            let size = comptime![scheme.packing.unit_words() / 2];
            let first = self.code_word(spot, group, comptime![size - 1]);
            let second = self.code_word(spot, group, comptime![2 * size - 1]);
            words.push((first >> 28 | second >> 28 << 16) << (4 * group) as u32);
        } else {
            #[unroll]
            for nth in 0..lines.own {
                words.push(self.own_word(spot, nth));
            }
        }
        words
    }

    /// The terms of one output, for one part of a group of 32 inputs, from that group's words.
    pub fn terms(
        &self,
        words: &Sequence<u32>,
        group: usize,
        #[comptime] part: usize,
        #[comptime] half: usize,
    ) -> Terms {
        let scheme = comptime![self.layout.scheme()];
        let scale = self.term(words, group, part, half, 0usize, comptime![scheme.byte_value]);
        let offset = if comptime![scheme.scaling.has_offset] {
            self.term(words, group, part, half, 1usize, 1.0f32)
        } else {
            scale
        };
        if comptime![scheme.lowered_by > 0.0] {
            Terms { scale, offset: offset + scale * comptime![scheme.lowered_by] }
        } else {
            Terms { scale, offset }
        }
    }

    fn term(
        &self,
        words: &Sequence<u32>,
        group: usize,
        #[comptime] part: usize,
        #[comptime] half: usize,
        #[comptime] term: usize,
        #[comptime] factor: f32,
    ) -> f32 {
        let (scaling, mut value) = (comptime![self.layout.scheme().scaling], factor.runtime());
        if comptime![scaling.block > 0] {
            value *= block_float(words, comptime![term * scaling.floats.block_bytes() / 2], half, scaling.floats);
        }
        if comptime![scaling.bits > 0] {
            let bit = comptime![scaling.field_bit(term, part)];
            let at = comptime![scaling.halves()[1] + bit / 16];
            let shift = comptime![16 * half as u32];
            let mut string = words[at] >> shift & 0xffff;
            if comptime![scaling.bits > 4] {
                string |= words[comptime![at + 1]] >> shift << 16;
            }
            let field =
                string >> (comptime![bit % 16] + group * scaling.bits) as u32 & comptime![(1u32 << scaling.bits) - 1];
            value *= decode(field, comptime![scaling.coding]);
        }
        value
    }
}

/// One output's float, in its half of word `at` and, if it has single precision, of the next.
#[cube]
fn block_float(
    words: &Sequence<u32>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] format: Format,
) -> f32 {
    let shift = comptime![16 * half as u32];
    if comptime![format == Format::F16] {
        unpack_half(words[at], comptime![half as u32])
    } else if comptime![format == Format::BF16] {
        f32::reinterpret(words[at] >> shift << 16)
    } else {
        f32::reinterpret(words[at] >> shift & 0xffff | words[comptime![at + 1]] >> shift << 16)
    }
}

/// The lowest byte.
#[cube]
fn e4m3(bytes: u32) -> f32 {
    // Read as if it were normal, a subnormal has a leading one too many, and only then is the other less.
    let normal = f32::reinterpret(((bytes & 0x7f) << 20) + 0x3c00_0000);
    f32::reinterpret(u32::reinterpret(normal.min(normal + normal - 0.015625)) | (bytes & 0x80) << 24)
}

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
