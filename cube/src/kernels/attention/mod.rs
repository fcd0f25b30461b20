//! Flash attention over pages. Of chosen latents, or those of blocks, each 64 count as a page.
//!
//! Each page starts a fresh softmax, and pages are folded first to last. For many rows one cube folds all the pages of
//! its queries. For a few, cubes take pages side by side and [`Combine`] folds what they leave, to the same bits.

pub(crate) mod cache;
pub(crate) mod choose;
mod fold;
mod page;
mod scorer;
mod tensor_core;

use cache::{Cache, PageShape};
use cubecl::prelude::*;
#[allow(unused_imports, reason = "row programs will begin with the combine")]
pub(crate) use fold::{Combine, Partials, PartialsExpand, SplitKv};
use fold::{NO_SCORE, Softmax, first_partial, keys_ahead, keys_seen, pages_seen, store_quad};
use page::{Board, Queries, TEAM};
use tensorweld_codegen::{Bounds, CacheType};
use tensorweld_devices::{Access, MatrixUnit, Target};
use tensorweld_graph::{PAGE_TOKENS, Result, Rows, ensure};

use super::banks::Banking;
use super::quads::{UNMEASURED, filled, quad};
use super::table::Table;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};

/// The most queries whose sums of values a unit keeps in registers.
const MOST_SUMS: usize = 8;

/// What a token attends with, and to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    /// If it has no keys, its values are latents.
    pub page: PageShape,
    /// Of queries.
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The length of each token's list, if it has one.
    pub listed: Option<usize>,
    pub settings: tensorweld_ops::Attend,
}

impl Attention {
    /// Whether a token's pages are few however long its sequence is.
    pub fn is_bounded(self) -> bool {
        self.settings.most_seen(self.listed).is_some()
    }

    /// The most pages that a token's list makes, or that its window touches in a step of a few rows.
    pub fn most_pages(self) -> usize {
        let ahead = if self.settings.sees_ahead { Bounds::FEW } else { 0 };
        let slack = if self.window().is_some() { PAGE_TOKENS - 1 + ahead } else { 0 };
        self.settings.most_seen(self.listed).map_or(i32::MAX as usize, |seen| (seen + slack).div_ceil(PAGE_TOKENS))
    }

    fn window(self) -> Option<usize> {
        self.settings.window()
    }

    fn run(self) -> usize {
        self.settings.run.unwrap_or(1)
    }

    /// Where a latent's key starts.
    fn key_start(self) -> usize {
        if self.has_latents() { self.page.value_width - self.key_width } else { 0 }
    }

    fn has_latents(self) -> bool {
        self.page.key_width == 0
    }
}

/// The work of a cube: some query heads that share a key head, for some tokens of one page.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tiling {
    attention: Attention,
    cube_heads: usize,
    /// A power of two. A cube's tokens never cross a multiple of it.
    cube_tokens: usize,
    has_tensor_cores: bool,
}

impl Tiling {
    /// For steps of up to `bound` tokens.
    pub fn new(attention: Attention, bound: usize, target: Target) -> Result<Self> {
        let Attention { key_width: key, value_width: value, page, .. } = attention;
        let has_tensor_cores = target.matrix == Some(MatrixUnit::TensorCore)
            && page.element == CacheType::F16
            && tensor_core::takes(key, value);
        let mut tiling = Self { attention, cube_heads: 1, cube_tokens: 1, has_tensor_cores };
        let fits = |tiling: Self| {
            tiling.queries() <= UNITS / TEAM
                && tiling.value_quads() <= UNITS
                && tiling.unit_sums() <= MOST_SUMS
                && Board::bytes(tiling, target.plane) <= target.shared_bytes
        };
        ensure!(fits(tiling), "keys of {key} and values of {value} are too wide for this GPU; use --device cpu");
        ensure!(attention.key_start().is_multiple_of(4), "no GPU kernel reads a key of {key} from these latents");
        let group = attention.heads / attention.page.heads;
        let divisors = (1..=group).filter(|&cube_heads| group.is_multiple_of(cube_heads));
        tiling = divisors.map(|cube_heads| Self { cube_heads, ..tiling }).rfind(|&it| fits(it)).unwrap_or(tiling);
        let sharing = if attention.listed.is_some() || page.extent.block() > 1 { 1 } else { bound };
        let powers = (0..=sharing.ilog2()).map(|power| Self { cube_tokens: 1 << power, ..tiling });
        Ok(powers.take_while(|&it| fits(it)).last().unwrap_or(tiling))
    }

    /// For each token.
    pub fn cubes(self) -> usize {
        self.attention.heads / self.cube_heads
    }

    /// What [`Combine`] reads for each token and page.
    pub fn partial_bytes(self) -> usize {
        16 * self.attention.heads * self.partial_quads()
    }

    fn key_quads(self) -> usize {
        self.attention.key_width.div_ceil(4)
    }

    fn value_quads(self) -> usize {
        self.attention.value_width.div_ceil(4)
    }

    /// A page's sums of values, and then its peak and its mass.
    fn partial_quads(self) -> usize {
        self.value_quads() + 1
    }

