//! Rearranges a file's rows into the device's [`Layout`].

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;
use tensorweld_formats::{Format, Trellis};

use super::layout::{Layout, Lines, Order, PAIRS, SLOTS, SPAN};
use super::magnitude::{largest_float, magnitude, span_bound};
use super::parse::{LANES, Parts, parse, word_at};
use super::scheme::{Packing, Scheme, Signs};

/// The words that a unit takes of a span of F32.
const MAX_UNIT_WORDS: usize = 64;

/// Fills one tile from up to 16 rows as the file has them. What is missing counts as zero.
pub(super) fn repack_tile(layout: Layout, rows: &[u8], tile: &mut [u32]) {
    let packing = layout.scheme().packing;
    let mut magnitudes = [1.0; 2 * PAIRS];
    tile.fill(0);
    if let Packing::Runs(trellis) = packing {
        repack_runs(layout, trellis, rows, tile);
    } else {
        for (output, row) in rows.chunks(layout.format.row_bytes(layout.inputs)).enumerate() {
            magnitudes[output] = repack_row(layout, output, row, tile);
        }
    }
    if packing == Packing::BaseThree {
        // Each byte's five digits become a fraction of 256, from which multiplications take them in turn.
        let lines = layout.lines();
        for span in 0..layout.spans() {
            let codes = &mut tile[lines.record_at(span) * PAIRS..][..lines.codes * PAIRS];
            for byte in bytemuck::cast_slice_mut::<u32, u8>(codes) {
                *byte = (u16::from(*byte) * 256).div_ceil(243) as u8;
            }
        }
    }
    if layout.order == Order::Halves {
        for (pair, word) in tile[layout.magnitudes_at() * PAIRS..].iter_mut().enumerate() {
            *word = magnitudes[pair].to_bits() >> 16 | magnitudes[pair + PAIRS].to_bits();
        }
    }
}

/// Adds one output to its tile, and returns its magnitude.
fn repack_row(layout: Layout, output: usize, row: &[u8], tile: &mut [u32]) -> f32 {
    let format = layout.format;
    let scheme = layout.scheme();
    let has_magnitude = layout.order == Order::Halves && format != Format::F16;
    let spans_at_once = format.block_weights().div_ceil(SPAN);
    let length = format.row_bytes(spans_at_once * SPAN);
    let mut padded = [0; 4 * SPAN];
    let mut bound = if has_magnitude && format.is_float() { largest_float(format, row) } else { 0.0 };
    let mut to = Span::first(layout, output, tile);
    let rescaling = if layout.is_rescaled() { magnitude(bound) } else { 1.0 };
    for span in 0..layout.spans() {
        // A block has at most two spans.
        let (block, half) = if spans_at_once == 1 { (span, 0) } else { (span / 2, span % 2) };
        let mut bytes = &row[block * length..];
        if bytes.len() < length {
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = &padded;
        }
        to.move_to(span);
        if layout.is_rescaled() {
            to.add_halves(bytemuck::cast_slice(&rescaled(bytes, rescaling)));
        } else if format == Format::F32 {
            to.add_singles(bytes);
        } else if format.is_float() {
            to.add_halves(bytes);
        } else {
            let parts = parse(format, scheme, &bytes[..length], half);
            to.add_codes(&parts);
            to.add_scales(&parts);
            if has_magnitude {
                bound = bound.max(span_bound(format, scheme, &parts));
            }
        }
    }
    if has_magnitude { magnitude(bound) } else { 1.0 }
}

/// A span of BF16, divided by its magnitude. That is exact for weights down to 2⁻³⁰ of the output's largest.
fn rescaled(bytes: &[u8], magnitude: f32) -> [f16; SPAN] {
    let halfwords = &bytes.as_chunks::<2>().0[..SPAN];
    let inverse = magnitude.recip();
    let float = |at: usize| f32::from_bits(u32::from(u16::from_le_bytes(halfwords[at])) << 16) * inverse;
    let mut halves = [f16::ZERO; SPAN];
    halves.convert_from_f32_slice(&from_fn::<f32, SPAN, _>(float));
    halves
}

