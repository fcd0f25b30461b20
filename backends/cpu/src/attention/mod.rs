//! Paged attention: the append to the KV cache, and a flash-attention kernel over it.
//!
//! A page holds 64 tokens. It stores each head's keys transposed, with a token in each lane, so that both `Q·Kᵀ` and
//! `P·V` are the float matmul of [`tile`]. Values are padded to a multiple of 64 for each head.
//!
//! Each page starts a fresh softmax, and a query's pages are folded from first to last. Pages are aligned to absolute
//! positions, so a query's sums are the same in prefill and in decode.

mod tasks;

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;
use tensorweld_graph::{Batch, PAGE_TOKENS, Reduction, Type};
use tensorweld_ops as ops;
use tensorweld_reference::host::{HeadLayout, Pages, QuantisedLayout, StateView, TILE};

use self::tasks::{MAX_QUERIES, Part, TaskShape, Tasks};
use crate::kernel::{Kernel, Launch};
use crate::math::{self, fold_lanes, load_partial};
use crate::quantised_kv::head_rows;
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{self, Element, PANELS, TileRow, ZERO_ROW};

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

/// The queries that one thread takes through the pages of one KV head.
struct Task<'a> {
    batch: &'a Batch,
    kv_head: usize,
    parts: &'a [Part<'a>],
    /// The number of leading pages that all parts have in common and see whole.
    shared_pages: usize,
}

/// A task's scratch memory. All but the last have an element or a row for each of its queries.
struct Work<'a> {
    scaled: &'a mut [f32],
    weights: &'a mut [TileRow],
    page_output: &'a mut [TileRow],
    /// The running outputs, as `[tile of values, query]`.
    accumulators: &'a mut [TileRow],
    stats: &'a mut [SoftmaxStats],
    factors: &'a mut [Rescale],
    dequantised: &'a mut [TileRow],
}

