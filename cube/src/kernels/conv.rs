//! The causal convolution. A unit takes one channel of one token, and sums its taps from the oldest.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::{MOST_TENTATIVE, Rows};

use super::banks::{Banking, Banks};
use super::table::Table;
use crate::definition::{Definition, Kernel, Start, UNITS};
use crate::intrinsics::await_inputs;

/// Its buffers are the table, the signal, the taps, the history and the result.
#[derive(Debug)]
pub(crate) struct Conv {
    pub channels: usize,
    pub taps: usize,
    pub spacing: usize,
    pub history: Banking,
}

impl Conv {
    /// For each token.
    pub fn cubes(&self) -> usize {
        self.channels.div_ceil(UNITS)
    }
}

impl Kernel for Conv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn describe(&self) -> String {
        format!("{} taps, a channel to a unit", self.taps)
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let (x, taps) = (definition.buffer(Access::Read), definition.buffer(Access::Constant));
        let history = Banks::declare(definition, self.history, Access::Write);
        let y = definition.buffer(Access::Write);
        conv::expand(
            definition.scope(),
            table,
            x,
            taps,
            history,
            y,
            self.channels,
            (self.taps - 1) * self.spacing,
            self.spacing,
        );
    }
}

/// Position `p` is row `p mod ring` of the history. A segment's first token does all the work that touches it.
#[cube]
fn conv(
    table: &Table,
    x: &Array<f32>,
    taps: &Array<f32>,
    history: &mut Banks<f32>,
    y: &mut Array<f32>,
    #[comptime] channels: usize,
    #[comptime] kept: usize,
    #[comptime] spacing: usize,
) {
    let (row, channel) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    if channel >= channels {
        terminate!();
    }
    let (before, remaining, position, slot) =
        (table.before(row), table.remaining(row), table.position(row), table.slot(row));
    let ring = comptime![kept + MOST_TENTATIVE];
    let count = select(before == 0, remaining.min(kept), select(before < kept, 0usize, 1usize));
    // The taps, and the history from its oldest row.
    let (mut weights, mut past) = (Sequence::<f32>::new(), Array::<f32>::new(comptime![kept + 1]));
    #[unroll]
    for tap in 0..comptime![kept + 1] {
        if comptime![tap % spacing == 0] {
            weights.push(taps[comptime![tap / spacing * channels] + channel]);
        }
        past[tap] = 0.0;
        if tap < kept && before == 0 && position + tap >= kept {
            past[tap] = history.read(slot, (position + tap - kept) % ring * channels + channel);
        }
    }
    await_inputs();
    for nth in 0..count {
        let mut sum = 0.0f32;
        #[unroll]
        for tap in 0..comptime![kept + 1] {
            if comptime![tap % spacing == 0] {
                let (age, mut value) = (comptime![kept - tap], past[tap]);
                if before + nth >= age {
                    value = x[(row + nth - age) * channels + channel];
                }
                sum = fma(value, weights[comptime![tap / spacing]], sum);
            }
            past[tap] = past[comptime![kept.min(tap + 1)]];
        }
        y[(row + nth) * channels + channel] = sum;
    }
    if before == 0 {
        for nth in remaining - remaining.min(kept + table.tentative(row))..remaining {
            history.write(slot, (position + nth) % ring * channels + channel, x[(row + nth) * channels + channel]);
        }
    }
}