fn repack_runs(layout: Layout, trellis: Trellis, band: &[u8], tile: &mut [u32]) {
    let size = trellis.run_halfwords();
    for (rings, codes) in
        band.chunks(SPAN / Trellis::SIDE * trellis.ring_bytes()).zip(tile.chunks_mut(4 * PAIRS * size))
    {
        for (nth, ring) in rings.chunks(trellis.ring_bytes()).enumerate() {
            for at in 0..PAIRS * size {
                let (own, halfword) = (nth % 2 * size + at % size, u32::from(Trellis::halfword(ring, at)));
                codes[layout.word_at(at / size, nth / 2, own / 2)] |= halfword << (16 - own % 2 * 16);
            }
        }
    }
}

/// One output's place in one span. Its words start as zeros, and are added to.
struct Span<'a> {
    layout: Layout,
    scheme: Scheme,
    lines: Lines,
    /// The halves of scales that are the span's own, and those that two spans share.
    scale_halves: [usize; 2],
    pair: usize,
    half: usize,
    /// Where each quarter's words lie in a record.
    places: [[u16; MAX_UNIT_WORDS]; 4],
    /// The lines of the span's record and of its shared scales.
    record_at: usize,
    shared_at: usize,
    tile: &'a mut [u32],
}

/// Every quarter, with each of its slots.
fn slots() -> impl Iterator<Item = (usize, usize)> {
    (0..4).flat_map(|quarter| (0..SLOTS).map(move |slot| (quarter, slot)))
}

impl<'a> Span<'a> {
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

