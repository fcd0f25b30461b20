//! The packed-segment layout of one step. Prefill and decode differ only in these numbers.

use std::ops::Range;

use crate::{EntryId, Input, Rows};

/// Tokens in one page of paged state. Attention also reads keys in chunks of this size, so it fixes the order of sums.
pub const PAGE_TOKENS: usize = 64;

/// The most tokens of a segment that can be taken back. State keeps room for that many.
pub const MAX_DRAFT_TOKENS: usize = 15;

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    /// Its rows on the step's token axis.
    pub tokens: Range<usize>,
    /// Its rows on the step's output axis. They stand for its last tokens.
    pub outputs: Range<usize>,
    /// Which recent and recurrent state is its sequence's.
    pub slot: usize,
    /// How many tokens its sequence held before this step. At zero, the slot starts afresh.
    pub position: usize,
    /// Its page table within [`Batch::pages`], covering every position up to its last.
    pub pages: Range<usize>,
    /// How many of its last tokens may be taken back. Recurrent state only logs them.
    pub drafts: usize,
    /// How many draft tokens of its sequence's last segment were kept. They end at `position`, and recurrent state
    /// takes them in from its log first.
    pub replay: usize,
}

impl Segment {
    /// Its rows in a value with this row axis.
    pub fn rows(&self, rows: Rows) -> Range<usize> {
        match rows {
            Rows::Shared => 0..1,
            Rows::Tokens => self.tokens.clone(),
            Rows::Outputs => self.outputs.clone(),
        }
    }

    /// The rows of its tokens that are not drafts.
    pub fn committed(&self) -> Range<usize> {
        self.tokens.start..self.tokens.end - self.drafts
    }

    /// The positions of its tokens in their sequence.
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }
}

/// The tokens of all sequences in one step, on one axis.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    /// The entry point of the graph that it runs.
    pub entry: EntryId,
    tokens: Vec<u32>,
    coordinates: Vec<[f32; 3]>,
    /// A row for each token, if the graph has [`Input::Vectors`].
    vectors: Vec<f32>,
    vector_width: usize,
    has_vectors: bool,
    segments: Vec<Segment>,
    pages: Vec<u32>,
    outputs: usize,
}

impl Batch {
    /// An empty one for a graph with [`Input::Vectors`] of this width, which is zero if it has none.
    pub fn with_vectors(vector_width: usize) -> Self {
        Self { vector_width, ..Self::default() }
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.coordinates.clear();
        self.vectors.clear();
        self.segments.clear();
        self.pages.clear();
        (self.outputs, self.has_vectors) = (0, false);
    }

    /// Becomes a copy of `other`, in the memory that it has.
    pub fn copy_from(&mut self, other: &Self) {
        self.tokens.clone_from(&other.tokens);
        self.coordinates.clone_from(&other.coordinates);
        self.segments.clone_from(&other.segments);
        self.pages.clone_from(&other.pages);
        self.vectors.clone_from(&other.vectors);
        (self.vector_width, self.has_vectors) = (other.vector_width, other.has_vectors);
        (self.entry, self.outputs) = (other.entry, other.outputs);
    }

    /// Adds text tokens that continue the sequence in `slot` from `position`, and requests the last `outputs` rows.
    ///
    /// # Panics
    /// If the slot already has a segment, the pages do not cover the tokens, or there are more outputs than tokens.
    pub fn push(&mut self, slot: usize, position: usize, tokens: &[u32], pages: &[u32], outputs: usize) {
        assert!(self.segments.iter().all(|segment| segment.slot != slot), "slot {slot} has two segments");
        assert!(outputs <= tokens.len() && pages.len() * PAGE_TOKENS >= position + tokens.len());
        let segment = Segment {
            tokens: self.tokens.len()..self.tokens.len() + tokens.len(),
            outputs: self.outputs..self.outputs + outputs,
            slot,
            position,
            pages: self.pages.len()..self.pages.len() + pages.len(),
            drafts: 0,
            replay: 0,
        };
        self.tokens.extend_from_slice(tokens);
        self.coordinates.extend(segment.positions().map(|position| [position as f32; 3]));
        self.vectors.resize(self.tokens.len() * self.vector_width, 0.0);
        self.pages.extend_from_slice(pages);
        self.outputs += outputs;
        self.segments.push(segment);
    }

    /// Sets the last segment's [`replay`](Segment::replay) and [`drafts`](Segment::drafts).
    ///
    /// # Panics
    /// If there are draft tokens and they are not all but the first, or if either count is too large.
    pub fn speculate(&mut self, replay: usize, drafts: usize) {
        let segment = self.segments.last_mut().expect("a segment was pushed");
        assert!(replay.max(drafts) <= MAX_DRAFT_TOKENS && replay <= segment.position);
        assert!(drafts == 0 || drafts + 1 == segment.tokens.len());
        (segment.replay, segment.drafts) = (replay, drafts);
    }

    /// The coordinates of the last segment's tokens, which are their positions until they are changed here.
    pub fn coordinates_mut(&mut self) -> &mut [[f32; 3]] {
        &mut self.coordinates[self.segments.last().map_or(0..0, |segment| segment.tokens.clone())]
    }

    /// The row of [`Input::Vectors`] of the last segment's `nth` token.
    pub fn vector_mut(&mut self, nth: usize) -> &mut [f32] {
        let row = self.segments.last().expect("a segment was pushed").tokens.start + nth;
        self.has_vectors = true;
        &mut self.vectors[row * self.vector_width..][..self.vector_width]
    }

    /// False if [`Input::Vectors`] is all zeros.
    pub fn has_vectors(&self) -> bool {
        self.has_vectors
    }

    /// The segments, in row order. Their slots are distinct.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// A token's segment, and its position in its sequence.
    pub fn locate(&self, row: usize) -> (&Segment, usize) {
        let segment = &self.segments[self.segments.partition_point(|segment| segment.tokens.end <= row)];
        (segment, segment.position + row - segment.tokens.start)
    }

    /// The page table of one of this batch's segments.
    pub fn pages(&self, segment: &Segment) -> &[u32] {
        &self.pages[segment.pages.clone()]
    }

    /// The length of a row axis in this step.
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Shared => 1,
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.outputs,
        }
    }

    /// A graph input as 32-bit words. Token ids are carried bit for bit.
    pub fn input(&self, input: Input) -> &[f32] {
        match input {
            Input::Tokens => bytemuck::cast_slice(&self.tokens),
            Input::Coordinates => self.coordinates.as_flattened(),
            Input::Vectors(_) => &self.vectors,
        }
    }
}
