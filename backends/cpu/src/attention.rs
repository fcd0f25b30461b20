//! Paged attention: the append to the cache, and a flash kernel over it.
//!
//! Each page starts a fresh softmax, and a query's pages are folded from first to last. Pages are aligned to absolute
//! positions, so a query's sums are the same in prefill and in decode.

use std::marker::PhantomData;
use std::ops::Range;

use half::f16;
use tensorweld_graph::{PAGE_TOKENS, Reduction, Segment, Type};
use tensorweld_ops as ops;

use crate::coded::head_rows;
use crate::kernel::{Kernel, Launch};
use crate::math::{self, fold_lanes, load_partial};
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, Element, PANELS, TileRow, ZERO_ROW};
use tensorweld_reference::host::{Coded, HeadLayout, Pages, StateView, TILE};

/// The most queries that pass over a page together.
const MAX_QUERIES: usize = 96;

/// A float as the cache stores it.
pub(crate) trait Cached: Element {
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes<Self>);
}

impl Cached for f32 {
    #[inline(always)]
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes) {
        s.store(x, to);
    }
}

impl Cached for f16 {
    /// Saturates, since an infinity would spoil the queries that give it no weight.
    #[inline(always)]
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes<f16>) {
        let largest = const { f16::MAX.to_f32_const() };
        s.store_f16(s.min(s.splat(largest), s.max(s.splat(-largest), x)), to);
    }
}

pub(crate) struct Append<S, E> {
    s: S,
    heads: usize,
    layout: HeadLayout,
    cache: PhantomData<E>,
}

impl<S: Simd, E: Cached> Append<S, E> {
    pub fn new(s: S, layout: HeadLayout, operands: &[Type]) -> Self {
        Self { s, heads: operands[0].shape.padded()[1], layout, cache: PhantomData }
    }

    /// Writes one head's key and value for the token in column `token` of its page.
    fn write(&self, page: &mut [TileRow<E>], token: usize, key: &[f32], value: &[f32]) {
        let (s, tokens, (keys, values)) = (self.s, self.layout.tokens, page.split_at_mut(self.layout.key_rows()));
        let keys = keys.as_flattened_mut().as_flattened_mut();
        s.enter(
            #[inline(always)]
            move || {
                for (key, rows) in key.chunks(LANES).zip(keys.chunks_mut(LANES * tokens)) {
                    let mut rounded = [E::zeroed(); LANES];
                    E::store(s, load_partial(s, key, 0.0), &mut rounded);
                    rows.chunks_mut(tokens).zip(rounded).for_each(|(row, element)| row[token] = element);
                }
                for (at, value) in value.chunks(LANES).enumerate() {
                    E::store(s, load_partial(s, value, 0.0), &mut values[at / PANELS * tokens + token][at % PANELS]);
                }
            },
        );
    }
}

impl<S: Simd, E: Cached> Kernel for Append<S, E> {
    fn describe(&self) -> String {
        "paged append".to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, state, .. } = launch;
        let (mut cache, HeadLayout { key_width, value_width, .. }) = (state.expect("append has state"), self.layout);
        let (coded, extent) = (cache.coded(), cache.state.extent());
        let head_bytes = coded.map_or(self.layout.rows() * size_of::<TileRow<E>>(), Coded::bytes);
        for segment in batch.segments() {
            let (positions, pages) = (segment.positions(), Pages::of(batch, segment));
            for nth in positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS) {
                let within = positions.start.max(nth * PAGE_TOKENS)..positions.end.min((nth + 1) * PAGE_TOKENS);
                let heads_per_task = if within.len() < LANES { self.heads } else { 1 };
                pool.for_chunks(cache.page_mut(pages, nth), heads_per_task * head_bytes, |task, heads, _| {
                    for (head, page) in (task * heads_per_task..).zip(heads.chunks_mut(head_bytes)) {
                        for position in within.clone().filter(|&position| extent.has_row_at(position)) {
                            let token = position % PAGE_TOKENS / extent.block();
                            let at = (segment.tokens.start + position - positions.start) * self.heads + head;
                            let key = &inputs[1][at * key_width..][..key_width];
                            let value = &inputs[inputs.len() - 1][at * value_width..][..value_width];
                            match coded {
                                Some(coded) => coded.write(page, token, key, value),
                                None => self.write(bytemuck::cast_slice_mut(page), token, key, value),
                            }
                        }
                    }
                });
            }
        }
    }
}

