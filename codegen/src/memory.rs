//! The memory plan: where in one arena each step's results lie, for steps up to a given size.

use std::ops::Range;

use serde::Serialize;
use tensorweld_graph::{Batch, DType, NodeId, Rows, Type};

use crate::Fused;

/// Buffers start on multiples of this many 32-bit words: a cache line.
const ALIGNMENT: usize = 16;

/// The most rows that a plan has room for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Bounds {
    /// Tokens in a step.
    pub tokens: usize,
    /// Requested output rows in a step.
    pub outputs: usize,
}

impl Bounds {
    /// One token.
    pub const DECODE: Self = Self { tokens: 1, outputs: 1 };
    /// The rows of a step that verifies a draft or decodes several sequences.
    const FEW: usize = 16;

    /// A chunk of prompts, with an output for a few sequences.
    pub fn prefill(tokens: usize) -> Self {
        Self { tokens, outputs: tokens.min(Self::FEW) }
    }

    /// The bounds to plan for when a step has at most `tokens`, smallest first. The last gives every token's output,
    /// which can take more memory than all else together.
    pub fn ladder(tokens: usize) -> [Self; 4] {
        [Self::DECODE, Self::prefill(tokens.min(Self::FEW)), Self::prefill(tokens), Self { tokens, outputs: tokens }]
    }

    /// Whether a batch fits.
    pub fn admits(&self, batch: &Batch) -> bool {
        batch.rows(Rows::Tokens) <= self.tokens && batch.rows(Rows::Outputs) <= self.outputs
    }
}

/// The 32-bit words that a group of int8 takes: its bytes, its scale and its scaled sum.
pub(crate) fn group_words(group: usize) -> usize {
    group / 4 + 2
}

/// The 32-bit words that a row takes.
pub(crate) fn row_words(ty: Type) -> usize {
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
    pub bounds: Bounds,
    /// The size of the arena, in 32-bit words.
    pub words: usize,
    places: Vec<Option<Range<usize>>>,
}

impl Plan {
    /// Plans the memory of `fused`. Graph outputs stay until the next step.
    pub fn new(fused: &Fused, bounds: Bounds) -> Self {
        let Fused { graph, steps } = fused;
        let mut last_read = vec![0; graph.ids().len()];
        for (at, step) in steps.iter().enumerate() {
            step.reads.iter().for_each(|id| last_read[id.index()] = at);
        }
        graph.outputs().iter().for_each(|(_, id)| last_read[id.index()] = steps.len());

        let (mut arena, mut places) = (FirstFit::default(), vec![None; last_read.len()]);
        for (at, step) in steps.iter().enumerate() {
            let rows = if step.rows == Rows::Outputs { bounds.outputs } else { bounds.tokens };
            for id in &step.writes {
                let words = rows * row_words(graph[*id].ty);
                let start = arena.place(words, at, last_read[id.index()]);
                places[id.index()] = Some(start..start + words);
            }
        }
        Self { bounds, words: arena.size, places }
    }

    /// The words that hold a node, if a step writes it.
    pub fn place(&self, id: NodeId) -> Option<Range<usize>> {
        self.places[id.index()].clone()
    }
}

/// Places buffers, in the order of their first use, each at the lowest offset that is free.
#[derive(Default)]
pub(crate) struct FirstFit {
    /// Ranges in use, ascending, each with the last time that it is needed.
    live: Vec<(Range<usize>, usize)>,
    /// The end of the highest buffer so far.
    pub size: usize,
}

impl FirstFit {
    /// The offset of a buffer needed from time `first` to time `last`, both included.
    pub fn place(&mut self, words: usize, first: usize, last: usize) -> usize {
        self.live.retain(|(_, needed)| *needed >= first);
        let (words, mut start, mut rank) = (words.next_multiple_of(ALIGNMENT), 0, 0);
        while let Some((taken, _)) = self.live.get(rank).filter(|(taken, _)| taken.start < start + words) {
            (start, rank) = (taken.end, rank + 1);
        }
        self.live.insert(rank, (start..start + words, last.max(first)));
        self.size = self.size.max(start + words);
        start
    }
}
