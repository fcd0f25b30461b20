//! Takes a span of a file's blocks apart, into the fields that its [`Scheme`] stores.

use std::array::from_fn;

use tensorweld_formats::Format;

use super::layout::SPAN;
use super::scheme::Scheme;

/// A byte in every lane of a word.
pub(super) const LANES: u32 = 0x0101_0101;

/// One output's span.
#[derive(Default)]
pub(super) struct Parts {
    /// For each quad of weights, their four fields as bytes. With a codebook, the index of each point in turn.
    pub codes: [u32; 32],
    /// For each eight weights.
    pub signs: [u8; 16],
    /// Block after block: the scale's half, and then the offset's.
    pub halves: [u16; 16],
    /// Each run's field of the scale, and of the offset.
    pub fields: [[u8; 8]; 2],
}

pub(super) fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(from_fn(|lane| bytes[at + lane]))
}

fn halfword_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Field `j` of those of `width` bits that fill one byte after another, lowest bits first.
fn packed(bytes: &[u8], width: usize, j: usize) -> u8 {
    bytes[j * width / 8] >> (j * width % 8) & ((1 << width) - 1)
}

/// Four such fields of one or two bits, as bytes.
fn packed_quad(bytes: &[u8], width: usize, quad: usize) -> u32 {
    let fields = u32::from(bytes[quad * width / 2] >> (quad * width % 2 * 4));
    if width == 1 {
        ((fields & 15) * 0x0020_4081) & LANES
    } else {
        (fields | fields << 6 | fields << 12 | fields << 18) & (3 * LANES)
    }
}

/// Four fields, as bytes, of those that run across `run` bytes, then across their next bits, and so on.
fn striped_quad(bytes: &[u8], width: usize, run: usize, quad: usize) -> u32 {
    let (stripe, per_byte) = (4 * quad / run, 8 / width);
    word_at(bytes, stripe / per_byte * run + 4 * quad % run) >> (stripe % per_byte * width)
        & (((1 << width) - 1) * LANES)
}

/// The field for a two-bit code `c` is `1 − c`, modulo 4.
fn negated(codes: u32) -> u32 {
    (5 * LANES - codes) & (3 * LANES)
}

/// Four digits that run five times across `run` bytes, five times across half as many, and four across an eighth.
fn digit_quad(block: &[u8], run: usize, quad: usize) -> u32 {
    u32::from_le_bytes(from_fn(|lane| {
        let j = 4 * quad + lane;
        let (start, run) = [(0, run), (run, run / 2), (run + run / 2, run / 8)]
            [usize::from(j >= 5 * run) + usize::from(2 * j >= 15 * run)];
        let fraction = block[start + (j - 5 * start) % run].wrapping_mul([1, 3, 9, 27, 81][(j - 5 * start) / run]);
        ((u16::from(fraction) * 3) >> 8) as u8
    }))
}

/// `bytes` are the blocks of a span or, where a block has two spans, the block of which `half` is wanted.
pub(super) fn parse(format: Format, scheme: Scheme, bytes: &[u8], half: usize) -> Parts {
    if format.block_weights() <= SPAN { small_blocks(format, scheme, bytes) } else { large_block(format, bytes, half) }
}

fn small_blocks(format: Format, scheme: Scheme, bytes: &[u8]) -> Parts {
    let (size, quads, mut parts) = (format.block_bytes(), format.block_weights() / 4, Parts::default());
    let halves = scheme.scaling.block_halves();
    for (nth, (block, codes)) in bytes.chunks(size).zip(parts.codes.chunks_mut(quads)).enumerate() {
        let nibbles = |quad: usize| striped_quad(&block[size - 16..], 4, 16, quad);
        let five_bits = |quad: usize| packed_quad(&block[size - 20..], 1, quad) << 4 | nibbles(quad);
        for (quad, code) in codes.iter_mut().enumerate() {
            *code = match format {
                Format::Q8_0 => word_at(block, 2 + 4 * quad),
                Format::Q4_0 => nibbles(quad) ^ (8 * LANES),
                Format::Q5_0 => five_bits(quad) ^ (16 * LANES),
                Format::Q5_1 => five_bits(quad),
                Format::Q4_1 | Format::IQ4_NL | Format::MXFP4 => nibbles(quad),
                Format::NVFP4 => striped_quad(&block[4..], 4, 8, quad),
                Format::PQ2_0 | Format::Q2_0 | Format::Q2_0Legacy => negated(packed_quad(&block[2..], 2, quad)),
                Format::Q1_0 => packed_quad(&block[2..], 1, quad) ^ LANES,
                Format::PTQ1_0 => digit_quad(block, 16, quad),
                Format::FP8 | Format::FP8_32 | Format::MXFP8 => word_at(block, size - 4 * quads + 4 * quad),
                Format::Affine(affine) => {
                    let codes = u32::from_le_bytes(from_fn(|lane| affine.code(block, 4 * quad + lane)));
                    if affine.bits() == 8 { codes ^ (128 * LANES) } else { codes }
                }
                _ => unreachable!("{format} has no small blocks"),
            };
        }
        match format {
            Format::MXFP4 | Format::MXFP8 => parts.fields[0][nth] = block[0],
            // A scale that is NaN counts as zero.
            Format::NVFP4 => {
                (0..4).for_each(|run| parts.fields[0][4 * nth + run] = if block[run] == 0x7f { 0 } else { block[run] })
            }
            Format::PTQ1_0 => parts.halves[nth] = halfword_at(block, 26),
            _ => (0..halves).for_each(|half| parts.halves[halves * nth + half] = halfword_at(block, 2 * half)),
        }
    }
    parts
}

