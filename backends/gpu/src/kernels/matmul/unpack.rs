//! Unpacks a unit's words of codes into its 16 quads of signed bytes, in registers, for every quantised format.

use cubecl::prelude::*;

use super::matrix::{Matrix, MatrixExpand};
use crate::weights::layout::QUARTER_QUADS;
use crate::weights::scheme::{Packing, Signs};

#[cube]
impl Matrix {
    /// Unpacks a quarter into quads of signed bytes, numbered `2 · K quad + member`. `packed` begins with what
    /// [`Self::load`] gave.
    pub fn unpack(&self, packed: &Sequence<u32>) -> Sequence<u32> {
        let packing = comptime![self.layout.scheme().packing];
        let mut quads = Sequence::<u32>::new();
        if comptime![packing == Packing::BaseThree] {
            #[unroll]
            for word in 0..3usize {
                push_digits(packed[word], &mut quads);
            }
            let last = packed[3] & 0xff;
            quads.push(subtract_one((last | last << 6 | last << 12 | last << 18) & 0x0303_0303));
        } else if comptime![matches!(packing, Packing::Points { .. })] {
            #[unroll]
            for octet in 0..QUARTER_QUADS / 2 {
                let first = self.codebook_octet(packed, octet, 0usize);
                let second = self.codebook_octet(packed, octet, 1usize);
                quads.push(first.0);
                quads.push(second.0);
                quads.push(first.1);
                quads.push(second.1);
            }
        } else {
            #[unroll]
            for nth in 0..comptime![2 * QUARTER_QUADS] {
                quads.push(self.quad_of_fields(packed, nth));
            }
        }
        quads
    }

    /// One quad of a format whose codes are bit fields, signs, or nibbles that index levels.
    fn quad_of_fields(&self, packed: &Sequence<u32>, #[comptime] nth: usize) -> u32 {
        let packing = comptime![self.layout.scheme().packing];
        if comptime![packing == Packing::Levels] {
            let bytes = packed[comptime![nth / 2]] >> comptime![16 * (nth as u32 % 2)];
            self.codebook_4[0][(bytes & 0xff) as usize] | self.codebook_4[0][(bytes >> 8 & 0xff) as usize] << 16
        } else if comptime![packing == Packing::Signs] {
            bit_plane(packed, nth, 0usize, 1usize, 8usize) | 0x4040_4040
        } else {
            let (high, low, top) = comptime![match packing {
                Packing::Fields { high, low, signed } => (high, low, if signed { 8 } else { high + low }),
                _ => unreachable!("{packing:?} has no fields"),
            }];
            let upper = bit_plane(packed, nth, 0usize, high, top);
            if comptime![low == 0] {
                upper
            } else {
                upper | bit_plane(packed, nth, comptime![2 * high], low, comptime![top - high])
            }
        }
    }

    /// Looks up eight weights of one member, which are two K quads, in the codebook, and applies their signs.
    fn codebook_octet(
        &self,
        packed: &Sequence<u32>,
        #[comptime] octet: usize,
        #[comptime] member: usize,
    ) -> (u32, u32) {
        let packing = comptime![self.layout.scheme().packing];
        let (width, high_bits, signs) = comptime![match packing {
            Packing::Points { width, high_bits, signs } => (width, high_bits, signs),
            _ => unreachable!("{packing:?} has no points"),
        }];
        let first = comptime![member * packing.unit_words() / 2];
        let points = comptime![8 / width];
        let mut quads = Sequence::<u32>::new();
        #[unroll]
        for nth in comptime![octet * points]..comptime![(octet + 1) * points] {
            let mut index = packed[comptime![first + nth / 4]] >> comptime![8 * (nth as u32 % 4)] & 0xff;
            if comptime![high_bits > 0] {
                let (word, bit) = comptime![match signs {
                    Signs::Even => (first + points, 28),
                    _ => (packing.unit_words(), member * packing.side_bits() / 2),
                }];
                index |= (packed[word] >> comptime![(bit + nth * high_bits) as u32]
                    & comptime![(1u32 << high_bits) - 1])
                    << 8;
            }
            if comptime![width == 4] {
                quads.push(self.codebook_4[0][index as usize]);
            } else {
                let point = self.codebook_8[0][index as usize];
                quads.push(point[0]);
                quads.push(point[1]);
            }
        }
        if comptime![signs == Signs::None] {
            (quads[0], quads[1])
        } else {
            let size = comptime![if signs == Signs::Even { 7u32 } else { 8 }];
            let mut sign_bits =
                packed[comptime![first + points]] >> comptime![size * octet as u32] & comptime![(1u32 << size) - 1];
            if comptime![signs == Signs::Even] {
                sign_bits |= (sign_bits.count_ones() & 1) << 7;
            }
            (negate(quads[0], sign_bits & 15), negate(quads[1], sign_bits >> 4))
        }
    }
}

/// One quad of a bit plane of `bits`-wide fields that starts at word `first`. Each field is moved so that it ends just
/// below bit `top` of its byte.
#[cube]
fn bit_plane(
    packed: &Sequence<u32>,
    #[comptime] nth: usize,
    #[comptime] first: usize,
    #[comptime] bits: usize,
    #[comptime] top: usize,
) -> u32 {
    let word = packed[comptime![first + nth * bits / 8]];
    let stored_top = comptime![8 - nth * bits % 8];
    let moved = if comptime![top >= stored_top] {
        word << comptime![(top - stored_top) as u32]
    } else {
        word >> comptime![(stored_top - top) as u32]
    };
    moved & comptime![(((1u32 << bits) - 1) << (top - bits)) * 0x0101_0101]
}

/// Negates the bytes whose bits are set in the nibble `sign_bits`. No byte is zero, so nothing carries.
#[cube]
fn negate(bytes: u32, sign_bits: u32) -> u32 {
    let ones = (sign_bits * 0x0020_4081) & 0x0101_0101;
    (bytes ^ (ones * 0xff)) + ones
}

/// Unpacks the five base-3 digits of each byte of a word. A byte's first `n` digits are the whole part of the byte
/// times `3ⁿ / 256`.
#[cube]
fn push_digits(word: u32, quads: &mut Sequence<u32>) {
    let even = word & 0x00ff_00ff;
    let odd = (word >> 8) & 0x00ff_00ff;
    let mut earlier = 0u32;
    #[unroll]
    for digit in 1..6u32 {
        let power = comptime![3u32.pow(digit)];
        let leading = ((even * power) >> 8) & 0x00ff_00ff | (odd * power) & 0xff00_ff00u32;
        quads.push(subtract_one(leading - 3 * earlier));
        earlier = leading;
    }
}

/// Subtracts 1 from each byte, with no borrow between them.
#[cube]
fn subtract_one(digits: u32) -> u32 {
    (digits + 0x7f7f_7f7f) ^ 0x8080_8080u32
}
