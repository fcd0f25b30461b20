//! The memory plan: where each step's results lie in one arena of activations, for batches up to a given size.

use std::collections::BTreeMap;
use std::ops::Range;

use tensorweld_graph::{DType, NodeId, Rows};

use crate::{ArenaLayout, Bucket, FirstFit, Fused};

/// The bytes that a model, or one device's part of it, takes on its device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    /// The bytes of repacked matrices and constants.
    pub weights: usize,
    /// The bytes of activations and scratch.
    pub working: usize,
    /// The bytes of one slot, which holds a sequence's recurrent state and sliding windows.
    pub slot: usize,
    /// The bytes of one page of the KV cache, over all layers.
    pub page: usize,
    /// The part of [`page`](Self::page) that belongs to a drafter.
    pub draft_page: usize,
    /// Further bytes for each page: scratch that grows with the context, and the copy of a layer's KV cache that exists
    /// while the cache grows.
    pub page_extra: usize,
}

/// Offsets into one arena. No step's results overlap its operands or anything that a later step reads.
#[derive(Debug)]
pub struct Plan {
    /// The largest batch that the plan has room for.
    pub bucket: Bucket,
    /// The size of the arena, in 32-bit words.
    pub words: usize,
    /// The words of each node that a step writes, by the node's index.
    places: Vec<Option<Range<usize>>>,
}

impl Plan {
    /// Plans the activations of `fused` in system memory.
    pub fn new(fused: &Fused, bucket: Bucket) -> Self {
        Self::with_aliases(fused, bucket, ArenaLayout::HOST, &BTreeMap::new())
    }

    /// Plans the activations of `fused` in a backend's own layout. The graph's outputs stay until the next forward
    /// pass.
    ///
    /// Each key of `aliases` is a result that takes no memory of its own. It lies where its value does, which is a
    /// result of the same size and no alias itself.
    pub fn with_aliases(
        fused: &Fused,
        bucket: Bucket,
        layout: ArenaLayout,
        aliases: &BTreeMap<NodeId, NodeId>,
    ) -> Self {
        let Fused { graph, steps, .. } = fused;
        let owner = |id: &NodeId| aliases.get(id).unwrap_or(id).index();

        let mut last_use = vec![0; graph.ids().len()];
        for (index, step) in steps.iter().enumerate() {
            for id in step.reads.iter().chain(&step.writes) {
                last_use[owner(id)] = index;
            }
        }
        for (_, id) in graph.outputs() {
            last_use[owner(id)] = steps.len();
        }

        let mut arena = FirstFit::new(layout);
        let mut places = vec![None; last_use.len()];
        for (index, step) in steps.iter().enumerate() {
            for id in step.writes.iter().filter(|id| !aliases.contains_key(id)) {
                let ty = graph[*id].ty;
                let mut rows = if ty.rows == Rows::Outputs { bucket.outputs } else { bucket.tokens };
                if matches!(ty.dtype, DType::Int8 { .. }) {
                    rows = rows.next_multiple_of(layout.int8_rows);
                }
                let words = rows * (layout.row_words)(ty);
                let start = arena.place(words, index, last_use[id.index()]);
                places[id.index()] = Some(start..start + words);
            }
        }
        for alias in aliases.keys() {
            places[alias.index()] = places[owner(alias)].clone();
        }
        Self { bucket, words: arena.size, places }
    }

    /// The words of the arena that hold a node, if a step writes it.
    #[inline]
    pub fn place(&self, id: NodeId) -> Option<Range<usize>> {
        self.places[id.index()].clone()
    }
}