    /// They are numbered `[token, head]`.
    fn queries(self) -> usize {
        self.cube_tokens * self.cube_heads
    }

    /// The runs of units that each cover a whole value. They take turns among the queries.
    fn value_teams(self) -> usize {
        UNITS / self.value_quads().next_power_of_two()
    }

    fn unit_sums(self) -> usize {
        if self.has_tensor_cores { self.shares().sums() } else { self.queries().div_ceil(self.value_teams()) }
    }
}

/// Its buffers are the table, the anchor's operands, and the result or, if it is split, scratch for [`Combine`].
#[derive(Debug)]
pub(crate) struct Attend {
    pub tiling: Tiling,
    pub pages: Banking,
    /// Whether cubes on the third axis share out the pages.
    pub split: bool,
}

impl Kernel for Attend {
    fn name(&self) -> &'static str {
        if self.split { "attend_split" } else { "attend" }
    }

    fn describe(&self) -> String {
        let Tiling { cube_heads, cube_tokens, has_tensor_cores, .. } = self.tiling;
        let pages = if self.split { "pages side by side" } else { "pages in turn" };
        let engine = if has_tensor_cores { "tensor cores" } else { "floats" };
        format!("{cube_heads} heads by {cube_tokens} tokens to a cube, {pages}, by {engine}")
    }

    fn start(&self) -> Start {
        if self.split { Start::Idle } else { Start::Late }
    }

    fn define(&self, definition: &mut Definition) {
        let (table, q) = (Table::declare(definition), definition.buffer(Access::Read));
        let cache = Cache::declare(definition, self.tiling.attention.page, self.pages, Access::Read);
        let lists =
            if self.tiling.attention.listed.is_some() { definition.buffer(Access::Read) } else { table.words.clone() };
        let (tiling, plane) = (self.tiling, definition.target.plane);
        if self.split {
            let partials = definition.buffer(Access::Write);
            side_by_side::expand(definition.scope(), table, q, cache, lists, partials, tiling, plane);
        } else {
            let y = definition.buffer(Access::Write);
            in_turn::expand(definition.scope(), table, q, cache, lists, y, tiling, plane);
        }
    }
}

/// This cube's queries. It ends here unless its row is the first of a run of tokens.
#[cube]
fn own_queries(table: &Table, lists: &Array<u32>, #[comptime] tiling: Tiling) -> Queries {
    let row = table.own_row(comptime![Rows::Tokens]);
    let position = table.position(row);
    let phase = position % tiling.cube_tokens;
    if phase > 0 && table.before(row) > 0 {
        terminate!();
    }
    let tokens = (tiling.cube_tokens - phase).min(table.remaining(row));
    let (first_head, lists) = (CUBE_POS_Y as usize * tiling.cube_heads, lists.slice(0usize, UNMEASURED));
    Queries {
        row,
        keys: keys_seen(table, row, tiling),
        ahead: keys_ahead(table, row, tiling),
        tokens,
        first_head,
        lists,
        tiling,
    }
}

#[cube]
fn in_turn(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    lists: &Array<u32>,
    y: &mut Array<f32>,
    #[comptime] tiling: Tiling,
    #[comptime] plane: usize,
) {
    let (queries, count) = (own_queries(table, lists, tiling), comptime![tiling.unit_sums()]);
    let board = Board::new(q, &queries, plane);
    let (mut peaks, mut masses) = (filled::<f32>(NO_SCORE, count), filled::<f32>(0.0f32, count));
    let mut totals = filled::<Quad<f32>>(Quad::new(0.0f32), count);
    let (start, pages) = pages_seen(queries.keys, queries.ahead, tiling);
    for nth in start..pages {
        let sums = board.attend(table, cache, &queries, nth);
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
            store_quad(y, queries.index(queries.summed(own)), queries.value_quad(own), softmax, tiling);
        }
    }
}

#[cube]
fn side_by_side(
    table: &Table,
    q: &Array<Quad<f32>>,
    cache: &Cache,
    lists: &Array<u32>,
    partials: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
    #[comptime] plane: usize,
) {
    let queries = own_queries(table, lists, tiling);
    let (start, pages) = pages_seen(queries.keys, queries.ahead, tiling);
    if start + CUBE_POS_Z as usize >= pages {
        terminate!();
    }
    let board = Board::new(q, &queries, plane);
    for nth in range_stepped(start + CUBE_POS_Z as usize, pages, CUBE_COUNT_Z as usize) {
        let sums = board.attend(table, cache, &queries, nth);
        #[unroll]
        for own in 0..comptime![tiling.unit_sums()] {
            if queries.stores(own) {
                let query = queries.summed(own);
                let first = first_partial(table, queries.index(query), nth, tiling);
                partials[first + queries.value_quad(own)] = sums[own];
                if queries.value_quad(own) == 0 {
                    let softmax = board.softmax(query, sums[own]);
                    let trailer = quad::<f32>(softmax.peak, softmax.mass, 0.0f32, 0.0f32);
                    partials[first + comptime![tiling.value_quads()]] = trailer;
                }
            }
        }
    }
}
