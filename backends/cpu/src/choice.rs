//! Kernels that keep the best of many scores: a router's top-k, and the indexer of sparse attention.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{Extent, Type};
use tensorweld_ops::{ChooseKeys, score_order};

use crate::coded::head_rows;
use crate::kernel::{Kernel, Launch};
use crate::shared::carve;
use crate::simd::{LANES, Simd};
use crate::tile::{self, Element, TileRow, ZERO_ROW};
use tensorweld_reference::host::{HeadLayout, Pages, StateView, TILE};

/// The best `k` of a stream of scores, in room for twice as many. The order in which they come makes no difference.
struct Best<'a> {
    /// Each is a score above its index, so that a smaller entry is a better one.
    entries: &'a mut [u64],
    count: usize,
    /// Whatever is worse than this cannot be among the best.
    bar: u64,
}

impl<'a> Best<'a> {
    fn new(entries: &'a mut [u64]) -> Self {
        Self { entries, count: 0, bar: u64::MAX }
    }

    fn offer(&mut self, scores: &[f32], first_index: usize) {
        for (index, &score) in (first_index as u64..).zip(scores) {
            let entry = u64::from(!score_order(score)) << 32 | index;
            if entry <= self.bar {
                self.entries[self.count] = entry;
                self.count += 1;
                if self.count == self.entries.len() {
                    self.prune();
                }
            }
        }
    }

    /// At least `k` must have been offered.
    fn prune(&mut self) -> &mut [u64] {
        let k = self.entries.len() / 2;
        (self.bar, self.count) = (*self.entries[..self.count].select_nth_unstable(k - 1).1, k);
        &mut self.entries[..k]
    }

    /// Writes the indices, sorted by these bits of their entries.
    fn finish(mut self, sorting_bits: u64, indices: &mut [f32]) {
        let best = self.prune();
        best.sort_unstable_by_key(|entry| entry & sorting_bits);
        indices.iter_mut().zip(best).for_each(|(word, entry)| *word = f32::from_bits(*entry as u32));
    }
}

pub(crate) struct TopK {
    pub width: usize,
    pub k: usize,
}

impl Kernel for TopK {
    fn describe(&self) -> String {
        "selection".to_owned()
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
                let mut best = Best::new(entries);
                best.offer(scores, 0);
                best.finish(u64::MAX, indices);
            }
        });
    }
}

/// Scores a tile of keys at a time, so it needs no memory that grows with the context. Heads are summed in order.
pub(crate) struct Indexer<S, E> {
    s: S,
    heads: usize,
    layout: HeadLayout,
    extent: Extent,
    k: usize,
    /// The entries of a token whose tiles the threads share out.
    shared: Mutex<Vec<u64>>,
    cache: PhantomData<E>,
}

/// One token's question.
struct Search<'a> {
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
        search: &Search<'_>,
        nth: usize,
        cache: &'a StateView<'_>,
        scratch: &'a mut [TileRow],
    ) -> &'a [TileRow<E>] {
        let HeadLayout { key_width, tokens, .. } = self.layout;
        if tokens == TILE {
            return head_rows::<S, E>(self.s, cache.coded(), self.layout, cache.page(search.pages, nth), 0, scratch);
        }
        let tile: &mut [TileRow<E>] = &mut bytemuck::cast_slice_mut(scratch)[..key_width];
        for first in (0..TILE.min(search.keys - nth * TILE)).step_by(tokens) {
            let page: &[E] = cache.page(search.pages, self.extent.locate(nth * TILE + first).0);
            if tokens == LANES {
                tile.iter_mut().zip(page.as_chunks().0).for_each(|(row, keys)| row[first / LANES] = *keys);
            } else {
                let rows = tile.iter_mut().map(|row| &mut row.as_flattened_mut()[first..first + tokens]);
                rows.zip(page.chunks(tokens)).for_each(|(row, keys)| row.copy_from_slice(keys));
            }
        }
        tile
    }

    /// Gives `offer` the scores of each of these tiles, and its first row.
    fn score(
        &self,
        search: &Search<'_>,
        tiles: Range<usize>,
        cache: &StateView<'_>,
        mut scratch: &mut [f32],
        mut offer: impl FnMut(&[f32], usize),
    ) {
        let (s, affinities) = (self.s, carve::<TileRow>(&mut scratch, self.heads));
        let (width, gathered) = (self.layout.key_width, carve(&mut scratch, self.layout.key_width));
        for nth in tiles {
            affinities.fill(ZERO_ROW);
            tile::multiply(s, self.keys(search, nth, cache, gathered), search.queries, width, affinities);
            let (mut scores, affinities) = (ZERO_ROW, &*affinities);
            s.enter(
                #[inline(always)]
                || {
                    for (panel, scores) in scores.iter_mut().enumerate() {
                        let mut sum = s.splat(0.0);
                        for (affinity, &weight) in affinities.iter().zip(search.weights) {
                            sum = s.mul_add(s.max(s.splat(0.0), s.load(&affinity[panel])), s.splat(weight), sum);
                        }
                        s.store(sum, scores);
                    }
                },
            );
            offer(&scores.as_flattened()[..TILE.min(search.keys - nth * TILE)], nth * TILE);
        }
    }
}

impl<S: Simd, E: Element> Kernel for Indexer<S, E> {
    fn describe(&self) -> String {
        format!("streaming choice of {} keys", self.k)
    }

    fn scratch_words(&self) -> usize {
        (self.heads + self.layout.key_width) * TILE + 4 * self.k + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        const ROWS: u64 = u32::MAX as u64;
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let (cache, queries) = (state.expect("the indexer has state"), self.heads * self.layout.key_width);
        // While every key has a place, nothing is scored.
        let search = |row: usize, chosen: &mut [f32]| {
            let (segment, position) = batch.locate(row);
            let keys = self.extent.rows(position).end;
            let index = |at: usize| if at < keys { at as u32 } else { ChooseKeys::NONE };
            chosen.iter_mut().enumerate().for_each(|(at, word)| *word = f32::from_bits(index(at)));
            let (queries, weights) = (&inputs[0][row * queries..], &inputs[1][row * self.heads..]);
            (keys > self.k).then(|| Search { queries, weights, pages: Pages::of(batch, segment), keys })
        };
        if rows >= 4 * pool.threads() {
            return pool.for_chunks(outputs[0], self.k, |row, chosen, mut scratch| {
                let Some(search) = search(row, chosen) else { return };
                let (mut best, tiles) = (Best::new(carve(&mut scratch, 2 * self.k)), search.keys.div_ceil(TILE));
                self.score(&search, 0..tiles, &cache, scratch, |scores, first| best.offer(scores, first));
                best.finish(ROWS, chosen);
            });
        }
        let mut entries = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        for (row, chosen) in outputs[0].chunks_mut(self.k).enumerate() {
            let Some(search) = search(row, chosen) else { continue };
            let best = Mutex::new(Best::new(&mut entries));
            pool.for_ranges(search.keys.div_ceil(TILE), 1, |tiles, scratch| {
                let offer =
                    |scores: &[f32], first| best.lock().unwrap_or_else(PoisonError::into_inner).offer(scores, first);
                self.score(&search, tiles, &cache, scratch, offer);
            });
            best.into_inner().unwrap_or_else(PoisonError::into_inner).finish(ROWS, chosen);
        }
    }
}
