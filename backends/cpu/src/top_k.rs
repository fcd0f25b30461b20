//! Top-k selection: the MoE router's, and that of the indexer of sparse attention. Ties go to the lower index.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{Extent, Type};
use tensorweld_ops::{ChooseKeys, score_order};
use tensorweld_reference::host::{HeadLayout, Pages, StateView, TILE};

use crate::kernel::{Kernel, Launch};
use crate::quantised_kv::head_rows;
use crate::shared::carve;
use crate::simd::{LANES, Simd};
use crate::tile::{self, Element, TileRow, ZERO_ROW};

/// The bits of an entry to sort by, for the best score first.
const BY_SCORE: u64 = u64::MAX;
/// The bits of an entry to sort by, for ascending indices.
const BY_INDEX: u64 = u32::MAX as u64;

/// Keeps the best `k` of a stream of scores, in room for `2k` entries. The order in which scores arrive makes no
/// difference.
struct RunningTopK<'a> {
    /// Each entry has a score's inverted order in its high word and its index in its low word, so that a smaller entry
    /// is a better one.
    entries: &'a mut [u64],
    count: usize,
    /// Whatever is worse than this cannot be among the best.
    threshold: u64,
}

impl<'a> RunningTopK<'a> {
    fn new(entries: &'a mut [u64]) -> Self {
        Self { entries, count: 0, threshold: u64::MAX }
    }

    fn offer(&mut self, scores: &[f32], first_index: usize) {
        for (index, &score) in (first_index as u64..).zip(scores) {
            let entry = u64::from(!score_order(score)) << 32 | index;
            if entry <= self.threshold {
                self.entries[self.count] = entry;
                self.count += 1;
                if self.count == self.entries.len() {
                    self.prune();
                }
            }
        }
    }

    /// Drops all but the best `k` entries, and returns those. At least `k` scores must have been offered.
    fn prune(&mut self) -> &mut [u64] {
        let k = self.entries.len() / 2;
        let (_, kth_best, _) = self.entries[..self.count].select_nth_unstable(k - 1);
        self.threshold = *kth_best;
        self.count = k;
        &mut self.entries[..k]
    }

    /// Writes the indices, sorted by these bits of their entries.
    fn finish(mut self, sorting_bits: u64, indices: &mut [f32]) {
        let best = self.prune();
        best.sort_unstable_by_key(|entry| entry & sorting_bits);
        for (word, entry) in indices.iter_mut().zip(best) {
            *word = f32::from_bits(*entry as u32);
        }
    }
}

/// Finds the indices of the `k` largest of each row's `width` scores, best first.
pub(crate) struct TopK {
    pub width: usize,
    pub k: usize,
}

impl Kernel for TopK {
    fn describe(&self) -> String {
        "top-k".to_owned()
    }

    fn scratch_words(&self) -> usize {
        4 * self.k + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        const TASK_ROWS: usize = 32;
        let scores = launch.inputs[0];
        launch.pool.for_chunks(launch.outputs[0], TASK_ROWS * self.k, |task, indices, mut scratch| {
            let entries = carve(&mut scratch, 2 * self.k);
            for (scores, indices) in scores.chunks(self.width).skip(task * TASK_ROWS).zip(indices.chunks_mut(self.k)) {
                let mut best = RunningTopK::new(entries);
                best.offer(scores, 0);
                best.finish(BY_SCORE, indices);
            }
        });
    }
}

/// Chooses the `k` keys that each token attends to in sparse attention. A key's score is the weighted sum, over the
/// heads in order, of `max(0, query · key)`. Keys are scored a tile at a time, so no memory grows with the context.
pub(crate) struct Indexer<S, E> {
    s: S,
    heads: usize,
    layout: HeadLayout,
    extent: Extent,
    k: usize,
    /// The top-k entries of a token whose tiles of keys the threads share.
    shared: Mutex<Vec<u64>>,
    cache: PhantomData<E>,
}

/// One token's queries and head weights, and the keys that it can choose from.
struct IndexerQuery<'a> {
    queries: &'a [f32],
    weights: &'a [f32],
    pages: Pages<'a>,
    keys: usize,
}

impl<S: Simd, E: Element> Indexer<S, E> {
    pub fn new(s: S, ChooseKeys { k, extent }: ChooseKeys, layout: HeadLayout, operands: &[Type]) -> Self {
        Self {
            s,
            heads: operands[1].width(),
            layout,
            extent,
            k,
            shared: Mutex::new(vec![0; 2 * k]),
            cache: PhantomData,
        }
    }

