//! Attention over latents: all of them, a window, or the chosen ones.
//!
//! Latents are gathered as they lie, and never transposed: for the scores, the lanes of a tile are heads. A token's list
//! is cut into *chunks*. Each starts a fresh softmax, and they are folded from first to last, whether one thread takes
//! them in turn or several take them side by side.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{Batch, Type};
use tensorweld_ops::{Attend, AttendedRows};

use crate::attention::conclude;
use crate::coded::widen_latent;
use crate::kernel::{Kernel, Launch};
use crate::math;
use crate::pool::Pool;
use crate::shared::{Grid, carve};
use crate::simd::{LANES, Simd};
use crate::tile::{self, Element, PANELS, TileRow, ZERO_ROW};
use tensorweld_reference::host::{HeadLayout, Pages, StateView, TILE};

const CHUNK: usize = 128;
/// The latents that are widened to floats at once. They stay in L1, and fill the registers of every instruction set.
const WIDENED: usize = 6;
/// The most chunks that are taken side by side.
const WAVE: usize = 16;
/// The rows of sums that a task folds, over all the chunks of a wave.
const FOLDED_ROWS: usize = 256;

pub(crate) struct Latents<S, E> {
    s: S,
    settings: Attend,
    layout: HeadLayout,
    kv_heads: usize,
    /// The query heads that share a latent.
    heads: usize,
    key_width: usize,
    value_width: usize,
    /// The length of each token's list, if it has one.
    listed: Option<usize>,
    /// For a token whose chunks the threads share out: its queries, its running [`Softmax`], and one for each chunk.
    shared: Mutex<Vec<TileRow>>,
    cache: PhantomData<E>,
}

/// Up to a tile of one token's heads, which share a latent.
struct Question<'a> {
    /// `[element]`, scaled, with a lane for each head.
    queries: &'a [TileRow],
    heads: usize,
    kv_head: usize,
    pages: Pages<'a>,
    sight: AttendedRows<'a>,
}

impl Question<'_> {
    /// A token that sees nothing has one that is empty.
    fn chunks(&self) -> usize {
        self.sight.count().div_ceil(CHUNK).max(1)
    }
}

/// A tile of heads' attention to some tokens, before it is normalised: a row of their highest scores, a row of their
/// sums of `exp(score − highest)`, and then the sums of values as `[tile of the value, head]`.
type Softmax = [TileRow];

/// For each head, the factor of the running sums and that of a later chunk's.
type Factors = [TileRow; 2];

impl<S: Simd, E: Element> Latents<S, E> {
    pub fn new(s: S, settings: Attend, layout: HeadLayout, operands: &[Type]) -> Self {
        let ([_, heads, _], [_, kv_heads, _]) = (operands[0].shape.padded(), operands[1].shape.padded());
        let ([key_width, value_width], heads) = (settings.widths(operands[0], operands[1]), heads / kv_heads);
        let (listed, shared, cache) = (operands.get(2).map(Type::width), Mutex::default(), PhantomData);
        let kernel = Self { s, settings, layout, kv_heads, heads, key_width, value_width, listed, shared, cache };
        Self { shared: Mutex::new(vec![ZERO_ROW; key_width + (1 + WAVE) * kernel.softmax_rows()]), ..kernel }
    }

    fn softmax_rows(&self) -> usize {
        2 + self.value_width.div_ceil(TILE) * self.heads.min(TILE)
    }

    /// Items count tiles of heads through all tokens. These are one's heads, among those of the whole step.
    fn heads_of(&self, item: usize) -> Range<usize> {
        let tiles = self.heads.div_ceil(TILE);
        let (group, first) = (item / tiles * self.heads, item % tiles * TILE);
        group + first..group + self.heads.min(first + TILE)
    }

