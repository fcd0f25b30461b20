//! Rearranges a file's rows into the device's [`Layout`], losing nothing.

use std::array::from_fn;

use tensorweld_formats::Format;

use super::layout::{Layout, PAIRS, Packing, SLOTS, SPAN};

/// A byte in every lane of a word.
const LANES: u32 = 0x0101_0101;

/// Fills one tile's codes and scales from up to 16 rows as the file has them. What is missing counts as zero.
pub(super) fn repack_tile(layout: Layout, rows: &[u8], codes: &mut [u32], scales: &mut [u32]) {
    let (format, [code_words, scale_words]) = (layout.format, layout.span_words());
    codes.fill(0);
    scales.fill(0);
    let mut padded = [0; 4 * SPAN];
    for (output, row) in rows.chunks(format.row_bytes(layout.inputs)).enumerate() {
        for (span, mut bytes) in row.chunks(format.row_bytes(SPAN)).enumerate() {
            if bytes.len() < format.row_bytes(SPAN) {
                padded[..bytes.len()].copy_from_slice(bytes);
                bytes = &padded[..format.row_bytes(SPAN)];
            }
            let (codes, scales) = (&mut codes[span * code_words..], &mut scales[span * scale_words..]);
            repack_span(layout, output % PAIRS, output / PAIRS, bytes, codes, scales);
        }
    }
    if layout.packing() == Packing::BaseThree {
        finish_base_three(codes);
    }
}

/// Adds one output's span to zeroed words.
fn repack_span(layout: Layout, pair: usize, half: usize, bytes: &[u8], codes: &mut [u32], scales: &mut [u32]) {
    let format = layout.format;
    let slots = || (0..4).flat_map(|quarter| (0..SLOTS).map(move |slot| (quarter, slot)));
    if let Packing::Floats(size) = layout.packing() {
        return slots().for_each(|(quarter, slot)| {
            for word in 0..size {
                let from = 4 * (layout.input_quad(quarter, slot) * size + word);
                codes[layout.word_at(pair, quarter, (2 * slot + half) * size + word)] = word_at(bytes, from);
            }
        });
    }

    let scale_at = if format == Format::PTQ1_0 { 26 } else { 0 };
    for (index, block) in bytes.chunks(format.block_bytes()).enumerate() {
        let scale = u16::from_le_bytes([block[scale_at], block[scale_at + 1]]);
        scales[index * PAIRS + pair] |= u32::from(scale) << (16 * half);
    }
    let quads = fields(format, bytes);
    let mut add_fields = |bits: usize| {
        slots().for_each(|(quarter, slot)| {
            let (bit, quad) = ((2 * slot + half) * bits, quads[layout.input_quad(quarter, slot)]);
            codes[layout.word_at(pair, quarter, bit / 8)] |= quad << (8 - bits - bit % 8);
        });
    };
    match layout.packing() {
        Packing::Fields(bits) => add_fields(bits),
        Packing::Signs => add_fields(1),
        _ => slots().for_each(|(quarter, slot)| {
            let (nth, quad) = (2 * slot + half, quads[layout.input_quad(quarter, slot)]);
            if nth < 15 {
                codes[layout.word_at(pair, quarter, nth / 5)] += quad * [81, 27, 9, 3, 1][nth % 5];
            } else {
                let digits = (quad | quad >> 6 | quad >> 12 | quad >> 18) & 0xff;
                scales[PAIRS + pair] |= digits << (8 * quarter);
            }
        }),
    }
}

/// Turns each byte's five digits into a fraction of 256, from which multiplications take them in turn.
fn finish_base_three(codes: &mut [u32]) {
    for byte in bytemuck::cast_slice_mut::<u32, u8>(codes) {
        *byte = (u16::from(*byte) * 256).div_ceil(243) as u8;
    }
}

fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|lane| bytes[at + lane]))
}

/// A span's weights in order, four to a word, each as the field that the device stores.
fn fields(format: Format, bytes: &[u8]) -> [u32; 32] {
    let two_bits = |byte: u8| {
        let byte = u32::from(byte);
        // The field is 1 − code, modulo 4.
        (5 * LANES - ((byte | byte << 6 | byte << 12 | byte << 18) & (3 * LANES))) & (3 * LANES)
    };
    match format {
        Format::Q8_0 => from_fn(|quad| word_at(bytes, quad / 8 * 34 + 2 + quad % 8 * 4)),
        Format::Q4_0 => from_fn(|quad| {
            let nibbles = word_at(bytes, quad / 8 * 18 + 2 + quad % 4 * 4) >> (quad % 8 / 4 * 4);
            (nibbles & (15 * LANES)) ^ (8 * LANES)
        }),
        Format::PQ2_0 | Format::Q2_0Legacy => from_fn(|quad| two_bits(bytes[2 + quad])),
        Format::Q2_0 => from_fn(|quad| two_bits(bytes[quad / 16 * 18 + 2 + quad % 16])),
        Format::Q1_0 => from_fn(|quad| {
            let bits = u32::from(bytes[2 + quad / 2] >> (quad % 2 * 4) & 15);
            !(bits * 0x0020_4081) & LANES
        }),
        Format::PTQ1_0 => {
            let mut digits = [0u8; SPAN];
            for (run, places) in [(&bytes[..16], 0..80), (&bytes[16..24], 80..120), (&bytes[24..26], 120..128)] {
                for (digits, power) in digits[places].chunks_mut(run.len()).zip([1u8, 3, 9, 27, 81]) {
                    for (digit, byte) in digits.iter_mut().zip(run) {
                        *digit = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
                    }
                }
            }
            from_fn(|quad| word_at(&digits, 4 * quad))
        }
        other => unreachable!("{other} has no fields"),
    }
}
