//! Rearranges a file's rows into the device's [`Layout`].

use half::f16;
use half::slice::HalfFloatSliceExt;
use tensorweld_formats::{Format, Trellis};

use super::layout::{Layout, Lines, Order, PAIRS, SLOTS, SPAN};
use super::magnitude::{largest_float, magnitude, span_bound};
use super::parse::{LANES, Parts, parse, word_at};
use super::scheme::{Packing, Scheme, Signs};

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
    let (format, scheme) = (layout.format, layout.scheme());
    let has_magnitude = layout.order == Order::Halves && format != Format::F16;
    let spans_at_once = format.block_weights().div_ceil(SPAN);
    let length = format.row_bytes(spans_at_once * SPAN);
    let mut padded = [0; 4 * SPAN];
    let mut bound = if has_magnitude && format.is_float() { largest_float(format, row) } else { 0.0 };
    for span in 0..layout.spans() {
        let mut bytes = &row[span / spans_at_once * length..];
        if bytes.len() < length {
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = &padded;
        }
        let lines = layout.lines();
        let mut to = Span { layout, scheme, lines, pair: output % PAIRS, half: output / PAIRS, span, tile };
        if layout.is_rescaled() {
            to.add_halves(bytemuck::cast_slice(&rescaled(bytes, magnitude(bound))));
        } else if format == Format::F32 {
            to.add_singles(bytes);
        } else if format.is_float() {
            to.add_halves(bytes);
        } else {
            let parts = parse(format, scheme, &bytes[..length], span % spans_at_once);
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
    let (halfwords, inverse) = (&bytes.as_chunks::<2>().0[..SPAN], magnitude.recip());
    let float = |at: usize| f32::from_bits(u32::from(u16::from_le_bytes(halfwords[at])) << 16) * inverse;
    let mut halves = [f16::ZERO; SPAN];
    halves.convert_from_f32_slice(&std::array::from_fn::<f32, SPAN, _>(float));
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
    pair: usize,
    half: usize,
    span: usize,
    tile: &'a mut [u32],
}

/// Every quarter, with each of its slots.
fn slots() -> impl Iterator<Item = (usize, usize)> {
    (0..4).flat_map(|quarter| (0..SLOTS).map(move |slot| (quarter, slot)))
}

impl Span<'_> {
    fn add(&mut self, quarter: usize, word: usize, bits: u32) {
        self.tile[self.lines.record_at(self.span) * PAIRS + self.layout.word_at(self.pair, quarter, word)] += bits;
    }

    /// Adds to a unit's bits beside the scales.
    fn add_side(&mut self, quarter: usize, bits: u32) {
        let bit = quarter * self.scheme.packing.side_bits();
        let line = self.lines.record_at(self.span) + self.lines.codes + self.lines.own + bit / 32;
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
        for (quarter, slot) in slots() {
            let from = 8 * self.layout.input_quad(quarter, slot);
            let (early, late) = (word_at(bytes, from), word_at(bytes, from + 4));
            self.add(quarter, 4 * slot + self.half, early & 0xffff | late << 16);
            self.add(quarter, 4 * slot + 2 + self.half, early >> 16 | late & 0xffff_0000);
        }
    }

    fn add_codes(&mut self, parts: &Parts) {
        for (quarter, slot) in slots() {
            let (input, nth) = (self.layout.input_quad(quarter, slot), 2 * slot + self.half);
            let (quad, packing) = (parts.codes[input], self.scheme.packing);
            let mut add_plane = |first_word: usize, bits: usize, fields: u32| {
                self.add(quarter, first_word + nth * bits / 8, fields << (8 - bits - nth * bits % 8));
            };
            match packing {
                Packing::Fields { high, low: 0, .. } => add_plane(0, high, quad),
                Packing::Fields { high, low, .. } => {
                    add_plane(0, high, quad >> low & (((1 << high) - 1) * LANES));
                    add_plane(2 * high, low, quad & (((1 << low) - 1) * LANES));
                }
                Packing::Signs => add_plane(0, 1, quad),
                Packing::BaseThree if nth < 15 => self.add(quarter, nth / 5, quad * [81, 27, 9, 3, 1][nth % 5]),
                Packing::BaseThree => self.add_side(quarter, (quad | quad >> 6 | quad >> 12 | quad >> 18) & 0xff),
                Packing::Levels => {
                    let bytes = quad | quad >> 4;
                    self.add(quarter, slot, (bytes & 0xff | bytes >> 8 & 0xff00) << (16 * self.half));
                }
                Packing::Points { width, .. } if (4 * slot).is_multiple_of(width) => {
                    self.add_point(parts, quarter, slot)
                }
                Packing::Points { .. } | Packing::Floats(_) | Packing::Runs(_) => {}
            }
        }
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
        let own_at = self.lines.record_at(self.span) + self.lines.codes;
        let shared_at = self.lines.shared_at(self.span);
        let mut set =
            |line: usize, halfword: u16| self.tile[line * PAIRS + self.pair] |= u32::from(halfword) << (16 * self.half);
        let [own, shared] = scaling.halves();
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
