//! Multi-head latent attention (MLA), over all of a sequence's latents, a sliding window, or those that an indexer
//! chose.
//!
//! Latents are gathered as they lie, and never transposed: the scores are the float matmul of [`tile`], with a query
//! head in each lane. A token's latents are cut into *chunks* of 128. Each chunk starts a fresh softmax, and chunks are
//! folded from first to last, whether one thread takes them in turn, as in prefill, or several take them side by side,
//! as in decode.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{Batch, Type};
use tensorweld_ops::{Attend, AttendedRows};
use tensorweld_reference::host::{HeadLayout, Pages, StateView, TILE};

use crate::attention::{SoftmaxStats, finish_head};
use crate::kernel::{Kernel, Launch};
use crate::math;
use crate::pool::Pool;
use crate::quantised_kv::dequantise_latent;
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Simd};
use crate::tile::{self, Element, PANELS, TileRow, ZERO_ROW};

/// The number of latents under one softmax.
const CHUNK: usize = 128;
/// The number of latents that are widened to f32 at once. They stay in L1, and fill the registers of every instruction
/// set.
const WIDENED: usize = 6;
/// The most chunks of one token that threads compute side by side before they are merged.
const MAX_PARALLEL_CHUNKS: usize = 16;
/// The number of rows of sums that one task merges, over all the chunks that were computed side by side.
const FOLDED_ROWS: usize = 256;

pub(crate) struct LatentAttention<S, E> {
    s: S,
    op: Attend,
    layout: HeadLayout,
    kv_heads: usize,
    /// The number of query heads that share a latent.
    heads: usize,
    key_width: usize,
    value_width: usize,
    /// The length of each token's list of chosen latents, in sparse attention.
    index_count: Option<usize>,
    /// Memory for a token whose chunks the threads share: its queries, its running [`PartialAttention`], and one for
    /// each chunk.
    shared: Mutex<Vec<TileRow>>,
    cache: PhantomData<E>,
}

/// The queries of up to 64 of one token's heads, which share their latents.
struct QueryTile<'a> {
    /// The scaled queries, with a row for each element and a lane for each head.
    queries: &'a [TileRow],
    heads: usize,
    kv_head: usize,
    pages: Pages<'a>,
    attended: AttendedRows<'a>,
}

impl QueryTile<'_> {
    /// The number of chunks. A token that attends to nothing has one chunk, which is empty.
    fn chunks(&self) -> usize {
        self.attended.count().div_ceil(CHUNK).max(1)
    }
}

/// The attention of a tile of heads to some latents, before it is normalised. It is a row with each head's row max, a
/// row with its row sum, and then the weighted sums of values as `[tile of the value, head]`.
type PartialAttention = [TileRow];
const ROW_MAX: usize = 0;
const ROW_SUM: usize = 1;

/// For each head, the factors that bring the running sums and a later chunk's sums to their common row max.
#[derive(Clone, Copy)]
struct Rescale {
    running: TileRow,
    later: TileRow,
}

impl Rescale {
    const ZERO: Self = Self { running: ZERO_ROW, later: ZERO_ROW };
}

impl<S: Simd, E: Element> LatentAttention<S, E> {
    pub fn new(s: S, op: Attend, layout: HeadLayout, operands: &[Type]) -> Self {
        let [_, heads, _] = operands[0].shape.padded();
        let [_, kv_heads, _] = operands[1].shape.padded();
        let [key_width, value_width] = op.widths(operands[0], operands[1]);
        let heads = heads / kv_heads;
        let index_count = operands.get(2).map(Type::width);
        let kernel = Self {
            s,
            op,
            layout,
            kv_heads,
            heads,
            key_width,
            value_width,
            index_count,
            shared: Mutex::default(),
            cache: PhantomData,
        };
        Self {
            shared: Mutex::new(vec![ZERO_ROW; key_width + (1 + MAX_PARALLEL_CHUNKS) * kernel.partial_rows()]),
            ..kernel
        }
    }

    fn partial_rows(&self) -> usize {
        2 + self.value_width.div_ceil(TILE) * self.heads.min(TILE)
    }

    /// The heads of a work item, counted through the whole batch. There is an item for each tile of heads of each
    /// token.
    fn heads_of(&self, item: usize) -> Range<usize> {
        let tiles = self.heads.div_ceil(TILE);
        let group = item / tiles * self.heads;
        let first = item % tiles * TILE;
        group + first..group + self.heads.min(first + TILE)
    }

