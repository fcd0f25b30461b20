//! Repacks a file's rows into the device's [`Layout`].
//!
//! Quantised formats go through their [unpack](Format::unpack). Floats and the halfwords of EXL3's trellises are moved
//! whole.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;
use tensorweld_formats::unpack::Unpacked;
use tensorweld_formats::{Format, Trellis};

use super::fields::{FieldReader, ONE_PER_BYTE};
use super::layout::{K_BLOCK, Layout, Lines, Order, PAIRS, QUARTER_QUADS};
use super::magnitude::{largest_float, magnitude, weight_bound};
use super::scheme::{Packing, Scheme, Signs};

/// The most words that a unit takes of a K block, which it does in F32.
const MAX_UNIT_WORDS: usize = 64;

/// Fills one tile from up to 16 rows as the file has them. What is missing counts as zero.
pub(super) fn repack_tile(layout: Layout, rows: &[u8], tile: &mut [u32]) {
    let packing = layout.scheme().packing;
    let mut magnitudes = [1.0; 2 * PAIRS];
    tile.fill(0);
    if let Packing::Runs(trellis) = packing {
        repack_trellis(layout, trellis, rows, tile);
    } else {
        let reader = FieldReader::new(layout.format, layout.scheme());
        for (output, row) in rows.chunks(layout.format.row_bytes(layout.inputs)).enumerate() {
            magnitudes[output] = repack_row(layout, reader, output, row, tile);
        }
    }
    if packing == Packing::BaseThree {
        // Each byte's five digits become a fraction of 256, from which multiplications take them in turn.
        let lines = layout.lines();
        for k_block in 0..layout.k_blocks() {
            let codes = &mut tile[lines.record_at(k_block) * PAIRS..][..lines.codes * PAIRS];
            for byte in bytemuck::cast_slice_mut::<u32, u8>(codes) {
                *byte = (u16::from(*byte) * 256).div_ceil(243) as u8;
            }
        }
    }
    if layout.order == Order::F16 {
        for (pair, word) in tile[layout.magnitudes_at() * PAIRS..].iter_mut().enumerate() {
            *word = magnitudes[pair].to_bits() >> 16 | magnitudes[pair + PAIRS].to_bits();
        }
    }
}

/// Adds one output's row to its tile, and returns its [`magnitude`].
fn repack_row(layout: Layout, reader: Option<FieldReader>, output: usize, row: &[u8], tile: &mut [u32]) -> f32 {
    let format = layout.format;
    let scheme = layout.scheme();
    let has_magnitude = layout.order == Order::F16 && format != Format::F16;
    let k_blocks_per_block = format.block_weights().div_ceil(K_BLOCK);
    let length = format.row_bytes(k_blocks_per_block * K_BLOCK);
    let mut padded = [0; 4 * K_BLOCK];
    let mut bound = if has_magnitude && format.is_float() { largest_float(format, row) } else { 0.0 };
    let mut writer = KBlockWriter::first(layout, output, tile);
    let rescaling = if layout.is_rescaled() { magnitude(bound) } else { 1.0 };
    for k_block in 0..layout.k_blocks() {
        // A block has at most two K blocks.
        let (block, half) = if k_blocks_per_block == 1 { (k_block, 0) } else { (k_block / 2, k_block % 2) };
        let mut bytes = &row[block * length..];
        if bytes.len() < length {
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = &padded;
        }
        writer.move_to(k_block);
        if layout.is_rescaled() {
            writer.add_f16(bytemuck::cast_slice(&rescaled(bytes, rescaling)));
        } else if format == Format::F32 {
            writer.add_f32(bytes);
        } else if let Some(reader) = &reader {
            let fields = reader.read(bytes, half);
            writer.add_codes(&fields);
            writer.add_scales(&fields);
            if has_magnitude {
                bound = bound.max(weight_bound(format, scheme, &fields));
            }
        } else {
            writer.add_f16(bytes);
        }
    }
    if has_magnitude { magnitude(bound) } else { 1.0 }
}

/// Converts a K block of BF16 to F16, divided by its magnitude. That is exact for weights down to 2⁻³⁰ of the output's
/// largest.
fn rescaled(bytes: &[u8], magnitude: f32) -> [f16; K_BLOCK] {
    let halfwords = &bytes.as_chunks::<2>().0[..K_BLOCK];
    let inverse = magnitude.recip();
    let float = |at: usize| f32::from_bits(u32::from(u16::from_le_bytes(halfwords[at])) << 16) * inverse;
    let mut halves = [f16::ZERO; K_BLOCK];
    halves.convert_from_f32_slice(&from_fn::<f32, K_BLOCK, _>(float));
    halves
}

/// Reads the little-endian word at byte `at`.
#[inline]
fn read_word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the word is in the row"))
}

