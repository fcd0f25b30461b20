//! Where a matrix's weights lie on the device.
//!
//! A *tile* is 16 outputs and a *span* is 128 inputs. Within both, a unit takes one *pair* of outputs, `p` and `p + 8`,
//! and one *quarter* of the inputs: eight *slots* of four. That is a lane's share of a tensor core's operand, so weights
//! go from memory to the instruction without passing through shared memory.
//!
//! The unit's 16 quads of weights are numbered `2 · slot + half`, where `half` picks one of the pair. Codes are
//! packed so that a shift and a mask give a quad as four signed bytes. Scales lie in a plane of their own, where each
//! word has a halfword for both outputs of a pair.

use tensorweld_formats::Format;

use super::scheme::Scheme;

pub(crate) const TILE: usize = 16;
pub(crate) const PAIRS: usize = TILE / 2;
pub(crate) const SPAN: usize = 128;
pub(crate) const QUARTER: usize = SPAN / 4;
pub(crate) const SLOTS: usize = QUARTER / 4;

/// The layout of a matrix of any height.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub format: Format,
    pub inputs: usize,
    /// Whether each quarter has two slots of every 32 inputs, as tensor cores need. If not, it has 32 in a row.
    pub interleaved: bool,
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

    /// Where one of a unit's `words` lies among those of its tile and span. Memory is read in quads of words, with
    /// neighbouring pairs side by side. Words that do not fill a quad share one with the other quarters.
    pub fn word_at(words: usize, pair: usize, quarter: usize, word: usize) -> usize {
        if word / 4 < words / 4 {
            4 * ((word / 4 * 4 + quarter) * PAIRS + pair) + word % 4
        } else {
            4 * (word * PAIRS + pair) + quarter
        }
    }

    /// Which of a span's 32 quads of inputs is in a slot.
    pub fn input_quad(self, quarter: usize, slot: usize) -> usize {
        if self.interleaved { slot / 2 * SLOTS + 2 * quarter + slot % 2 } else { quarter * SLOTS + slot }
    }

    pub fn scale_plane(self) -> ScalePlane {
        let Scheme { packing, scaling, .. } = self.scheme();
        let ([halves, shared], fields) =
            (scaling.halves(), if packing.holds_scales() { 0 } else { scaling.field_halfwords() });
        ScalePlane { shared, own: halves + fields, side: packing.side_bits() / 8 }
    }

    /// The words that a unit holds for a span: its packed codes, and its scales.
    pub fn loaded_words(self) -> [usize; 2] {
        let (packing, plane) = (self.scheme().packing, self.scale_plane());
        [
            packing.unit_words() + usize::from(plane.side > 0),
            plane.shared + plane.own + usize::from(packing.holds_scales()),
        ]
    }

    /// The bytes of codes, and of scales, for one tile.
    pub fn tile_bytes(self) -> [usize; 2] {
        let ScalePlane { shared, own, side } = self.scale_plane();
        let words = [4 * self.unit_words() * self.spans(), (own + side) * self.spans() + shared * self.spans() / 2];
        words.map(|words| 4 * PAIRS * words)
    }
}

/// A pair's words in a tile's plane of scales, which are [`PAIRS`] apart. Each two spans have the words that they share,
/// and then each has its own scales and its side bits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ScalePlane {
    pub shared: usize,
    pub own: usize,
    pub side: usize,
}

impl ScalePlane {
    pub fn shared_at(self, span: usize) -> usize {
        span / 2 * (self.shared + 2 * (self.own + self.side))
    }

    pub fn own_at(self, span: usize) -> usize {
        self.shared_at(span) + self.shared + span % 2 * (self.own + self.side)
    }

    pub fn side_at(self, span: usize) -> usize {
        self.own_at(span) + self.own
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_take_the_room_that_they_took_in_the_file() {
        for format in Format::all() {
            let bytes: usize = Layout { format, inputs: 256, interleaved: true }.tile_bytes().iter().sum();
            let extra = match format {
                Format::IQ1_S => 4,
                Format::IQ1_M | Format::IQ4_XS => 2,
                _ => 0,
            };
            assert_eq!(bytes, TILE * (format.row_bytes(256) + extra), "{format}");
        }
    }
}