    /// Transposes a work item's queries into `tile`, and finds the latents that they attend to.
    fn query_tile<'a>(
        &self,
        item: usize,
        batch: &'a Batch,
        inputs: &[&'a [f32]],
        tile: &'a mut [TileRow],
    ) -> QueryTile<'a> {
        let heads = self.heads_of(item);
        let row = heads.start / self.heads / self.kv_heads;
        let kv_head = heads.start / self.heads % self.kv_heads;
        let queries = &inputs[0][heads.start * self.key_width..];
        let (segment, position) = batch.locate(row);
        tile.fill(ZERO_ROW);
        transpose(
            queries,
            self.key_width,
            [heads.len(), self.key_width],
            tile.as_flattened_mut().as_flattened_mut(),
            TILE,
            self.op.scale,
        );
        let indices = self.index_count.map(|length| bytemuck::cast_slice(&inputs[2][row * length..][..length]));
        let pages = Pages::of(batch, segment);
        let attended = self.op.attended_rows(segment, position, indices);
        QueryTile { queries: tile, heads: heads.len(), kv_head, pages, attended }
    }

    /// Computes the attention to one chunk of latents into `to`.
    fn attend(
        &self,
        query_tile: &QueryTile<'_>,
        chunk: usize,
        cache: &StateView<'_>,
        to: &mut PartialAttention,
        mut scratch: &mut [f32],
    ) {
        let s = self.s;
        let tiles = self.layout.value_tiles();
        let count = CHUNK.min(query_tile.attended.count() - chunk * CHUNK);
        let places = (chunk * CHUNK..).take(count).map(|nth| {
            let (page, token) = self.op.extent.locate(query_tile.attended.row(nth));
            (cache.page::<u8>(query_tile.pages, page), token)
        });
        // A latent's tiles are every `stride`th row of its slice.
        let mut latents: [&[TileRow<E>]; CHUNK] = [&[]; CHUNK];
        let mut stride = self.layout.tokens;
        let decoded: &mut [TileRow] = carve(&mut scratch, CHUNK * tiles);
        if let Some(quantised) = cache.quantised() {
            for ((latent, (page, token)), to) in latents.iter_mut().zip(places).zip(decoded.chunks_mut(tiles)) {
                dequantise_latent(
                    s,
                    quantised,
                    &page[query_tile.kv_head * quantised.bytes()..][..quantised.bytes()],
                    token,
                    to,
                );
                *latent = bytemuck::cast_slice(to);
                stride = 1;
            }
        } else {
            let rows = self.layout.rows();
            for (latent, (page, token)) in latents.iter_mut().zip(places) {
                *latent = &bytemuck::cast_slice(page)[query_tile.kv_head * rows..][token..rows];
            }
        }
        let key_start = self.layout.value_width - self.key_width;
        let key_tiles = tiles - key_start / TILE;
        let widened: &mut [TileRow] = carve(&mut scratch, WIDENED * key_tiles);
        let scores: &mut [TileRow] = carve(&mut scratch, count);
        let weights: &mut [f32] = carve(&mut scratch, TILE * CHUNK);
        let values: &mut [TileRow] = carve(&mut scratch, count);

        scores.fill(ZERO_ROW);
        for (at, scores) in scores.chunks_mut(WIDENED).enumerate() {
            for (latent, widened) in latents[at * WIDENED..count].iter().zip(widened.chunks_mut(key_tiles)) {
                widen(s, latent[key_start / TILE * stride..].iter().step_by(stride), widened);
            }
            // Chosen latents lie anywhere, so the hardware cannot predict the next.
            for latent in latents[..count].iter().skip((at + 1) * WIDENED).take(WIDENED) {
                let lines = latent.iter().step_by(stride).flat_map(|row| bytemuck::bytes_of(row).chunks(64));
                for line in lines {
                    s.prefetch(line.as_ptr());
                }
            }
            let keys = &widened.as_flattened().as_flattened()[key_start % TILE..];
            tile::multiply_first(s, query_tile.heads, query_tile.queries, keys, key_tiles * TILE, scores);
        }
        let (stats, sums) = to.split_at_mut(2);
        exponentiate(s, query_tile.heads.div_ceil(LANES), scores, stats);
        transpose(scores.as_flattened().as_flattened(), TILE, [count, query_tile.heads], weights, CHUNK, 1.0);
        sums.fill(ZERO_ROW);
        for (tile, sums) in sums.chunks_mut(self.heads.min(TILE)).enumerate() {
            widen(s, latents[..count].iter().map(|latent| &latent[tile * stride]), values);
            tile::multiply(s, values, weights, CHUNK, &mut sums[..query_tile.heads]);
        }
    }

    /// Merges a later chunk's row max and row sum into the running ones, and returns what their sums must be multiplied
    /// by.
    fn merge_stats(&self, running: &mut PartialAttention, later: &PartialAttention) -> Rescale {
        let s = self.s;
        let mut factors = Rescale::ZERO;
        s.enter(
            #[inline(always)]
            move || {
                for panel in 0..PANELS {
                    let old = s.load(&running[ROW_MAX][panel]);
                    let new = s.load(&later[ROW_MAX][panel]);
                    let row_max = s.max(old, new);
                    let old = math::exp(s, s.sub(old, row_max));
                    let new = math::exp(s, s.sub(new, row_max));
                    let row_sum =
                        s.mul_add(s.load(&later[ROW_SUM][panel]), new, s.mul(s.load(&running[ROW_SUM][panel]), old));
                    s.store(row_max, &mut running[ROW_MAX][panel]);
                    s.store(row_sum, &mut running[ROW_SUM][panel]);
                    s.store(old, &mut factors.running[panel]);
                    s.store(new, &mut factors.later[panel]);
                }
                factors
            },
        )
    }

    /// Adds a later chunk's sums to running ones. The first of each is row `first` of all the sums.
    fn fold(&self, totals: &mut [TileRow], sums: &[TileRow], first: usize, factors: &Rescale) {
        let s = self.s;
        let heads = self.heads.min(TILE);
        s.enter(
            #[inline(always)]
            move || {
                for ((totals, sums), head) in totals.iter_mut().zip(sums).zip((0..heads).cycle().skip(first % heads)) {
                    let old = s.splat(factors.running.as_flattened()[head]);
                    let new = s.splat(factors.later.as_flattened()[head]);
                    for (total, sum) in totals.iter_mut().zip(sums) {
                        s.store(s.mul_add(s.load(sum), new, s.mul(s.load(total), old)), total);
                    }
                }
            },
        );
    }

    /// Merges chunks that were computed side by side into the running result. With `is_first`, that result starts from
    /// the first of them.
    fn merge_partials(&self, pool: &mut Pool, running: &mut PartialAttention, partials: &[TileRow], is_first: bool) {
        let chunks = partials.chunks(running.len());
        let mut factors = [Rescale::ZERO; MAX_PARALLEL_CHUNKS];
        let (stats, totals) = running.split_at_mut(2);
        if is_first {
            stats.copy_from_slice(&partials[..2]);
        }
        let later = || chunks.clone().enumerate().skip(usize::from(is_first));
        for (nth, later) in later() {
            factors[nth] = self.merge_stats(stats, later);
        }
        let rows = FOLDED_ROWS / chunks.len();
        pool.for_chunks(totals, rows, |task, totals, _| {
            if is_first {
                totals.copy_from_slice(&partials[2 + task * rows..][..totals.len()]);
            }
            for (nth, later) in later() {
                self.fold(totals, &later[2 + task * rows..], task * rows, &factors[nth]);
            }
        });
    }

    /// Normalises a work item's result, and writes it to `output`.
    #[allow(unsafe_code)]
    fn finish(&self, item: usize, partial: &PartialAttention, output: &Grid<'_>) {
        for (head, index) in self.heads_of(item).enumerate() {
            // SAFETY: each item has heads of its own, and is finished once.
            let result = unsafe { output.cells(index, 0..self.value_width + self.op.trailer()) };
            let stats = SoftmaxStats {
                row_max: partial[ROW_MAX].as_flattened()[head],
                row_sum: partial[ROW_SUM].as_flattened()[head],
            };
            let (result, inverse) = finish_head(result, self.value_width, stats);
            for (result, sums) in result.chunks_mut(TILE).zip(partial[2..].chunks(self.heads.min(TILE))) {
                for (result, sum) in result.iter_mut().zip(sums[head].as_flattened()) {
                    *result = sum * inverse;
                }
            }
        }
    }
}

