//! The indexer of sparse attention: scores for every earlier key, and a streaming choice of the best.
//!
//! A cube takes a token. It goes through the keys in rounds, and lists those that beat a bar. When the list is nearly
//! full it keeps the best, which raises the bar. The list stays in the order of positions, which settles ties. With a few
//! rows, [`Scores`] has first spread the arithmetic over the whole device.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::{PAGE_TOKENS, Reduction, Result, Rows, ensure};
use tensorweld_ops::ChooseKeys;

use super::cache::{PageShape, rows_added};
use super::scorer::Scorer;
use crate::definition::{Definition, Kernel, UNITS};
use crate::kernels::banks::Banking;
use crate::kernels::math::score_order;
use crate::kernels::prefix::Prefix;
use crate::kernels::quads::filled;
use crate::kernels::table::Table;
use crate::kernels::team::{Teams, device_barrier};

/// The keys that a unit takes in a round.
const UNIT_KEYS: usize = 4;
const ROUND: usize = UNIT_KEYS * UNITS;
/// The list passes through registers.
const MAX_CHOSEN: usize = 8192;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Search {
    pub(super) page: PageShape,
    pub(super) pages: Banking,
    pub(super) heads: usize,
    k: usize,
}

impl Search {
    pub fn new(page: PageShape, pages: Banking, heads: usize, k: usize) -> Result<Self> {
        ensure!(k <= MAX_CHOSEN, "a GPU chooses at most {MAX_CHOSEN} keys, not {k}; use --device cpu");
        Ok(Self { page, pages, heads, k })
    }

    /// The scratch for each token's list of scores and positions.
    pub fn list_bytes(self) -> usize {
        8 * self.capacity()
    }

    /// The scratch for each token and page, when [`Scores`] is used.
    pub const PAGE_BYTES: usize = 4 * PAGE_TOKENS;

    fn capacity(self) -> usize {
        (2 * self.k + ROUND).next_multiple_of(UNITS)
    }
}

/// Its buffers are the table, the anchor's operands, and scratch. That holds every row's list, and then its scores.
#[derive(Debug)]
pub(crate) struct Scores(pub Search);

impl Kernel for Scores {
    fn name(&self) -> &'static str {
        "score_keys"
    }

    fn describe(&self) -> String {
        "a key to a unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let (table, scorer) = (Table::declare(definition), Scorer::declare(definition, self.0));
        let scratch = definition.buffer(Access::Write);
        score_keys::expand(definition.scope(), table, scorer, scratch, self.0);
    }
}

#[cube]
fn first_score(table: &Table, row: usize, #[comptime] search: Search) -> usize {
    table.rows(comptime![Rows::Tokens]) * comptime![2 * search.capacity()] + row * table.longest() * PAGE_TOKENS
}

#[cube]
fn score_keys(table: &Table, scorer: &Scorer, scratch: &mut Array<u32>, #[comptime] search: Search) {
    let row = table.own_row(comptime![Rows::Tokens]);
    let keys = rows_added(table, row, search.page);
    if keys > search.k {
        scorer.prepare(row);
        for first in range_stepped(CUBE_POS_Y as usize * UNITS, keys, CUBE_COUNT_Y as usize * UNITS) {
            let (key, scores) = (first + UNIT_POS_X as usize, scorer.score(table, row, first, 1usize));
            if key < keys {
                scratch[first_score(table, row, search) + key] = score_order(scores[0]);
            }
        }
    }
}

/// Its buffers are the table, the anchor's operands, the result and scratch.
#[derive(Debug)]
pub(crate) struct Choose {
    pub search: Search,
    /// Whether [`Scores`] has run.
    pub is_scored: bool,
}

impl Kernel for Choose {
    fn name(&self) -> &'static str {
        "choose_keys"
    }

    fn describe(&self) -> String {
        format!(
            "{} the best {} in a list of {}",
            if self.is_scored { "keeps" } else { "scores, and keeps" },
            self.search.k,
            self.search.capacity()
        )
    }

    fn define(&self, definition: &mut Definition) {
        let (table, scorer) = (Table::declare(definition), Scorer::declare(definition, self.search));
        let ([chosen, scratch], plane) = ([(); 2].map(|()| definition.buffer(Access::Write)), definition.target.plane);
        choose::expand(definition.scope(), table, scorer, chosen, scratch, self.search, self.is_scored, plane);
    }
}

