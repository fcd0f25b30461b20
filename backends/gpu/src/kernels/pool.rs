//! The pooling that compresses a KV cache: the last token of each block gets a softmax-weighted mean of the tokens in a
//! window that ends there.
//!
//! A unit takes one channel of one token, and runs an online softmax over the window from the oldest token.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;
use tensorweld_ops::Attend;

use super::banks::{Banking, Banks};
use super::batch_table::BatchTable;
use crate::definition::{Definition, Kernel, UNITS};

/// The pooling kernel. Its buffers are the batch table, the values, the scores, the bias, the ring of recent tokens and
/// the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pool {
    /// The tokens of a block.
    pub block: usize,
    /// The blocks in a window. A token has separate values and scores for each.
    pub parts: usize,
    /// The channels of a result.
    pub width: usize,
    /// The ring of each sequence's recent values and scores.
    pub recent: Banking,
}

impl Pool {
    /// The cubes for each token.
    pub fn cubes(&self) -> usize {
        self.width.div_ceil(UNITS)
    }

    /// The tokens that are pooled into one row.
    fn window(self) -> usize {
        self.parts * self.block
    }

    /// The floats of a token's values, or of its scores.
    fn row_width(self) -> usize {
        self.parts * self.width
    }

    /// The tokens that the ring holds.
    fn ring_rows(self) -> usize {
        self.recent.item_bytes / (2 * 4 * self.row_width())
    }
}

impl Kernel for Pool {
    fn name(&self) -> &'static str {
        "pool"
    }

    fn describe(&self) -> String {
        format!("{} tokens, one channel per unit", self.window())
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let values = definition.buffer(Access::Read);
        let scores = definition.buffer(Access::Read);
        let bias = definition.buffer(Access::Constant);
        let recent = Banks::declare(definition, self.recent, Access::Write);
        let output = definition.buffer(Access::Write);
        pool::expand(definition.scope(), table, values, scores, bias, recent, output, *self);
    }
}

/// Position `p` is row `p mod ring_rows` of the ring. The cube of a segment's first token does all the work that
/// touches the ring: it pools for every token whose window reaches before the segment, and then stores the segment's
/// last tokens.
#[cube]
fn pool(
    table: &BatchTable,
    values: &Array<f32>,
    scores: &Array<f32>,
    bias: &Array<f32>,
    recent: &mut Banks<f32>,
    output: &mut Array<f32>,
    #[comptime] kernel: Pool,
) {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let channel = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    if channel >= kernel.width {
        terminate!();
    }
    let index_in_segment = table.index_in_segment(row);
    let remaining = table.remaining_in_segment(row);
    let position = table.position(row);
    let slot = table.slot(row);
    let window = comptime![kernel.window()];
    let row_width = comptime![kernel.row_width()];
    let ring_rows = comptime![kernel.ring_rows()];
    for ahead in
        0..select(index_in_segment == 0, remaining.min(window), select(index_in_segment < window, 0usize, 1usize))
    {
        let end = position + ahead + 1;
        let mut result = 0.0f32;
        if end % kernel.block == 0 {
            let mut row_max = Attend::NO_SCORE.runtime();
            let mut row_sum = 0.0f32.runtime();
            let mut weighted_sum = 0.0f32.runtime();
            for term in window - end.min(window)..window {
                let age = window - 1 - term;
                let column = term / kernel.block * kernel.width + channel;
                let position_bias = bias[term % kernel.block * row_width + column];
                let mut value = 0.0f32.runtime();
                let mut score = position_bias;
                if index_in_segment + ahead >= age {
                    value += values[(row + ahead - age) * row_width + column];
                    score += scores[(row + ahead - age) * row_width + column];
                } else {
                    let ring_offset = (end - 1 - age) % ring_rows * 2 * row_width + column;
                    value += recent.read(slot, ring_offset);
                    score += recent.read(slot, ring_offset + row_width);
                }
                let new_max = row_max.max(score);
                let old_scale = (row_max - new_max).exp();
                let new_scale = (score - new_max).exp();
                row_sum = fma(row_sum, old_scale, new_scale);
                weighted_sum = fma(weighted_sum, old_scale, value * new_scale);
                row_max = new_max;
            }
            result = weighted_sum / row_sum;
        }
        output[(row + ahead) * kernel.width + channel] = result;
    }
    if index_in_segment == 0 {
        for ahead in remaining - remaining.min(window - 1 + table.drafts(row))..remaining {
            for column in range_stepped(channel, row_width, kernel.width) {
                let ring_offset = (position + ahead) % ring_rows * 2 * row_width + column;
                let row_offset = (row + ahead) * row_width + column;
                recent.write(slot, ring_offset, values[row_offset]);
                recent.write(slot, ring_offset + row_width, scores[row_offset]);
            }
        }
    }
}
