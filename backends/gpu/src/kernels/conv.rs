//! The causal convolution, which row programs compute as they read it. A unit takes a quad of channels of one token, and
//! sums its taps from the oldest.
//!
//! Position `p` is row `p mod ring` of the history. The ring holds the rows that a segment reads and a few more, so in a
//! step of a few rows, one launch can read it and write it. In a longer step [`Remember`] writes it afterwards.

use cubecl::prelude::*;
use tensorweld_codegen::Bucket;
use tensorweld_driver::Access;
use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::banks::{Banking, Banks};
use super::quads::{quad_of_run, view};
use super::table::Table;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;

/// The rows of a ring of recent tokens, besides those that are read.
pub(crate) const SPARE_ROWS: usize = Bucket::SMALL_BATCH;
const _: () = assert!(MAX_DRAFT_TOKENS <= SPARE_ROWS);
/// The rows that a unit requests before it writes any to the history.
const ROWS_IN_FLIGHT: usize = 4;

/// The sizes of a convolution.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conv {
    pub channels: usize,
    pub taps: usize,
    pub spacing: usize,
    pub history: Banking,
}

impl Conv {
    /// The cubes that write a segment's history.
    pub fn cubes(self) -> usize {
        self.quads().div_ceil(UNITS)
    }

    fn quads(self) -> usize {
        self.channels.div_ceil(4)
    }

    /// How many tokens back a tap reaches.
    fn age(self, tap: usize) -> usize {
        (self.taps - 1 - tap) * self.spacing
    }

    fn ring(self) -> usize {
        self.age(0) + SPARE_ROWS
    }
}

/// A convolution's buffers: the signal, the taps and the history.
#[derive(CubeType)]
pub(crate) struct Convolver {
    signal: Array<Quad<f32>>,
    taps: Array<Quad<f32>>,
    history: Banks<Quad<f32>>,
    #[cube(comptime)]
    conv: Conv,
}

impl Convolver {
    pub fn declare(definition: &mut Definition, conv: Conv) -> ConvolverExpand {
        let signal = definition.buffer(Access::Read);
        let taps = definition.buffer(Access::Constant);
        ConvolverExpand { signal, taps, history: Banks::declare(definition, conv.history, Access::Write), conv }
    }
}

/// What a quad of the result needs that earlier launches do not write.
#[derive(CubeType)]
pub(crate) struct Prefetched {
    /// The tokens of its segment before this one.
    before: usize,
    /// For each tap, its weights and then what the history has for it.
    pub quads: Sequence<Quad<f32>>,
}

#[cube]
impl Convolver {
    fn place(&self, position: usize, quad: usize) -> usize {
        position % comptime![self.conv.ring()] * comptime![self.conv.quads()] + quad
    }

    fn read(&self, buffer: &Array<Quad<f32>>, row: usize, quad: usize) -> Quad<f32> {
        let conv = comptime![self.conv];
        quad_of_run::<f32>(&view::<f32>(buffer), row, quad, conv.channels, comptime![conv.quads()])
    }

    /// It may come before the wait for earlier launches.
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn prefetch(&self, table: &Table, row: usize, quad: usize) -> Prefetched {
        let before = table.before(row);
        let slot = table.slot(row);
        let position = table.position(row);
        let mut fetched = Sequence::<Quad<f32>>::new();
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            let age = comptime![self.conv.age(tap)];
            let mut past = Quad::new(0.0f32);
            if comptime![age > 0] && before < age && position >= age {
                past = self.history.read(slot, self.place(position - age, quad));
            }
            fetched.push(self.read(&self.taps, tap, quad));
            fetched.push(past);
        }
        Prefetched { before, quads: fetched }
    }

    /// A quad of the result.
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn convolve(&self, row: usize, quad: usize, fetched: &Prefetched) -> Quad<f32> {
        let mut values = Sequence::<Quad<f32>>::new();
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            let age = comptime![self.conv.age(tap)];
            let own = self.read(&self.signal, row - fetched.before.min(age), quad);
            values.push(select(fetched.before < age, fetched.quads[comptime![2 * tap + 1]], own));
        }
        let mut sums = Quad::new(0.0f32);
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            sums = fma(values[tap], fetched.quads[comptime![2 * tap]], sums);
        }
        sums
    }

    /// Writes the `nth` cube's channels of each segment's last rows to the history, with enough before any tentative ones.
    /// Cubes on the first axis share out the segments.
    pub fn remember(&mut self, table: &Table, nth: usize) {
        let quad = nth * UNITS + UNIT_POS_X as usize;
        for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
            let start = table.start(segment);
            let length = table.remaining(start);
            let position = table.position(start);
            let slot = table.slot(start);
            let kept = length.min(table.drafts(start) + comptime![self.conv.age(0)]);
            await_inputs();
            if quad < comptime![self.conv.quads()] {
                for first in range_stepped(length - kept, length, ROWS_IN_FLIGHT) {
                    let mut signals = Sequence::<Quad<f32>>::new();
                    #[unroll]
                    for later in 0..ROWS_IN_FLIGHT {
                        signals.push(self.read(&self.signal, start + (first + later).min(length - 1), quad));
                    }
                    #[unroll]
                    for later in 0..ROWS_IN_FLIGHT {
                        if first + later < length {
                            self.history.write(slot, self.place(position + first + later, quad), signals[later]);
                        }
                    }
                }
            }
        }
    }
}

/// Writes the history in a long step. Its buffers are the table and the convolution's.
#[derive(Debug)]
pub(crate) struct Remember(pub Conv);

impl Kernel for Remember {
    fn name(&self) -> &'static str {
        "conv_history"
    }

    fn describe(&self) -> String {
        format!("keeps the last {} rows of each segment", self.0.age(0))
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let convolver = Convolver::declare(definition, self.0);
        remember::expand(definition.scope(), table, convolver);
    }
}

#[cube]
fn remember(table: &Table, convolver: &mut Convolver) {
    convolver.remember(table, CUBE_POS_Y as usize);
}
