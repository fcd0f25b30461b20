//! A cube's queries against one page: scores, their softmax, and the weighted sum of values.

use cubecl::prelude::*;
use tensorweld_graph::{PAGE_TOKENS, Reduction};

use super::cache::Cache;
use super::portable::Tiling;
use super::softmax::{NO_SCORE, Softmax, Summary};
use super::visible::{Interval, Lists, visible_keys};
use crate::definition::{Quad, UNITS};
use crate::kernels::quads::{filled, quad, quad_of_run, total, view};
use crate::kernels::table::Table;
use crate::kernels::team::Teams;

/// The units that take one query's softmax.
pub(super) const TEAM: usize = 8;
/// The runs of units that each score a whole page. They take turns among the queries.
const SCORERS: usize = UNITS / PAGE_TOKENS;
/// The quads of keys or of values that a unit requests before it uses any.
const IN_FLIGHT: usize = 8;
/// The room for a query's scores. The padding keeps the teams of a plane off each other's banks.
const SCORES: usize = PAGE_TOKENS + TEAM;

/// A cube's queries. Those of tokens past its last repeat that token.
#[derive(CubeType)]
pub(super) struct Queries {
    /// Of its first token.
    pub row: usize,
    pub tokens: usize,
    /// What any of them sees.
    pub keys: Interval,
    pub first_head: usize,
    #[cube(comptime)]
    pub tiling: Tiling,
}

#[cube]
impl Queries {
    pub fn row_of(&self, query: usize) -> usize {
        self.row + (query / comptime![self.tiling.cube_heads]).min(self.tokens - 1)
    }

    pub fn head_of(&self, query: usize) -> usize {
        self.first_head + query % comptime![self.tiling.cube_heads]
    }

    /// Its place among all queries of the step.
    pub fn index(&self, query: usize) -> usize {
        self.row_of(query) * comptime![self.tiling.attention.heads] + self.head_of(query)
    }

    pub fn key_head(&self) -> usize {
        self.first_head / comptime![self.tiling.attention.group()]
    }

    /// The quad of the values in this unit's sums.
    pub fn value_quad(&self) -> usize {
        UNIT_POS_X as usize % comptime![UNITS / self.tiling.value_teams()]
    }

    fn unclamped(&self, #[comptime] own: usize) -> usize {
        let teams = comptime![self.tiling.value_teams()];
        own * teams + UNIT_POS_X as usize / comptime![UNITS / teams]
    }

    /// The query of one of this unit's sums.
    pub fn summed(&self, #[comptime] own: usize) -> usize {
        self.unclamped(own).min(comptime![self.tiling.queries() - 1])
    }

    /// Whether that sum is part of a result.
    pub fn stores(&self, #[comptime] own: usize) -> bool {
        let queries = self.tokens * comptime![self.tiling.cube_heads];
        let quads = comptime![self.tiling.attention.value_quads()];
        self.unclamped(own) < queries && self.value_quad() < quads
    }
}

#[cube]
fn is_within(token: usize, start: usize, end: usize) -> bool {
    token >= start && token < end
}

/// A cube's shared memory.
#[derive(CubeType)]
pub(super) struct Board {
    /// `[query, quad]`, already scaled.
    queries: SharedMemory<Quad<f32>>,
    /// `[query, token]`: scores, and then their exponentials.
    weights: SharedMemory<f32>,
    /// The highest score and the sum of weights of each query.
    summaries: SharedMemory<f32>,
    /// Where each latent is kept, counted in tokens through all pages.
    places: SharedMemory<u32>,
    teams: Teams,
}

impl Board {
    pub fn bytes(tiling: Tiling, plane: usize) -> usize {
        let for_teams = if plane < TEAM { 4 * UNITS } else { 0 };
        4 * tiling.queries() * (4 * tiling.key_quads() + SCORES + 4) + 4 * PAGE_TOKENS + for_teams
    }
}

