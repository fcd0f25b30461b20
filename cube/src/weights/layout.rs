//! Where a matrix's weights lie on the device.
//!
//! A *tile* is 16 outputs and a *span* is 128 inputs. Within both, a unit takes one *pair* of outputs, `p` and `p + 8`,
//! and one *quarter* of the inputs: eight *slots* of four. That is a lane's share of a tensor core's operand, so weights
//! go from memory to the instruction without passing through shared memory.
//!
//! The unit's 16 quads of weights are numbered `2 · slot + half`, where `half` picks one of the pair. Codes are
//! packed so that a shift and a mask give a quad as four signed bytes. Scales lie in a plane of their own, a pair's in
//! one word.

use tensorweld_formats::Format;

pub(crate) const TILE: usize = 16;
pub(crate) const PAIRS: usize = TILE / 2;
pub(crate) const SPAN: usize = 128;
pub(crate) const QUARTER: usize = SPAN / 4;
pub(crate) const SLOTS: usize = QUARTER / 4;

/// How a format's weights are packed into words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Two's complement fields of this many bits. A word's first quad is in the top bits of its bytes.
    Fields(usize),
    /// One bit, set for −1.
    Signs,
    /// Five digits to a byte, as a fraction of 256. The 16th quad is a byte of two-bit digits beside the scales.
    BaseThree,
    /// Floats of this many bytes.
    Floats(usize),
}

/// The layout of a matrix of any height.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub format: Format,
    pub inputs: usize,
    /// Whether each quarter has two slots of every 32 inputs, as tensor cores need. If not, it has 32 in a row.
    pub interleaved: bool,
}

impl Layout {
    pub fn packing(self) -> Packing {
        match self.format {
            Format::F32 | Format::F16 | Format::BF16 => Packing::Floats(self.format.block_bytes()),
            Format::Q8_0 => Packing::Fields(8),
            Format::Q4_0 => Packing::Fields(4),
            Format::PQ2_0 | Format::Q2_0 | Format::Q2_0Legacy => Packing::Fields(2),
            Format::PTQ1_0 => Packing::BaseThree,
            Format::Q1_0 => Packing::Signs,
            other => unreachable!("the store refuses {other}"),
        }
    }

    /// What an unpacked byte is worth, in units of its block's scale. A power of two, so it costs no accuracy.
    pub fn byte_value(self) -> f32 {
        match self.packing() {
            // Levels −1 to 2 fit two signed bits once they are negated.
            Packing::Fields(2) => -1.0 / 64.0,
            Packing::Fields(4) => 1.0 / 16.0,
            Packing::Signs => 1.0 / 64.0,
            _ => 1.0,
        }
    }

    /// The last span is padded with zeros.
    pub fn spans(self) -> usize {
        self.inputs.div_ceil(SPAN)
    }

    /// The words of codes that a unit takes.
    pub fn unit_words(self) -> usize {
        match self.packing() {
            Packing::Fields(bits) => 2 * bits,
            Packing::Signs => 2,
            Packing::BaseThree => 3,
            Packing::Floats(bytes) => 16 * bytes,
        }
    }

    /// Where a unit's word lies among those of its tile and span. Memory is read in quads of words, with neighbouring
    /// pairs side by side. A unit with fewer than four words shares its quads with the other quarters.
    pub fn word_at(self, pair: usize, quarter: usize, word: usize) -> usize {
        match self.unit_words() {
            ..4 => 4 * (word * PAIRS + pair) + quarter,
            _ => 4 * ((word / 4 * 4 + quarter) * PAIRS + pair) + word % 4,
        }
    }

    /// Which of a span's 32 quads of inputs is in a slot.
    pub fn input_quad(self, quarter: usize, slot: usize) -> usize {
        if self.interleaved { slot / 2 * SLOTS + 2 * quarter + slot % 2 } else { quarter * SLOTS + slot }
    }

    /// The scales of one output in a span.
    pub fn blocks(self) -> usize {
        if self.format.is_float() { 0 } else { SPAN / self.format.block_weights() }
    }

    /// The words in the plane of scales for one pair and span. They are [`PAIRS`] apart.
    pub fn scale_words(self) -> usize {
        self.blocks() + usize::from(self.packing() == Packing::BaseThree)
    }

    /// The words of codes, and of scales, for one tile and span.
    pub fn span_words(self) -> [usize; 2] {
        [4 * PAIRS * self.unit_words(), PAIRS * self.scale_words()]
    }

    /// The bytes of codes, and of scales, for one tile.
    pub fn tile_bytes(self) -> [usize; 2] {
        self.span_words().map(|words| 4 * words * self.spans())
    }
}