/// Computes `to[column, row] = from[row, column] · scale`, where the rows of `from` start every `stride` floats. It
/// goes in bands, whose cache lines stay in L1.
fn transpose(from: &[f32], stride: usize, [rows, columns]: [usize; 2], to: &mut [f32], to_stride: usize, scale: f32) {
    for band in (0..columns).step_by(LANES) {
        for row in 0..rows {
            let to = to[band * to_stride + row..].iter_mut().step_by(to_stride);
            for (to, from) in to.zip(&from[row * stride..][band..columns.min(band + LANES)]) {
                *to = from * scale;
            }
        }
    }
}

/// Converts rows of the KV cache to f32.
fn widen<'a, S: Simd, E: Element>(s: S, from: impl Iterator<Item = &'a TileRow<E>>, to: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for (to, from) in to.iter_mut().zip(from) {
                for (to, from) in to.iter_mut().zip(from) {
                    s.store(E::load(s, from), to);
                }
            }
        },
    );
}

/// Turns each head's scores into `exp(score − row max)`, and writes the row max and the row sum to `stats`. The sum is
/// in ascending order.
fn exponentiate<S: Simd>(s: S, panels: usize, scores: &mut [TileRow], stats: &mut [TileRow]) {
    stats.fill(ZERO_ROW);
    s.enter(
        #[inline(always)]
        move || {
            for panel in 0..panels.min(PANELS) {
                let mut row_max = s.splat(Attend::NO_SCORE);
                let mut row_sum = s.splat(0.0);
                for scores in &*scores {
                    row_max = s.max(row_max, s.load(&scores[panel]));
                }
                for scores in &mut *scores {
                    let weights = math::exp(s, s.sub(s.load(&scores[panel]), row_max));
                    s.store(weights, &mut scores[panel]);
                    row_sum = s.add(row_sum, weights);
                }
                s.store(row_max, &mut stats[ROW_MAX][panel]);
                s.store(row_sum, &mut stats[ROW_SUM][panel]);
            }
        },
    );
}