pub(crate) struct Attend<S, E> {
    s: S,
    settings: ops::Attend,
    heads: usize,
    kv_heads: usize,
    layout: HeadLayout,
    cache: PhantomData<E>,
}

/// A softmax's largest score, and its sum of `exp(score − largest)`.
type Normaliser = [f32; 2];

/// Some queries of one key head in one segment. Query `q` is of token `q / group`, for that key head's `q % group`th head.
struct Task<'a> {
    segment: &'a Segment,
    pages: Pages<'a>,
    kv_head: usize,
    queries: Range<usize>,
}

impl<S: Simd, E: Cached> Attend<S, E> {
    pub fn new(s: S, settings: ops::Attend, layout: HeadLayout, operands: &[Type]) -> Self {
        let ([_, heads, _], [_, kv_heads, _]) = (operands[0].shape.padded(), operands[1].shape.padded());
        Self { s, settings, heads, kv_heads, layout, cache: PhantomData }
    }

    #[allow(unsafe_code)]
    fn attend(
        &self,
        task: &Task<'_>,
        queries: &[f32],
        cache: &StateView<'_>,
        output: &Grid<'_>,
        mut scratch: &mut [f32],
    ) {
        let (s, group, count) = (self.s, self.heads / self.kv_heads, task.queries.len());
        let HeadLayout { key_width, value_width, .. } = self.layout;
        let row_of = |query: usize| {
            (task.segment.tokens.start + query / group) * self.heads + task.kv_head * group + query % group
        };
        let visible = |query: usize| self.settings.visible(task.segment, task.segment.position + query / group);

        let scaled: &mut [f32] = carve(&mut scratch, count * key_width);
        let [weights, partial]: [&mut [TileRow]; 2] = [(); 2].map(|()| carve(&mut scratch, count));
        let totals: &mut [TileRow] = carve(&mut scratch, count * self.layout.value_tiles());
        let [normalisers, factors]: [&mut [[f32; 2]]; 2] = [(); 2].map(|()| carve(&mut scratch, count));
        for (query, scaled) in task.queries.clone().zip(scaled.chunks_mut(key_width)) {
            scaled
                .iter_mut()
                .zip(&queries[row_of(query) * key_width..])
                .for_each(|(scaled, q)| *scaled = q * self.settings.scale);
        }
        let widened = carve(&mut scratch, self.layout.rows());
        totals.fill(ZERO_ROW);
        normalisers.fill([f32::NEG_INFINITY, 0.0]);

        let (start, end) = (visible(task.queries.start).start, visible(task.queries.end - 1).end);
        for nth in start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let head =
                head_rows::<S, E>(s, cache.coded(), self.layout, cache.page(task.pages, nth), task.kv_head, widened);
            let ((keys, values), first_key) = (head.split_at(key_width), nth * PAGE_TOKENS);
            // Queries of earlier tokens see nothing in this page, nor do those whose window has left it.
            let first = task.queries.clone().take_while(|&query| visible(query).end <= first_key).count();
            let last = count
                - task
                    .queries
                    .clone()
                    .rev()
                    .take_while(|&query| visible(query).start >= first_key + PAGE_TOKENS)
                    .count();
            let (weights, partial, factors) =
                (&mut weights[first..last], &mut partial[first..last], &mut factors[first..last]);

            weights.fill(ZERO_ROW);
            tile::multiply(s, keys, &scaled[first * key_width..], key_width, weights);
            for (query, scores) in (task.queries.start + first..).zip(weights.iter_mut()) {
                let (seen, scores) = (visible(query), scores.as_flattened_mut());
                scores[..seen.start.saturating_sub(first_key)].fill(f32::NEG_INFINITY);
                scores[PAGE_TOKENS.min(seen.end - first_key)..].fill(f32::NEG_INFINITY);
            }
            softmax(s, weights, &mut normalisers[first..], factors);
            for (nth, (values, totals)) in values.chunks(PAGE_TOKENS).zip(totals.chunks_mut(count)).enumerate() {
                let (values, weights) =
                    (&values[..PAGE_TOKENS.min(end - first_key)], weights.as_flattened().as_flattened());
                partial.fill(ZERO_ROW);
                tile::multiply_first(s, value_width - nth * TILE, values, weights, TILE, partial);
                fold(s, &mut totals[first..], partial, factors);
            }
        }

