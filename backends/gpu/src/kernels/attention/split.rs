//! Split-KV attention (flash decoding): a token's KV chunks run in parallel and leave partial results in scratch, which
//! are then combined.
//!
//! Partial results are `[row, head, chunk]`, with rows in the order of [`BatchTable::row_by_length`], and with space
//! for the chunks of the batch's longest sequence. Each is the quads of its weighted sums, and then its trailer.

use cubecl::prelude::*;
use tensorweld_driver::{Access, Language};
use tensorweld_graph::{PAGE_TOKENS, Rows};

use super::AttentionShape;
use super::chunks::{Chunks, chunk_of};
use super::softmax::{OnlineSoftmax, SoftmaxStats};
use super::visible::{Interval, visible_keys};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::batch_table::BatchTable;

/// What [`partial_at`] gives for a chunk that the token does not see.
pub(super) const NO_PARTIAL: usize = u32::MAX as usize;

/// Which rows of a batch an attention splits, and how it lays out their partial results. No field depends on the
/// context length.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SplitKv {
    attention: AttentionShape,
    chunks: Chunks,
    /// The most chunks that a split token sees, in any context.
    max_chunks: usize,
    /// `None` if every row is split.
    limit: Option<Limit>,
}

/// How much of a batch is split. The shortest segments come first.
#[derive(Debug, Clone, Copy)]
struct Limit {
    rows: usize,
    /// The pairs of a row and a chunk that scratch holds.
    capacity: usize,
}

impl SplitKv {
    /// For batches of up to `max_rows` tokens, of which as many as `rows` are split if they fit `scratch_bytes`.
    pub(super) fn new(
        attention: AttentionShape,
        chunks: Chunks,
        max_rows: usize,
        rows: usize,
        scratch_bytes: usize,
    ) -> Self {
        let rows = rows.min(max_rows);
        let ahead = if attention.settings.is_causal() { 0 } else { rows };
        let visible = attention.max_visible_keys().map_or(usize::MAX, |visible| visible + ahead);
        // A window may start anywhere in a chunk.
        let max_chunks = chunks.count(visible) + usize::from(attention.window().is_some());
        let unlimited = Self { attention, chunks, max_chunks, limit: None };
        let capacity = scratch_bytes / unlimited.chunk_bytes();
        Self {
            limit: (rows < max_rows || rows * max_chunks > capacity).then_some(Limit { rows, capacity }),
            ..unlimited
        }
    }

    pub(super) fn attention(self) -> AttentionShape {
        self.attention
    }

    pub(super) fn chunks(self) -> Chunks {
        self.chunks
    }

    /// Whether every row of every batch is split. Otherwise the attention kernel stores the results of the other rows
    /// itself.
    pub fn splits_every_row(self) -> bool {
        self.limit.is_none()
    }

    /// The most chunks that a split token sees in sequences of up to this many pages.
    pub fn chunks_within(self, pages: usize) -> usize {
        self.chunks.count(pages * PAGE_TOKENS / self.attention.page.extent.block()).min(self.max_chunks)
    }

    /// The scratch that is needed for batches of up to `max_rows` tokens, in sequences of up to `pages`.
    pub fn scratch_bytes(self, max_rows: usize, pages: usize) -> usize {
        let chunks = self.chunks_within(pages);
        self.limit.map_or(max_rows * chunks, |limit| limit.capacity.min(limit.rows * chunks)) * self.chunk_bytes()
    }

    /// The quads of one partial result, padded so that each starts on a sector of 32 bytes.
    fn partial_quads(self) -> usize {
        (self.attention.value_quads() + 1).next_multiple_of(2)
    }

    /// The size of the partial results of all heads of a token, for one chunk.
    fn chunk_bytes(self) -> usize {
        16 * self.attention.heads * self.partial_quads()
    }
}

/// The chunks that hold some keys.
#[cube]
pub(super) fn chunks_of(keys: Interval, #[comptime] chunks: Chunks) -> Interval {
    let end = select(keys.end > 0, chunk_of(keys.end.max(1) - 1, chunks) + 1, 0usize);
    Interval { first: chunk_of(keys.first, chunks), end }
}

/// The chunks that any token of a row's segment may see.
#[cube]
pub(super) fn segment_chunks(table: &BatchTable, row: usize, #[comptime] split: SplitKv) -> Interval {
    let first = visible_keys(table, row - table.index_in_segment(row), split.attention).first;
    let mut end = visible_keys(table, row + table.remaining_in_segment(row) - 1, split.attention).end;
    if comptime![split.attention.selected.is_some()] {
        // An earlier token's unfinished run may be longer.
        end |= comptime![split.attention.selection_run() - 1];
    }
    chunks_of(Interval { first, end }, split.chunks)
}

/// The chunks for which each query has space in this batch.
#[cube]
fn chunks_per_query(table: &BatchTable, #[comptime] split: SplitKv) -> usize {
    let keys = table.max_pages() * PAGE_TOKENS / comptime![split.attention.page.extent.block()];
    (chunk_of(keys.max(1) - 1, split.chunks) + 1).min(comptime![split.max_chunks])
}

