//! Portable attention of a cube's queries to one page: their scores, the softmax of those, and the weighted sum of
//! values.

use cubecl::prelude::*;
use tensorweld_graph::{PAGE_TOKENS, Reduction};

use super::tiling::{PortableTiling, SCORES_STRIDE, SUBWARP};
use crate::definition::{Quad, UNITS};
use crate::kernels::attention::cache::Cache;
use crate::kernels::attention::softmax::{NO_SCORE, OnlineSoftmax, SoftmaxStats};
use crate::kernels::attention::visible::{Interval, SelectedKeys, visible_keys};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::quads::{filled, quad, quad_of_run, quad_sum, view};
use crate::kernels::subwarp::SubWarps;

/// The groups of units that each score a whole page, a key to a unit. The groups take the queries in turn.
const SCORERS: usize = UNITS / PAGE_TOKENS;
/// The quads of keys or of values that a unit loads before it uses any.
const IN_FLIGHT: usize = 8;

/// A cube's queries, numbered `[token, head]`. Those of tokens past its last repeat that token.
#[derive(CubeType)]
pub(super) struct QueryTile {
    /// The row of the first token.
    pub row: usize,
    pub tokens: usize,
    /// The keys that any of the queries sees.
    pub keys: Interval,
    pub first_head: usize,
    #[cube(comptime)]
    pub tiling: PortableTiling,
}

#[cube]
impl QueryTile {
    pub fn row_of(&self, query: usize) -> usize {
        self.row + (query / comptime![self.tiling.cube_heads]).min(self.tokens - 1)
    }

    pub fn head_of(&self, query: usize) -> usize {
        self.first_head + query % comptime![self.tiling.cube_heads]
    }

    /// A query's index among all query heads of the batch.
    pub fn index(&self, query: usize) -> usize {
        self.row_of(query) * comptime![self.tiling.attention.heads] + self.head_of(query)
    }

    pub fn kv_head(&self) -> usize {
        self.first_head / comptime![self.tiling.attention.group()]
    }

    /// The quad of the values that this unit sums.
    pub fn value_quad(&self) -> usize {
        UNIT_POS_X as usize % comptime![UNITS / self.tiling.value_groups()]
    }

    fn unclamped_query(&self, #[comptime] sum: usize) -> usize {
        let groups = comptime![self.tiling.value_groups()];
        sum * groups + UNIT_POS_X as usize / comptime![UNITS / groups]
    }

    /// The query that one of this unit's sums belongs to.
    pub fn query_of_sum(&self, #[comptime] sum: usize) -> usize {
        self.unclamped_query(sum).min(comptime![self.tiling.queries() - 1])
    }

    /// Whether one of this unit's sums is part of a result, and not only padding.
    pub fn stores(&self, #[comptime] sum: usize) -> bool {
        let queries = self.tokens * comptime![self.tiling.cube_heads];
        let quads = comptime![self.tiling.attention.value_quads()];
        self.unclamped_query(sum) < queries && self.value_quad() < quads
    }
}

#[cube]
fn is_within(token: usize, start: usize, end: usize) -> bool {
    token >= start && token < end
}

/// A cube's shared memory.
#[derive(CubeType)]
pub(super) struct SharedTiles {
    /// The queries as `[query, quad]`, already multiplied by the softmax scale.
    queries: SharedMemory<Quad<f32>>,
    /// The scores as `[query, token]`, and later their exponentials.
    weights: SharedMemory<f32>,
    /// The row max and the row sum of each query.
    stats: SharedMemory<f32>,
    /// Where each latent of the page is in the cache, counted in tokens through all physical pages.
    latent_rows: SharedMemory<u32>,
    subwarps: SubWarps,
}

#[cube]
impl SharedTiles {
    /// Allocates the shared memory, and loads the cube's queries into it.
    pub fn new(all_queries: &Array<Quad<f32>>, tile: &QueryTile, #[comptime] plane: usize) -> SharedTiles {
        let count = comptime![tile.tiling.queries()];
        let width = comptime![tile.tiling.attention.key_width];
        let quads = comptime![tile.tiling.key_quads()];
        let scale = comptime![tile.tiling.attention.settings.scale];
        let mut queries = SharedMemory::<Quad<f32>>::new(comptime![count * quads]);
        for at in range_stepped(UNIT_POS_X as usize, comptime![count * quads], UNITS) {
            let quad = quad_of_run::<f32>(&view::<f32>(all_queries), tile.index(at / quads), at % quads, width, quads);
            queries[at] = quad * Quad::new(scale);
        }
        let weights = SharedMemory::new(comptime![count * SCORES_STRIDE]);
        let stats = SharedMemory::new(comptime![2 * count]);
        let latent_rows = SharedMemory::new(PAGE_TOKENS);
        SharedTiles { queries, weights, stats, latent_rows, subwarps: SubWarps::new(plane) }
    }

