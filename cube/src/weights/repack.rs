//! Rearranges a file's rows into the device's [`Layout`], losing nothing.

use tensorweld_formats::Trellis;

use super::layout::{Layout, PAIRS, SLOTS, SPAN};
use super::parse::{LANES, Parts, parse, word_at};
use super::scheme::{Packing, Scheme, Signs};

/// Fills one tile's codes and scales from up to 16 rows as the file has them. What is missing counts as zero.
pub(super) fn repack_tile(layout: Layout, rows: &[u8], codes: &mut [u32], scales: &mut [u32]) {
    let (format, scheme, span_words) = (layout.format, layout.scheme(), 4 * PAIRS * layout.unit_words());
    let spans_at_once = format.block_weights().div_ceil(SPAN);
    let (length, mut padded) = (format.row_bytes(spans_at_once * SPAN), [0; 4 * SPAN]);
    codes.fill(0);
    scales.fill(0);
    if let Packing::Runs(trellis) = scheme.packing {
        return repack_runs(trellis, rows, codes);
    }
    for (output, row) in rows.chunks(format.row_bytes(layout.inputs)).enumerate() {
        for (span, codes) in codes.chunks_mut(span_words).enumerate() {
            let mut bytes = &row[span / spans_at_once * length..];
            if bytes.len() < length {
                padded[..bytes.len()].copy_from_slice(bytes);
                bytes = &padded;
            }
            let mut to = Span { layout, scheme, pair: output % PAIRS, half: output / PAIRS, span, codes, scales };
            if let Packing::Floats(size) = scheme.packing {
                to.add_floats(size, bytes);
            } else {
                let parts = parse(format, scheme, &bytes[..length], span % spans_at_once);
                to.add_codes(&parts);
                to.add_scales(&parts);
            }
        }
    }
    if scheme.packing == Packing::BaseThree {
        // Each byte's five digits become a fraction of 256, from which multiplications take them in turn.
        for byte in bytemuck::cast_slice_mut::<u32, u8>(codes) {
            *byte = (u16::from(*byte) * 256).div_ceil(243) as u8;
        }
    }
}

fn repack_runs(trellis: Trellis, band: &[u8], codes: &mut [u32]) {
    let size = trellis.run_halfwords();
    for (rings, codes) in
        band.chunks(SPAN / Trellis::SIDE * trellis.ring_bytes()).zip(codes.chunks_mut(4 * PAIRS * size))
    {
        for (nth, ring) in rings.chunks(trellis.ring_bytes()).enumerate() {
            for at in 0..PAIRS * size {
                let (own, halfword) = (nth % 2 * size + at % size, u32::from(Trellis::halfword(ring, at)));
                codes[Layout::word_at(size, at / size, nth / 2, own / 2)] |= halfword << (16 - own % 2 * 16);
            }
        }
    }
}

/// One output's place in one span. Its words start as zeros, and are added to.
struct Span<'a> {
    layout: Layout,
    scheme: Scheme,
    pair: usize,
    half: usize,
    span: usize,
    /// Of the span.
    codes: &'a mut [u32],
    /// Of the tile.
    scales: &'a mut [u32],
}

/// Every quarter, with each of its slots.
fn slots() -> impl Iterator<Item = (usize, usize)> {
    (0..4).flat_map(|quarter| (0..SLOTS).map(move |slot| (quarter, slot)))
}

impl Span<'_> {
    fn add(&mut self, quarter: usize, word: usize, bits: u32) {
        self.codes[Layout::word_at(self.scheme.packing.unit_words(), self.pair, quarter, word)] += bits;
    }

    /// Adds to a unit's bits beside the scales.
    fn add_side(&mut self, quarter: usize, bits: u32) {
        let bit = quarter * self.scheme.packing.side_bits();
        let word = self.layout.scale_plane().side_at(self.span) + bit / 32;
        self.scales[word * PAIRS + self.pair] += bits << (bit % 32);
    }

    fn add_floats(&mut self, size: usize, bytes: &[u8]) {
        for (quarter, slot) in slots() {
            for word in 0..size {
                let from = 4 * (self.layout.input_quad(quarter, slot) * size + word);
                self.add(quarter, (2 * slot + self.half) * size + word, word_at(bytes, from));
            }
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
        let (scaling, plane) = (self.scheme.scaling, self.layout.scale_plane());
        let mut set = |word: usize, halfword: u16| {
            self.scales[word * PAIRS + self.pair] |= u32::from(halfword) << (16 * self.half)
        };
        let [own, shared] = scaling.halves();
        (0..own).for_each(|nth| set(plane.own_at(self.span) + nth, parts.halves[nth]));
        (0..shared).for_each(|nth| set(plane.shared_at(self.span) + nth, parts.halves[nth]));
        if scaling.bits > 0 && !self.scheme.packing.holds_scales() {
            let mut string = 0u64;
            for (term, fields) in parts.fields.iter().enumerate().take(scaling.terms()) {
                for (run, &field) in fields.iter().enumerate().take(4 * scaling.parts()) {
                    let bit = scaling.field_bit(term, run % scaling.parts()) + run / scaling.parts() * scaling.bits;
                    string |= u64::from(field) << bit;
                }
            }
            (0..scaling.field_halfwords())
                .for_each(|nth| set(plane.own_at(self.span) + nth, (string >> (16 * nth)) as u16));
        }
    }
}