    /// An item's question. Its queries are put in `tile`.
    fn question<'a>(
        &self,
        item: usize,
        batch: &'a Batch,
        inputs: &[&'a [f32]],
        tile: &'a mut [TileRow],
    ) -> Question<'a> {
        let heads = self.heads_of(item);
        let (row, kv_head) = (heads.start / self.heads / self.kv_heads, heads.start / self.heads % self.kv_heads);
        let (queries, (segment, position)) = (&inputs[0][heads.start * self.key_width..], batch.locate(row));
        tile.fill(ZERO_ROW);
        transpose(
            queries,
            self.key_width,
            [heads.len(), self.key_width],
            tile.as_flattened_mut().as_flattened_mut(),
            TILE,
            self.settings.scale,
        );
        let list = self.listed.map(|length| bytemuck::cast_slice(&inputs[2][row * length..][..length]));
        let (pages, sight) = (Pages::of(batch, segment), self.settings.attended_rows(segment, position, list));
        Question { queries: tile, heads: heads.len(), kv_head, pages, sight }
    }

    /// The softmax over one chunk.
    fn attend(
        &self,
        question: &Question<'_>,
        chunk: usize,
        cache: &StateView<'_>,
        to: &mut Softmax,
        mut scratch: &mut [f32],
    ) {
        let (s, tiles, count) = (self.s, self.layout.value_tiles(), CHUNK.min(question.sight.count() - chunk * CHUNK));
        let places = (chunk * CHUNK..).take(count).map(|nth| {
            let (page, token) = self.settings.extent.locate(question.sight.row(nth));
            (cache.page::<u8>(question.pages, page), token)
        });
        // A latent's tiles are every `step`th row of its slice.
        let (mut latents, mut step): ([&[TileRow<E>]; CHUNK], _) = ([&[]; CHUNK], self.layout.tokens);
        let decoded: &mut [TileRow] = carve(&mut scratch, CHUNK * tiles);
        if let Some(coded) = cache.coded() {
            for ((latent, (page, token)), to) in latents.iter_mut().zip(places).zip(decoded.chunks_mut(tiles)) {
                widen_latent(s, coded, &page[question.kv_head * coded.bytes()..][..coded.bytes()], token, to);
                (*latent, step) = (bytemuck::cast_slice(to), 1);
            }
        } else {
            let rows = self.layout.rows();
            for (latent, (page, token)) in latents.iter_mut().zip(places) {
                *latent = &bytemuck::cast_slice(page)[question.kv_head * rows..][token..rows];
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
                widen(s, latent[key_start / TILE * step..].iter().step_by(step), widened);
            }
            // Chosen latents lie anywhere, so the hardware cannot guess the next.
            for latent in latents[..count].iter().skip((at + 1) * WIDENED).take(WIDENED) {
                let lines = latent.iter().step_by(step).flat_map(|row| bytemuck::bytes_of(row).chunks(64));
                lines.for_each(|line| s.prefetch(line.as_ptr()));
            }
            let keys = &widened.as_flattened().as_flattened()[key_start % TILE..];
            tile::multiply_first(s, question.heads, question.queries, keys, key_tiles * TILE, scores);
        }
        let (summary, sums) = to.split_at_mut(2);
        exponentiate(s, question.heads.div_ceil(LANES), scores, summary);
        transpose(scores.as_flattened().as_flattened(), TILE, [count, question.heads], weights, CHUNK, 1.0);
        sums.fill(ZERO_ROW);
        for (tile, sums) in sums.chunks_mut(self.heads.min(TILE)).enumerate() {
            widen(s, latents[..count].iter().map(|latent| &latent[tile * step]), values);
            tile::multiply(s, values, weights, CHUNK, &mut sums[..question.heads]);
        }
    }

    /// Joins a later chunk's summary to a running one, and returns what their sums must be multiplied by.
    fn join(&self, running: &mut Softmax, later: &Softmax) -> Factors {
        let (s, mut factors) = (self.s, [ZERO_ROW; 2]);
        s.enter(
            #[inline(always)]
            move || {
                for panel in 0..PANELS {
                    let (old, new) = (s.load(&running[0][panel]), s.load(&later[0][panel]));
                    let peak = s.max(old, new);
                    let (old, new) = (math::exp(s, s.sub(old, peak)), math::exp(s, s.sub(new, peak)));
                    let mass = s.mul_add(s.load(&later[1][panel]), new, s.mul(s.load(&running[1][panel]), old));
                    s.store(peak, &mut running[0][panel]);
                    s.store(mass, &mut running[1][panel]);
                    s.store(old, &mut factors[0][panel]);
                    s.store(new, &mut factors[1][panel]);
                }
                factors
            },
        )
    }

    /// Adds a later chunk's sums to running ones. The first of each is row `first` of all the sums.
    fn fold(&self, totals: &mut [TileRow], sums: &[TileRow], first: usize, factors: &Factors) {
        let (s, heads) = (self.s, self.heads.min(TILE));
        s.enter(
            #[inline(always)]
            move || {
                for ((totals, sums), head) in totals.iter_mut().zip(sums).zip((0..heads).cycle().skip(first % heads)) {
                    let (old, new) =
                        (s.splat(factors[0].as_flattened()[head]), s.splat(factors[1].as_flattened()[head]));
                    for (total, sum) in totals.iter_mut().zip(sums) {
                        s.store(s.mul_add(s.load(sum), new, s.mul(s.load(total), old)), total);
                    }
                }
            },
        );
    }

    /// Adds a wave of chunks to a running softmax, which starts with them if they are the first.
    fn fold_wave(&self, pool: &mut Pool, running: &mut Softmax, wave: &[TileRow], is_first: bool) {
        let (chunks, mut factors) = (wave.chunks(running.len()), [[ZERO_ROW; 2]; WAVE]);
        let (summary, totals) = running.split_at_mut(2);
        if is_first {
            summary.copy_from_slice(&wave[..2]);
        }
        let later = || chunks.clone().enumerate().skip(usize::from(is_first));
        later().for_each(|(nth, later)| factors[nth] = self.join(summary, later));
        let rows = FOLDED_ROWS / chunks.len();
        pool.for_chunks(totals, rows, |task, totals, _| {
            if is_first {
                totals.copy_from_slice(&wave[2 + task * rows..][..totals.len()]);
            }
            later().for_each(|(nth, later)| self.fold(totals, &later[2 + task * rows..], task * rows, &factors[nth]));
        });
    }

    #[allow(unsafe_code)]
    fn finish(&self, item: usize, softmax: &Softmax, output: &Grid<'_>) {
        for (head, index) in self.heads_of(item).enumerate() {
            // SAFETY: each item has heads of its own, and is finished once.
            let result = unsafe { output.cells(index, 0..self.value_width + self.settings.trailer()) };
            let (result, inverse) =
                conclude(result, self.value_width, [0, 1].map(|at| softmax[at].as_flattened()[head]));
            for (result, sums) in result.chunks_mut(TILE).zip(softmax[2..].chunks(self.heads.min(TILE))) {
                result.iter_mut().zip(sums[head].as_flattened()).for_each(|(result, sum)| *result = sum * inverse);
            }
        }
    }
}

