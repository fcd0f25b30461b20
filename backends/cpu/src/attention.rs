//! Paged attention: the append to the KV cache, and a flash-attention kernel over it.
//!
//! A page holds 64 tokens. It stores each head's keys transposed, with a token in each lane, so that both `Q·Kᵀ` and
//! `P·V` are the float matmul of [`tile`]. Values are padded to a multiple of 64 for each head.
//!
//! Each page starts a fresh softmax, and a query's pages are folded from first to last. Pages are aligned to absolute
//! positions, so a query's sums are the same in prefill and in decode.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;
use tensorweld_graph::{PAGE_TOKENS, Reduction, Segment, Type};
use tensorweld_ops as ops;
use tensorweld_reference::host::{HeadLayout, Pages, QuantisedLayout, StateView, TILE};

use crate::kernel::{Kernel, Launch};
use crate::math::{self, fold_lanes, load_partial};
use crate::quantised_kv::head_rows;
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, Element, PANELS, TileRow, ZERO_ROW};

/// The most queries that pass over a page together.
const MAX_QUERIES: usize = 96;

/// A float type in which the KV cache stores keys and values.
pub(crate) trait KvElement: Element {
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes<Self>);
}

impl KvElement for f32 {
    #[inline(always)]
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes) {
        s.store(x, to);
    }
}

impl KvElement for f16 {
    /// Stores with saturation, since an infinity would give NaN even to the queries that give it no weight.
    #[inline(always)]
    fn store<S: Simd>(s: S, x: S::Floats, to: &mut Lanes<f16>) {
        let largest = const { f16::MAX.to_f32_const() };
        s.store_f16(s.min(s.splat(largest), s.max(s.splat(-largest), x)), to);
    }
}

/// Writes a batch's keys and values into the KV cache.
pub(crate) struct AppendKv<S, E> {
    s: S,
    heads: usize,
    layout: HeadLayout,
    cache: PhantomData<E>,
}

impl<S: Simd, E: KvElement> AppendKv<S, E> {
    pub fn new(s: S, layout: HeadLayout, operands: &[Type]) -> Self {
        Self { s, heads: operands[0].shape.padded()[1], layout, cache: PhantomData }
    }

    /// Writes one head's key and value for the token in column `token` of its page.
    fn write(&self, page: &mut [TileRow<E>], token: usize, key: &[f32], value: &[f32]) {
        let s = self.s;
        let tokens = self.layout.tokens;
        let (keys, values) = page.split_at_mut(self.layout.key_rows());
        let keys = keys.as_flattened_mut().as_flattened_mut();
        s.enter(
            #[inline(always)]
            move || {
                for (key, rows) in key.chunks(LANES).zip(keys.chunks_mut(LANES * tokens)) {
                    let mut rounded = [E::zeroed(); LANES];
                    E::store(s, load_partial(s, key, 0.0), &mut rounded);
                    for (row, element) in rows.chunks_mut(tokens).zip(rounded) {
                        row[token] = element;
                    }
                }
                for (at, value) in value.chunks(LANES).enumerate() {
                    E::store(s, load_partial(s, value, 0.0), &mut values[at / PANELS * tokens + token][at % PANELS]);
                }
            },
        );
    }
}

impl<S: Simd, E: KvElement> Kernel for AppendKv<S, E> {
    fn describe(&self) -> String {
        "append to the paged KV cache".to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, inputs, state, .. } = launch;
        let mut cache = state.expect("append has state");
        let HeadLayout { key_width, value_width, .. } = self.layout;
        let quantised = cache.quantised();
        let extent = cache.state.extent();
        let head_bytes = quantised.map_or(self.layout.rows() * size_of::<TileRow<E>>(), QuantisedLayout::bytes);
        for segment in batch.segments() {
            let positions = segment.positions();
            let pages = Pages::of(batch, segment);
            for nth in positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS) {
                let in_page = positions.start.max(nth * PAGE_TOKENS)..positions.end.min((nth + 1) * PAGE_TOKENS);
                let heads_per_task = if in_page.len() < LANES { self.heads } else { 1 };
                pool.for_chunks(cache.page_mut(pages, nth), heads_per_task * head_bytes, |task, heads, _| {
                    for (head, page) in (task * heads_per_task..).zip(heads.chunks_mut(head_bytes)) {
                        for position in in_page.clone().filter(|&position| extent.has_row_at(position)) {
                            let token = position % PAGE_TOKENS / extent.block();
                            let at = (segment.tokens.start + position - positions.start) * self.heads + head;
                            let key = &inputs[1][at * key_width..][..key_width];
                            let value = &inputs[inputs.len() - 1][at * value_width..][..value_width];
                            match quantised {
                                Some(quantised) => quantised.write(page, token, key, value),
                                None => self.write(bytemuck::cast_slice_mut(page), token, key, value),
                            }
                        }
                    }
                });
            }
        }
    }
}

