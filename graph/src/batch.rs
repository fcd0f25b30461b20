//! The inputs of one forward pass: the tokens of several sequences, packed on one axis for continuous batching.
//!
//! Prefill and decode run the same graph, and differ only in the lengths of their segments.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{EntryId, Input, Rows};

/// The number of tokens in a page of the KV cache (vLLM's block size). Attention also reads keys in chunks of this
/// size, so it fixes the order of attention's sums.
pub const PAGE_TOKENS: usize = 64;

/// The maximum number of draft tokens in a segment. All state keeps room to roll back that many.
pub const MAX_DRAFT_TOKENS: usize = 15;

/// The bit that marks a [sampled token](Batch::sampled_token). No vocabulary reaches it.
pub const SAMPLED_TOKEN_BIT: u32 = 1 << 30;

/// The consecutive tokens that one sequence contributes to a batch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// The segment's rows on the batch's token axis.
    pub tokens: Range<usize>,
    /// The segment's rows on the batch's output axis. They correspond to its last tokens.
    pub outputs: Range<usize>,
    /// The slot that holds the sequence's recurrent, recent and windowed state.
    pub slot: usize,
    /// The number of tokens that the sequence had before this forward pass. If it is zero, the slot's state is reset.
    pub position: usize,
    /// The range of the batch's pages that is this sequence's page table. It covers every position up to the segment's
    /// last. [`Batch::pages`] looks it up.
    pub pages: Range<usize>,
    /// The number of trailing tokens that are draft tokens, which verification may reject. Recurrent state only logs
    /// them, and keeps the value that it had before them.
    pub drafts: usize,
    /// The number of draft tokens that were accepted from the sequence's previous segment. They end at `position`, and
    /// recurrent state replays them from its log before it takes this segment's tokens. For a drafter that reads its
    /// model's KV cache, it is the number of tokens before `position` that the model has not computed.
    pub replay: usize,
    /// The positions of each image whose tokens see each other both ways, in ascending order. None of them reaches past
    /// the segment's end.
    pub images: Vec<Range<usize>>,
    /// Which of the graph's LoRA adapters the sequence has chosen, counted from one. It is zero if it has chosen none.
    pub adapter: usize,
}

impl Segment {
    /// The segment's rows in a value that has this row axis.
    pub fn rows(&self, rows: Rows) -> Range<usize> {
        match rows {
            Rows::Shared => 0..1,
            Rows::Tokens => self.tokens.clone(),
            Rows::Outputs => self.outputs.clone(),
        }
    }

    /// The rows of the segment's tokens that are not draft tokens.
    pub fn committed(&self) -> Range<usize> {
        self.tokens.start..self.tokens.end - self.drafts
    }

    /// The positions of the segment's tokens in their sequence.
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }

    /// The number of tokens that follow the one at `position` in its [image](Self::images). It is zero for text.
    #[inline]
    pub fn later_in_image(&self, position: usize) -> usize {
        self.images.iter().find(|image| image.contains(&position)).map_or(0, |image| image.end - position - 1)
    }
}

/// The tokens of all sequences in one forward pass, packed on one axis without padding.
///
/// It is serialised without its vectors, which are large and mostly zero.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Batch {
    /// The entry point of the graph that the forward pass runs.
    pub entry: EntryId,
    tokens: Vec<u32>,
    /// Each token's RoPE coordinates. See [`Input::Coordinates`].
    coordinates: Vec<[f32; 3]>,
    /// Each token's position. See [`Input::Positions`].
    positions: Vec<u32>,
    /// A row of `vector_width` floats for each token, if the graph has [`Input::Vectors`].
    #[serde(skip)]
    vectors: Vec<f32>,
    vector_width: usize,
    has_vectors: bool,
    segments: Vec<Segment>,
    /// The page tables of all segments, one after another.
    pages: Vec<u32>,
    /// The number of tokens whose outputs are requested.
    outputs: usize,
}

impl Batch {
    /// An empty batch for a graph whose [`Input::Vectors`] has this width. The width is zero if it has no such input.
    pub fn with_vectors(vector_width: usize) -> Self {
        Self { vector_width, ..Self::default() }
    }

    /// A stand-in for the token that the device has sampled from this row, in the last sampling that was queued. Only
    /// an executor that can run ahead takes it.
    pub fn sampled_token(row: usize) -> u32 {
        SAMPLED_TOKEN_BIT | row as u32
    }

    /// Whether any of its tokens is a [stand-in](Self::sampled_token).
    pub fn has_sampled_tokens(&self) -> bool {
        self.tokens.iter().any(|id| id & SAMPLED_TOKEN_BIT != 0)
    }

    /// Replaces each [stand-in](Self::sampled_token) by the token of its row.
    pub fn resolve_sampled_tokens(&mut self, token_of_row: impl Fn(usize) -> u32) {
        for id in self.tokens.iter_mut().filter(|id| **id & SAMPLED_TOKEN_BIT != 0) {
            *id = token_of_row((*id ^ SAMPLED_TOKEN_BIT) as usize);
        }
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.coordinates.clear();
        self.positions.clear();
        self.vectors.clear();
        self.segments.clear();
        self.pages.clear();
        self.outputs = 0;
        self.has_vectors = false;
    }

