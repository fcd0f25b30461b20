//! Attention in plain FMAs, for any device and any cache. Of chosen latents, or those of blocks, each 64 count as a
//! page.
//!
//! Each page starts a fresh softmax. A chunk's pages are folded first to last, and then so are the chunks: for many
//! rows by the one cube that has their queries, and for a few by [`Combine`](super::Combine), after they ran side by
//! side.

use cubecl::prelude::*;
use tensorweld_driver::{Access, Target};
use tensorweld_graph::{PAGE_TOKENS, Result, Rows, ensure};

use super::Attention;
use super::cache::Cache;
use super::chunks::{Chunks, chunk_start};
use super::page::{Board, Queries, TEAM};
use super::softmax::Softmax;
use super::split::{NO_PARTIAL, SplitKv, chunks_of, partial_at};
use super::visible::{Interval, Lists, visible_keys};
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::kernels::banks::Banking;
use crate::kernels::table::Table;

/// The most queries whose sums of values a unit keeps in registers.
const MAX_SUMS: usize = 8;

/// The work of a cube: some query heads that share a key head, for some tokens of one page.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tiling {
    pub(super) attention: Attention,
    pub(super) cube_heads: usize,
    /// A power of two. A cube's tokens never cross a multiple of it.
    cube_tokens: usize,
}

impl Tiling {
    /// For steps of up to `bound` tokens.
    pub fn new(attention: Attention, bound: usize, target: Target) -> Result<Self> {
        let Attention { key_width: key, value_width: value, page, .. } = attention;
        let mut tiling = Self { attention, cube_heads: 1, cube_tokens: 1 };
        let fits = |tiling: Self| {
            tiling.queries() <= UNITS / TEAM
                && attention.value_quads() <= UNITS
                && tiling.unit_sums() <= MAX_SUMS
                && Board::bytes(tiling, target.plane) <= target.shared_bytes
        };
        ensure!(fits(tiling), "keys of {key} and values of {value} are too wide for this GPU; use --device cpu");
        ensure!(attention.key_start().is_multiple_of(4), "no GPU kernel reads a key of {key} from these latents");
        let group = attention.group();
        let divisors = (1..=group).filter(|&cube_heads| group.is_multiple_of(cube_heads));
        tiling = divisors.map(|cube_heads| Self { cube_heads, ..tiling }).rfind(|&it| fits(it)).unwrap_or(tiling);
        let sharing = if attention.listed.is_some() || page.extent.block() > 1 { 1 } else { bound };
        let powers = (0..=sharing.ilog2()).map(|power| Self { cube_tokens: 1 << power, ..tiling });
        Ok(powers.take_while(|&it| fits(it)).last().unwrap_or(tiling))
    }

    /// How every row of a step of up to `bound` tokens is split, if they fit `scratch_bytes`.
    pub fn split(self, bound: usize, scratch_bytes: usize) -> Option<SplitKv> {
        let split = SplitKv::new(self.attention, Chunks::fine(self.attention), bound, bound, scratch_bytes);
        split.takes_all_rows().then_some(split)
    }

    /// For each token.
    pub fn cubes(self) -> usize {
        self.attention.heads / self.cube_heads
    }

    pub(super) fn key_quads(self) -> usize {
        self.attention.key_width.div_ceil(4)
    }

    /// They are numbered `[token, head]`.
    pub(super) fn queries(self) -> usize {
        self.cube_tokens * self.cube_heads
    }

    /// The runs of units that each cover a whole value. They take turns among the queries.
    pub(super) fn value_teams(self) -> usize {
        UNITS / self.attention.value_quads().next_power_of_two()
    }

    pub(super) fn unit_sums(self) -> usize {
        self.queries().div_ceil(self.value_teams())
    }
}

/// Its buffers are the table, the anchor's operands, and the result or, if it is split, scratch.
#[derive(Debug)]
pub(crate) struct Attend {
    pub tiling: Tiling,
    pub pages: Banking,
    /// If cubes on the third axis share out the chunks.
    pub split: Option<SplitKv>,
}

impl Kernel for Attend {
    fn name(&self) -> &'static str {
        if self.split.is_some() { "attend_split" } else { "attend" }
    }

    fn describe(&self) -> String {
        let Tiling { cube_heads, cube_tokens, .. } = self.tiling;
        let order = if self.split.is_some() { "side by side" } else { "in turn" };
        format!("{cube_heads} heads by {cube_tokens} tokens to a cube, chunks {order}, by floats")
    }

    fn start(&self) -> Start {
        if self.split.is_some() { Start::Idle } else { Start::Late }
    }

    fn define(&self, definition: &mut Definition) {
        let tiling = self.tiling;
        let plane = definition.target.plane;
        let table = Table::declare(definition);
        let q = definition.buffer(Access::Read);
        let cache = Cache::declare(definition, tiling.attention.page, self.pages, Access::Read);
        let lists = Lists::declare(definition, &table, tiling.attention);
        if let Some(split) = self.split {
            let partials = definition.buffer(Access::Write);
            side_by_side::expand(definition.scope(), table, q, cache, lists, partials, tiling, split, plane);
        } else {
            let y = definition.buffer(Access::Write);
            in_turn::expand(definition.scope(), table, q, cache, lists, y, tiling, plane);
        }
    }
}