#[cube]
impl Board {
    pub fn new(q: &Array<Quad<f32>>, own: &Queries, #[comptime] plane: usize) -> Board {
        let (count, width) = (comptime![own.tiling.queries()], comptime![own.tiling.attention.key_width]);
        let (quads, scale) = (comptime![own.tiling.key_quads()], comptime![own.tiling.attention.settings.scale]);
        let mut queries = SharedMemory::<Quad<f32>>::new(comptime![count * quads]);
        for at in range_stepped(UNIT_POS_X as usize, comptime![count * quads], UNITS) {
            let quad = quad_of_run::<f32>(&view::<f32>(q), own.index(at / quads), at % quads, width, quads);
            queries[at] = quad * Quad::new(scale);
        }
        let weights = SharedMemory::new(comptime![count * SCORES]);
        let (summaries, places) = (SharedMemory::new(comptime![2 * count]), SharedMemory::new(PAGE_TOKENS));
        Board { queries, weights, summaries, places, teams: Teams::new(plane) }
    }

    /// This unit's sums of values over the `nth` page of its sequence or its list.
    pub fn attend(&self, table: &Table, cache: &Cache, lists: &Lists, own: &Queries, nth: usize) -> Array<Quad<f32>> {
        let head = own.key_head();
        let page = cache.page(table, own.row, nth);
        let written = (own.keys.end - nth * PAGE_TOKENS).min(PAGE_TOKENS);
        sync_cube();
        if comptime![own.tiling.attention.has_latents()] {
            self.find_latents(table, cache, lists, own.row, nth * PAGE_TOKENS, written);
            sync_cube();
            self.score_latents(cache, own, head);
        } else {
            self.score(cache, own, page, head, written);
        }
        sync_cube();
        self.exponentiate(table, own, nth);
        sync_cube();
        let mut sums = filled::<Quad<f32>>(Quad::new(0.0f32), comptime![own.tiling.unit_sums()]);
        self.sum_values(cache, own, page, head, written, &mut sums);
        sums
    }

    fn find_latents(&self, table: &Table, cache: &Cache, lists: &Lists, row: usize, first: usize, count: usize) {
        let unit = UNIT_POS_X as usize;
        let mut places = self.places;
        if unit < PAGE_TOKENS {
            let (page, token) = lists.locate(table, cache, row, first + unit.min(count - 1));
            places[unit] = (page * PAGE_TOKENS + token) as u32;
        }
    }

    fn latent(&self, cache: &Cache, head: usize, token: usize, quad: usize) -> Quad<f32> {
        let place = self.places[token] as usize;
        cache.value(place / PAGE_TOKENS, head, place % PAGE_TOKENS, quad)
    }

    /// A team takes two latents, and its units take their quads in turns. Each has one FMA for each element, in order,
    /// and then the team folds.
    fn score_latents(&self, cache: &Cache, own: &Queries, head: usize) {
        let (count, quads) = (comptime![own.tiling.queries()], comptime![own.tiling.key_quads()]);
        let (first, member, mut weights) = (UNIT_POS_X as usize / TEAM * 2, UNIT_POS_X as usize % TEAM, self.weights);
        let mut scores = filled::<f32>(0.0f32, comptime![2 * count]);
        for quad in range_stepped(member, quads, TEAM) {
            let at = quad + comptime![own.tiling.attention.key_start() / 4];
            let (even, odd) = (self.latent(cache, head, first, at), self.latent(cache, head, first + 1, at));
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
            let score = self.teams.fold(scores[at], TEAM, comptime![Reduction::Sum]);
            if member == 0 {
                weights[comptime![at / 2 * SCORES + at % 2] + first] = score;
            }
        }
    }

    /// A query's softmax over the last page, given its sums.
    pub fn softmax(&self, query: usize, sums: Quad<f32>) -> Softmax {
        Softmax { summary: Summary { max: self.summaries[2 * query], sum: self.summaries[2 * query + 1] }, sums }
    }