/// Fills a tile from one band of an EXL3 trellis.
fn repack_trellis(layout: Layout, trellis: Trellis, band: &[u8], tile: &mut [u32]) {
    let size = trellis.run_halfwords();
    for (rings, codes) in
        band.chunks(K_BLOCK / Trellis::SIDE * trellis.ring_bytes()).zip(tile.chunks_mut(4 * PAIRS * size))
    {
        for (nth, ring) in rings.chunks(trellis.ring_bytes()).enumerate() {
            for at in 0..PAIRS * size {
                let own = nth % 2 * size + at % size;
                let halfword = u32::from(Trellis::halfword(ring, at));
                codes[layout.word_at(at / size, nth / 2, own / 2)] |= halfword << (16 - own % 2 * 16);
            }
        }
    }
}

/// Writes one output's share of one K block into a tile. The tile's words start as zeros, and are added to.
struct KBlockWriter<'a> {
    layout: Layout,
    scheme: Scheme,
    lines: Lines,
    /// The halfwords of scales that belong to one K block, and those that two K blocks share.
    scale_halves: [usize; 2],
    pair: usize,
    /// Which output of the pair this is: 0 or 1.
    half: usize,
    /// Where each quarter's words lie in a record.
    places: [[u16; MAX_UNIT_WORDS]; 4],
    /// The line at which the K block's record starts.
    record_at: usize,
    /// The line at which the scales start that it shares with its neighbour.
    shared_at: usize,
    tile: &'a mut [u32],
}

/// Every quarter, with the index of each of its eight quads of inputs.
fn all_quads() -> impl Iterator<Item = (usize, usize)> {
    (0..4).flat_map(|quarter| (0..QUARTER_QUADS).map(move |nth_quad| (quarter, nth_quad)))
}

impl<'a> KBlockWriter<'a> {
    fn first(layout: Layout, output: usize, tile: &'a mut [u32]) -> Self {
        let scheme = layout.scheme();
        let pair = output % PAIRS;
        let mut places = [[0; MAX_UNIT_WORDS]; 4];
        for (quarter, places) in places.iter_mut().enumerate() {
            for (word, place) in places[..scheme.packing.unit_words()].iter_mut().enumerate() {
                *place = layout.word_at(pair, quarter, word) as u16;
            }
        }
        let lines = layout.lines();
        let scale_halves = scheme.scaling.halves();
        Self {
            layout,
            scheme,
            lines,
            scale_halves,
            pair,
            half: output / PAIRS,
            places,
            record_at: 0,
            shared_at: 0,
            tile,
        }
    }

    fn move_to(&mut self, k_block: usize) {
        self.record_at = self.lines.record_at(k_block);
        self.shared_at = self.lines.shared_at(k_block);
    }

    #[inline]
    fn add(&mut self, quarter: usize, word: usize, bits: u32) {
        self.tile[self.record_at * PAIRS + usize::from(self.places[quarter][word])] += bits;
    }

    /// Adds to a unit's bits beside the scales.
    fn add_side(&mut self, quarter: usize, bits: u32) {
        let bit = quarter * self.scheme.packing.side_bits();
        let line = self.record_at + self.lines.codes + self.lines.own + bit / 32;
        self.tile[line * PAIRS + self.pair] += bits << (bit % 32);
    }

    fn add_f32(&mut self, bytes: &[u8]) {
        for (quarter, nth_quad) in all_quads() {
            for word in 0..4 {
                let from = 4 * (4 * self.layout.input_quad(quarter, nth_quad) + word);
                self.add(quarter, 4 * (2 * nth_quad + self.half) + word, read_word(bytes, from));
            }
        }
    }

    /// Adds half-precision weights. Four inputs are stored as both outputs' inputs 0 and 2, and then their inputs 1 and
    /// 3, which is the order in which codes unpack.
    fn add_f16(&mut self, bytes: &[u8]) {
        let bytes = &bytes[..2 * K_BLOCK];
        for (quarter, nth_quad) in all_quads() {
            let from = 8 * self.layout.input_quad(quarter, nth_quad);
            let early = read_word(bytes, from);
            let late = read_word(bytes, from + 4);
            self.add(quarter, 4 * nth_quad + self.half, early & 0xffff | late << 16);
            self.add(quarter, 4 * nth_quad + 2 + self.half, early >> 16 | late & 0xffff_0000);
        }
    }

    fn add_codes(&mut self, fields: &Unpacked) {
        for quarter in 0..4 {
            let quads: [u32; QUARTER_QUADS] =
                from_fn(|nth_quad| fields.codes[self.layout.input_quad(quarter, nth_quad)]);
            match self.scheme.packing {
                Packing::Fields { high, low: 0, .. } => self.add_plane(quarter, 0, high, quads),
                Packing::Fields { high, low, .. } => {
                    self.add_plane(
                        quarter,
                        0,
                        high,
                        quads.map(|quad| quad >> low & (((1 << high) - 1) * ONE_PER_BYTE)),
                    );
                    self.add_plane(quarter, 2 * high, low, quads.map(|quad| quad & (((1 << low) - 1) * ONE_PER_BYTE)));
                }
                Packing::Signs => self.add_plane(quarter, 0, 1, quads),
                Packing::BaseThree if self.half == 0 => self.add_digits::<0>(quarter, quads),
                Packing::BaseThree => self.add_digits::<1>(quarter, quads),
                Packing::Levels => {
                    for (nth_quad, quad) in quads.into_iter().enumerate() {
                        let bytes = quad | quad >> 4;
                        self.add(quarter, nth_quad, (bytes & 0xff | bytes >> 8 & 0xff00) << (16 * self.half));
                    }
                }
                Packing::Points { width, .. } => {
                    for nth_quad in (0..QUARTER_QUADS).step_by(width / 4) {
                        self.add_point(fields, quarter, nth_quad);
                    }
                }
                Packing::Floats(_) | Packing::Runs(_) => {}
            }
        }
    }

