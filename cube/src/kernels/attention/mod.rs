//! Flash attention over pages.
//!
//! Each page starts a fresh softmax, and pages are folded first to last. For many rows one cube folds all the pages of
//! its queries. For a few, cubes take pages side by side and [`Combine`] folds what they leave, to the same bits.

pub(crate) mod cache;
mod fold;
mod page;

use cache::{Cache, PageShape};
use cubecl::prelude::*;
pub(crate) use fold::Combine;
use fold::{NO_SCORE, Softmax, store_quad};
use page::{Board, Queries, TEAM};
use tensorweld_devices::{Access, Target};
use tensorweld_graph::{PAGE_TOKENS, Result, Rows, ensure};

use super::banks::Banking;
use super::quads::{filled, quad};
use super::table::Table;
use crate::definition::{Definition, Kernel, Quad, UNITS};

/// The most queries whose sums of values a unit keeps in registers.
const MOST_SUMS: usize = 8;

/// The work of a cube: some query heads that share a key head, for some tokens of one page.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tiling {
    page: PageShape,
    /// All query heads.
    heads: usize,
    cube_heads: usize,
    /// A power of two. A cube's tokens never cross a multiple of it.
    cube_tokens: usize,
}

impl Tiling {
    /// For steps of up to `bound` tokens.
    pub fn new(page: PageShape, heads: usize, bound: usize, target: Target) -> Result<Self> {
        let mut tiling = Self { page, heads, cube_heads: 1, cube_tokens: 1 };
        let fits = |tiling: Self| {
            tiling.queries() <= (UNITS / TEAM).min(MOST_SUMS * tiling.value_teams())
                && Board::bytes(tiling, target.plane) <= target.shared_bytes
        };
        let (key, value) = (page.key_width, page.value_width);
        ensure!(fits(tiling), "keys of {key} and values of {value} are too wide for this GPU; use --device cpu");
        let group = heads / page.heads;
        let divisors = (1..=group).filter(|&cube_heads| group.is_multiple_of(cube_heads));
        tiling = divisors.map(|cube_heads| Self { cube_heads, ..tiling }).rfind(|&it| fits(it)).unwrap_or(tiling);
        let powers = (0..=bound.ilog2()).map(|power| Self { cube_tokens: 1 << power, ..tiling });
        Ok(powers.take_while(|&it| fits(it)).last().unwrap_or(tiling))
    }

    /// For each token.
    pub fn cubes(self) -> usize {
        self.heads / self.cube_heads
    }

    /// What [`Combine`] reads for each token and page.
    pub fn partial_bytes(self) -> usize {
        16 * self.heads * self.partial_quads()
    }

    /// A page's sums of values, and then its peak and its mass.
    fn partial_quads(self) -> usize {
        self.page.value_quads() + 1
    }

    /// They are numbered `[token, head]`.
    fn queries(self) -> usize {
        self.cube_tokens * self.cube_heads
    }

    /// The runs of units that each cover a whole value. They take turns among the queries.
    fn value_teams(self) -> usize {
        UNITS / self.page.value_quads().next_power_of_two()
    }

    fn unit_sums(self) -> usize {
        self.queries().div_ceil(self.value_teams())
    }
}

/// Its buffers are the table, the queries, the pages, and the result or, if it is split, scratch for [`Combine`].
#[derive(Debug)]
pub(crate) struct Attend {
    pub tiling: Tiling,
    pub pages: Banking,
    pub scale: f32,
    /// Whether cubes on the third axis share out the pages.
    pub split: bool,
}