    /// A score is one FMA for each element of the key, in order.
    fn score(&self, cache: &Cache, own: &Queries, page: usize, head: usize, written: usize) {
        let (count, quads) = (comptime![own.tiling.queries()], comptime![own.tiling.key_quads()]);
        let (token, scorer) = (UNIT_POS_X as usize % PAGE_TOKENS, UNIT_POS_X as usize / PAGE_TOKENS);
        let together = comptime![(1..=IN_FLIGHT).rfind(|&run| quads.is_multiple_of(run)).unwrap()];
        let (turns, mut weights) = (comptime![count.div_ceil(SCORERS)], self.weights);
        if scorer < count && token < written {
            let mut scores = filled::<f32>(0.0f32, turns);
            for round in 0..comptime![quads / together] {
                let mut keys = Sequence::<Quad<f32>>::new();
                #[unroll]
                for nth in 0..together {
                    keys.push(cache.key(page, head, token, round * together + nth));
                }
                #[unroll]
                for turn in 0..turns {
                    let first = (turn * SCORERS + scorer).min(count - 1) * quads + round * together;
                    #[unroll]
                    for nth in 0..together {
                        let (query, key) = (self.queries[first + nth], keys[nth]);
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
                    weights[(turn * SCORERS + scorer) * SCORES + token] = scores[turn];
                }
            }
        }
    }

    /// A team's units take turns among the tokens. Each adds its eight as a tree, and then the team folds.
    fn exponentiate(&self, table: &Table, own: &Queries, nth: usize) {
        let tiling = comptime![own.tiling];
        let (query, member) = (UNIT_POS_X as usize / TEAM, UNIT_POS_X as usize % TEAM);
        let (count, mut weights, mut summaries) = (comptime![own.tiling.queries()], self.weights, self.summaries);
        let seen = visible_keys(table, own.row_of(query), tiling.attention);
        let first = query * SCORES + member;
        let start = seen.first.max(nth * PAGE_TOKENS) - nth * PAGE_TOKENS;
        let limit = select(query < count, seen.end - nth * PAGE_TOKENS, 0usize);
        let turns = comptime![PAGE_TOKENS / TEAM];
        let (mut scores, mut highest) = (filled::<f32>(NO_SCORE, turns), NO_SCORE.runtime());
        #[unroll]
        for turn in 0..turns {
            if is_within(turn * TEAM + member, start, limit) {
                scores[turn] = weights[first + turn * TEAM];
            }
            highest = highest.max(scores[turn]);
        }
        let peak = self.teams.fold(highest, TEAM, comptime![Reduction::Max]);
        let mut halves = filled::<f32>(0.0f32, 4usize);
        #[unroll]
        for turn in 0..turns {
            let weight = select(is_within(turn * TEAM + member, start, limit), (scores[turn] - peak).exp(), 0.0f32);
            halves[comptime![turn / 2]] += weight;
            scores[turn] = weight;
        }
        if query < count {
            #[unroll]
            for turn in 0..turns {
                weights[first + turn * TEAM] = scores[turn];
            }
        }
        let own_mass = total(quad::<f32>(halves[0], halves[1], halves[2], halves[3]));
        let mass = self.teams.fold(own_mass, TEAM, comptime![Reduction::Sum]);
        if query < count && member == 0 {
            summaries[2 * query] = peak;
            summaries[2 * query + 1] = mass;
        }
    }

    /// One FMA for each token, in order. Past the `written` ones a page holds whatever its last owner left.
    fn sum_values(
        &self,
        cache: &Cache,
        own: &Queries,
        page: usize,
        head: usize,
        written: usize,
        sums: &mut Array<Quad<f32>>,
    ) {
        let count = comptime![own.tiling.unit_sums()];
        if own.stores(0usize) {
            for first in range_stepped(0usize, written, IN_FLIGHT) {
                let mut values = Sequence::<Quad<f32>>::new();
                #[unroll]
                for nth in 0..IN_FLIGHT {
                    let token = (first + nth).min(written - 1);
                    values.push(if comptime![own.tiling.attention.has_latents()] {
                        self.latent(cache, head, token, own.value_quad())
                    } else {
                        cache.value(page, head, token, own.value_quad())
                    });
                }
                #[unroll]
                for sum in 0..count {
                    let at = own.summed(sum) * SCORES + first;
                    #[unroll]
                    for nth in 0..IN_FLIGHT {
                        sums[sum] = fma(values[nth], Quad::new(self.weights[at + nth]), sums[sum]);
                    }
                }
            }
        }
    }
}