/// Whether a row's segment is split.
#[cube]
pub(super) fn is_split(table: &BatchTable, row: usize, #[comptime] split: SplitKv) -> bool {
    if comptime![split.splits_every_row()] {
        true.runtime()
    } else {
        let limit = comptime![split.limit.unwrap()];
        let rows = table.row_by_length(row) + table.remaining_in_segment(row);
        let chunks = segment_chunks(table, row, split);
        rows <= limit.rows && rows * chunks_per_query(table, split) <= limit.capacity && chunks.end > chunks.first + 1
    }
}

/// The first quad of a query's partial result for the first chunk that it sees.
#[cube]
fn first_partial(table: &BatchTable, row: usize, head: usize, #[comptime] split: SplitKv) -> usize {
    let query = table.row_by_length(row) * split.attention.heads + head;
    query * chunks_per_query(table, split) * comptime![split.partial_quads()]
}

/// The first quad of a query's partial result for a chunk, or [`NO_PARTIAL`].
#[cube]
pub(super) fn partial_at(
    table: &BatchTable,
    row: usize,
    head: usize,
    chunk: usize,
    #[comptime] split: SplitKv,
) -> usize {
    let visible = chunks_of(visible_keys(table, row, split.attention), split.chunks);
    let quad = first_partial(table, row, head, split) + (chunk - visible.first) * comptime![split.partial_quads()];
    select(chunk >= visible.first && chunk < visible.end, quad, NO_PARTIAL)
}

/// The partial results of split-KV attention, for a kernel that combines them. Their one buffer is the scratch.
#[derive(CubeType)]
pub(crate) struct Partials {
    quads: Array<Quad<f32>>,
    #[cube(comptime)]
    split: SplitKv,
    /// The chunks that a unit loads before it merges any.
    #[cube(comptime)]
    in_flight: usize,
}

impl Partials {
    pub fn declare(definition: &mut Definition, split: SplitKv) -> PartialsExpand {
        let in_flight = if definition.target.language == Language::Cuda { 16 } else { 8 };
        PartialsExpand { quads: definition.buffer(Access::Read), split, in_flight: split.max_chunks.min(in_flight) }
    }
}

#[cube]
impl Partials {
    /// The `nth` quad of the result for one head of a token. The quad after those of the values is the trailer.
    pub fn result_quad(&self, table: &BatchTable, row: usize, head: usize, nth: usize) -> Quad<f32> {
        let quads = comptime![self.split.attention.value_quads()];
        let softmax = self.combine(table, row, head, nth.min(quads - 1));
        select(nth < quads, softmax.result(), softmax.trailer())
    }

    /// Merges the chunks from first to last, for the `nth` quad of the values.
    fn combine(&self, table: &BatchTable, row: usize, head: usize, nth: usize) -> OnlineSoftmax {
        let split = comptime![self.split];
        let visible = chunks_of(visible_keys(table, row, split.attention), split.chunks);
        let count = visible.end - visible.first;
        let start = first_partial(table, row, head, split);
        let mut total = OnlineSoftmax::empty();
        for first in range_stepped(0usize, count, self.in_flight) {
            let mut loaded = Sequence::<OnlineSoftmax>::new();
            #[unroll]
            for ahead in 0..self.in_flight {
                let partial = start + (first + ahead).min(count - 1) * comptime![split.partial_quads()];
                let trailer = self.quads[partial + comptime![split.attention.value_quads()]];
                let stats = SoftmaxStats { row_max: trailer[0], row_sum: trailer[1] };
                loaded.push(OnlineSoftmax { stats, sums: self.quads[partial + nth] });
            }
            #[unroll]
            for ahead in 0..self.in_flight {
                if first + ahead < count {
                    total.merge(loaded[ahead]);
                }
            }
        }
        total
    }
}

/// The kernel that finishes the rows that were split. Its buffers are the batch table, the scratch and the result.
#[derive(Debug)]
pub(crate) struct Combine(pub SplitKv);

impl Combine {
    /// The cubes for each token.
    pub fn cubes(&self) -> usize {
        (self.0.attention.heads * self.0.attention.value_quads()).div_ceil(UNITS)
    }
}

impl Kernel for Combine {
    fn name(&self) -> &'static str {
        "attention_combine"
    }

    fn describe(&self) -> String {
        "merges the KV chunks, one quad per unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let partials = Partials::declare(definition, self.0);
        let output = definition.buffer(Access::Write);
        combine::expand(definition.scope(), table, partials, output, self.0);
    }
}

#[cube]
fn combine(table: &BatchTable, partials: &Partials, output: &mut Array<f32>, #[comptime] split: SplitKv) {
    let attention = comptime![split.attention];
    let row = table.cube_row(comptime![Rows::Tokens]);
    let unit = CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize;
    let head = unit / comptime![attention.value_quads()];
    let nth = unit % comptime![attention.value_quads()];
    if head < attention.heads && is_split(table, row, split) {
        partials.combine(table, row, head, nth).store(output, row * attention.heads + head, nth, attention);
    }
}
