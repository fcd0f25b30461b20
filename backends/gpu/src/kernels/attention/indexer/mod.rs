//! The indexer of sparse attention: it scores every earlier key for a token, and selects the `k` best in a streaming
//! top-k.
//!
//! A cube takes a token. It goes through the keys in rounds, and lists those that beat a threshold. When the list is
//! nearly full it keeps only the best `k`, which raises the threshold. The list stays in the order of positions, which
//! settles ties. In a small batch, [`ScoreKeys`] has first spread the scoring over the whole device.

mod mma;
mod scorer;
mod shape;

use cubecl::prelude::*;
use scorer::Scorer;
pub(crate) use shape::IndexerShape;
use shape::{ROUND_KEYS, UNIT_KEYS};
use tensorweld_driver::Access;
use tensorweld_graph::{PAGE_TOKENS, Reduction, Rows};
use tensorweld_ops::ChooseKeys;

use super::cache::cached_rows;
use crate::definition::{Definition, Kernel, UNITS};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::math::score_order;
use crate::kernels::prefix_sum::PrefixSum;
use crate::kernels::quads::filled;
use crate::kernels::subwarp::{SubWarps, device_barrier};

/// The kernel that scores all keys ahead of [`SelectKeys`]. Its buffers are the batch table, the anchor's operands, and
/// scratch, which holds every row's list and then every row's scores.
#[derive(Debug)]
pub(crate) struct ScoreKeys(pub IndexerShape);

impl Kernel for ScoreKeys {
    fn name(&self) -> &'static str {
        "indexer_score"
    }

    fn describe(&self) -> String {
        "one key per unit".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let scorer = Scorer::declare(definition, self.0);
        let scratch = definition.buffer(Access::Write);
        score_keys::expand(definition.scope(), table, scorer, scratch, self.0);
    }
}

/// The word of scratch at which a row's scores start.
#[cube]
fn first_score(table: &BatchTable, row: usize, #[comptime] indexer: IndexerShape) -> usize {
    table.rows(comptime![Rows::Tokens]) * comptime![2 * indexer.capacity()] + row * table.max_pages() * PAGE_TOKENS
}

#[cube]
fn score_keys(table: &BatchTable, scorer: &Scorer, scratch: &mut Array<u32>, #[comptime] indexer: IndexerShape) {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let keys = cached_rows(table, row, indexer.page);
    if keys > indexer.k {
        scorer.prepare(row);
        for first in range_stepped(CUBE_POS_Y as usize * UNITS, keys, CUBE_COUNT_Y as usize * UNITS) {
            let key = first + UNIT_POS_X as usize;
            let scores = scorer.score(table, row, first, 1usize);
            if key < keys {
                scratch[first_score(table, row, indexer) + key] = score_order(scores[0]);
            }
        }
    }
}

/// The kernel that selects each token's keys. Its buffers are the batch table, the anchor's operands, the result and
/// scratch.
#[derive(Debug)]
pub(crate) struct SelectKeys {
    pub indexer: IndexerShape,
    /// Whether [`ScoreKeys`] has run. Otherwise this kernel scores the keys itself.
    pub is_prescored: bool,
}

impl Kernel for SelectKeys {
    fn name(&self) -> &'static str {
        "indexer_top_k"
    }

    fn describe(&self) -> String {
        format!(
            "{} the best {} in a list of {}",
            if self.is_prescored { "keeps" } else { "scores, and keeps" },
            self.indexer.k,
            self.indexer.capacity()
        )
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let scorer = Scorer::declare(definition, self.indexer);
        let chosen = definition.buffer(Access::Write);
        let scratch = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        select_keys::expand(definition.scope(), table, scorer, chosen, scratch, self.indexer, self.is_prescored, plane);
    }
}

