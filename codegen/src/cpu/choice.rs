//! Kernels that keep the best of many scores: a router's top-k, and the indexer of sparse attention.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{PAGE_TOKENS, Type};
use tensorweld_ops::{ChooseKeys, score_order};

use super::coded::head_rows;
use super::kernel::{Kernel, Launch};
use super::shared::carve;
use super::simd::{LANES, Simd};
use super::tile::{self, Element, TileRow, ZERO_ROW};
use crate::host::{HeadLayout, StateView, TILE};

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

pub(super) struct TopK {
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

/// Scores a page at a time, so it needs no memory that grows with the context. Heads are summed in order.
pub(super) struct Indexer<S, E> {
    s: S,
    heads: usize,
    width: usize,
    k: usize,
    /// The entries of a token whose pages the threads share out.
    shared: Mutex<Vec<u64>>,
    cache: PhantomData<E>,
}

/// One token's question.
struct Search<'a> {
    queries: &'a [f32],
    weights: &'a [f32],
    pages: &'a [u32],
    keys: usize,
}

impl<S: Simd, E: Element> Indexer<S, E> {
    pub fn new(s: S, k: usize, operands: &[Type]) -> Self {
        let [_, heads, width] = operands[0].shape.padded();
        Self { s, heads, width, k, shared: Mutex::new(vec![0; 2 * k]), cache: PhantomData }
    }

    /// Gives `offer` the scores of each of these pages, and its first position.
    fn score(
        &self,
        search: &Search<'_>,
        pages: Range<usize>,
        cache: &StateView<'_>,
        mut scratch: &mut [f32],
        mut offer: impl FnMut(&[f32], usize),
    ) {
        let (s, affinities) = (self.s, carve::<TileRow>(&mut scratch, self.heads));
        let (layout, widened) = (HeadLayout { key_width: self.width, value_width: 0 }, carve(&mut scratch, self.width));
        for nth in pages {
            affinities.fill(ZERO_ROW);
            let keys = head_rows::<S, E>(s, cache, layout, [search.pages[nth] as usize, 0], widened);
            tile::multiply(s, keys, search.queries, self.width, affinities);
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
            offer(&scores.as_flattened()[..PAGE_TOKENS.min(search.keys - nth * PAGE_TOKENS)], nth * PAGE_TOKENS);
        }
    }
}

impl<S: Simd, E: Element> Kernel for Indexer<S, E> {
    fn describe(&self) -> String {
        format!("streaming choice of {} keys", self.k)
    }

    fn scratch_words(&self) -> usize {
        (self.heads + self.width) * TILE + 4 * self.k + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        const POSITIONS: u64 = u32::MAX as u64;
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let (cache, queries) = (state.expect("the indexer has state"), self.heads * self.width);
        // While every key has a place, nothing is scored.
        let search = |row: usize, chosen: &mut [f32]| {
            let (segment, position) = batch.locate(row);
            let index = |at: usize| if at <= position { at as u32 } else { ChooseKeys::NONE };
            chosen.iter_mut().enumerate().for_each(|(at, word)| *word = f32::from_bits(index(at)));
            let (queries, weights) = (&inputs[0][row * queries..], &inputs[1][row * self.heads..]);
            (position >= self.k).then(|| Search { queries, weights, pages: batch.pages(segment), keys: position + 1 })
        };
        if rows >= 4 * pool.threads() {
            return pool.for_chunks(outputs[0], self.k, |row, chosen, mut scratch| {
                let Some(search) = search(row, chosen) else { return };
                let (mut best, pages) = (Best::new(carve(&mut scratch, 2 * self.k)), search.keys.div_ceil(PAGE_TOKENS));
                self.score(&search, 0..pages, &cache, scratch, |scores, first| best.offer(scores, first));
                best.finish(POSITIONS, chosen);
            });
        }
        let mut entries = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        for (row, chosen) in outputs[0].chunks_mut(self.k).enumerate() {
            let Some(search) = search(row, chosen) else { continue };
            let best = Mutex::new(Best::new(&mut entries));
            pool.for_ranges(search.keys.div_ceil(PAGE_TOKENS), 1, |pages, scratch| {
                let offer =
                    |scores: &[f32], first| best.lock().unwrap_or_else(PoisonError::into_inner).offer(scores, first);
                self.score(&search, pages, &cache, scratch, offer);
            });
            best.into_inner().unwrap_or_else(PoisonError::into_inner).finish(POSITIONS, chosen);
        }
    }
}
