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

#[inline]
pub(super) fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the word is in the block"))
}

fn halfword_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Field `j` of those of `width` bits that fill one byte after another, lowest bits first.
fn packed(bytes: &[u8], width: usize, j: usize) -> u8 {
    bytes[j * width / 8] >> (j * width % 8) & ((1 << width) - 1)
}

/// Four such fields of one or two bits, as bytes.
#[inline(always)]
fn packed_quad(bytes: &[u8], width: usize, quad: usize) -> u32 {
    let fields = u32::from(bytes[quad * width / 2] >> (quad * width % 2 * 4));
    if width == 1 {
        ((fields & 15) * 0x0020_4081) & LANES
    } else {
        (fields | fields << 6 | fields << 12 | fields << 18) & (3 * LANES)
    }
}

/// Four fields, as bytes, of those that run across `run` bytes, then across their next bits, and so on.
#[inline(always)]
fn striped_quad(bytes: &[u8], width: usize, run: usize, quad: usize) -> u32 {
    let (stripe, per_byte) = (4 * quad / run, 8 / width);
    word_at(bytes, stripe / per_byte * run + 4 * quad % run) >> (stripe % per_byte * width)
        & (((1 << width) - 1) * LANES)
}

/// The field for a two-bit code `c` is `1 − c`, modulo 4.
fn negated(codes: u32) -> u32 {
    (5 * LANES - codes) & (3 * LANES)
}

/// Digits that run five times across `RUN` bytes, five times across half as many, and four across an eighth.
fn digits<const RUN: usize, const COUNT: usize>(block: &[u8]) -> [u8; COUNT] {
    let mut digits = [0; COUNT];
    let mut take = |start: usize, run: usize, powers: &[u8]| {
        for (stripe, &power) in digits[5 * start..].chunks_exact_mut(run).zip(powers) {
            for (digit, byte) in stripe.iter_mut().zip(&block[start..][..run]) {
                // Which third of 256 the fraction lies in.
                let fraction = byte.wrapping_mul(power);
                *digit = u8::from(fraction > 85) + u8::from(fraction > 170);
            }
        }
    };
    take(0, RUN, &[1, 3, 9, 27, 81]);
    take(RUN, RUN / 2, &[1, 3, 9, 27, 81]);
    take(RUN + RUN / 2, RUN / 8, &[1, 3, 9, 27]);
    digits
}

/// The codes of a span whose blocks have `QUADS` quads and `size` bytes. `code` takes a block and the index of a quad.
/// Each format gets a copy of the loop, in which its shifts and offsets are constants.
#[inline]
fn quads_of<const QUADS: usize>(bytes: &[u8], size: usize, code: impl Fn(&[u8], usize) -> u32) -> [u32; 32] {
    let mut codes = [0; 32];
    for (block, codes) in bytes.chunks_exact(size).zip(codes.as_chunks_mut::<QUADS>().0) {
        codes.iter_mut().enumerate().for_each(|(quad, word)| *word = code(block, quad));
    }
    codes
}

fn small_codes(format: Format, bytes: &[u8]) -> [u32; 32] {
    let size = format.block_bytes();
    let nibbles = |block: &[u8], quad: usize| striped_quad(&block[size - 16..], 4, 16, quad);
    let five_bits = |block: &[u8], quad: usize| packed_quad(&block[size - 20..], 1, quad) << 4 | nibbles(block, quad);
    match format {
        Format::Q8_0 => quads_of::<8>(bytes, size, |block, quad| word_at(block, 2 + 4 * quad)),
        Format::Q4_0 => quads_of::<8>(bytes, size, |block, quad| nibbles(block, quad) ^ (8 * LANES)),
        Format::Q5_0 => quads_of::<8>(bytes, size, |block, quad| five_bits(block, quad) ^ (16 * LANES)),
        Format::Q5_1 => quads_of::<8>(bytes, size, five_bits),
        Format::Q4_1 | Format::IQ4_NL | Format::MXFP4 => quads_of::<8>(bytes, size, nibbles),
        Format::NVFP4 => quads_of::<16>(bytes, size, |block, quad| striped_quad(&block[4..], 4, 8, quad)),
        Format::PQ2_0 | Format::Q2_0 | Format::Q2_0Legacy => {
            let mut codes = [0; 32];
            for (block, codes) in bytes.chunks_exact(size).zip(codes.chunks_exact_mut(size - 2)) {
                codes.iter_mut().zip(&block[2..]).for_each(|(code, &byte)| *code = negated(packed_quad(&[byte], 2, 0)));
            }
            codes
        }
        Format::Q1_0 => quads_of::<32>(bytes, size, |block, quad| packed_quad(&block[2..], 1, quad) ^ LANES),
        Format::PTQ1_0 => {
            let digits = digits::<16, SPAN>(bytes);
            from_fn(|quad| word_at(&digits, 4 * quad))
        }
        Format::FP8 | Format::FP8_32 | Format::MXFP8 | Format::Affine(_) => {
            let quads = format.block_weights() / 4;
            let mut codes = [0; 32];
            for (block, codes) in bytes.chunks_exact(size).zip(codes.chunks_exact_mut(quads)) {
                for (quad, code) in codes.iter_mut().enumerate() {
                    *code = if let Format::Affine(affine) = format {
                        let codes = u32::from_le_bytes(from_fn(|lane| affine.code(block, 4 * quad + lane)));
                        if affine.bits() == 8 { codes ^ (128 * LANES) } else { codes }
                    } else {
                        word_at(block, size - 4 * quads + 4 * quad)
                    };
                }
            }
            codes
        }
        _ => unreachable!("{format} has no small blocks"),
    }
}