#[cube]
fn choose(
    table: &Table,
    scorer: &Scorer,
    chosen: &mut Array<u32>,
    scratch: &mut Array<u32>,
    #[comptime] search: Search,
    #[comptime] is_scored: bool,
    #[comptime] plane: usize,
) {
    let (row, unit) = (table.own_row(comptime![Rows::Tokens]), UNIT_POS_X as usize);
    let (keys, k, capacity) = (rows_added(table, row, search.page), comptime![search.k], comptime![search.capacity()]);
    if keys <= k {
        for at in range_stepped(unit, k, UNITS) {
            chosen[row * k + at] = select(at < keys, at as u32, comptime![ChooseKeys::NONE]);
        }
        terminate!();
    }
    let (list, prefix, teams) = (row * 2 * capacity, Prefix::new(), Teams::new(plane));
    let (mut listed, mut bar) = (0usize.runtime(), 0u32.runtime());
    if !is_scored {
        scorer.prepare(row);
    }
    for round in range_stepped(0usize, keys, ROUND) {
        let scores = if is_scored { Array::<f32>::new(UNIT_KEYS) } else { scorer.score(table, row, round, UNIT_KEYS) };
        let (first, mut orders) = (round + unit * UNIT_KEYS, filled::<u32>(0u32, UNIT_KEYS));
        if first < keys {
            #[unroll]
            for nth in 0..UNIT_KEYS {
                let order = if is_scored {
                    scratch[first_score(table, row, search) + first + nth]
                } else {
                    score_order(scores[nth])
                };
                // Zero is no key, and one more than any bar must exist.
                orders[nth] = select(first + nth < keys, order.clamp(1, u32::MAX - 1), 0u32);
            }
        }
        let (before, total) = prefix.sums(count_from(&orders, bar + 1, UNIT_KEYS));
        let mut next = list + 2 * (listed + before as usize);
        #[unroll]
        for nth in 0..UNIT_KEYS {
            if orders[nth] > bar {
                scratch[next] = orders[nth];
                scratch[next + 1] = (first + nth) as u32;
                next += 2;
            }
        }
        listed += total as usize;
        if listed + ROUND > capacity || round + ROUND >= keys {
            bar = prune(scratch, list, listed, &prefix, &teams, search);
            listed = k;
        }
    }
    for at in range_stepped(unit, k, UNITS) {
        chosen[row * k + at] = scratch[list + 2 * at + 1];
    }
}

/// How many are at least `least`.
#[cube]
fn count_from(orders: &Array<u32>, least: u32, #[comptime] length: usize) -> u32 {
    let mut count = 0u32;
    #[unroll]
    for at in 0..length {
        count += select(orders[at] >= least, 1u32, 0u32);
    }
    count
}

/// Keeps the best `k` of a list, in their order, and returns the worst of those.
#[cube]
fn prune(
    scratch: &mut Array<u32>,
    list: usize,
    listed: usize,
    prefix: &Prefix,
    teams: &Teams,
    #[comptime] search: Search,
) -> u32 {
    let (length, k) = (comptime![search.capacity() / UNITS], comptime![search.k as u32]);
    let (mut orders, mut positions) = (Array::<u32>::new(length), Array::<u32>::new(length));
    device_barrier();
    #[unroll]
    for nth in 0..length {
        let at = UNIT_POS_X as usize * length + nth;
        orders[nth] = select(at < listed, scratch[list + 2 * at], 0u32);
        positions[nth] = scratch[list + 2 * at + 1];
    }
    device_barrier();

    let mut worst = 0u32;
    for bit in 0..32u32 {
        let trial = worst | 0x8000_0000u32 >> bit;
        let reaching = teams.fold(count_from(&orders, trial, length) as f32, UNITS, comptime![Reduction::Sum]);
        worst = select(reaching >= k as f32, trial, worst);
    }
    let above = count_from(&orders, worst + 1, length);
    let (mut above_before, all_above) = prefix.sums(above);
    let (mut ties_before, _) = prefix.sums(count_from(&orders, worst, length) - above);
    #[unroll]
    for nth in 0..length {
        if orders[nth] > worst || orders[nth] == worst && ties_before < k - all_above {
            let at = list + 2 * (above_before + ties_before.min(k - all_above)) as usize;
            scratch[at] = orders[nth];
            scratch[at + 1] = positions[nth];
        }
        above_before += select(orders[nth] > worst, 1u32, 0u32);
        ties_before += select(orders[nth] == worst, 1u32, 0u32);
    }
    device_barrier();
    worst
}