    /// Adds each quad's fields to a plane of `bits` that starts at `first_word`.
    #[inline(always)]
    fn add_plane(&mut self, quarter: usize, first_word: usize, bits: usize, quads: [u32; QUARTER_QUADS]) {
        match bits {
            1 => self.add_fields::<1>(quarter, first_word, quads),
            2 => self.add_fields::<2>(quarter, first_word, quads),
            4 => self.add_fields::<4>(quarter, first_word, quads),
            _ => {
                for (nth_quad, quad) in quads.into_iter().enumerate() {
                    self.add(quarter, first_word + 2 * nth_quad + self.half, quad);
                }
            }
        }
    }

    /// Adds a plane whose fields are so narrow that both outputs of a pair share a word.
    #[inline(always)]
    fn add_fields<const BITS: usize>(&mut self, quarter: usize, first_word: usize, quads: [u32; QUARTER_QUADS]) {
        for (word, all_quads) in quads.chunks_exact(4 / BITS).enumerate() {
            let fields = all_quads.iter().fold(0, |earlier, quad| earlier << (2 * BITS) | quad);
            self.add(quarter, first_word + word, fields << (BITS * (1 - self.half)));
        }
    }

    /// Adds base-3 codes. A word has five of the unit's quads as digits, and the last quad lies beside the scales.
    #[inline(always)]
    fn add_digits<const HALF: usize>(&mut self, quarter: usize, quads: [u32; QUARTER_QUADS]) {
        let mut words = [0; 3];
        for (nth_quad, quad) in quads.into_iter().enumerate() {
            match 2 * nth_quad + HALF {
                15 => self.add_side(quarter, (quad | quad >> 6 | quad >> 12 | quad >> 18) & 0xff),
                nth => words[nth / 5] += quad * [81, 27, 9, 3, 1][nth % 5],
            }
        }
        for (word, digits) in words.into_iter().enumerate() {
            self.add(quarter, word, digits);
        }
    }

    /// Adds the codebook index and the signs of the point that starts in this quad of inputs.
    fn add_point(&mut self, fields: &Unpacked, quarter: usize, nth_quad: usize) {
        let packing @ Packing::Points { width, high_bits, signs } = self.scheme.packing else { return };
        let input = self.layout.input_quad(quarter, nth_quad);
        let nth = 4 * nth_quad / width;
        let index = fields.codes[4 * input / width];
        let first = self.half * packing.unit_words() / 2;
        self.add(quarter, first + nth / 4, (index & 0xff) << (nth % 4 * 8));

        let sign_word = first + 8 / width;
        let high = index >> 8 << (nth * high_bits);
        if signs == Signs::Even {
            self.add(quarter, sign_word, high << 28);
        } else {
            self.add_side(quarter, high << (self.half * packing.side_bits() / 2));
        }
        if signs != Signs::None && nth_quad.is_multiple_of(2) {
            let size = if signs == Signs::Even { 7 } else { 8 };
            self.add(quarter, sign_word, u32::from(fields.signs[input / 2]) << (nth_quad / 2 * size));
        }
        if packing.holds_scales() && nth_quad == 0 {
            self.add(quarter, sign_word, u32::from(fields.scales[quarter]) << 28);
        }
    }

    fn add_scales(&mut self, fields: &Unpacked) {
        let scaling = self.scheme.scaling;
        let own_at = self.record_at + self.lines.codes;
        let shared_at = self.shared_at;
        let mut set =
            |line: usize, halfword: u16| self.tile[line * PAIRS + self.pair] |= u32::from(halfword) << (16 * self.half);
        let [own, shared] = self.scale_halves;
        for nth in 0..own {
            set(own_at + nth, fields.floats[nth]);
        }
        for nth in 0..shared {
            set(shared_at + nth, fields.floats[nth]);
        }
        if scaling.bits > 0 && !self.scheme.packing.holds_scales() {
            let mut packed_fields = 0u64;
            for (term, values) in [&fields.scales, &fields.mins].into_iter().enumerate().take(scaling.terms()) {
                for (run, &field) in values.iter().enumerate().take(4 * scaling.parts()) {
                    let bit = scaling.field_bit(term, run % scaling.parts()) + run / scaling.parts() * scaling.bits;
                    packed_fields |= u64::from(field) << bit;
                }
            }
            for nth in 0..scaling.field_halfwords() {
                set(own_at + nth, (packed_fields >> (16 * nth)) as u16);
            }
        }
    }
}
