//! A cube's queries against one page: scores, their softmax, and the weighted sum of values.

use cubecl::prelude::*;
use tensorweld_graph::{PAGE_TOKENS, Reduction};

use super::cache::{Cache, rows_added};
use super::fold::{NO_SCORE, Softmax, first_seen};
use super::{Tiling, tensor_core};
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
pub(super) const SCORES: usize = PAGE_TOKENS + TEAM;

/// A cube's queries. Those of tokens past its last repeat that token.
#[derive(CubeType)]
pub(super) struct Queries {
    /// Of its first token.
    pub row: usize,
    /// Where that token's keys end. Each later one's end one further on.
    pub keys: usize,
    /// How many more that token sees, if all see to the end of their segment.
    pub ahead: usize,
    pub tokens: usize,
    pub first_head: usize,
    /// Every row's chosen positions, if there are any.
    pub lists: Slice<u32>,
    #[cube(comptime)]
    pub tiling: Tiling,
}

#[cube]
impl Queries {
    fn token(&self, query: usize) -> usize {
        (query / comptime![self.tiling.cube_heads]).min(self.tokens - 1)
    }

    /// How many keys a token sees beyond the first one's own.
    fn beyond(&self, token: usize) -> usize {
        if comptime![self.tiling.attention.settings.sees_ahead] { self.ahead } else { token }
    }

    /// Its place among all queries of the step.
    pub fn index(&self, query: usize) -> usize {
        let (token, head) = (self.token(query), query % comptime![self.tiling.cube_heads]);
        (self.row + token) * comptime![self.tiling.attention.heads] + self.first_head + head
    }

    pub fn key_head(&self) -> usize {
        self.first_head / comptime![self.tiling.attention.heads / self.tiling.attention.page.heads]
    }

    /// The quad of the values in one of this unit's sums.
    pub fn value_quad(&self, #[comptime] own: usize) -> usize {
        if comptime![self.tiling.has_tensor_cores] {
            tensor_core::value_quad(own, comptime![self.tiling.shares()])
        } else {
            UNIT_POS_X as usize % comptime![UNITS / self.tiling.value_teams()]
        }
    }

    fn unclamped(&self, #[comptime] own: usize) -> usize {
        let teams = comptime![self.tiling.value_teams()];
        if comptime![self.tiling.has_tensor_cores] {
            tensor_core::query(own, comptime![self.tiling.shares()])
        } else {
            own * teams + UNIT_POS_X as usize / comptime![UNITS / teams]
        }
    }

    /// The query of one of this unit's sums.
    pub fn summed(&self, #[comptime] own: usize) -> usize {
        self.unclamped(own).min(comptime![self.tiling.queries() - 1])
    }

    /// Whether that sum is part of a result.
    pub fn stores(&self, #[comptime] own: usize) -> bool {
        let (queries, quads) = (self.tokens * comptime![self.tiling.cube_heads], comptime![self.tiling.value_quads()]);
        self.unclamped(own) < queries && self.value_quad(own) < quads
    }
}

#[cube]
fn is_within(token: usize, start: usize, end: usize) -> bool {
    token >= start && token < end
}

/// A cube's shared memory.
#[derive(CubeType)]
pub(super) struct Board {
    /// `[query, quad]`, already scaled; or for tensor cores, [operands](tensor_core::operand_at) that are not.
    pub queries: SharedMemory<Quad<f32>>,
    /// `[query, token]`: scores, and then their exponentials.
    pub weights: SharedMemory<f32>,
    /// Where tensor cores take those exponentials instead.
    pub operands: SharedMemory<Quad<u32>>,
    /// The peak and the mass of each query.
    summaries: SharedMemory<f32>,
    /// Where each latent is kept, counted in tokens through all pages.
    pub places: SharedMemory<u32>,
    teams: Teams,
    #[cube(comptime)]
    pub scale: f32,
}

