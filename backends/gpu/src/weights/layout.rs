//! Where a matrix's weights lie on the device.
//!
//! A *tile* is 16 outputs and a *span* is 128 inputs. Within both, a unit takes one *pair* of outputs, `p` and `p + 8`,
//! and one *quarter* of the inputs: eight *slots* of four. That is a lane's share of a tensor core's operand.
//!
//! The unit's 16 quads of weights are numbered `2 · slot + half`, where `half` picks one of the pair. Codes are
//! packed so that a shift and a mask give a quad as four signed bytes.
//!
//! A tile is its spans in order. A span's *record* is its codes, its scales, and any side bits. Scales that two spans
//! share lie between their records, so any run of spans is one copy. Outside the codes, memory is *lines* of a word for
//! each pair, and a word of scales has a halfword for both outputs.

use tensorweld_formats::Format;

use super::scheme::Scheme;

pub(crate) const TILE: usize = 16;
pub(crate) const PAIRS: usize = TILE / 2;
pub(crate) const SPAN: usize = 128;
pub(crate) const QUARTER: usize = SPAN / 4;
pub(crate) const SLOTS: usize = QUARTER / 4;
pub(crate) const LINE_BYTES: usize = 4 * PAIRS;

/// Which kernels a matrix is arranged for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    /// The portable ones. A quarter is 32 inputs in a row, and neighbouring pairs lie side by side.
    Portable,
    /// Tensor cores that multiply bytes. Each quarter has two slots of every 32 inputs, and lanes lie in order.
    Bytes,
    /// Tensor cores that multiply halves. A quarter is 32 inputs in a row, so a lane needs few scales, and lanes lie in
    /// order. A last line has each output's *magnitude*: the upper halfword of the power of two by which its weights are
    /// divided to fit half precision. BF16 weights are stored so divided, as F16.
    Halves,
}

/// The layout of a matrix of any height.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub format: Format,
    pub inputs: usize,
    pub order: Order,
}

impl Layout {
    pub fn scheme(self) -> Scheme {
        Scheme::of(self.format)
    }

    /// The last span is padded with zeros.
    pub fn spans(self) -> usize {
        self.inputs.div_ceil(SPAN)
    }

    /// The words of codes that a unit takes.
    pub fn unit_words(self) -> usize {
        self.scheme().packing.unit_words()
    }

    /// Whether its floats are stored divided by their output's magnitude.
    pub fn is_rescaled(self) -> bool {
        self.order == Order::Halves && self.format == Format::BF16
    }

    /// How many quads lie between those of neighbouring pairs, and between those of neighbouring quarters.
    pub fn quad_strides(self) -> (usize, usize) {
        if self.order == Order::Portable { (1, PAIRS) } else { (4, 1) }
    }

    /// Where one of a unit's words lies in its span's record. Memory is read in quads of words. Words that do not fill a
    /// quad share one with the other quarters.
    pub fn word_at(self, pair: usize, quarter: usize, word: usize) -> usize {
        let (pair_stride, quarter_stride) = self.quad_strides();
        if word / 4 < self.unit_words() / 4 {
            4 * (word / 4 * 4 * PAIRS + pair * pair_stride + quarter * quarter_stride) + word % 4
        } else {
            4 * (word * PAIRS + pair) + quarter
        }
    }

    /// Which of a span's 32 quads of inputs is in a slot.
    pub fn input_quad(self, quarter: usize, slot: usize) -> usize {
        if self.order == Order::Bytes { slot / 2 * SLOTS + 2 * quarter + slot % 2 } else { quarter * SLOTS + slot }
    }

    pub fn lines(self) -> Lines {
        let Scheme { packing, scaling, .. } = self.scheme();
        let [halves, shared] = scaling.halves();
        let fields = if packing.holds_scales() { 0 } else { scaling.field_halfwords() };
        Lines { codes: 4 * packing.unit_words(), own: halves + fields, side: packing.side_bits() / 8, shared }
    }

    /// The line that follows a tile's spans.
    pub fn magnitudes_at(self) -> usize {
        self.lines().record_at(self.spans())
    }

    pub fn tile_bytes(self) -> usize {
        LINE_BYTES * (self.magnitudes_at() + usize::from(self.order == Order::Halves))
    }
}

/// The parts of a tile, counted in lines.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lines {
    /// A span's codes.
    pub codes: usize,
    /// The scales that belong to one span.
    pub own: usize,
    /// The bits of a span's codes that lie beside its scales.
    pub side: usize,
    /// The scales that two spans share.
    pub shared: usize,
}

impl Lines {
    pub fn record(self) -> usize {
        self.codes + self.own + self.side
    }

    pub fn record_at(self, span: usize) -> usize {
        span * self.record() + span.div_ceil(2) * self.shared
    }

    pub fn shared_at(self, span: usize) -> usize {
        self.record_at(span / 2 * 2) + self.record()
    }

    /// What a kernel must read for one span, or for an even number from an even one.
    pub fn run(self, spans: usize) -> usize {
        self.record_at(spans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_take_the_room_that_they_took_in_the_file() {
        for format in Format::all() {
            let extra = match format {
                Format::IQ1_S => 4,
                Format::IQ1_M | Format::IQ4_XS => 2,
                _ => 0,
            };
            for (order, magnitude) in [(Order::Portable, 0), (Order::Bytes, 0), (Order::Halves, 2)] {
                let bytes = Layout { format, inputs: 256, order }.tile_bytes();
                assert_eq!(bytes, TILE * (format.row_bytes(256) + extra + magnitude), "{format}");
            }
        }
    }
}