/// This cube's queries. It ends here unless its row is the first of a run of tokens.
#[cube]
fn own_queries(table: &Table, #[comptime] tiling: Tiling) -> Queries {
    let row = table.own_row(comptime![Rows::Tokens]);
    let phase = table.position(row) % tiling.cube_tokens;
    if phase > 0 && table.before(row) > 0 {
        terminate!();
    }
    let tokens = (tiling.cube_tokens - phase).min(table.remaining(row));
    let keys = Interval {
        first: visible_keys(table, row, tiling.attention).first,
        end: visible_keys(table, row + tokens - 1, tiling.attention).end,
    };
    Queries { row, tokens, keys, first_head: CUBE_POS_Y as usize * tiling.cube_heads, tiling }
}

/// An empty softmax for each of this unit's sums.
#[cube]
fn empty_softmaxes(#[comptime] tiling: Tiling) -> Sequence<Softmax> {
    let mut softmaxes = Sequence::<Softmax>::new();
    #[unroll]
    for _ in 0..comptime![tiling.unit_sums()] {
        softmaxes.push(Softmax::empty());
    }
    softmaxes
}

/// The softmax over one chunk, for each of this unit's sums.
#[cube]
fn attend_to_chunk(
    board: &Board,
    table: &Table,
    cache: &Cache,
    lists: &Lists,
    queries: &Queries,
    chunk: usize,
    #[comptime] chunks: Chunks,
) -> Sequence<Softmax> {
    let first_key = chunk_start(chunk, chunks).max(queries.keys.first);
    let end_key = chunk_start(chunk + 1, chunks).min(queries.keys.end);
    let mut softmaxes = empty_softmaxes(queries.tiling);
    for page in first_key / PAGE_TOKENS..(end_key + comptime![PAGE_TOKENS - 1]) / PAGE_TOKENS {
        let sums = board.attend(table, cache, lists, queries, page);
        #[unroll]
        for own in 0..softmaxes.len() {
            softmaxes.index_mut(own).fold(board.softmax(queries.summed(own), sums[own]));
        }
    }
    softmaxes
}

#[cube]
fn in_turn(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    lists: &Lists,
    y: &mut Array<f32>,
    #[comptime] tiling: Tiling,
    #[comptime] plane: usize,
) {
    let chunks = comptime![Chunks::fine(tiling.attention)];
    let queries = own_queries(table, tiling);
    let board = Board::new(q, &queries, plane);
    let seen = chunks_of(queries.keys, chunks);
    let mut totals = empty_softmaxes(tiling);
    for chunk in seen.first..seen.end {
        let softmaxes = attend_to_chunk(&board, table, cache, lists, &queries, chunk, chunks);
        #[unroll]
        for own in 0..totals.len() {
            totals.index_mut(own).fold(softmaxes[own]);
        }
    }
    #[unroll]
    for own in 0..totals.len() {
        if queries.stores(own) {
            totals[own].store(y, queries.index(queries.summed(own)), queries.value_quad(), tiling.attention);
        }
    }
}

#[cube]
fn side_by_side(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    lists: &Lists,
    partials: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
    #[comptime] split: SplitKv,
    #[comptime] plane: usize,
) {
    let chunks = comptime![split.chunks()];
    let queries = own_queries(table, tiling);
    let seen = chunks_of(queries.keys, chunks);
    if seen.first + CUBE_POS_Z as usize >= seen.end {
        terminate!();
    }
    let board = Board::new(q, &queries, plane);
    for chunk in range_stepped(seen.first + CUBE_POS_Z as usize, seen.end, CUBE_COUNT_Z as usize) {
        let softmaxes = attend_to_chunk(&board, table, cache, lists, &queries, chunk, chunks);
        #[unroll]
        for own in 0..softmaxes.len() {
            let query = queries.summed(own);
            let first = partial_at(table, queries.row_of(query), queries.head_of(query), chunk, split);
            if queries.stores(own) && first != NO_PARTIAL {
                let softmax = softmaxes[own];
                partials[first + queries.value_quad()] = softmax.sums;
                if queries.value_quad() == 0 {
                    partials[first + comptime![tiling.attention.value_quads()]] = softmax.trailer();
                }
            }
        }
    }
}