    /// Attends to the `nth` page of the sequence, or to the `nth` 64 selected keys, and returns this unit's weighted
    /// sums of values.
    pub fn attend(
        &self,
        table: &BatchTable,
        cache: &Cache,
        selected_keys: &SelectedKeys,
        tile: &QueryTile,
        nth: usize,
    ) -> Array<Quad<f32>> {
        let head = tile.kv_head();
        let page = cache.page(table, tile.row, nth);
        let valid_tokens = (tile.keys.end - nth * PAGE_TOKENS).min(PAGE_TOKENS);
        sync_cube();
        if comptime![tile.tiling.attention.has_latents()] {
            self.find_latents(table, cache, selected_keys, tile.row, nth * PAGE_TOKENS, valid_tokens);
            sync_cube();
            self.score_latents(cache, tile, head);
        } else {
            self.score(cache, tile, page, head, valid_tokens);
        }
        sync_cube();
        self.online_softmax(table, tile, nth);
        sync_cube();
        let mut sums = filled::<Quad<f32>>(Quad::new(0.0f32), comptime![tile.tiling.sums_per_unit()]);
        self.sum_values(cache, tile, page, head, valid_tokens, &mut sums);
        sums
    }

    /// Finds where `count` latents from the `first` lie in the cache, since selected ones are scattered.
    fn find_latents(
        &self,
        table: &BatchTable,
        cache: &Cache,
        selected_keys: &SelectedKeys,
        row: usize,
        first: usize,
        count: usize,
    ) {
        let unit = UNIT_POS_X as usize;
        let mut latent_rows = self.latent_rows;
        if unit < PAGE_TOKENS {
            let (page, token) = selected_keys.locate(table, cache, row, first + unit.min(count - 1));
            latent_rows[unit] = (page * PAGE_TOKENS + token) as u32;
        }
    }

    fn latent(&self, cache: &Cache, head: usize, token: usize, quad: usize) -> Quad<f32> {
        let latent_row = self.latent_rows[token] as usize;
        cache.value(latent_row / PAGE_TOKENS, head, latent_row % PAGE_TOKENS, quad)
    }

    /// Scores a page of latents. A sub-warp takes two latents, and its units take their quads in turn. Each has one FMA
    /// for each element, in order, and then the sub-warp is reduced.
    fn score_latents(&self, cache: &Cache, tile: &QueryTile, head: usize) {
        let count = comptime![tile.tiling.queries()];
        let quads = comptime![tile.tiling.key_quads()];
        let first = UNIT_POS_X as usize / SUBWARP * 2;
        let lane_in_subwarp = UNIT_POS_X as usize % SUBWARP;
        let mut weights = self.weights;
        let mut scores = filled::<f32>(0.0f32, comptime![2 * count]);
        for quad in range_stepped(lane_in_subwarp, quads, SUBWARP) {
            let at = quad + comptime![tile.tiling.attention.key_start() / 4];
            let even = self.latent(cache, head, first, at);
            let odd = self.latent(cache, head, first + 1, at);
            #[unroll]
            for nth in 0..count {
                let query = self.queries[nth * quads + quad];
                #[unroll]
                for lane in 0..4usize {
                    scores[2 * nth] = fma(query[lane], even[lane], scores[2 * nth]);
                    scores[2 * nth + 1] = fma(query[lane], odd[lane], scores[2 * nth + 1]);
                }
            }
        }
        #[unroll]
        for at in 0..comptime![2 * count] {
            let score = self.subwarps.reduce(scores[at], SUBWARP, comptime![Reduction::Sum]);
            if lane_in_subwarp == 0 {
                weights[comptime![at / 2 * SCORES_STRIDE + at % 2] + first] = score;
            }
        }
    }

    /// A query's softmax over the last page, given its weighted sums.
    pub fn softmax(&self, query: usize, sums: Quad<f32>) -> OnlineSoftmax {
        OnlineSoftmax {
            stats: SoftmaxStats { row_max: self.stats[2 * query], row_sum: self.stats[2 * query + 1] },
            sums,
        }
    }

