//! The layout of a repacked weight matrix on the device.
//!
//! A *tile* is 16 outputs, and a *K block* is 128 inputs. Within both, a unit (a thread) takes one *pair* of outputs,
//! `p` and `p + 8`, and one *quarter* of the inputs, which is eight *quads* of four. That is a lane's share of a tensor
//! core's operand.
//!
//! The unit's 16 quads of weights are numbered `2 · input quad + half`, where `half` picks one output of the pair.
//! Codes are packed so that a shift and a mask give a quad as four signed bytes.
//!
//! A tile is its K blocks in order. A K block's *record* is its codes, its scales, and any side bits. Scales that two K
//! blocks share lie between their records, so any run of K blocks is one contiguous copy. Outside the codes, memory is
//! *lines* with a word for each pair, and a word of scales has a halfword for each output of the pair.

use tensorweld_formats::Format;

use super::scheme::Scheme;

/// The number of outputs in a tile.
pub(crate) const TILE: usize = 16;
/// The number of pairs of outputs in a tile.
pub(crate) const PAIRS: usize = TILE / 2;
/// The number of inputs in a K block.
pub(crate) const K_BLOCK: usize = 128;
/// The number of a K block's inputs that one unit takes.
pub(crate) const QUARTER: usize = K_BLOCK / 4;
/// The number of quads of inputs in a quarter.
pub(crate) const QUARTER_QUADS: usize = QUARTER / 4;
/// The size of a line, which has a word for each pair of outputs.
pub(crate) const LINE_BYTES: usize = 4 * PAIRS;

/// Which kernels a matrix is arranged for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    /// The portable kernels. A quarter is 32 consecutive inputs, and neighbouring pairs lie side by side.
    Portable,
    /// Int8 tensor cores. Each quarter has two quads of every 32 inputs, and lanes lie in order.
    Int8,
    /// Half-precision tensor cores. A quarter is 32 consecutive inputs, so a lane needs few scales, and lanes lie in
    /// order. A last line has each output's *magnitude*: the upper halfword of the power of two by which its weights
    /// are divided to fit half precision. BF16 weights are stored so divided, as F16.
    F16,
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

    /// The number of K blocks in a row. The last is padded with zeros.
    pub fn k_blocks(self) -> usize {
        self.inputs.div_ceil(K_BLOCK)
    }

    /// The number of words of codes that a unit takes of each K block.
    pub fn unit_words(self) -> usize {
        self.scheme().packing.unit_words()
    }

    /// Whether its floats are stored divided by their output's magnitude.
    pub fn is_rescaled(self) -> bool {
        self.order == Order::F16 && self.format == Format::BF16
    }

    /// How many quads lie between those of neighbouring pairs, and between those of neighbouring quarters.
    pub fn quad_strides(self) -> (usize, usize) {
        if self.order == Order::Portable { (1, PAIRS) } else { (4, 1) }
    }

    /// Where one of a unit's words lies in its K block's record. Memory is read in quads of words. Words that do not
    /// fill a quad share one with the other quarters.
    pub fn word_at(self, pair: usize, quarter: usize, word: usize) -> usize {
        let (pair_stride, quarter_stride) = self.quad_strides();
        if word / 4 < self.unit_words() / 4 {
            4 * (word / 4 * 4 * PAIRS + pair * pair_stride + quarter * quarter_stride) + word % 4
        } else {
            4 * (word * PAIRS + pair) + quarter
        }
    }

    /// The index, among a K block's 32 quads of inputs, of a quarter's `nth_quad`.
    pub fn input_quad(self, quarter: usize, nth_quad: usize) -> usize {
        if self.order == Order::Int8 {
            nth_quad / 2 * QUARTER_QUADS + 2 * quarter + nth_quad % 2
        } else {
            quarter * QUARTER_QUADS + nth_quad
        }
    }

    /// The sizes of the parts of a K block's record.
    pub fn lines(self) -> Lines {
        let Scheme { packing, scaling, .. } = self.scheme();
        let [halves, shared] = scaling.halves();
        let fields = if packing.holds_scales() { 0 } else { scaling.field_halfwords() };
        Lines { codes: 4 * packing.unit_words(), own: halves + fields, side: packing.side_bits() / 8, shared }
    }

    /// The line that follows a tile's K blocks, which has the magnitudes in [`Order::F16`].
    pub fn magnitudes_at(self) -> usize {
        self.lines().record_at(self.k_blocks())
    }

    pub fn tile_bytes(self) -> usize {
        LINE_BYTES * (self.magnitudes_at() + usize::from(self.order == Order::F16))
    }
}

/// The parts of a tile, counted in lines.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lines {
    /// A K block's codes.
    pub codes: usize,
    /// The scales that belong to one K block.
    pub own: usize,
    /// The bits of a K block's codes that lie beside its scales.
    pub side: usize,
    /// The scales that two K blocks share.
    pub shared: usize,
}

impl Lines {
    /// The number of lines in a K block's record.
    pub fn record(self) -> usize {
        self.codes + self.own + self.side
    }

    /// The line at which a K block's record starts.
    pub fn record_at(self, k_block: usize) -> usize {
        k_block * self.record() + k_block.div_ceil(2) * self.shared
    }

    /// The line at which the scales start that a K block shares with its neighbour.
    pub fn shared_at(self, k_block: usize) -> usize {
        self.record_at(k_block / 2 * 2) + self.record()
    }

    /// The number of lines that a kernel must read for one K block, or for an even number of them that starts at an
    /// even one.
    pub fn run(self, k_blocks: usize) -> usize {
        self.record_at(k_blocks)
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
            for (order, magnitude) in [(Order::Portable, 0), (Order::Int8, 0), (Order::F16, 2)] {
                let bytes = Layout { format, inputs: 256, order }.tile_bytes();
                assert_eq!(bytes, TILE * (format.row_bytes(256) + extra + magnitude), "{format}");
            }
        }
    }
}
