//! Reads the little-endian fields of a block, for the scalar decoders.

use half::f16;

pub(super) fn half_at(block: &[u8], at: usize) -> f32 {
    // The software conversion can be hoisted out of a block's loop; the one that detects CPU features cannot.
    f16::from_bits(u16_at(block, at)).to_f32_const()
}

pub(super) fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

pub(super) fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

/// Field `j` of fields that are `width` bits wide and fill one byte after another, lowest bits first.
pub(super) fn packed(bytes: &[u8], width: usize, j: usize) -> u8 {
    striped(bytes, width, 1, j)
}

/// Field `j` of fields that run across `run` bytes: first the lowest `width` bits of each, then the next ones, and so
/// on until those bytes are full and the next `run` begin.
pub(super) fn striped(bytes: &[u8], width: usize, run: usize, j: usize) -> u8 {
    let stripe = j / run;
    let per_byte = 8 / width;
    (bytes[stripe / per_byte * run + j % run] >> (stripe % per_byte * width)) & ((1 << width) - 1)
}