    /// Scores a page of keys. A score is one FMA for each element of the key, in order.
    fn score(&self, cache: &Cache, tile: &QueryTile, page: usize, head: usize, valid_tokens: usize) {
        let count = comptime![tile.tiling.queries()];
        let quads = comptime![tile.tiling.key_quads()];
        let token = UNIT_POS_X as usize % PAGE_TOKENS;
        let scorer = UNIT_POS_X as usize / PAGE_TOKENS;
        let in_flight = comptime![(1..=IN_FLIGHT).rfind(|&run| quads.is_multiple_of(run)).unwrap()];
        let turns = comptime![count.div_ceil(SCORERS)];
        let mut weights = self.weights;
        if scorer < count && token < valid_tokens {
            let mut scores = filled::<f32>(0.0f32, turns);
            for round in 0..comptime![quads / in_flight] {
                let mut keys = Sequence::<Quad<f32>>::new();
                #[unroll]
                for nth in 0..in_flight {
                    keys.push(cache.key(page, head, token, round * in_flight + nth));
                }
                #[unroll]
                for turn in 0..turns {
                    let first = (turn * SCORERS + scorer).min(count - 1) * quads + round * in_flight;
                    #[unroll]
                    for nth in 0..in_flight {
                        let query = self.queries[first + nth];
                        let key = keys[nth];
                        #[unroll]
                        for lane in 0..4usize {
                            scores[turn] = fma(query[lane], key[lane], scores[turn]);
                        }
                    }
                }
            }
            #[unroll]
            for turn in 0..turns {
                if turn * SCORERS + scorer < count {
                    weights[(turn * SCORERS + scorer) * SCORES_STRIDE + token] = scores[turn];
                }
            }
        }
    }

    /// Turns the page's scores into weights, and finds each query's row max and row sum. A sub-warp's units take the
    /// tokens in turn. Each adds its eight weights as a tree, and then the sub-warp is reduced.
    fn online_softmax(&self, table: &BatchTable, tile: &QueryTile, nth: usize) {
        let tiling = comptime![tile.tiling];
        let query = UNIT_POS_X as usize / SUBWARP;
        let lane_in_subwarp = UNIT_POS_X as usize % SUBWARP;
        let count = comptime![tile.tiling.queries()];
        let mut weights = self.weights;
        let mut stats = self.stats;
        let visible = visible_keys(table, tile.row_of(query), tiling.attention);
        let first = query * SCORES_STRIDE + lane_in_subwarp;
        let start = visible.first.max(nth * PAGE_TOKENS) - nth * PAGE_TOKENS;
        // A later token of the tile may see pages beyond this one's last, if it is part of an image.
        let limit = select(query < count, visible.end.max(nth * PAGE_TOKENS) - nth * PAGE_TOKENS, 0usize);
        let turns = comptime![PAGE_TOKENS / SUBWARP];
        let mut scores = filled::<f32>(NO_SCORE, turns);
        let mut unit_max = NO_SCORE.runtime();
        #[unroll]
        for turn in 0..turns {
            if is_within(turn * SUBWARP + lane_in_subwarp, start, limit) {
                scores[turn] = weights[first + turn * SUBWARP];
            }
            unit_max = unit_max.max(scores[turn]);
        }
        let row_max = self.subwarps.reduce(unit_max, SUBWARP, comptime![Reduction::Max]);
        let mut pair_sums = filled::<f32>(0.0f32, 4usize);
        #[unroll]
        for turn in 0..turns {
            let weight = select(
                is_within(turn * SUBWARP + lane_in_subwarp, start, limit),
                (scores[turn] - row_max).exp(),
                0.0f32,
            );
            pair_sums[comptime![turn / 2]] += weight;
            scores[turn] = weight;
        }
        if query < count {
            #[unroll]
            for turn in 0..turns {
                weights[first + turn * SUBWARP] = scores[turn];
            }
        }
        let unit_sum = quad_sum(quad::<f32>(pair_sums[0], pair_sums[1], pair_sums[2], pair_sums[3]));
        let row_sum = self.subwarps.reduce(unit_sum, SUBWARP, comptime![Reduction::Sum]);
        if query < count && lane_in_subwarp == 0 {
            stats[2 * query] = row_max;
            stats[2 * query + 1] = row_sum;
        }
    }

    /// Adds the weighted values, with one FMA for each token, in order. Past its `valid_tokens`, a page holds whatever
    /// its last owner left.
    fn sum_values(
        &self,
        cache: &Cache,
        tile: &QueryTile,
        page: usize,
        head: usize,
        valid_tokens: usize,
        sums: &mut Array<Quad<f32>>,
    ) {
        let count = comptime![tile.tiling.sums_per_unit()];
        if tile.stores(0usize) {
            for first in range_stepped(0usize, valid_tokens, IN_FLIGHT) {
                let mut values = Sequence::<Quad<f32>>::new();
                #[unroll]
                for nth in 0..IN_FLIGHT {
                    let token = (first + nth).min(valid_tokens - 1);
                    values.push(if comptime![tile.tiling.attention.has_latents()] {
                        self.latent(cache, head, token, tile.value_quad())
                    } else {
                        cache.value(page, head, token, tile.value_quad())
                    });
                }
                #[unroll]
                for sum in 0..count {
                    let at = tile.query_of_sum(sum) * SCORES_STRIDE + first;
                    #[unroll]
                    for nth in 0..IN_FLIGHT {
                        sums[sum] = fma(values[nth], Quad::new(self.weights[at + nth]), sums[sum]);
                    }
                }
            }
        }
    }
}