/// Grouped-query attention over the paged KV cache.
pub(crate) struct FlashAttention<S, E> {
    s: S,
    op: ops::Attend,
    heads: usize,
    kv_heads: usize,
    layout: HeadLayout,
    cache: PhantomData<E>,
}

/// The running statistics of one query's online softmax.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SoftmaxStats {
    pub row_max: f32,
    /// The sum of `exp(score − row_max)`.
    pub row_sum: f32,
}

/// The factors that bring a query's running output and one page's output to their common row max.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Rescale {
    running: f32,
    page: f32,
}

/// Some queries of one KV head in one segment. Query `q` belongs to token `q / gqa_ratio`, and to the KV head's query
/// head `q % gqa_ratio`.
struct Task<'a> {
    segment: &'a Segment,
    pages: Pages<'a>,
    kv_head: usize,
    queries: Range<usize>,
}

impl<S: Simd, E: KvElement> FlashAttention<S, E> {
    pub fn new(s: S, op: ops::Attend, layout: HeadLayout, operands: &[Type]) -> Self {
        let [_, heads, _] = operands[0].shape.padded();
        let [_, kv_heads, _] = operands[1].shape.padded();
        Self { s, op, heads, kv_heads, layout, cache: PhantomData }
    }

    /// Computes a task's queries page by page, and writes their rows of `output`.
    #[allow(unsafe_code)]
    fn attend(
        &self,
        task: &Task<'_>,
        queries: &[f32],
        cache: &StateView<'_>,
        output: &Grid<'_>,
        mut scratch: &mut [f32],
    ) {
        let s = self.s;
        let gqa_ratio = self.heads / self.kv_heads;
        let count = task.queries.len();
        let HeadLayout { key_width, value_width, .. } = self.layout;
        let row_of = |query: usize| {
            (task.segment.tokens.start + query / gqa_ratio) * self.heads + task.kv_head * gqa_ratio + query % gqa_ratio
        };
        let visible = |query: usize| self.op.visible(task.segment, task.segment.position + query / gqa_ratio);

        let scaled: &mut [f32] = carve(&mut scratch, count * key_width);
        let weights: &mut [TileRow] = carve(&mut scratch, count);
        let page_output: &mut [TileRow] = carve(&mut scratch, count);
        let accumulators: &mut [TileRow] = carve(&mut scratch, count * self.layout.value_tiles());
        let stats: &mut [SoftmaxStats] = carve(&mut scratch, count);
        let factors: &mut [Rescale] = carve(&mut scratch, count);
        for (query, scaled) in task.queries.clone().zip(scaled.chunks_mut(key_width)) {
            for (scaled, q) in scaled.iter_mut().zip(&queries[row_of(query) * key_width..]) {
                *scaled = q * self.op.scale;
            }
        }
        let dequantised = carve(&mut scratch, self.layout.rows());
        accumulators.fill(ZERO_ROW);
        stats.fill(SoftmaxStats { row_max: f32::NEG_INFINITY, row_sum: 0.0 });

        let start = visible(task.queries.start).start;
        let end = visible(task.queries.end - 1).end;
        for nth in start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let head = head_rows::<S, E>(
                s,
                cache.quantised(),
                self.layout,
                cache.page(task.pages, nth),
                task.kv_head,
                dequantised,
            );
            let (keys, values) = head.split_at(key_width);
            let first_key = nth * PAGE_TOKENS;
            // Queries of earlier tokens see nothing in this page, nor do those whose window has left it.
            let first = task.queries.clone().take_while(|&query| visible(query).end <= first_key).count();
            let has_left = |query: &usize| visible(*query).start >= first_key + PAGE_TOKENS;
            let last = count - task.queries.clone().rev().take_while(has_left).count();
            let weights = &mut weights[first..last];
            let page_output = &mut page_output[first..last];
            let factors = &mut factors[first..last];

            weights.fill(ZERO_ROW);
            tile::multiply(s, keys, &scaled[first * key_width..], key_width, weights);
            for (query, scores) in (task.queries.start + first..).zip(weights.iter_mut()) {
                let seen = visible(query);
                let scores = scores.as_flattened_mut();
                scores[..seen.start.saturating_sub(first_key)].fill(f32::NEG_INFINITY);
                scores[PAGE_TOKENS.min(seen.end - first_key)..].fill(f32::NEG_INFINITY);
            }
            online_softmax(s, weights, &mut stats[first..], factors);
            for (nth, (values, accumulators)) in
                values.chunks(PAGE_TOKENS).zip(accumulators.chunks_mut(count)).enumerate()
            {
                let values = &values[..PAGE_TOKENS.min(end - first_key)];
                let weights = weights.as_flattened().as_flattened();
                page_output.fill(ZERO_ROW);
                tile::multiply_first(s, value_width - nth * TILE, values, weights, TILE, page_output);
                rescale_and_add(s, &mut accumulators[first..], page_output, factors);
            }
        }

