//! The indexer's score for a key: the sum over its heads of the head's weight times `relu(query · key)`.

use cubecl::prelude::*;
use tensorweld_codegen::KvCacheType;
use tensorweld_driver::{Access, MatrixUnit};

use super::mma::{MMA_K, SIDE, joined_sum, multiply, operand_at, split_in_halves, zeros};
use super::shape::IndexerShape;
use crate::definition::{Definition, Quad, UNITS};
use crate::intrinsics::displace_next_index;
use crate::kernels::attention::cache::{Cache, HalfQuad, cached_rows};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::quads::{filled, quad_of_run, view};

/// Without tensor cores, the heads whose dot products with a key are computed together.
const HEADS_AT_ONCE: usize = 8;
/// With tensor cores, the keys that a plane scores in one pass.
const PASS_KEYS: usize = 32;
/// The most heads whose sums fit a lane's registers.
const MAX_HEADS: usize = 64;
/// The most quads of queries that fit shared memory.
const MAX_QUADS: usize = 2048;

/// The indexer's buffers: its queries, the weights of its heads, and its cache of keys.
#[derive(CubeType)]
pub(super) struct Scorer {
    queries: Array<Quad<f32>>,
    weights: Array<f32>,
    cache: Cache,
    /// A row's queries, as the A fragments of tensor cores.
    a_fragments: SharedMemory<Quad<u32>>,
    #[cube(comptime)]
    indexer: IndexerShape,
    #[cube(comptime)]
    has_tensor_cores: bool,
}

impl Scorer {
    pub fn declare(definition: &mut Definition, indexer: IndexerShape) -> ScorerExpand {
        let queries = definition.buffer(Access::Read);
        let weights = definition.buffer(Access::Read);
        let IndexerShape { page, pages, heads, .. } = indexer;
        let quads = indexer.heads * indexer.page.key_quads();
        let has_tensor_cores = definition.target.matrix == Some(MatrixUnit::TensorCore)
            && page.element == KvCacheType::F16
            && page.key_width.is_multiple_of(MMA_K)
            && heads <= MAX_HEADS
            && quads <= MAX_QUADS;
        let cache = Cache::declare(definition, page, pages, Access::Read);
        let a_fragments = SharedMemory::__expand_new(definition.scope(), quads);
        ScorerExpand { queries, weights, cache, a_fragments, indexer, has_tensor_cores }
    }
}

#[cube]
impl Scorer {
    /// Stages a row's queries, if tensor cores are used. All units of the cube call this before they score.
    pub fn prepare(&self, row: usize) {
        if comptime![self.has_tensor_cores] {
            let heads = comptime![self.indexer.heads];
            let quads = comptime![self.indexer.page.key_quads()];
            let mut a_fragments = self.a_fragments;
            for index in range_stepped(UNIT_POS_X as usize, comptime![heads * quads], UNITS) {
                a_fragments[operand_at(index / quads, index % quads, heads)] =
                    split_in_halves(self.queries[row * heads * quads + index]);
            }
            sync_cube();
        }
    }

    /// Scores keys from `start` on. Each unit gets the scores of `count` neighbouring keys: 1, 2 or 4. Those after the
    /// row's own key mean nothing.
    pub fn score(&self, table: &BatchTable, row: usize, start: usize, #[comptime] count: usize) -> Array<f32> {
        let unit = UNIT_POS_X as usize;
        let keys = cached_rows(table, row, comptime![self.indexer.page]);
        let mut scores = filled::<f32>(0.0f32, count);
        if comptime![self.has_tensor_cores] {
            for pass in 0..count {
                let first = start + (unit / 32 * count + pass) * PASS_KEYS;
                if first < keys {
                    let pass_scores = self.score_on_tensor_cores(table, row, first, count);
                    let own = unit % 32 * count - pass * PASS_KEYS;
                    #[unroll]
                    for index in 0..SIDE {
                        let is_own = own + comptime![index % count] == key_in_pass(unit % 4, index, count);
                        scores[comptime![index % count]] =
                            select(is_own, pass_scores[index], scores[comptime![index % count]]);
                    }
                }
            }
        } else if start + unit * count < keys {
            self.score_in_floats(table, row, start + unit * count, &mut scores, count);
        }
        scores
    }

    /// Where a key is in the cache. A key past the last stands for the last, since its page may not exist.
    fn locate(&self, table: &BatchTable, row: usize, key: usize) -> (usize, usize) {
        self.cache.locate(table, row, key.min(cached_rows(table, row, comptime![self.indexer.page]) - 1))
    }

