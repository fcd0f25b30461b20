//! The table that tells kernels what a step holds, so that a plan itself has no length or position.

use std::cmp::Reverse;

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{Batch, PAGE_TOKENS, Rows};

use crate::definition::Definition;
use crate::intrinsics::await_inputs;

// The header.
const TOKENS: usize = 0;
const OUTPUTS: usize = 1;
const SEGMENTS: usize = 2;
const LONGEST: usize = 3;
const ONE: usize = 4;
const IS_WATCHED: usize = 5;
const HEADER: usize = 8;

// A record for each token. The source and the starts are about the output and the segment with the record's index.
const POSITION: usize = 0;
const BEFORE: usize = 1;
const REMAINING: usize = 2;
const SLOT: usize = 3;
const PAGE_TABLE: usize = 4;
const OUTPUT_SOURCE: usize = 5;
const SEGMENT_START: usize = 6;
/// Of the token's segment: its tentative tokens, and above [`REPLAY_SHIFT`] bits, those that it replays.
const SPECULATION: usize = 7;
const ROW_BY_LENGTH: usize = 8;
const START_BY_LENGTH: usize = 9;
const RECORD: usize = 10;
const REPLAY_SHIFT: usize = 8;

/// The words of a table for this many tokens, whose page tables have `pages` entries between them.
pub(crate) fn words(tokens: usize, pages: usize) -> usize {
    HEADER + RECORD * tokens + pages
}

/// The pages that the longest sequence of a batch fills.
pub(crate) fn longest(batch: &Batch) -> usize {
    batch.segments().iter().map(|segment| segment.positions().end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0)
}

/// Appends a batch's table to `out`.
pub(crate) fn write(batch: &Batch, is_watched: bool, out: &mut Vec<u32>) {
    let (start, tokens) = (out.len(), batch.rows(Rows::Tokens));
    let segments = || batch.segments().iter().filter(|segment| !segment.tokens.is_empty());
    out.resize(start + words(tokens, 0), 0);
    let header = [tokens, batch.rows(Rows::Outputs), segments().count(), longest(batch)];
    for (field, value) in [TOKENS, OUTPUTS, SEGMENTS, LONGEST].into_iter().zip(header) {
        out[start + field] = value as u32;
    }
    out[start + ONE] = 1f32.to_bits();
    out[start + IS_WATCHED] = is_watched.into();
    write_order(batch, start, out);

    for (index, segment) in segments().enumerate() {
        let page_table = out.len() - start;
        out.extend(&batch.pages(segment)[..segment.positions().end.div_ceil(PAGE_TOKENS)]);
        let mut set = |record: usize, field: usize, value: usize| out[start + words(record, 0) + field] = value as u32;
        set(index, SEGMENT_START, segment.tokens.start);
        for (before, row) in segment.tokens.clone().enumerate() {
            set(row, POSITION, segment.position + before);
            set(row, BEFORE, before);
            set(row, REMAINING, segment.tokens.end - row);
            set(row, SLOT, segment.slot);
            set(row, PAGE_TABLE, page_table);
            set(row, SPECULATION, segment.drafts | segment.replay << REPLAY_SHIFT);
        }
        for (output, row) in segment.outputs.clone().rev().zip(segment.tokens.clone().rev()) {
            set(output, OUTPUT_SOURCE, row);
        }
    }
}

/// Fills in the order of the segments by length, in the records of the table that begins at `start`.
fn write_order(batch: &Batch, start: usize, out: &mut Vec<u32>) {
    // The room that page tables will take holds the indices while they are sorted, so that a step allocates nothing.
    let segments = batch.segments();
    let records_end = out.len();
    out.extend((0..segments.len() as u32).filter(|&index| !segments[index as usize].tokens.is_empty()));
    let (records, order) = out[start..].split_at_mut(records_end - start);
    order.sort_unstable_by_key(|&index| {
        let segment = &segments[index as usize];
        (segment.tokens.len(), Reverse(segment.position), index)
    });
    let sorted = || order.iter().map(|&index| &segments[index as usize]);
    for (place, row) in sorted().flat_map(|segment| segment.tokens.clone()).enumerate() {
        records[words(row, 0) + ROW_BY_LENGTH] = place as u32;
    }
    for (place, segment) in sorted().rev().enumerate() {
        records[words(place, 0) + START_BY_LENGTH] = segment.tokens.start as u32;
    }
    out.truncate(records_end);
}