        for (at, query) in task.queries.clone().enumerate() {
            // SAFETY: each query belongs to one task.
            let output = unsafe { output.cells(row_of(query), 0..value_width + self.op.trailer()) };
            let (output, inverse) = finish_head(output, value_width, stats[at]);
            for (output, accumulators) in output.chunks_mut(TILE).zip(accumulators.chunks(count)) {
                for (output, sum) in output.iter_mut().zip(accumulators[at].as_flattened()) {
                    *output = sum * inverse;
                }
            }
        }
    }
}

/// Writes the softmax statistics after a head's values, if the op asks for them. Returns the place for the values, and
/// the factor that normalises them.
pub(crate) fn finish_head(result: &mut [f32], value_width: usize, stats: SoftmaxStats) -> (&mut [f32], f32) {
    let (values, trailer) = result.split_at_mut(value_width);
    for (to, number) in trailer.iter_mut().zip([stats.row_max, stats.row_sum, 0.0, 0.0]) {
        *to = number;
    }
    (values, if stats.row_sum == 0.0 { 0.0 } else { stats.row_sum.recip() })
}

/// Turns each query's scores for a page into `exp(score − page max)`, and merges the page's statistics into the running
/// ones. `factors` receives the rescaling that the merge implies.
fn online_softmax<S: Simd>(s: S, scores: &mut [TileRow], running: &mut [SoftmaxStats], factors: &mut [Rescale]) {
    s.enter(
        #[inline(always)]
        move || {
            for ((scores, SoftmaxStats { row_max, row_sum }), factors) in scores.iter_mut().zip(running).zip(factors) {
                let mut page_max = s.splat(f32::NEG_INFINITY);
                for scores in &*scores {
                    page_max = s.max(page_max, s.load(scores));
                }
                let page_max = fold_lanes(s, Reduction::Max, page_max);
                let mut sum = s.splat(0.0);
                for scores in scores {
                    let weights = math::exp(s, s.sub(s.load(scores), s.splat(page_max)));
                    s.store(weights, scores);
                    sum = s.add(sum, weights);
                }
                let shrink = math::lanes(s, math::exp(s, s.splat(-(page_max - *row_max).abs())))[0];
                *factors = if page_max > *row_max {
                    Rescale { running: shrink, page: 1.0 }
                } else {
                    Rescale { running: 1.0, page: shrink }
                };
                *row_sum = *row_sum * factors.running + fold_lanes(s, Reduction::Sum, sum) * factors.page;
                *row_max = row_max.max(page_max);
            }
        },
    );
}

/// Merges each query's output for one page into its accumulator.
fn rescale_and_add<S: Simd>(s: S, accumulators: &mut [TileRow], page_output: &[TileRow], factors: &[Rescale]) {
    s.enter(
        #[inline(always)]
        move || {
            for ((accumulators, page_output), &Rescale { running: old, page: new }) in
                accumulators.iter_mut().zip(page_output).zip(factors)
            {
                for (sum, page_output) in accumulators.iter_mut().zip(page_output) {
                    s.store(s.mul_add(s.load(page_output), s.splat(new), s.mul(s.load(sum), s.splat(old))), sum);
                }
            }
        },
    );
}

impl<S: Simd, E: KvElement> Kernel for FlashAttention<S, E> {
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
        let output = Grid::new(outputs[0], self.layout.value_width + self.op.trailer());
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