/// `bytes` are the blocks of a span or, where a block has two spans, the block of which `half` is wanted.
pub(super) fn parse(format: Format, scheme: Scheme, bytes: &[u8], half: usize) -> Parts {
    if format.block_weights() <= SPAN { small_blocks(format, scheme, bytes) } else { large_block(format, bytes, half) }
}

fn small_blocks(format: Format, scheme: Scheme, bytes: &[u8]) -> Parts {
    let mut parts = Parts { codes: small_codes(format, bytes), ..Parts::default() };
    let halves = scheme.scaling.block_halves();
    for (nth, block) in bytes.chunks(format.block_bytes()).enumerate() {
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

/// The codes of one half of a large block. `code` takes the index of a quad in the block. Those of one run of 32 weights
/// share their shifts.
#[inline]
fn quads(half: usize, code: impl Fn(usize) -> u32) -> [u32; 32] {
    let mut codes = [0; 32];
    for (run, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        codes.iter_mut().enumerate().for_each(|(quad, word)| *word = code(32 * (half % 2) + 8 * run + quad));
    }
    codes
}

fn large_block(format: Format, block: &[u8], half: usize) -> Parts {
    // Each takes a function of the index in the block, and keeps the half's share.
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
            *codes = quads(half, |quad| striped(16, 2, 32, quad));
            (*scales, *minima, half_at) = (runs(8, &|run| block[run] & 15), runs(8, &|run| block[run] >> 4), 80);
        }
        Format::Q3_K => {
            *codes = quads(half, |quad| (striped(0, 1, 32, quad) << 2 | striped(32, 2, 32, quad)) ^ (4 * LANES));
            let scale =
                |run: usize| (striped(104, 2, 4, run / 4) << 4 | striped(96, 4, 8, run / 4)).to_le_bytes()[run % 4];
            (*scales, half_at) = (runs(8, &scale), 108);
        }
        Format::Q4_K | Format::Q5_K => {
            let high = |quad| if format == Format::Q5_K { striped(16, 1, 32, quad) << 4 } else { 0 };
            *codes = quads(half, |quad| high(quad) | striped(block.len() - 128, 4, 32, quad));
            let six_bits = |term: usize, run: usize| match block[4 + 4 * term + run % 4] {
                byte if run < 4 => byte & 63,
                byte => byte >> 6 << 4 | block[12 + run % 4] >> (4 * term) & 15,
            };
            (*scales, *minima) = (runs(4, &|run| six_bits(0, run)), runs(4, &|run| six_bits(1, run)));
        }
        Format::Q6_K => {
            *codes = quads(half, |quad| (striped(128, 2, 32, quad) << 4 | striped(0, 4, 64, quad)) ^ (32 * LANES));
            (*scales, half_at) = (runs(8, &|run| block[192 + run] ^ 128), 208);
        }
        Format::TQ1_0 => {
            let digits = digits::<32, 256>(block);
            (*codes, half_at) = (quads(half, |quad| word_at(&digits, 4 * quad)), 52);
        }
        Format::TQ2_0 => (*codes, half_at) = (quads(half, |quad| negated(striped(0, 2, 32, quad))), 64),
        Format::IQ4_XS => {
            *codes = quads(half, |quad| striped(8, 4, 16, quad));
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
            *codes = quads(half, |quad| block[2 + quad].into());
            *scales = runs(4, &|run| block[69 + 4 * run] >> 4);
            parts.signs = signs(&|nth| seven_signs(word_at(block, 66 + nth / 4 * 4), nth));
        }
        Format::IQ3_S => {
            *codes = quads(half, |quad| index(block[2 + quad], packed(&block[66..], 1, quad)));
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
