//! The *batch table*: the metadata from which kernels learn a batch's segments, positions, slots and page tables. It is
//! why a plan, and a CUDA graph, holds no length or position.
//!
//! The table is an array of words: a header, a record for each token, and then the page table of each segment.

use std::cmp::Reverse;

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{Batch, PAGE_TOKENS, Rows};

use crate::definition::Definition;
use crate::intrinsics::await_inputs;

// The fields of the header.
const TOKENS: usize = 0;
const OUTPUTS: usize = 1;
const SEGMENTS: usize = 2;
const MAX_PAGES: usize = 3;
const ONE: usize = 4;
const IS_OBSERVED: usize = 5;
const HEADER_WORDS: usize = 8;

// The fields of a record. `OUTPUT_TOKEN` is about the output with the record's index, and the two starts are about the
// segment with that index. The others are about the token.
const POSITION: usize = 0;
const INDEX_IN_SEGMENT: usize = 1;
const REMAINING_IN_SEGMENT: usize = 2;
const SLOT: usize = 3;
const PAGE_TABLE: usize = 4;
const OUTPUT_TOKEN: usize = 5;
const SEGMENT_START: usize = 6;
/// Two counts of the token's segment: its draft tokens, and above [`REPLAY_SHIFT`] bits, the accepted drafts that it
/// replays.
const SPECULATION: usize = 7;
const ROW_BY_LENGTH: usize = 8;
const START_BY_LENGTH: usize = 9;
const LATER_IN_IMAGE: usize = 10;
const ADAPTER: usize = 11;
const RECORD_WORDS: usize = 12;
const REPLAY_SHIFT: usize = 8;

/// The words of a table for this many tokens, whose page tables have `pages` entries between them.
pub(crate) fn words(tokens: usize, pages: usize) -> usize {
    HEADER_WORDS + RECORD_WORDS * tokens + pages
}

/// The pages that the longest sequence of a batch fills.
pub(crate) fn max_pages(batch: &Batch) -> usize {
    batch.segments().iter().map(|segment| segment.positions().end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0)
}

/// Appends a batch's table to `out`.
pub(crate) fn write(batch: &Batch, is_observed: bool, out: &mut Vec<u32>) {
    let start = out.len();
    let tokens = batch.rows(Rows::Tokens);
    let segments = || batch.segments().iter().filter(|segment| !segment.tokens.is_empty());
    out.resize(start + words(tokens, 0), 0);
    out[start + TOKENS] = tokens as u32;
    out[start + OUTPUTS] = batch.rows(Rows::Outputs) as u32;
    out[start + SEGMENTS] = segments().count() as u32;
    out[start + MAX_PAGES] = max_pages(batch) as u32;
    out[start + ONE] = 1f32.to_bits();
    out[start + IS_OBSERVED] = is_observed.into();
    write_length_order(batch, start, out);

    for (index, segment) in segments().enumerate() {
        let page_table = out.len() - start;
        out.extend(&batch.pages(segment)[..segment.positions().end.div_ceil(PAGE_TOKENS)]);
        let mut set = |record: usize, field: usize, value: usize| out[start + words(record, 0) + field] = value as u32;
        set(index, SEGMENT_START, segment.tokens.start);
        for (index_in_segment, row) in segment.tokens.clone().enumerate() {
            set(row, POSITION, segment.position + index_in_segment);
            set(row, INDEX_IN_SEGMENT, index_in_segment);
            set(row, REMAINING_IN_SEGMENT, segment.tokens.end - row);
            set(row, LATER_IN_IMAGE, segment.later_in_image(segment.position + index_in_segment));
            set(row, ADAPTER, segment.adapter);
            set(row, SLOT, segment.slot);
            set(row, PAGE_TABLE, page_table);
            set(row, SPECULATION, segment.drafts | segment.replay << REPLAY_SHIFT);
        }
        for (output, row) in segment.outputs.clone().rev().zip(segment.tokens.clone().rev()) {
            set(output, OUTPUT_TOKEN, row);
        }
    }
}

/// Fills in the order of the segments by length, in the records of the table that begins at `start`.
fn write_length_order(batch: &Batch, start: usize, out: &mut Vec<u32>) {
    // The space that page tables will take holds the indices while they are sorted, so that a forward pass allocates
    // nothing.
    let segments = batch.segments();
    let records_end = out.len();
    out.extend((0..segments.len() as u32).filter(|&index| !segments[index as usize].tokens.is_empty()));
    let (records, order) = out[start..].split_at_mut(records_end - start);
    order.sort_unstable_by_key(|&index| {
        let segment = &segments[index as usize];
        (segment.tokens.len(), Reverse(segment.position), index)
    });
    let sorted = || order.iter().map(|&index| &segments[index as usize]);
    for (rank, row) in sorted().flat_map(|segment| segment.tokens.clone()).enumerate() {
        records[words(row, 0) + ROW_BY_LENGTH] = rank as u32;
    }
    for (rank, segment) in sorted().rev().enumerate() {
        records[words(rank, 0) + START_BY_LENGTH] = segment.tokens.start as u32;
    }
    out.truncate(records_end);
}