    fn move_to(&mut self, span: usize) {
        self.record_at = self.lines.record_at(span);
        self.shared_at = self.lines.shared_at(span);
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

    fn add_singles(&mut self, bytes: &[u8]) {
        for (quarter, slot) in slots() {
            for word in 0..4 {
                let from = 4 * (4 * self.layout.input_quad(quarter, slot) + word);
                self.add(quarter, 4 * (2 * slot + self.half) + word, word_at(bytes, from));
            }
        }
    }

    /// A slot is both outputs' inputs 0 and 2, and then their inputs 1 and 3. That is the order in which codes unpack.
    fn add_halves(&mut self, bytes: &[u8]) {
        let bytes = &bytes[..2 * SPAN];
        slots().for_each(|(quarter, slot)| {
            let from = 8 * self.layout.input_quad(quarter, slot);
            let (early, late) = (word_at(bytes, from), word_at(bytes, from + 4));
            self.add(quarter, 4 * slot + self.half, early & 0xffff | late << 16);
            self.add(quarter, 4 * slot + 2 + self.half, early >> 16 | late & 0xffff_0000);
        });
    }

    fn add_codes(&mut self, parts: &Parts) {
        for quarter in 0..4 {
            let quads: [u32; SLOTS] = from_fn(|slot| parts.codes[self.layout.input_quad(quarter, slot)]);
            match self.scheme.packing {
                Packing::Fields { high, low: 0, .. } => self.add_plane(quarter, 0, high, quads),
                Packing::Fields { high, low, .. } => {
                    self.add_plane(quarter, 0, high, quads.map(|quad| quad >> low & (((1 << high) - 1) * LANES)));
                    self.add_plane(quarter, 2 * high, low, quads.map(|quad| quad & (((1 << low) - 1) * LANES)));
                }
                Packing::Signs => self.add_plane(quarter, 0, 1, quads),
                Packing::BaseThree if self.half == 0 => self.add_digits::<0>(quarter, quads),
                Packing::BaseThree => self.add_digits::<1>(quarter, quads),
                Packing::Levels => {
                    for (slot, quad) in quads.into_iter().enumerate() {
                        let bytes = quad | quad >> 4;
                        self.add(quarter, slot, (bytes & 0xff | bytes >> 8 & 0xff00) << (16 * self.half));
                    }
                }
                Packing::Points { width, .. } => {
                    (0..SLOTS).step_by(width / 4).for_each(|slot| self.add_point(parts, quarter, slot))
                }
                Packing::Floats(_) | Packing::Runs(_) => {}
            }
        }
    }

    /// Adds each slot's fields to a plane of `bits` that starts at `first_word`.
    #[inline(always)]
    fn add_plane(&mut self, quarter: usize, first_word: usize, bits: usize, quads: [u32; SLOTS]) {
        match bits {
            1 => self.add_fields::<1>(quarter, first_word, quads),
            2 => self.add_fields::<2>(quarter, first_word, quads),
            4 => self.add_fields::<4>(quarter, first_word, quads),
            _ => (0..SLOTS).for_each(|slot| self.add(quarter, first_word + 2 * slot + self.half, quads[slot])),
        }
    }

    /// The same, for fields so narrow that both outputs of a slot share a word.
    #[inline(always)]
    fn add_fields<const BITS: usize>(&mut self, quarter: usize, first_word: usize, quads: [u32; SLOTS]) {
        for (word, slots) in quads.chunks_exact(4 / BITS).enumerate() {
            let fields = slots.iter().fold(0, |earlier, quad| earlier << (2 * BITS) | quad);
            self.add(quarter, first_word + word, fields << (BITS * (1 - self.half)));
        }
    }

    /// A word has five of the unit's quads as digits in base three, and the last quad lies beside the scales.
    #[inline(always)]
    fn add_digits<const HALF: usize>(&mut self, quarter: usize, quads: [u32; SLOTS]) {
        let mut words = [0; 3];
        for (slot, quad) in quads.into_iter().enumerate() {
            match 2 * slot + HALF {
                15 => self.add_side(quarter, (quad | quad >> 6 | quad >> 12 | quad >> 18) & 0xff),
                nth => words[nth / 5] += quad * [81, 27, 9, 3, 1][nth % 5],
            }
        }
        words.into_iter().enumerate().for_each(|(word, digits)| self.add(quarter, word, digits));
    }

    /// The point that starts in this slot.
    fn add_point(&mut self, parts: &Parts, quarter: usize, slot: usize) {
        let packing @ Packing::Points { width, high_bits, signs } = self.scheme.packing else { return };
        let (input, nth) = (self.layout.input_quad(quarter, slot), 4 * slot / width);
        let (index, first) = (parts.codes[4 * input / width], self.half * packing.unit_words() / 2);
        self.add(quarter, first + nth / 4, (index & 0xff) << (nth % 4 * 8));

        let (sign_word, high) = (first + 8 / width, index >> 8 << (nth * high_bits));
        if signs == Signs::Even {
            self.add(quarter, sign_word, high << 28);
        } else {
            self.add_side(quarter, high << (self.half * packing.side_bits() / 2));
        }
        if signs != Signs::None && slot.is_multiple_of(2) {
            let size = if signs == Signs::Even { 7 } else { 8 };
            self.add(quarter, sign_word, u32::from(parts.signs[input / 2]) << (slot / 2 * size));
        }
        if packing.holds_scales() && slot == 0 {
            self.add(quarter, sign_word, u32::from(parts.fields[0][quarter]) << 28);
        }
    }

    fn add_scales(&mut self, parts: &Parts) {
        let scaling = self.scheme.scaling;
        let own_at = self.record_at + self.lines.codes;
        let shared_at = self.shared_at;
        let mut set =
            |line: usize, halfword: u16| self.tile[line * PAIRS + self.pair] |= u32::from(halfword) << (16 * self.half);
        let [own, shared] = self.scale_halves;
        (0..own).for_each(|nth| set(own_at + nth, parts.halves[nth]));
        (0..shared).for_each(|nth| set(shared_at + nth, parts.halves[nth]));
        if scaling.bits > 0 && !self.scheme.packing.holds_scales() {
            let mut string = 0u64;
            for (term, fields) in parts.fields.iter().enumerate().take(scaling.terms()) {
                for (run, &field) in fields.iter().enumerate().take(4 * scaling.parts()) {
                    let bit = scaling.field_bit(term, run % scaling.parts()) + run / scaling.parts() * scaling.bits;
                    string |= u64::from(field) << bit;
                }
            }
            (0..scaling.field_halfwords()).for_each(|nth| set(own_at + nth, (string >> (16 * nth)) as u16));
        }
    }
}