        for (at, query) in task.queries.clone().enumerate() {
            // SAFETY: each query belongs to one task.
            let output = unsafe { output.cells(row_of(query), 0..value_width + self.settings.trailer()) };
            let (output, inverse) = conclude(output, value_width, normalisers[at]);
            for (output, totals) in output.chunks_mut(TILE).zip(totals.chunks(count)) {
                output.iter_mut().zip(totals[at].as_flattened()).for_each(|(output, total)| *output = total * inverse);
            }
        }
    }
}

/// Writes the trailer of a head's result, if it has one. Returns the rest, and what its sums must be multiplied by.
pub(crate) fn conclude(result: &mut [f32], value_width: usize, [largest, sum]: Normaliser) -> (&mut [f32], f32) {
    let (values, trailer) = result.split_at_mut(value_width);
    trailer.iter_mut().zip([largest, sum, 0.0, 0.0]).for_each(|(to, number)| *to = number);
    (values, if sum == 0.0 { 0.0 } else { sum.recip() })
}

/// Turns each query's scores for a page into `exp(score − their largest)`, and joins the page's normaliser to the running
/// one. `factors` receives what the running total and the page's total must be multiplied by.
fn softmax<S: Simd>(s: S, scores: &mut [TileRow], running: &mut [Normaliser], factors: &mut [[f32; 2]]) {
    s.enter(
        #[inline(always)]
        move || {
            for ((scores, [largest, sum]), factors) in scores.iter_mut().zip(running).zip(factors) {
                let mut peak = s.splat(f32::NEG_INFINITY);
                for scores in &*scores {
                    peak = s.max(peak, s.load(scores));
                }
                let (peak, mut total) = (fold_lanes(s, Reduction::Max, peak), s.splat(0.0));
                for scores in scores {
                    let weights = math::exp(s, s.sub(s.load(scores), s.splat(peak)));
                    s.store(weights, scores);
                    total = s.add(total, weights);
                }
                let shrink = math::lanes(s, math::exp(s, s.splat(-(peak - *largest).abs())))[0];
                *factors = if peak > *largest { [shrink, 1.0] } else { [1.0, shrink] };
                *sum = *sum * factors[0] + fold_lanes(s, Reduction::Sum, total) * factors[1];
                *largest = largest.max(peak);
            }
        },
    );
}

fn fold<S: Simd>(s: S, totals: &mut [TileRow], partial: &[TileRow], factors: &[[f32; 2]]) {
    s.enter(
        #[inline(always)]
        move || {
            for ((totals, partial), &[old, new]) in totals.iter_mut().zip(partial).zip(factors) {
                for (total, partial) in totals.iter_mut().zip(partial) {
                    s.store(s.mul_add(s.load(partial), s.splat(new), s.mul(s.load(total), s.splat(old))), total);
                }
            }
        },
    );
}

impl<S: Simd, E: Cached> Kernel for Attend<S, E> {
    fn describe(&self) -> String {
        "paged flash attention".to_owned()
    }

    fn scratch_words(&self) -> usize {
        MAX_QUERIES * (self.layout.key_width + (2 + self.layout.value_tiles()) * TILE + 4)
            + 3 * LANES
            + self.layout.rows() * TILE
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let cache = state.expect("attention has state");
        let output = Grid::new(outputs[0], self.layout.value_width + self.settings.trailer());
        let queries = |segment: &Segment| segment.tokens.len() * (self.heads / self.kv_heads);
        let per_task = (rows * self.heads).div_ceil(pool.threads()).min(MAX_QUERIES);
        let blocks = |segment: &Segment| queries(segment).div_ceil(per_task);

        pool.run(self.kv_heads * batch.segments().iter().map(blocks).sum::<usize>(), &|task, scratch| {
            let mut block = task / self.kv_heads;
            for segment in batch.segments() {
                if block < blocks(segment) {
                    // Later tokens have more keys, so they go first.
                    let start = (blocks(segment) - 1 - block) * per_task;
                    let queries = start..queries(segment).min(start + per_task);
                    let task =
                        Task { segment, pages: Pages::of(batch, segment), kv_head: task % self.kv_heads, queries };
                    return self.attend(&task, inputs[0], &cache, &output, scratch);
                }
                block -= blocks(segment);
            }
        });
    }
}
