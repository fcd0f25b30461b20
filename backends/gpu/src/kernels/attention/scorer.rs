//! The indexer's score for a key: the sum over its heads of a weight times the positive part of a product.

use cubecl::prelude::*;
use tensorweld_codegen::KvCacheType;
use tensorweld_driver::{Access, MatrixUnit};

use super::cache::{Cache, Halves, rows_added};
use super::choose::Search;
use super::tensor_core::{DEPTH, SIDE, joined, multiply, operand_at, split, zeros};
use crate::definition::{Definition, Quad, UNITS};
use crate::intrinsics::displace_next_index;
use crate::kernels::quads::{filled, quad_of_run, view};
use crate::kernels::table::Table;

/// Without tensor cores, the heads whose products with a key are summed together.
const HEADS_AT_ONCE: usize = 8;
/// With them, the keys that a plane scores together.
const PASS: usize = 32;
/// The most heads whose sums fit a lane's registers, and the most quads of queries that fit shared memory.
const MAX_HEADS: usize = 64;
const MAX_QUADS: usize = 2048;

#[derive(CubeType)]
pub(super) struct Scorer {
    queries: Array<Quad<f32>>,
    weights: Array<f32>,
    cache: Cache,
    /// A row's queries, as tensor cores take them.
    operands: SharedMemory<Quad<u32>>,
    #[cube(comptime)]
    search: Search,
    #[cube(comptime)]
    has_tensor_cores: bool,
}

impl Scorer {
    pub fn declare(definition: &mut Definition, search: Search) -> ScorerExpand {
        let (queries, weights) = (definition.buffer(Access::Read), definition.buffer(Access::Read));
        let (Search { page, pages, heads, .. }, quads) = (search, search.heads * search.page.key_quads());
        let has_tensor_cores = definition.target.matrix == Some(MatrixUnit::TensorCore)
            && page.element == KvCacheType::F16
            && page.key_width.is_multiple_of(DEPTH)
            && heads <= MAX_HEADS
            && quads <= MAX_QUADS;
        let cache = Cache::declare(definition, page, pages, Access::Read);
        let operands = SharedMemory::__expand_new(definition.scope(), quads);
        ScorerExpand { queries, weights, cache, operands, search, has_tensor_cores }
    }
}

#[cube]
impl Scorer {
    /// All units of the cube call this before they score.
    pub fn prepare(&self, row: usize) {
        if comptime![self.has_tensor_cores] {
            let (heads, quads) = (comptime![self.search.heads], comptime![self.search.page.key_quads()]);
            let mut operands = self.operands;
            for at in range_stepped(UNIT_POS_X as usize, comptime![heads * quads], UNITS) {
                operands[operand_at(at / quads, at % quads, heads)] = split(self.queries[row * heads * quads + at]);
            }
            sync_cube();
        }
    }

    /// The cube scores keys from `start`, and each unit gets `count` neighbours: 1, 2 or 4. Those after the row's own
    /// key mean nothing.
    pub fn score(&self, table: &Table, row: usize, start: usize, #[comptime] count: usize) -> Array<f32> {
        let (unit, keys, mut scores) =
            (UNIT_POS_X as usize, rows_added(table, row, comptime![self.search.page]), filled::<f32>(0.0f32, count));
        if comptime![self.has_tensor_cores] {
            for pass in 0..count {
                let first = start + (unit / 32 * count + pass) * PASS;
                if first < keys {
                    let (eight, own) =
                        (self.by_tensor_cores(table, row, first, count), unit % 32 * count - pass * PASS);
                    #[unroll]
                    for at in 0..SIDE {
                        let is_own = own + comptime![at % count] == key_in_pass(unit % 4, at, count);
                        scores[comptime![at % count]] = select(is_own, eight[at], scores[comptime![at % count]]);
                    }
                }
            }
        } else if start + unit * count < keys {
            self.by_floats(table, row, start + unit * count, &mut scores, count);
        }
        scores
    }