impl<S: Simd, E: Element> Kernel for LatentAttention<S, E> {
    fn describe(&self) -> String {
        format!("latent attention (MLA) in chunks of {CHUNK}")
    }

    fn scratch_words(&self) -> usize {
        TILE * (self.key_width + 2 * self.partial_rows() + (WIDENED + CHUNK) * self.layout.value_tiles() + 3 * CHUNK)
            + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let cache = state.expect("attention has state");
        let output = Grid::new(outputs[0], self.value_width + self.op.trailer());
        let items = rows * self.kv_heads * self.heads.div_ceil(TILE);
        let length = self.partial_rows();
        if items >= 4 * pool.threads() {
            // Later tokens have more keys, so they go first.
            return pool.run(items, &|task, mut scratch| {
                let item = items - 1 - task;
                let query_tile = self.query_tile(item, batch, inputs, carve(&mut scratch, self.key_width));
                let running = carve(&mut scratch, length);
                let later = carve(&mut scratch, length);
                self.attend(&query_tile, 0, &cache, running, scratch);
                for chunk in 1..query_tile.chunks() {
                    self.attend(&query_tile, chunk, &cache, later, scratch);
                    let factors = self.merge_stats(running, later);
                    self.fold(&mut running[2..], &later[2..], 0, &factors);
                }
                self.finish(item, running, &output);
            });
        }
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let (tile, rest) = shared.split_at_mut(self.key_width);
        let (running, partials) = rest.split_at_mut(length);
        for item in 0..items {
            let query_tile = self.query_tile(item, batch, inputs, tile);
            let chunks = query_tile.chunks();
            for first in (0..chunks).step_by(MAX_PARALLEL_CHUNKS) {
                let partials = &mut partials[..MAX_PARALLEL_CHUNKS.min(chunks - first) * length];
                pool.for_chunks(partials, length, |nth, to, scratch| {
                    self.attend(&query_tile, first + nth, &cache, to, scratch)
                });
                self.merge_partials(pool, running, partials, first == 0);
            }
            self.finish(item, running, &output);
        }
    }
}
