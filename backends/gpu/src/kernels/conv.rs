//! The causal depthwise convolution (conv1d) of recurrent layers, which row programs compute as they read it. A unit
//! takes a quad of channels of one token, and sums its taps from the oldest.
//!
//! Each sequence keeps its recent inputs in a ring, the *history*, where position `p` is row `p mod ring_rows`. The
//! ring holds the rows that a segment reads and a few more, so in a small batch one launch can both read and write it.
//! In a larger batch, [`WriteConvHistory`] writes it afterwards.

use cubecl::prelude::*;
use tensorweld_codegen::Bucket;
use tensorweld_driver::Access;
use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::banks::{Banking, Banks};
use super::batch_table::BatchTable;
use super::quads::{quad_of_run, view};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;

/// The rows of a ring of recent tokens besides those that are read. They leave room for a small batch, and for draft
/// tokens.
pub(crate) const SPARE_ROWS: usize = Bucket::SMALL_BATCH;
const _: () = assert!(MAX_DRAFT_TOKENS <= SPARE_ROWS);
/// The rows that a unit loads before it writes any to the history.
const ROWS_IN_FLIGHT: usize = 4;

/// The sizes of a convolution.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conv {
    pub channels: usize,
    pub taps: usize,
    /// The distance in tokens between neighbouring taps (the dilation).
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

    /// How many tokens back a tap reaches. Tap 0 is the oldest.
    fn lag(self, tap: usize) -> usize {
        (self.taps - 1 - tap) * self.spacing
    }

    fn ring_rows(self) -> usize {
        self.lag(0) + SPARE_ROWS
    }
}

/// A convolution's buffers: the signal, the taps and the history.
#[derive(CubeType)]
pub(crate) struct ConvBuffers {
    signal: Array<Quad<f32>>,
    taps: Array<Quad<f32>>,
    history: Banks<Quad<f32>>,
    #[cube(comptime)]
    conv: Conv,
}

impl ConvBuffers {
    pub fn declare(definition: &mut Definition, conv: Conv) -> ConvBuffersExpand {
        let signal = definition.buffer(Access::Read);
        let taps = definition.buffer(Access::Constant);
        ConvBuffersExpand { signal, taps, history: Banks::declare(definition, conv.history, Access::Write), conv }
    }
}

/// What a quad of the result needs that earlier launches do not write, and that can therefore be loaded early.
#[derive(CubeType)]
pub(crate) struct Prefetched {
    /// The tokens of the segment before this one.
    index_in_segment: usize,
    /// For each tap, its weights and then its input from the history.
    pub quads: Sequence<Quad<f32>>,
}

#[cube]
impl ConvBuffers {
    /// Where a slot's history has one quad of channels of a position.
    fn history_index(&self, position: usize, quad: usize) -> usize {
        position % comptime![self.conv.ring_rows()] * comptime![self.conv.quads()] + quad
    }

    fn read(&self, buffer: &Array<Quad<f32>>, row: usize, quad: usize) -> Quad<f32> {
        let conv = comptime![self.conv];
        quad_of_run::<f32>(&view::<f32>(buffer), row, quad, conv.channels, comptime![conv.quads()])
    }

    /// Loads the weights and the history for one quad of channels. It may be called before the wait for earlier
    /// launches.
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn prefetch(&self, table: &BatchTable, row: usize, quad: usize) -> Prefetched {
        let index_in_segment = table.index_in_segment(row);
        let slot = table.slot(row);
        let position = table.position(row);
        let mut prefetched = Sequence::<Quad<f32>>::new();
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            let lag = comptime![self.conv.lag(tap)];
            let mut from_history = Quad::new(0.0f32);
            if comptime![lag > 0] && index_in_segment < lag && position >= lag {
                from_history = self.history.read(slot, self.history_index(position - lag, quad));
            }
            prefetched.push(self.read(&self.taps, tap, quad));
            prefetched.push(from_history);
        }
        Prefetched { index_in_segment, quads: prefetched }
    }

    /// Computes one quad of channels of a token's result.
    #[allow(dead_code, reason = "row programs call only its expansion")]
    pub fn convolve(&self, row: usize, quad: usize, prefetched: &Prefetched) -> Quad<f32> {
        let mut values = Sequence::<Quad<f32>>::new();
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            let lag = comptime![self.conv.lag(tap)];
            let in_batch = self.read(&self.signal, row - prefetched.index_in_segment.min(lag), quad);
            values.push(select(prefetched.index_in_segment < lag, prefetched.quads[comptime![2 * tap + 1]], in_batch));
        }
        let mut sums = Quad::new(0.0f32);
        #[unroll]
        for tap in 0..comptime![self.conv.taps] {
            sums = fma(values[tap], prefetched.quads[comptime![2 * tap]], sums);
        }
        sums
    }

    /// Writes this `cube`'s channels of each segment's last rows to the history, with enough rows before any draft
    /// tokens. Cubes on the x axis share out the segments.
    pub fn write_history(&mut self, table: &BatchTable, cube: usize) {
        let quad = cube * UNITS + UNIT_POS_X as usize;
        for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
            let start = table.segment_start(segment);
            let length = table.remaining_in_segment(start);
            let position = table.position(start);
            let slot = table.slot(start);
            let kept = length.min(table.drafts(start) + comptime![self.conv.lag(0)]);
            await_inputs();
            if quad < comptime![self.conv.quads()] {
                for first in range_stepped(length - kept, length, ROWS_IN_FLIGHT) {
                    let mut signals = Sequence::<Quad<f32>>::new();
                    #[unroll]
                    for ahead in 0..ROWS_IN_FLIGHT {
                        signals.push(self.read(&self.signal, start + (first + ahead).min(length - 1), quad));
                    }
                    #[unroll]
                    for ahead in 0..ROWS_IN_FLIGHT {
                        if first + ahead < length {
                            self.history.write(
                                slot,
                                self.history_index(position + first + ahead, quad),
                                signals[ahead],
                            );
                        }
                    }
                }
            }
        }
    }
}

/// The kernel that writes the history in a large batch. Its buffers are the batch table and the [`ConvBuffers`].
#[derive(Debug)]
pub(crate) struct WriteConvHistory(pub Conv);

impl Kernel for WriteConvHistory {
    fn name(&self) -> &'static str {
        "conv_history"
    }

    fn describe(&self) -> String {
        format!("keeps the last {} rows of each segment", self.0.lag(0))
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let buffers = ConvBuffers::declare(definition, self.0);
        write_history::expand(definition.scope(), table, buffers);
    }
}

#[cube]
fn write_history(table: &BatchTable, buffers: &mut ConvBuffers) {
    buffers.write_history(table, CUBE_POS_Y as usize);
}