fn large_block(format: Format, block: &[u8], half: usize) -> Parts {
    // Each takes a function of the index in the block, and keeps the half's share.
    let quads = |code: &dyn Fn(usize) -> u32| from_fn(|quad| code(32 * half + quad));
    let eights = |index: &dyn Fn(usize) -> u32| from_fn(|nth| index(16 * half + nth % 16));
    let signs = |signs: &dyn Fn(usize) -> u8| from_fn(|nth| signs(16 * half + nth));
    let runs = |count: usize, field: &dyn Fn(usize) -> u8| from_fn(|run| field(count * half + run % count));

    let striped = |at: usize, width: usize, run: usize, quad: usize| striped_quad(&block[at..], width, run, quad);
    let index = |low: u8, high: u8| u32::from(u16::from_le_bytes([low, high]));
    let seven_signs = |word: u32, nth: usize| (word >> (nth % 4 * 7)) as u8 & 0x7f;
    let mut parts = Parts::default();
    let Parts { codes, fields: [scales, minima], .. } = &mut parts;
    let mut half_at = 0;
    match format {
        Format::Q2_K => {
            *codes = quads(&|quad| striped(16, 2, 32, quad));
            (*scales, *minima, half_at) = (runs(8, &|run| block[run] & 15), runs(8, &|run| block[run] >> 4), 80);
        }
        Format::Q3_K => {
            *codes = quads(&|quad| (striped(0, 1, 32, quad) << 2 | striped(32, 2, 32, quad)) ^ (4 * LANES));
            let scale =
                |run: usize| (striped(104, 2, 4, run / 4) << 4 | striped(96, 4, 8, run / 4)).to_le_bytes()[run % 4];
            (*scales, half_at) = (runs(8, &scale), 108);
        }
        Format::Q4_K | Format::Q5_K => {
            let high = |quad| if format == Format::Q5_K { striped(16, 1, 32, quad) << 4 } else { 0 };
            *codes = quads(&|quad| high(quad) | striped(block.len() - 128, 4, 32, quad));
            let six_bits = |term: usize, run: usize| match block[4 + 4 * term + run % 4] {
                byte if run < 4 => byte & 63,
                byte => byte >> 6 << 4 | block[12 + run % 4] >> (4 * term) & 15,
            };
            (*scales, *minima) = (runs(4, &|run| six_bits(0, run)), runs(4, &|run| six_bits(1, run)));
        }
        Format::Q6_K => {
            *codes = quads(&|quad| (striped(128, 2, 32, quad) << 4 | striped(0, 4, 64, quad)) ^ (32 * LANES));
            (*scales, half_at) = (runs(8, &|run| block[192 + run] ^ 128), 208);
        }
        Format::TQ1_0 => (*codes, half_at) = (quads(&|quad| digit_quad(block, 32, quad)), 52),
        Format::TQ2_0 => (*codes, half_at) = (quads(&|quad| negated(striped(0, 2, 32, quad))), 64),
        Format::IQ4_XS => {
            *codes = quads(&|quad| striped(8, 4, 16, quad));
            *scales = runs(4, &|run| packed(&block[2..], 2, run) << 4 | packed(&block[4..], 4, run));
        }
        Format::IQ1_S => {
            let group = |run: usize| halfword_at(block, 34 + 2 * run);
            let high = |nth: usize| (group(nth / 4) >> (nth % 4 * 3) & 7 | group(nth / 4) >> 15 << 3) as u8;
            *codes = eights(&|nth| index(block[2 + nth], high(nth)));
            *scales = runs(4, &|run| (group(run) >> 12) as u8 & 7);
        }
        Format::IQ1_M => {
            let halfword = |at: usize| halfword_at(block, 48 + 2 * at);
            *codes = eights(&|nth| index(block[nth], packed(&block[32..], 4, nth)));
            *scales = runs(8, &|run| (halfword(run / 4) >> (run % 4 * 3)) as u8 & 7);
            parts.halves[0] = (0..4).fold(0, |bits, at| bits | halfword(at) >> 12 << (4 * at));
            return parts;
        }
        Format::IQ2_XXS => {
            *codes = eights(&|nth| block[2 + nth / 4 * 8 + nth % 4].into());
            *scales = runs(4, &|run| block[9 + 8 * run] >> 4);
            parts.signs = signs(&|nth| seven_signs(word_at(block, 6 + nth / 4 * 8), nth));
        }
        Format::IQ2_XS => {
            *codes = eights(&|nth| (halfword_at(block, 2 + 2 * nth) & 511).into());
            *scales = runs(8, &|run| packed(&block[66..], 4, run));
            parts.signs = signs(&|nth| block[3 + 2 * nth] >> 1);
        }
        Format::IQ2_S => {
            *codes = eights(&|nth| index(block[2 + nth], packed(&block[66..], 2, nth)));
            *scales = runs(8, &|run| packed(&block[74..], 4, run));
            parts.signs = signs(&|nth| block[34 + nth]);
        }
        Format::IQ3_XXS => {
            *codes = quads(&|quad| block[2 + quad].into());
            *scales = runs(4, &|run| block[69 + 4 * run] >> 4);
            parts.signs = signs(&|nth| seven_signs(word_at(block, 66 + nth / 4 * 4), nth));
        }
        Format::IQ3_S => {
            *codes = quads(&|quad| index(block[2 + quad], packed(&block[66..], 1, quad)));
            *scales = runs(4, &|run| packed(&block[106..], 4, run));
            parts.signs = signs(&|nth| block[74 + nth]);
        }
        _ => unreachable!("{format} has no large blocks"),
    }
    parts.halves[0] = halfword_at(block, half_at);
    if matches!(format, Format::Q2_K | Format::Q4_K | Format::Q5_K) {
        // A minimum is subtracted.
        parts.halves[1] = halfword_at(block, half_at + 2) ^ 0x8000;
    }
    parts
}