impl Board {
    pub fn bytes(tiling: Tiling, plane: usize) -> usize {
        let for_teams = if plane < TEAM { 4 * UNITS } else { 0 };
        let operands = if tiling.has_tensor_cores { PAGE_TOKENS } else { 0 };
        4 * tiling.queries() * (4 * tiling.key_quads() + SCORES + operands + 4) + 4 * PAGE_TOKENS + for_teams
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
            if comptime![own.tiling.has_tensor_cores] {
                let operand = Quad::<f32>::reinterpret(tensor_core::split(quad));
                queries[tensor_core::operand_at(at / quads, at % quads, count)] = operand;
            } else {
                queries[at] = quad * Quad::new(scale);
            }
        }
        let weights = SharedMemory::new(comptime![count * SCORES]);
        let operands = SharedMemory::new(comptime![count * PAGE_TOKENS / 4]);
        let (summaries, places) = (SharedMemory::new(comptime![2 * count]), SharedMemory::new(PAGE_TOKENS));
        Board { queries, weights, operands, summaries, places, teams: Teams::new(plane), scale }
    }

    /// This unit's sums of values over the `nth` page of its sequence or its list.
    pub fn attend(&self, table: &Table, cache: &Cache, own: &Queries, nth: usize) -> Array<Quad<f32>> {
        let attention = comptime![own.tiling.attention];
        let (head, page) = (own.key_head(), cache.page(table, own.row, nth));
        let written = (own.keys + own.beyond(own.tokens - 1) - nth * PAGE_TOKENS).min(PAGE_TOKENS);
        sync_cube();
        if comptime![attention.has_latents()] {
            self.find_latents(table, cache, own, nth * PAGE_TOKENS, written);
            sync_cube();
        }
        if comptime![own.tiling.has_tensor_cores] {
            tensor_core::score(self, cache, page, head, own.tiling);
        } else if comptime![attention.has_latents()] {
            self.score_latents(cache, own, head);
        } else {
            self.score(cache, own, page, head, written);
        }
        sync_cube();
        self.exponentiate(own, nth);
        sync_cube();
        let mut sums = filled::<Quad<f32>>(Quad::new(0.0f32), comptime![own.tiling.unit_sums()]);
        if comptime![own.tiling.has_tensor_cores] {
            tensor_core::sum_values(self, cache, page, head, written, &mut sums, own.tiling);
        } else {
            self.sum_values(cache, own, page, head, written, &mut sums);
        }
        sums
    }

    fn find_latents(&self, table: &Table, cache: &Cache, own: &Queries, first: usize, count: usize) {
        let (unit, attention, mut places) = (UNIT_POS_X as usize, comptime![own.tiling.attention], self.places);
        if unit < PAGE_TOKENS {
            let mut nth = first + unit.min(count - 1);
            if comptime![attention.listed.is_some()] {
                let (listed, run) = (comptime![attention.listed.unwrap()], comptime![attention.run()]);
                let runs = rows_added(table, own.row, attention.page) / run;
                // The unfinished run follows the chosen ones.
                let mut chosen = runs;
                if nth / run < runs.min(listed) {
                    chosen = (own.lists[own.row * listed + nth / run] as usize).min(runs - 1);
                }
                nth = chosen * run + nth % run;
            }
            let (page, token) = cache.locate(table, own.row, nth);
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
        Softmax { peak: self.summaries[2 * query], mass: self.summaries[2 * query + 1], sums }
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
    fn exponentiate(&self, own: &Queries, nth: usize) {
        let tiling = comptime![own.tiling];
        let (query, member) = (UNIT_POS_X as usize / TEAM, UNIT_POS_X as usize % TEAM);
        let (count, mut weights, mut summaries) = (comptime![own.tiling.queries()], self.weights, self.summaries);
        let seen = own.keys + own.beyond(own.token(query)) - nth * PAGE_TOKENS;
        let (first, limit) = (query * SCORES + member, select(query < count, seen, 0usize));
        let start = first_seen(own.keys + own.token(query), tiling).max(nth * PAGE_TOKENS) - nth * PAGE_TOKENS;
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
            if comptime![tiling.has_tensor_cores] {
                tensor_core::post_weights(self, &scores, query, member, count);
            } else {
                #[unroll]
                for turn in 0..turns {
                    weights[first + turn * TEAM] = scores[turn];
                }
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
                        self.latent(cache, head, token, own.value_quad(0usize))
                    } else {
                        cache.value(page, head, token, own.value_quad(0usize))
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