    /// A key past the last stands for that, since its page may not exist.
    fn locate(&self, table: &Table, row: usize, key: usize) -> (usize, usize) {
        self.cache.locate(table, row, key.min(rows_added(table, row, comptime![self.search.page]) - 1))
    }

    /// The eight scores of a pass that lanes `t`, `t + 4` and so on receive. A lane adds every eighth head in order, and
    /// then those lanes fold.
    fn by_tensor_cores(&self, table: &Table, row: usize, first: usize, #[comptime] count: usize) -> Sequence<f32> {
        let (heads, steps) = (comptime![self.search.heads], comptime![self.search.page.key_width / DEPTH]);
        let (group, lane, tiles) =
            (UNIT_POS_X as usize / 4 % SIDE, UNIT_POS_X as usize % 4, comptime![heads.div_ceil(SIDE)]);
        let mut keys = Sequence::<Halves>::new();
        #[unroll]
        for nth in 0..4usize {
            let key = first + key_in_pass(group / 2, comptime![2 * nth] + group % 2, count);
            let (page, token) = self.locate(table, row, key);
            #[unroll]
            for step in 0..steps {
                keys.push(self.cache.halves(page, 0usize, token, comptime![4 * step] + lane, true));
            }
        }
        let mut partial = filled::<f32>(0.0f32, SIDE);
        for tile in 0..tiles {
            let (head, mut sums) = ((tile * SIDE + group).min(heads - 1), zeros(4usize));
            let weight = select(tile * SIDE + group < heads, self.weights[row * heads + head], 0.0f32);
            #[unroll]
            for step in 0..steps {
                displace_next_index(comptime![4 * step * heads]);
                let query = self.operands[operand_at(head, lane, heads)];
                #[unroll]
                for nth in 0..4usize {
                    let key = keys[comptime![nth * steps + step]];
                    multiply(query, key[0], key[1], sums.index_mut(nth));
                }
            }
            #[unroll]
            for at in 0..SIDE {
                partial[at] = fma(joined(&sums[comptime![at / 2]], comptime![at % 2]).max(0.0), weight, partial[at]);
            }
        }
        let mut scores = Sequence::<f32>::new();
        #[unroll]
        for at in 0..SIDE {
            let mut score = partial[at];
            #[unroll]
            for level in 2..5u32 {
                score += plane_shuffle_xor(score, comptime![1u32 << level]);
            }
            scores.push(score);
        }
        scores
    }

    /// Each product is one FMA for each element, in order, and the heads are added in order.
    fn by_floats(&self, table: &Table, row: usize, first: usize, scores: &mut Array<f32>, #[comptime] count: usize) {
        let (heads, shape) = (comptime![self.search.heads], comptime![self.search.page]);
        let (mut pages, mut tokens, quads) =
            (Sequence::<usize>::new(), Sequence::<usize>::new(), comptime![shape.key_quads()]);
        #[unroll]
        for key in 0..count {
            let (page, token) = self.locate(table, row, first + key);
            pages.push(page);
            tokens.push(token);
        }
        for first_head in range_stepped(0usize, heads, HEADS_AT_ONCE) {
            let mut matmuls = filled::<f32>(0.0f32, comptime![HEADS_AT_ONCE * count]);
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
                    for at in 0..comptime![4 * count] {
                        let (key, sum) = (keys[comptime![at / 4]], comptime![head * count + at / 4]);
                        matmuls[sum] = fma(query[comptime![at % 4]], key[comptime![at % 4]], matmuls[sum]);
                    }
                }
            }
            #[unroll]
            for head in 0..HEADS_AT_ONCE {
                if first_head + head < heads {
                    let weight = self.weights[row * heads + first_head + head];
                    #[unroll]
                    for key in 0..count {
                        scores[key] = fma(matmuls[comptime![head * count + key]].max(0.0), weight, scores[key]);
                    }
                }
            }
        }
    }
}

/// The key of a pass behind one of lane `t`'s eight scores. They are dealt so that a unit finds its own among those.
#[cube]
fn key_in_pass(t: usize, at: usize, #[comptime] count: usize) -> usize {
    (at / count * 4 + t) * count + at % count
}