    /// The eight scores of a pass that lanes `t`, `t + 4` and so on receive. A lane adds every eighth head in order,
    /// and then those lanes are summed by shuffles.
    fn score_on_tensor_cores(
        &self,
        table: &BatchTable,
        row: usize,
        first: usize,
        #[comptime] count: usize,
    ) -> Sequence<f32> {
        let heads = comptime![self.indexer.heads];
        let k_steps = comptime![self.indexer.page.key_width / MMA_K];
        let group = UNIT_POS_X as usize / 4 % SIDE;
        let lane = UNIT_POS_X as usize % 4;
        let tiles = comptime![heads.div_ceil(SIDE)];
        let mut keys = Sequence::<HalfQuad>::new();
        #[unroll]
        for nth in 0..4usize {
            let key = first + key_in_pass(group / 2, comptime![2 * nth] + group % 2, count);
            let (page, token) = self.locate(table, row, key);
            #[unroll]
            for k_step in 0..k_steps {
                keys.push(self.cache.halves(page, 0usize, token, comptime![4 * k_step] + lane, true));
            }
        }
        let mut partial = filled::<f32>(0.0f32, SIDE);
        for tile in 0..tiles {
            let head = (tile * SIDE + group).min(heads - 1);
            let mut sums = zeros(4usize);
            let weight = select(tile * SIDE + group < heads, self.weights[row * heads + head], 0.0f32);
            #[unroll]
            for k_step in 0..k_steps {
                displace_next_index(comptime![4 * k_step * heads]);
                let query = self.a_fragments[operand_at(head, lane, heads)];
                #[unroll]
                for nth in 0..4usize {
                    let key = keys[comptime![nth * k_steps + k_step]];
                    multiply(query, key[0], key[1], sums.index_mut(nth));
                }
            }
            #[unroll]
            for index in 0..SIDE {
                partial[index] =
                    fma(joined_sum(&sums[comptime![index / 2]], comptime![index % 2]).max(0.0), weight, partial[index]);
            }
        }
        let mut scores = Sequence::<f32>::new();
        #[unroll]
        for index in 0..SIDE {
            let mut score = partial[index];
            #[unroll]
            for level in 2..5u32 {
                score += plane_shuffle_xor(score, comptime![1u32 << level]);
            }
            scores.push(score);
        }
        scores
    }

    /// Adds to `scores` without tensor cores. Each dot product is one FMA for each element, in order, and the heads are
    /// added in order.
    fn score_in_floats(
        &self,
        table: &BatchTable,
        row: usize,
        first: usize,
        scores: &mut Array<f32>,
        #[comptime] count: usize,
    ) {
        let heads = comptime![self.indexer.heads];
        let shape = comptime![self.indexer.page];
        let mut pages = Sequence::<usize>::new();
        let mut tokens = Sequence::<usize>::new();
        let quads = comptime![shape.key_quads()];
        #[unroll]
        for key in 0..count {
            let (page, token) = self.locate(table, row, first + key);
            pages.push(page);
            tokens.push(token);
        }
        for first_head in range_stepped(0usize, heads, HEADS_AT_ONCE) {
            let mut dots = filled::<f32>(0.0f32, comptime![HEADS_AT_ONCE * count]);
            for nth in 0..quads {
                let mut keys = Sequence::<Quad<f32>>::new();
                #[unroll]
                for key in 0..count {
                    keys.push(self.cache.key(pages[key], 0usize, tokens[key], nth));
                }
                #[unroll]
                for head in 0..HEADS_AT_ONCE {
                    let run = row * heads + (first_head + head).min(heads - 1);
                    let query = quad_of_run::<f32>(&view::<f32>(&self.queries), run, nth, shape.key_width, quads);
                    #[unroll]
                    for index in 0..comptime![4 * count] {
                        let key = keys[comptime![index / 4]];
                        let sum = comptime![head * count + index / 4];
                        dots[sum] = fma(query[comptime![index % 4]], key[comptime![index % 4]], dots[sum]);
                    }
                }
            }
            #[unroll]
            for head in 0..HEADS_AT_ONCE {
                if first_head + head < heads {
                    let weight = self.weights[row * heads + first_head + head];
                    #[unroll]
                    for key in 0..count {
                        scores[key] = fma(dots[comptime![head * count + key]].max(0.0), weight, scores[key]);
                    }
                }
            }
        }
    }
}

/// The key of a pass that one of lane `t`'s eight scores belongs to. Keys are assigned so that a unit finds its own
/// among those eight.
#[cube]
fn key_in_pass(t: usize, index: usize, #[comptime] count: usize) -> usize {
    (index / count * 4 + t) * count + index % count
}