#[cube]
fn select_keys(
    table: &BatchTable,
    scorer: &Scorer,
    chosen: &mut Array<u32>,
    scratch: &mut Array<u32>,
    #[comptime] indexer: IndexerShape,
    #[comptime] is_prescored: bool,
    #[comptime] plane: usize,
) {
    let row = table.cube_row(comptime![Rows::Tokens]);
    let unit = UNIT_POS_X as usize;
    let keys = cached_rows(table, row, indexer.page);
    let k = comptime![indexer.k];
    let capacity = comptime![indexer.capacity()];
    if keys <= k {
        for index in range_stepped(unit, k, UNITS) {
            chosen[row * k + index] = select(index < keys, index as u32, comptime![ChooseKeys::NONE]);
        }
        terminate!();
    }
    let list = row * 2 * capacity;
    let prefix = PrefixSum::new();
    let subwarps = SubWarps::new(plane);
    let mut candidates = 0usize.runtime();
    let mut threshold = 0u32.runtime();
    if !is_prescored {
        scorer.prepare(row);
    }
    for round in range_stepped(0usize, keys, ROUND_KEYS) {
        let scores =
            if is_prescored { Array::<f32>::new(UNIT_KEYS) } else { scorer.score(table, row, round, UNIT_KEYS) };
        let first = round + unit * UNIT_KEYS;
        let mut sort_keys = filled::<u32>(0u32, UNIT_KEYS);
        if first < keys {
            #[unroll]
            for nth in 0..UNIT_KEYS {
                let sort_key = if is_prescored {
                    scratch[first_score(table, row, indexer) + first + nth]
                } else {
                    score_order(scores[nth])
                };
                // Zero stands for no key, and one more than any threshold must exist.
                sort_keys[nth] = select(first + nth < keys, sort_key.clamp(1, u32::MAX - 1), 0u32);
            }
        }
        let (before, total) = prefix.sums(count_at_least(&sort_keys, threshold + 1, UNIT_KEYS));
        let mut next = list + 2 * (candidates + before as usize);
        #[unroll]
        for nth in 0..UNIT_KEYS {
            if sort_keys[nth] > threshold {
                scratch[next] = sort_keys[nth];
                scratch[next + 1] = (first + nth) as u32;
                next += 2;
            }
        }
        candidates += total as usize;
        if candidates + ROUND_KEYS > capacity || round + ROUND_KEYS >= keys {
            threshold = prune(scratch, list, candidates, &prefix, &subwarps, indexer);
            candidates = k;
        }
    }
    for index in range_stepped(unit, k, UNITS) {
        chosen[row * k + index] = scratch[list + 2 * index + 1];
    }
}

/// The number of sort keys that are at least `min`.
#[cube]
fn count_at_least(sort_keys: &Array<u32>, min: u32, #[comptime] length: usize) -> u32 {
    let mut count = 0u32;
    #[unroll]
    for index in 0..length {
        count += select(sort_keys[index] >= min, 1u32, 0u32);
    }
    count
}

/// Keeps the best `k` of a list of `candidates`, in their order, and returns the sort key of the worst of those.
#[cube]
fn prune(
    scratch: &mut Array<u32>,
    list: usize,
    candidates: usize,
    prefix: &PrefixSum,
    subwarps: &SubWarps,
    #[comptime] indexer: IndexerShape,
) -> u32 {
    let length = comptime![indexer.capacity() / UNITS];
    let k = comptime![indexer.k as u32];
    let mut sort_keys = Array::<u32>::new(length);
    let mut positions = Array::<u32>::new(length);
    device_barrier();
    #[unroll]
    for nth in 0..length {
        let index = UNIT_POS_X as usize * length + nth;
        sort_keys[nth] = select(index < candidates, scratch[list + 2 * index], 0u32);
        positions[nth] = scratch[list + 2 * index + 1];
    }
    device_barrier();

    // The `k`th best sort key is found a bit at a time, from the highest.
    let mut worst = 0u32;
    for bit in 0..32u32 {
        let trial = worst | 0x8000_0000u32 >> bit;
        let at_least_trial =
            subwarps.reduce(count_at_least(&sort_keys, trial, length) as f32, UNITS, comptime![Reduction::Sum]);
        worst = select(at_least_trial >= k as f32, trial, worst);
    }
    let above = count_at_least(&sort_keys, worst + 1, length);
    let (mut above_before, all_above) = prefix.sums(above);
    let (mut ties_before, _) = prefix.sums(count_at_least(&sort_keys, worst, length) - above);
    #[unroll]
    for nth in 0..length {
        if sort_keys[nth] > worst || sort_keys[nth] == worst && ties_before < k - all_above {
            let index = list + 2 * (above_before + ties_before.min(k - all_above)) as usize;
            scratch[index] = sort_keys[nth];
            scratch[index + 1] = positions[nth];
        }
        above_before += select(sort_keys[nth] > worst, 1u32, 0u32);
        ties_before += select(sort_keys[nth] == worst, 1u32, 0u32);
    }
    device_barrier();
    worst
}
