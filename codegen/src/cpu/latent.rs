//! Latent attention over the chosen tokens.
//!
//! Latents are gathered as they lie, and never transposed: for the scores, the lanes of a tile are heads. A token's list
//! is cut into *chunks*. Each starts a fresh softmax, and they are folded from first to last, whether one thread takes
//! them in turn or several take them side by side.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use tensorweld_graph::{Batch, PAGE_TOKENS, Type};
use tensorweld_ops::AttendLatents;

use super::coded::widen_latent;
use super::kernel::{Kernel, Launch};
use super::math;
use super::pool::Pool;
use super::shared::{Grid, carve};
use super::simd::{LANES, Simd};
use super::tile::{self, Element, PANELS, TileRow, ZERO_ROW};
use crate::host::{StateView, TILE};

const CHUNK: usize = 128;
/// The latents that are widened to floats at once. They stay in L1, and fill the registers of every instruction set.
const WIDENED: usize = 6;
/// The most chunks that are taken side by side.
const WAVE: usize = 16;
/// The rows of sums that a task folds, over all the chunks of a wave.
const FOLDED_ROWS: usize = 256;

pub(super) struct Latents<S, E> {
    s: S,
    settings: AttendLatents,
    heads: usize,
    width: usize,
    /// The length of each token's list, if it has one.
    listed: Option<usize>,
    /// For a token whose chunks the threads share out: its queries, its running [`Softmax`], and one for each chunk.
    shared: Mutex<Vec<TileRow>>,
    cache: PhantomData<E>,
}

/// Up to a tile of one token's heads.
struct Question<'a> {
    /// `[element]`, scaled, with a lane for each head.
    queries: &'a [TileRow],
    heads: usize,
    pages: &'a [u32],
    position: usize,
    list: Option<&'a [u32]>,
}

impl Question<'_> {
    fn keys(&self) -> usize {
        self.list.map_or(usize::MAX, <[u32]>::len).min(self.position + 1)
    }
}

/// A tile of heads' attention to some tokens, before it is normalised: a row of their highest scores, a row of their
/// sums of `exp(score − highest)`, and then the sums of values as `[tile of the value, head]`.
type Softmax = [TileRow];

/// For each head, the factor of the running sums and that of a later chunk's.
type Factors = [TileRow; 2];

impl<S: Simd, E: Element> Latents<S, E> {
    pub fn new(s: S, settings: AttendLatents, operands: &[Type]) -> Self {
        let ([_, heads, width], listed) = (operands[0].shape.padded(), operands.get(2).map(Type::width));
        let kernel = Self { s, settings, heads, width, listed, shared: Mutex::default(), cache: PhantomData };
        Self { shared: Mutex::new(vec![ZERO_ROW; width + (1 + WAVE) * kernel.softmax_rows()]), ..kernel }
    }

    fn softmax_rows(&self) -> usize {
        2 + self.settings.value_width.div_ceil(TILE) * self.heads.min(TILE)
    }

    /// The question of an item, which counts tiles of heads through all tokens. Its queries are put in `tile`.
    fn question<'a>(
        &self,
        item: usize,
        batch: &'a Batch,
        inputs: &[&'a [f32]],
        tile: &'a mut [TileRow],
    ) -> Question<'a> {
        let tiles = self.heads.div_ceil(TILE);
        let (row, first) = (item / tiles, item % tiles * TILE);
        let (heads, (segment, position)) = (TILE.min(self.heads - first), batch.locate(row));
        let queries = &inputs[0][(row * self.heads + first) * self.width..][..heads * self.width];
        for (element, lanes) in tile.iter_mut().enumerate() {
            *lanes = ZERO_ROW;
            for (lane, query) in lanes.as_flattened_mut().iter_mut().zip(queries.chunks(self.width)) {
                *lane = query[element] * self.settings.scale;
            }
        }
        let list = self.listed.map(|length| bytemuck::cast_slice(&inputs[2][row * length..][..length]));
        Question { queries: tile, heads, pages: batch.pages(segment), position, list }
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
        let (s, tiles, count) = (self.s, self.width.div_ceil(TILE), CHUNK.min(question.keys() - chunk * CHUNK));
        let places = (chunk * CHUNK..).take(count).map(|nth| {
            let position = question.list.map_or(nth, |list| question.position.min(list[nth] as usize));
            (question.pages[position / PAGE_TOKENS] as usize, position % PAGE_TOKENS)
        });
        let mut latents: [&[TileRow<E>]; CHUNK] = [&[]; CHUNK];
        let decoded: &mut [TileRow] = carve(&mut scratch, CHUNK * tiles);
        if let Some(coded) = cache.coded() {
            // They are laid out as pages of floats would be.
            let start = |nth: usize| nth / PAGE_TOKENS * PAGE_TOKENS * tiles + nth % PAGE_TOKENS;
            for (nth, (page, token)) in places.enumerate() {
                widen_latent(s, coded, cache.part(page), token, &mut decoded[start(nth)..]);
            }
            let decoded = &*decoded;
            (0..count).for_each(|nth| {
                latents[nth] = bytemuck::cast_slice(&decoded[start(nth)..][..(tiles - 1) * PAGE_TOKENS + 1])
            });
        } else {
            latents.iter_mut().zip(places).for_each(|(latent, (page, token))| *latent = &cache.part(page)[token..]);
        }
        let widened: &mut [TileRow] = carve(&mut scratch, WIDENED * tiles);
        let scores: &mut [TileRow] = carve(&mut scratch, count);
        let weights: &mut [f32] = carve(&mut scratch, TILE * CHUNK);
        let values: &mut [TileRow] = carve(&mut scratch, count);