/// `to[column, row] = from[row, column] · scale`, where rows start every `stride` floats. It goes in bands, whose lines
/// stay in L1.
fn transpose(from: &[f32], stride: usize, [rows, columns]: [usize; 2], to: &mut [f32], to_stride: usize, scale: f32) {
    for band in (0..columns).step_by(LANES) {
        for row in 0..rows {
            let to = to[band * to_stride + row..].iter_mut().step_by(to_stride);
            to.zip(&from[row * stride..][band..columns.min(band + LANES)]).for_each(|(to, from)| *to = from * scale);
        }
    }
}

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

/// Turns each head's scores into `exp(score − highest)`, and gives `summary` the highest and the sum, which is in order.
fn exponentiate<S: Simd>(s: S, panels: usize, scores: &mut [TileRow], summary: &mut [TileRow]) {
    summary.fill(ZERO_ROW);
    s.enter(
        #[inline(always)]
        move || {
            for panel in 0..panels.min(PANELS) {
                let (mut peak, mut mass) = (s.splat(Attend::NO_SCORE), s.splat(0.0));
                for scores in &*scores {
                    peak = s.max(peak, s.load(&scores[panel]));
                }
                for scores in &mut *scores {
                    let weights = math::exp(s, s.sub(s.load(&scores[panel]), peak));
                    s.store(weights, &mut scores[panel]);
                    mass = s.add(mass, weights);
                }
                s.store(peak, &mut summary[0][panel]);
                s.store(mass, &mut summary[1][panel]);
            }
        },
    );
}

impl<S: Simd, E: Element> Kernel for Latents<S, E> {
    fn describe(&self) -> String {
        format!("gathered attention in chunks of {CHUNK}")
    }

    fn scratch_words(&self) -> usize {
        TILE * (self.key_width + 2 * self.softmax_rows() + (WIDENED + CHUNK) * self.layout.value_tiles() + 3 * CHUNK)
            + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let cache = state.expect("attention has state");
        let output = Grid::new(outputs[0], self.value_width + self.settings.trailer());
        let (items, length) = (rows * self.kv_heads * self.heads.div_ceil(TILE), self.softmax_rows());
        if items >= 4 * pool.threads() {
            // Later tokens have more keys, so they go first.
            return pool.run(items, &|task, mut scratch| {
                let item = items - 1 - task;
                let question = self.question(item, batch, inputs, carve(&mut scratch, self.key_width));
                let [running, later] = [(); 2].map(|()| carve(&mut scratch, length));
                self.attend(&question, 0, &cache, running, scratch);
                for chunk in 1..question.chunks() {
                    self.attend(&question, chunk, &cache, later, scratch);
                    let factors = self.join(running, later);
                    self.fold(&mut running[2..], &later[2..], 0, &factors);
                }
                self.finish(item, running, &output);
            });
        }
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let (tile, softmaxes) = shared.split_at_mut(self.key_width);
        let (running, wave) = softmaxes.split_at_mut(length);
        for item in 0..items {
            let question = self.question(item, batch, inputs, tile);
            let chunks = question.chunks();
            for first in (0..chunks).step_by(WAVE) {
                let wave = &mut wave[..WAVE.min(chunks - first) * length];
                pool.for_chunks(wave, length, |nth, to, scratch| {
                    self.attend(&question, first + nth, &cache, to, scratch)
                });
                self.fold_wave(pool, running, wave, first == 0);
            }
            self.finish(item, running, &output);
        }
    }
}