/// A kernel's view of the table.
#[derive(CubeType)]
pub(crate) struct Table {
    pub words: Array<u32>,
}

impl Table {
    pub fn declare(definition: &mut Definition) -> TableExpand {
        TableExpand { words: definition.buffer(Access::Read) }
    }
}

#[cube]
impl Table {
    pub fn rows(&self, #[comptime] axis: Rows) -> usize {
        self.words[comptime![if axis == Rows::Outputs { OUTPUTS } else { TOKENS }]] as usize
    }

    /// The row of a cube that takes one. If the step has no such row, the cube ends here.
    pub fn own_row(&self, #[comptime] axis: Rows) -> usize {
        self.end_unless_within(CUBE_POS_X as usize, axis);
        CUBE_POS_X as usize
    }

    /// Ends the cube if the step has no such row.
    pub fn end_unless_within(&self, row: usize, #[comptime] axis: Rows) {
        if row >= self.rows(axis) {
            if row == 0 {
                await_inputs();
            }
            terminate!();
        }
    }

    pub fn segments(&self) -> usize {
        self.words[SEGMENTS] as usize
    }

    /// The pages that the step's longest sequence fills.
    pub fn longest(&self) -> usize {
        self.words[LONGEST] as usize
    }

    /// The number 1, unknown to the compiler. `fma(x, one, sum)` is an addition that fast math cannot reorder.
    pub fn one(&self) -> f32 {
        f32::reinterpret(self.words[ONE])
    }

    /// Whether the host will read values that no launch does.
    pub fn is_watched(&self) -> bool {
        self.words[IS_WATCHED] != 0
    }

    fn field(&self, record: usize, #[comptime] field: usize) -> usize {
        self.words[record * RECORD + comptime![HEADER + field]] as usize
    }

    /// A token's position in its sequence.
    pub fn position(&self, row: usize) -> usize {
        self.field(row, POSITION)
    }

    /// The tokens of its segment before this one.
    pub fn before(&self, row: usize) -> usize {
        self.field(row, BEFORE)
    }

    /// The tokens of its segment from this one on.
    pub fn remaining(&self, row: usize) -> usize {
        self.field(row, REMAINING)
    }

    /// How many of the last tokens of its segment may be taken back.
    pub fn drafts(&self, row: usize) -> usize {
        self.field(row, SPECULATION) % comptime![1usize << REPLAY_SHIFT]
    }

    /// How many logged tokens come before its segment.
    pub fn replay(&self, row: usize) -> usize {
        self.field(row, SPECULATION) / comptime![1usize << REPLAY_SHIFT]
    }

    pub fn slot(&self, row: usize) -> usize {
        self.field(row, SLOT)
    }

    /// Where the `nth` page of a token's sequence is kept.
    pub fn page(&self, row: usize, nth: usize) -> usize {
        self.words[self.field(row, PAGE_TABLE) + nth] as usize
    }

    /// The token that an output row stands for.
    pub fn source(&self, output: usize) -> usize {
        self.field(output, OUTPUT_SOURCE)
    }

    /// The row that a token would have if the shortest segments came first, and of equal ones the deepest.
    pub fn row_by_length(&self, row: usize) -> usize {
        self.field(row, ROW_BY_LENGTH)
    }

    /// The first token of the `nth` longest segment.
    pub fn start_by_length(&self, nth: usize) -> usize {
        self.field(nth, START_BY_LENGTH)
    }

    /// A segment's first token.
    pub fn start(&self, segment: usize) -> usize {
        self.field(segment, SEGMENT_START)
    }
}