    /// Makes this batch a copy of `other`, reusing its own allocations.
    pub fn copy_from(&mut self, other: &Self) {
        self.tokens.clone_from(&other.tokens);
        self.coordinates.clone_from(&other.coordinates);
        self.positions.clone_from(&other.positions);
        self.segments.clone_from(&other.segments);
        self.pages.clone_from(&other.pages);
        self.vectors.clone_from(&other.vectors);
        self.vector_width = other.vector_width;
        self.has_vectors = other.has_vectors;
        self.entry = other.entry;
        self.outputs = other.outputs;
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
            images: Vec::new(),
            adapter: 0,
        };
        self.tokens.extend_from_slice(tokens);
        self.coordinates.extend(segment.positions().map(|position| [position as f32; 3]));
        self.positions.extend(segment.positions().map(|position| position as u32));
        self.vectors.resize(self.tokens.len() * self.vector_width, 0.0);
        self.pages.extend_from_slice(pages);
        self.outputs += outputs;
        self.segments.push(segment);
    }

    /// Sets the last segment's [`replay`](Segment::replay) and [`drafts`](Segment::drafts).
    ///
    /// # Panics
    /// If either count is too large, or if a segment with draft tokens has more than one other token.
    pub fn speculate(&mut self, replay: usize, drafts: usize) {
        let segment = self.segments.last_mut().expect("a segment was pushed");
        assert!(replay.max(drafts) <= MAX_DRAFT_TOKENS && replay <= segment.position);
        assert!(drafts == 0 || (drafts..=drafts + 1).contains(&segment.tokens.len()));
        segment.replay = replay;
        segment.drafts = drafts;
    }

    /// Sets the last segment's [`adapter`](Segment::adapter).
    pub fn set_adapter(&mut self, adapter: usize) {
        self.segments.last_mut().expect("a segment was pushed").adapter = adapter;
    }

    /// Adds the positions of one more of the last segment's [`images`](Segment::images).
    ///
    /// # Panics
    /// If the image overlaps the one before, or ends after the segment.
    pub fn mark_image(&mut self, positions: Range<usize>) {
        let segment = self.segments.last_mut().expect("a segment was pushed");
        assert!(segment.images.last().is_none_or(|last| last.end <= positions.start));
        assert!(positions.end <= segment.positions().end, "an image is split between forward passes");
        segment.images.push(positions);
    }

    /// The RoPE coordinates of the last segment's tokens. They equal the tokens' positions until they are changed here.
    pub fn coordinates_mut(&mut self) -> &mut [[f32; 3]] {
        &mut self.coordinates[self.segments.last().map_or(0..0, |segment| segment.tokens.clone())]
    }

    /// Moves the last segment's first token to its end, with all of its inputs, so that it can be the only one whose
    /// output is requested. This suits only a model in which every token of a segment sees all the others.
    pub fn move_first_token_last(&mut self) {
        let first = self.segments.last().expect("a segment was pushed").tokens.start;
        self.tokens[first..].rotate_left(1);
        self.coordinates[first..].rotate_left(1);
        self.positions[first..].rotate_left(1);
        self.vectors[first * self.vector_width..].rotate_left(self.vector_width);
    }

    /// The row of [`Input::Vectors`] of the last segment's `nth` token.
    pub fn vector_mut(&mut self, nth: usize) -> &mut [f32] {
        let row = self.segments.last().expect("a segment was pushed").tokens.start + nth;
        self.has_vectors = true;
        &mut self.vectors[row * self.vector_width..][..self.vector_width]
    }

    /// Gives a batch that was deserialised its vectors again, as zeros that the caller may fill in.
    pub fn restore_vectors(&mut self) -> &mut [f32] {
        self.vectors.resize(self.tokens.len() * self.vector_width, 0.0);
        &mut self.vectors
    }

    /// Whether any token has been given a vector. If none has, [`Input::Vectors`] is all zeros.
    pub fn has_vectors(&self) -> bool {
        self.has_vectors
    }

    /// The segments, in row order. Their slots are distinct.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The segment of the token in this row of the batch, and the token's position in its sequence.
    pub fn locate(&self, row: usize) -> (&Segment, usize) {
        let segment = &self.segments[self.segments.partition_point(|segment| segment.tokens.end <= row)];
        (segment, segment.position + row - segment.tokens.start)
    }

    /// The page table of one of this batch's segments.
    pub fn pages(&self, segment: &Segment) -> &[u32] {
        &self.pages[segment.pages.clone()]
    }

    /// The length of a row axis in this batch.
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
            Input::Positions => bytemuck::cast_slice(&self.positions),
            Input::Vectors(_) => &self.vectors,
        }
    }
}