/// One page of a sequence, and the queries of a task that see some of it.
struct PageVisit<'a> {
    pages: Pages<'a>,
    nth: usize,
    queries: Range<usize>,
    /// The number of its leading tokens that any of the queries sees.
    tokens: usize,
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
        let gqa_ratio = self.heads / self.kv_heads;
        let count = task.parts.iter().map(|part| part.queries.len()).sum();
        let HeadLayout { key_width, value_width, .. } = self.layout;
        let rows = || {
            task.parts.iter().flat_map(|part| {
                let token = |query: usize| part.segment.tokens.start + query / gqa_ratio;
                part.queries
                    .clone()
                    .map(move |query| token(query) * self.heads + task.kv_head * gqa_ratio + query % gqa_ratio)
            })
        };

        let mut work = Work {
            scaled: carve(&mut scratch, count * key_width),
            weights: carve(&mut scratch, count),
            page_output: carve(&mut scratch, count),
            accumulators: carve(&mut scratch, count * self.layout.value_tiles()),
            stats: carve(&mut scratch, count),
            factors: carve(&mut scratch, count),
            dequantised: carve(&mut scratch, self.layout.rows()),
        };
        for (row, scaled) in rows().zip(work.scaled.chunks_mut(key_width)) {
            for (scaled, q) in scaled.iter_mut().zip(&queries[row * key_width..]) {
                *scaled = q * self.op.scale;
            }
        }
        work.accumulators.fill(ZERO_ROW);
        work.stats.fill(SoftmaxStats { row_max: f32::NEG_INFINITY, row_sum: 0.0 });

        for nth in 0..task.shared_pages {
            let pages = Pages::of(task.batch, task.parts[0].segment);
            let visit = PageVisit { pages, nth, queries: 0..count, tokens: PAGE_TOKENS };
            self.fold_page(task, cache, visit, |_| 0..PAGE_TOKENS, &mut work);
        }
        let mut offset = 0;
        for part in task.parts {
            self.fold_own_pages(task, cache, part, offset, &mut work);
            offset += part.queries.len();
        }

        for (at, row) in rows().enumerate() {
            // SAFETY: each query belongs to one task.
            let output = unsafe { output.cells(row, 0..value_width + self.op.trailer()) };
            let (output, inverse) = finish_head(output, value_width, work.stats[at]);
            for (output, accumulators) in output.chunks_mut(TILE).zip(work.accumulators.chunks(count)) {
                for (output, sum) in output.iter_mut().zip(accumulators[at].as_flattened()) {
                    *output = sum * inverse;
                }
            }
        }
    }

    /// Takes one part, whose queries begin at `offset` among the task's, through the pages that follow the shared ones.
    fn fold_own_pages(
        &self,
        task: &Task<'_>,
        cache: &StateView<'_>,
        part: &Part<'_>,
        offset: usize,
        work: &mut Work<'_>,
    ) {
        let gqa_ratio = self.heads / self.kv_heads;
        let Part { segment, queries } = part;
        let own = offset..offset + queries.len();
        let visible =
            |at: usize| self.op.visible(segment, segment.position + (queries.start + at - offset) / gqa_ratio);
        let start = visible(own.start).start;
        let end = visible(own.end - 1).end;
        for nth in (start / PAGE_TOKENS).max(task.shared_pages)..end.div_ceil(PAGE_TOKENS) {
            let first_key = nth * PAGE_TOKENS;
            // Queries of earlier tokens see nothing in this page, nor do those whose window has left it.
            let first = own.start + own.clone().take_while(|&at| visible(at).end <= first_key).count();
            let last =
                own.end - own.clone().rev().take_while(|&at| visible(at).start >= first_key + PAGE_TOKENS).count();
            let tokens = PAGE_TOKENS.min(end - first_key);
            let visit = PageVisit { pages: Pages::of(task.batch, segment), nth, queries: first..last, tokens };
            let columns = |at: usize| {
                let seen = visible(at);
                seen.start.saturating_sub(first_key)..PAGE_TOKENS.min(seen.end - first_key)
            };
            self.fold_page(task, cache, visit, columns, work);
        }
    }

    /// Folds one page into some queries' running results. `columns` gives the page's tokens that each query sees.
    fn fold_page(
        &self,
        task: &Task<'_>,
        cache: &StateView<'_>,
        PageVisit { pages, nth, queries, tokens }: PageVisit<'_>,
        columns: impl Fn(usize) -> Range<usize>,
        work: &mut Work<'_>,
    ) {
        let s = self.s;
        let HeadLayout { key_width, value_width, .. } = self.layout;
        let page = cache.page(pages, nth);
        let head = head_rows::<S, E>(s, cache.quantised(), self.layout, page, task.kv_head, work.dequantised);
        let (keys, values) = head.split_at(key_width);
        let first = queries.start;
        let weights = &mut work.weights[queries.clone()];
        let page_output = &mut work.page_output[queries.clone()];
        let factors = &mut work.factors[queries.clone()];

        weights.fill(ZERO_ROW);
        tile::multiply(s, keys, &work.scaled[first * key_width..], key_width, weights);
        for (seen, scores) in queries.map(columns).zip(weights.iter_mut()) {
            let scores = scores.as_flattened_mut();
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
        }
        online_softmax(s, weights, &mut work.stats[first..], factors);
        let tiles = values.chunks(PAGE_TOKENS).zip(work.accumulators.chunks_mut(work.stats.len()));
        for (tile, (values, accumulators)) in tiles.enumerate() {
            let weights = weights.as_flattened().as_flattened();
            page_output.fill(ZERO_ROW);
            tile::multiply_first(s, value_width - tile * TILE, &values[..tokens], weights, TILE, page_output);
            rescale_and_add(s, &mut accumulators[first..], page_output, factors);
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
        let Launch { pool, batch, inputs, outputs, state, .. } = launch;
        let cache = state.expect("attention has state");
        let output = Grid::new(outputs[0], self.layout.value_width + self.op.trailer());
        let shape = TaskShape {
            kv_heads: self.kv_heads,
            gqa_ratio: self.heads / self.kv_heads,
            threads: pool.threads(),
            may_share_pages: cache.state.extent().is_whole()
                && !self.op.lags
                && batch.segments().iter().all(|segment| self.op.visible(segment, segment.positions().end).start == 0),
        };
        let tasks = Tasks::new(batch, shape);
        pool.run(self.kv_heads * tasks.len(), &|index, scratch| {
            let (parts, shared_pages) = tasks.get(index / self.kv_heads);
            let task = Task { batch, kv_head: index % self.kv_heads, parts, shared_pages };
            self.attend(&task, inputs[0], &cache, &output, scratch);
        });
    }
}