impl Kernel for Attend {
    fn name(&self) -> &'static str {
        if self.split { "attend_split" } else { "attend" }
    }

    fn describe(&self) -> String {
        let Tiling { cube_heads, cube_tokens, .. } = self.tiling;
        let pages = if self.split { "pages side by side" } else { "pages in turn" };
        format!("{cube_heads} heads by {cube_tokens} tokens to a cube, {pages}")
    }

    fn define(&self, definition: &mut Definition) {
        let (table, q) = (Table::declare(definition), definition.buffer(Access::Read));
        let cache = Cache::declare(definition, self.tiling.page, self.pages, Access::Read);
        let (tiling, plane) = (self.tiling, definition.target.plane);
        if self.split {
            let partials = definition.buffer(Access::Write);
            side_by_side::expand(definition.scope(), table, q, cache, partials, tiling, self.scale, plane);
        } else {
            let y = definition.buffer(Access::Write);
            in_turn::expand(definition.scope(), table, q, cache, y, tiling, self.scale, plane);
        }
    }
}

/// This cube's queries. It ends here unless its row is the first of a run of tokens.
#[cube]
fn own_queries(table: &Table, #[comptime] tiling: Tiling) -> Queries {
    let row = table.own_row(comptime![Rows::Tokens]);
    let position = table.position(row);
    let phase = position % tiling.cube_tokens;
    if phase > 0 && table.before(row) > 0 {
        terminate!();
    }
    let tokens = (tiling.cube_tokens - phase).min(table.remaining(row));
    Queries { row, position, tokens, first_head: CUBE_POS_Y as usize * tiling.cube_heads, tiling }
}

#[cube]
fn in_turn(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    y: &mut Array<f32>,
    #[comptime] tiling: Tiling,
    #[comptime] scale: f32,
    #[comptime] plane: usize,
) {
    let (queries, count) = (own_queries(table, tiling), comptime![tiling.unit_sums()]);
    let board = Board::new(q, &queries, scale, plane);
    let (mut peaks, mut masses) = (filled::<f32>(NO_SCORE, count), filled::<f32>(0.0f32, count));
    let mut totals = filled::<Quad<f32>>(Quad::new(0.0f32), count);
    for nth in 0..queries.position / PAGE_TOKENS + 1 {
        let sums = board.attend(cache, &queries, nth, table.page(queries.row, nth));
        #[unroll]
        for own in 0..count {
            let so_far = Softmax { peak: peaks[own], mass: masses[own], sums: totals[own] };
            let folded = so_far.fold(board.softmax(queries.summed(own), sums[own]));
            peaks[own] = folded.peak;
            masses[own] = folded.mass;
            totals[own] = folded.sums;
        }
    }
    #[unroll]
    for own in 0..count {
        if queries.stores(own) {
            let softmax = Softmax { peak: peaks[own], mass: masses[own], sums: totals[own] };
            store_quad(y, queries.index(queries.summed(own)), queries.value_quad(), softmax, tiling);
        }
    }
}

/// Leaves partial results as `[row, head, page]`, with room for the pages of the step's longest sequence.
#[cube]
fn side_by_side(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    partials: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
    #[comptime] scale: f32,
    #[comptime] plane: usize,
) {
    let queries = own_queries(table, tiling);
    let pages = queries.position / PAGE_TOKENS + 1;
    if CUBE_POS_Z as usize >= pages {
        terminate!();
    }
    let board = Board::new(q, &queries, scale, plane);
    for nth in range_stepped(CUBE_POS_Z as usize, pages, CUBE_COUNT_Z as usize) {
        let sums = board.attend(cache, &queries, nth, table.page(queries.row, nth));
        #[unroll]
        for own in 0..comptime![tiling.unit_sums()] {
            if queries.stores(own) {
                let query = queries.summed(own);
                let first = (queries.index(query) * table.longest() + nth) * comptime![tiling.partial_quads()];
                partials[first + queries.value_quad()] = sums[own];
                if queries.value_quad() == 0 {
                    let softmax = board.softmax(query, sums[own]);
                    let trailer = quad::<f32>(softmax.peak, softmax.mass, 0.0f32, 0.0f32);
                    partials[first + comptime![tiling.page.value_quads()]] = trailer;
                }
            }
        }
    }
}