        scores.fill(ZERO_ROW);
        for (at, scores) in scores.chunks_mut(WIDENED).enumerate() {
            for (latent, widened) in latents[at * WIDENED..count].iter().zip(widened.chunks_mut(tiles)) {
                widen(s, latent.iter().step_by(PAGE_TOKENS), widened);
            }
            // Chosen latents lie anywhere, so the hardware cannot guess the next.
            for latent in latents[..count].iter().skip((at + 1) * WIDENED).take(WIDENED) {
                let lines = latent.iter().step_by(PAGE_TOKENS).flat_map(|row| bytemuck::bytes_of(row).chunks(64));
                lines.for_each(|line| s.prefetch(line.as_ptr()));
            }
            tile::multiply(s, question.queries, widened.as_flattened().as_flattened(), tiles * TILE, scores);
        }
        if self.settings.skips_first && chunk == 0 && count > 1 {
            scores[0] = [[f32::NEG_INFINITY; LANES]; PANELS];
        }
        let (summary, sums) = to.split_at_mut(2);
        exponentiate(s, scores, summary);
        for (head, weights) in weights.chunks_mut(CHUNK).take(question.heads).enumerate() {
            weights.iter_mut().zip(&*scores).for_each(|(weight, scores)| *weight = scores.as_flattened()[head]);
        }
        sums.fill(ZERO_ROW);
        for (tile, sums) in sums.chunks_mut(self.heads.min(TILE)).enumerate() {
            widen(s, latents[..count].iter().map(|latent| &latent[tile * PAGE_TOKENS]), values);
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
        let tiles = self.heads.div_ceil(TILE);
        let first = item % tiles * TILE;
        for head in 0..TILE.min(self.heads - first) {
            // SAFETY: each item has heads of its own, and is finished once.
            let result =
                unsafe { output.cells(item / tiles * self.heads + first + head, 0..self.settings.value_width) };
            let inverse = softmax[1].as_flattened()[head].recip();
            for (result, sums) in result.chunks_mut(TILE).zip(softmax[2..].chunks(self.heads.min(TILE))) {
                result.iter_mut().zip(sums[head].as_flattened()).for_each(|(result, sum)| *result = sum * inverse);
            }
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
fn exponentiate<S: Simd>(s: S, scores: &mut [TileRow], summary: &mut [TileRow]) {
    s.enter(
        #[inline(always)]
        move || {
            for panel in 0..PANELS {
                let (mut peak, mut mass) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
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
        TILE * (self.width + 2 * self.softmax_rows() + (WIDENED + CHUNK) * self.width.div_ceil(TILE) + 3 * CHUNK)
            + LANES
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let Launch { pool, batch, rows, inputs, outputs, state, .. } = launch;
        let (cache, output) = (state.expect("attention has state"), Grid::new(outputs[0], self.settings.value_width));
        let (items, length) = (rows * self.heads.div_ceil(TILE), self.softmax_rows());
        if items >= 4 * pool.threads() {
            // Later tokens have more keys, so they go first.
            return pool.run(items, &|task, mut scratch| {
                let item = items - 1 - task;
                let question = self.question(item, batch, inputs, carve(&mut scratch, self.width));
                let [running, later] = [(); 2].map(|()| carve(&mut scratch, length));
                self.attend(&question, 0, &cache, running, scratch);
                for chunk in 1..question.keys().div_ceil(CHUNK) {
                    self.attend(&question, chunk, &cache, later, scratch);
                    let factors = self.join(running, later);
                    self.fold(&mut running[2..], &later[2..], 0, &factors);
                }
                self.finish(item, running, &output);
            });
        }
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let (tile, softmaxes) = shared.split_at_mut(self.width);
        let (running, wave) = softmaxes.split_at_mut(length);
        for item in 0..items {
            let question = self.question(item, batch, inputs, tile);
            let chunks = question.keys().div_ceil(CHUNK);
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