    /// The `nth` tile of a sequence's keys: a page, or those of the blocks of several pages, put together in `scratch`.
    fn keys<'a>(
        &self,
        query: &IndexerQuery<'_>,
        nth: usize,
        cache: &'a StateView<'_>,
        scratch: &'a mut [TileRow],
    ) -> &'a [TileRow<E>] {
        let HeadLayout { key_width, tokens, .. } = self.layout;
        if tokens == TILE {
            return head_rows::<S, E>(self.s, cache.quantised(), self.layout, cache.page(query.pages, nth), 0, scratch);
        }
        let tile: &mut [TileRow<E>] = &mut bytemuck::cast_slice_mut(scratch)[..key_width];
        for first in (0..TILE.min(query.keys - nth * TILE)).step_by(tokens) {
            let page: &[E] = cache.page(query.pages, self.extent.locate(nth * TILE + first).0);
            if tokens == LANES {
                for (row, keys) in tile.iter_mut().zip(page.as_chunks().0) {
                    row[first / LANES] = *keys;
                }
            } else {
                let rows = tile.iter_mut().map(|row| &mut row.as_flattened_mut()[first..first + tokens]);
                for (row, keys) in rows.zip(page.chunks(tokens)) {
                    row.copy_from_slice(keys);
                }
            }
        }
        tile
    }

    /// Scores each of these tiles of keys, and calls `offer(scores, index of the tile's first key)`.
    fn score(
        &self,
        query: &IndexerQuery<'_>,
        tiles: Range<usize>,
        cache: &StateView<'_>,
        mut scratch: &mut [f32],
        mut offer: impl FnMut(&[f32], usize),
    ) {
        let s = self.s;
        let head_scores = carve::<TileRow>(&mut scratch, self.heads);
        let width = self.layout.key_width;
        let gathered = carve(&mut scratch, self.layout.key_width);
        for nth in tiles {
            head_scores.fill(ZERO_ROW);
            tile::multiply(s, self.keys(query, nth, cache, gathered), query.queries, width, head_scores);
            let mut scores = ZERO_ROW;
            let head_scores = &*head_scores;
            s.enter(
                #[inline(always)]
                || {
                    for (panel, scores) in scores.iter_mut().enumerate() {
                        let mut sum = s.splat(0.0);
                        for (head_score, &weight) in head_scores.iter().zip(query.weights) {
                            sum = s.mul_add(s.max(s.splat(0.0), s.load(&head_score[panel])), s.splat(weight), sum);
                        }
                        s.store(sum, scores);
                    }
                },
            );
            offer(&scores.as_flattened()[..TILE.min(query.keys - nth * TILE)], nth * TILE);
        }
    }
}

impl<S: Simd, E: Element> Kernel for Indexer<S, E> {
    fn describe(&self) -> String {
        format!("indexer with a streaming top-{}", self.k)
    }

    fn scratch_words(&self) -> usize {
        (self.heads + self.layout.key_width) * TILE + 4 * self.k + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let cache = state.expect("the indexer has state");
        let queries = self.heads * self.layout.key_width;
        // While there are at most `k` keys, all are chosen and nothing is scored.
        let query = |row: usize, chosen: &mut [f32]| {
            let (segment, position) = batch.locate(row);
            let keys = self.extent.rows(position).end;
            let index = |at: usize| if at < keys { at as u32 } else { ChooseKeys::NONE };
            for (at, word) in chosen.iter_mut().enumerate() {
                *word = f32::from_bits(index(at));
            }
            let queries = &inputs[0][row * queries..];
            let weights = &inputs[1][row * self.heads..];
            (keys > self.k).then(|| IndexerQuery { queries, weights, pages: Pages::of(batch, segment), keys })
        };
        if rows >= 4 * pool.threads() {
            return pool.for_chunks(outputs[0], self.k, |row, chosen, mut scratch| {
                let Some(query) = query(row, chosen) else { return };
                let mut best = RunningTopK::new(carve(&mut scratch, 2 * self.k));
                let tiles = query.keys.div_ceil(TILE);
                self.score(&query, 0..tiles, &cache, scratch, |scores, first| best.offer(scores, first));
                best.finish(BY_INDEX, chosen);
            });
        }
        let mut entries = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        for (row, chosen) in outputs[0].chunks_mut(self.k).enumerate() {
            let Some(query) = query(row, chosen) else { continue };
            let best = Mutex::new(RunningTopK::new(&mut entries));
            pool.for_ranges(query.keys.div_ceil(TILE), 1, |tiles, scratch| {
                let offer =
                    |scores: &[f32], first| best.lock().unwrap_or_else(PoisonError::into_inner).offer(scores, first);
                self.score(&query, tiles, &cache, scratch, offer);
            });
            best.into_inner().unwrap_or_else(PoisonError::into_inner).finish(BY_INDEX, chosen);
        }
    }
}
