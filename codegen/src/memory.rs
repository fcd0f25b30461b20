//! The memory plan: where in one arena each step's results lie, for steps up to a given size.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_graph::{Batch, DType, NodeId, Rows, Type};

use crate::Fused;

/// The bytes that a model, or a part of one, takes on its device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    /// Packed matrices and constants.
    pub weights: usize,
    /// Activations and scratch.
    pub working: usize,
    /// For each sequence.
    pub slot: usize,
    /// For each page of tokens: its cache.
    pub page: usize,
    /// The part of that which a draft block has.
    pub draft_page: usize,
    /// For each page besides: scratch that grows with the context, and the copy of a layer's cache while that grows.
    pub page_extra: usize,
}

/// How a backend stores values. Sizes are in 32-bit words.
#[derive(Debug, Clone, Copy)]
pub struct ArenaLayout {
    /// The size of a row.
    pub row_words: fn(Type) -> usize,
    /// A value of int8 has room for a multiple of this many rows.
    pub int8_rows: usize,
    /// Values start on multiples of this.
    pub alignment: usize,
    /// No value crosses a multiple of this unless it is larger, so the arena can be several allocations.
    pub bank: usize,
}

impl ArenaLayout {
    /// System memory: one allocation, with values on cache lines.
    pub const HOST: Self = Self { row_words, int8_rows: 1, alignment: 16, bank: usize::MAX };
}

/// The most rows that a plan has room for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// Tokens in a step.
    pub tokens: usize,
    /// Requested output rows in a step.
    pub outputs: usize,
}

impl Bucket {
    /// One token.
    pub const DECODE: Self = Self { tokens: 1, outputs: 1 };
    /// The rows of a step that verifies a draft or decodes several sequences.
    pub const SMALL_BATCH: usize = 16;

    /// A chunk of prompts, with an output for a few sequences.
    pub fn prefill(tokens: usize) -> Self {
        Self { tokens, outputs: tokens.min(Self::SMALL_BATCH) }
    }

    /// The bucket to plan for when a step has at most `tokens`, smallest first. The last gives every token's output,
    /// which can take more memory than all else together.
    pub fn up_to(tokens: usize) -> [Self; 4] {
        [
            Self::DECODE,
            Self::prefill(tokens.min(Self::SMALL_BATCH)),
            Self::prefill(tokens),
            Self { tokens, outputs: tokens },
        ]
    }

    /// Whether a batch fits.
    #[inline]
    pub fn admits(&self, batch: &Batch) -> bool {
        batch.rows(Rows::Tokens) <= self.tokens && batch.rows(Rows::Outputs) <= self.outputs
    }
}

/// The 32-bit words that a group of int8 takes: its bytes, its scale and its scaled sum.
#[inline]
pub fn group_words(group: usize) -> usize {
    group / 4 + 2
}

/// The 32-bit words that a row takes.
#[inline]
pub fn row_words(ty: Type) -> usize {
    match ty.dtype {
        DType::F32 | DType::U32 => ty.width(),
        DType::Int8 { group } => ty.width() / group * group_words(group),
        DType::State => 0,
    }
}

/// Offsets into one arena. No step's results overlap its operands or anything that a later step reads.
#[derive(Debug)]
pub struct Plan {
    /// The largest step that it has room for.
    pub bucket: Bucket,
    /// The size of the arena, in 32-bit words.
    pub words: usize,
    places: Vec<Option<Range<usize>>>,
}

impl Plan {
    /// Plans the memory of `fused` on the host.
    pub fn new(fused: &Fused, bucket: Bucket) -> Self {
        Self::with_layout(fused, bucket, ArenaLayout::HOST)
    }

    /// Plans the memory of `fused`. Graph outputs stay until the next step.
    pub fn with_layout(fused: &Fused, bucket: Bucket, layout: ArenaLayout) -> Self {
        Self::with_aliases(fused, bucket, layout, &BTreeMap::new())
    }

    /// The same, but each key of `aliases` is a result that takes no memory of its own. It lies where its value does,
    /// which is a result of the same size and no alias itself.
    pub fn with_aliases(
        fused: &Fused,
        bucket: Bucket,
        layout: ArenaLayout,
        aliases: &BTreeMap<NodeId, NodeId>,
    ) -> Self {
        let Fused { graph, steps, .. } = fused;
        let owner = |id: &NodeId| aliases.get(id).unwrap_or(id).index();
        let mut last_read = vec![0; graph.ids().len()];
        for (at, step) in steps.iter().enumerate() {
            step.reads.iter().chain(&step.writes).for_each(|id| last_read[owner(id)] = at);
        }
        graph.outputs().iter().for_each(|(_, id)| last_read[owner(id)] = steps.len());

        let (mut arena, mut places) = (FirstFit::new(layout), vec![None; last_read.len()]);
        for (at, step) in steps.iter().enumerate() {
            for id in step.writes.iter().filter(|id| !aliases.contains_key(id)) {
                let rows = if graph[*id].ty.rows == Rows::Outputs { bucket.outputs } else { bucket.tokens };
                let is_int8 = matches!(graph[*id].ty.dtype, DType::Int8 { .. });
                let rows = if is_int8 { rows.next_multiple_of(layout.int8_rows) } else { rows };
                let words = rows * (layout.row_words)(graph[*id].ty);
                let start = arena.place(words, at, last_read[id.index()]);
                places[id.index()] = Some(start..start + words);
            }
        }
        for alias in aliases.keys() {
            places[alias.index()] = places[owner(alias)].clone();
        }
        Self { bucket, words: arena.size, places }
    }

    /// The words that hold a node, if a step writes it.
    #[inline]
    pub fn place(&self, id: NodeId) -> Option<Range<usize>> {
        self.places[id.index()].clone()
    }
}

/// Places buffers, in the order of their first use, each at the lowest offset that is free.
pub struct FirstFit {
    layout: ArenaLayout,
    /// Ranges in use, ascending, each with the last time that it is needed.
    live: Vec<(Range<usize>, usize)>,
    /// The end of the highest buffer so far.
    pub size: usize,
}

impl FirstFit {
    pub fn new(layout: ArenaLayout) -> Self {
        Self { layout, live: Vec::new(), size: 0 }
    }

    /// The offset of a buffer needed from time `first` to time `last`, both included.
    pub fn place(&mut self, words: usize, first: usize, last: usize) -> usize {
        self.live.retain(|(_, needed)| *needed >= first);
        let ArenaLayout { alignment, bank, .. } = self.layout;
        let (words, mut start, mut rank) = (words.next_multiple_of(alignment), 0, 0);
        let within_a_bank = |at: usize| if at % bank + words > bank { at.next_multiple_of(bank) } else { at };
        while let Some((taken, _)) = self.live.get(rank).filter(|(taken, _)| taken.start < start + words) {
            (start, rank) = (within_a_bank(start.max(taken.end)), rank + 1);
        }
        self.live.insert(rank, (start..start + words, last.max(first)));
        self.size = self.size.max(start + words);
        start
    }
}