/// A kernel's view of the batch table.
#[derive(CubeType)]
pub(crate) struct BatchTable {
    pub words: Array<u32>,
}

impl BatchTable {
    /// Declares the table, which must be the kernel's first buffer.
    pub fn declare(definition: &mut Definition) -> BatchTableExpand {
        BatchTableExpand { words: definition.buffer(Access::Read) }
    }
}

#[cube]
impl BatchTable {
    /// The batch's tokens, or its requested outputs.
    pub fn rows(&self, #[comptime] axis: Rows) -> usize {
        self.words[comptime![if axis == Rows::Outputs { OUTPUTS } else { TOKENS }]] as usize
    }

    /// The row of a cube that takes one. If the batch has no such row, the cube ends here.
    pub fn cube_row(&self, #[comptime] axis: Rows) -> usize {
        self.exit_unless_row_exists(CUBE_POS_X as usize, axis);
        CUBE_POS_X as usize
    }

    /// Ends the cube if the batch has no such row. The first cube still waits for earlier launches, since one must.
    pub fn exit_unless_row_exists(&self, row: usize, #[comptime] axis: Rows) {
        if row >= self.rows(axis) {
            if row == 0 {
                await_inputs();
            }
            terminate!();
        }
    }

    /// The number of segments, leaving out empty ones.
    pub fn segments(&self) -> usize {
        self.words[SEGMENTS] as usize
    }

    /// The pages that the batch's longest sequence fills.
    pub fn max_pages(&self) -> usize {
        self.words[MAX_PAGES] as usize
    }

    /// The number 1, which the compiler cannot see. `fma(x, one, sum)` is then an addition that fast math cannot
    /// reorder.
    pub fn opaque_one(&self) -> f32 {
        f32::reinterpret(self.words[ONE])
    }

    /// Whether the host is capturing values, and so may read some that no launch does.
    pub fn is_observed(&self) -> bool {
        self.words[IS_OBSERVED] != 0
    }

    fn field(&self, record: usize, #[comptime] field: usize) -> usize {
        self.words[record * RECORD_WORDS + comptime![HEADER_WORDS + field]] as usize
    }

    /// A token's position in its sequence.
    pub fn position(&self, row: usize) -> usize {
        self.field(row, POSITION)
    }

    /// The number of tokens before this one in its segment.
    pub fn index_in_segment(&self, row: usize) -> usize {
        self.field(row, INDEX_IN_SEGMENT)
    }

    /// The number of tokens in this one's segment from it on, itself included.
    pub fn remaining_in_segment(&self, row: usize) -> usize {
        self.field(row, REMAINING_IN_SEGMENT)
    }

    /// The number of tokens after this one in its image, if that image's tokens see each other both ways.
    pub fn later_in_image(&self, row: usize) -> usize {
        self.field(row, LATER_IN_IMAGE)
    }

    /// The number of draft tokens at the end of this token's segment, which may be rejected.
    pub fn drafts(&self, row: usize) -> usize {
        self.field(row, SPECULATION) % comptime![1usize << REPLAY_SHIFT]
    }

    /// The number of accepted draft tokens that a scan must replay before this token's segment.
    pub fn replayed(&self, row: usize) -> usize {
        self.field(row, SPECULATION) / comptime![1usize << REPLAY_SHIFT]
    }

    /// The slot that holds the recurrent and windowed state of a token's sequence.
    pub fn slot(&self, row: usize) -> usize {
        self.field(row, SLOT)
    }

    /// The LoRA adapter that the sequence of a row on this axis has chosen.
    pub fn adapter(&self, row: usize, #[comptime] axis: Rows) -> usize {
        let token = if comptime![axis == Rows::Outputs] { self.output_token(row) } else { row };
        self.field(token, ADAPTER)
    }

    /// The physical page that holds the `nth` page of a token's sequence.
    pub fn page(&self, row: usize, nth: usize) -> usize {
        self.words[self.field(row, PAGE_TABLE) + nth] as usize
    }

    /// The token that an output row stands for.
    pub fn output_token(&self, output: usize) -> usize {
        self.field(output, OUTPUT_TOKEN)
    }

    /// The row that a token would have if the shortest segments came first, and of equal ones that with the longest
    /// context.
    pub fn row_by_length(&self, row: usize) -> usize {
        self.field(row, ROW_BY_LENGTH)
    }

    /// The row of the first token of the `nth` longest segment.
    pub fn start_by_length(&self, nth: usize) -> usize {
        self.field(nth, START_BY_LENGTH)
    }

    /// The row of a segment's first token.
    pub fn segment_start(&self, segment: usize) -> usize {
        self.field(segment, SEGMENT_START)
    }
}
