//! Pools each block of tokens into a row. A unit takes one channel of one token, and sums its terms from the oldest.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;
use tensorweld_ops::Attend;

use super::banks::{Banking, Banks};
use super::table::Table;
use crate::definition::{Definition, Kernel, UNITS};

/// Its buffers are the table, the anchor's operands and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Blocks {
    pub block: usize,
    pub parts: usize,
    pub width: usize,
    pub recent: Banking,
}

impl Blocks {
    /// For each token.
    pub fn cubes(&self) -> usize {
        self.width.div_ceil(UNITS)
    }

    /// The tokens that make a row.
    fn span(self) -> usize {
        self.parts * self.block
    }

    /// The floats of a token's values, or of its scores.
    fn row(self) -> usize {
        self.parts * self.width
    }

    fn ring(self) -> usize {
        self.recent.item_bytes / (2 * 4 * self.row())
    }
}

impl Kernel for Blocks {
    fn name(&self) -> &'static str {
        "pool"
    }

    fn describe(&self) -> String {
        format!("{} tokens, a channel to a unit", self.span())
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let [values, scores, bias] = [Access::Read, Access::Read, Access::Constant].map(|it| definition.buffer(it));
        let (recent, y) = (Banks::declare(definition, self.recent, Access::Write), definition.buffer(Access::Write));
        pool::expand(definition.scope(), table, values, scores, bias, recent, y, *self);
    }
}

/// Position `p` is row `p mod ring` of the recent ones. A segment's first token does all the work that touches those.
#[cube]
fn pool(
    table: &Table,
    values: &Array<f32>,
    scores: &Array<f32>,
    bias: &Array<f32>,
    recent: &mut Banks<f32>,
    y: &mut Array<f32>,
    #[comptime] kernel: Blocks,
) {
    let (row, channel) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    if channel >= kernel.width {
        terminate!();
    }
    let (before, remaining, position, slot) =
        (table.before(row), table.remaining(row), table.position(row), table.slot(row));
    let (span, length, ring) = (comptime![kernel.span()], comptime![kernel.row()], comptime![kernel.ring()]);
    for nth in 0..select(before == 0, remaining.min(span), select(before < span, 0usize, 1usize)) {
        let (end, mut result) = (position + nth + 1, 0.0f32);
        if end % kernel.block == 0 {
            let (mut peak, mut mass, mut sum) = (Attend::NO_SCORE.runtime(), 0.0f32.runtime(), 0.0f32.runtime());
            for term in span - end.min(span)..span {
                let (age, at) = (span - 1 - term, term / kernel.block * kernel.width + channel);
                let (mut value, mut score) = (0.0f32.runtime(), bias[term % kernel.block * length + at]);
                if before + nth >= age {
                    value += values[(row + nth - age) * length + at];
                    score += scores[(row + nth - age) * length + at];
                } else {
                    let kept = (end - 1 - age) % ring * 2 * length + at;
                    value += recent.read(slot, kept);
                    score += recent.read(slot, kept + length);
                }
                let highest = peak.max(score);
                let (old, new) = ((peak - highest).exp(), (score - highest).exp());
                mass = fma(mass, old, new);
                sum = fma(sum, old, value * new);
                peak = highest;
            }
            result = sum / mass;
        }
        y[(row + nth) * kernel.width + channel] = result;
    }
    if before == 0 {
        for nth in remaining - remaining.min(span - 1 + table.drafts(row))..remaining {
            for at in range_stepped(channel, length, kernel.width) {
                let (kept, own) = ((position + nth) % ring * 2 * length + at, (row + nth) * length + at);
                recent.write(slot, kept, values[own]);
                recent.write(slot, kept + length, scores[own]);
            }
        }
    }
}
