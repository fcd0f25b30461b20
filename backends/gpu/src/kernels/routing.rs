//! MoE routing: the top-k of each row's expert scores, and the sort of rows by expert for the portable GEMM.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::batch_table::BatchTable;
use super::math::score_order;
use super::prefix_sum::PrefixSum;
use crate::definition::{Definition, Kernel, Quad, UNITS};

/// The neighbouring scores that [`rank_top_k`] rules in or out together.
const GROUP: usize = 8;
/// Up to this many groups, the loop over them is unrolled.
const MAX_UNROLLED_GROUPS: usize = 16;

/// Top-k over more scores than a row program [ranks](rank_top_k). A cube takes one row. Its buffers are the batch
/// table, the scores and the result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TopK {
    pub width: usize,
    pub k: usize,
    pub axis: Rows,
}

impl Kernel for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn describe(&self) -> String {
        format!("ranks {} scores", self.width)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let scores = definition.buffer(Access::Read);
        let best = definition.buffer(Access::Write);
        top_k_by_tournament::expand(definition.scope(), table, scores, best, *self);
    }
}

/// The shared memory that [`rank_top_k`] takes.
pub(crate) fn top_k_shared_bytes(width: usize, k: usize) -> usize {
    let groups = width.div_ceil(GROUP);
    (4 * 2 * groups + 4 * (GROUP + 1) * k.min(groups)).next_multiple_of(16) + 32
}

/// Stores the indices of a row's `k` best scores, best first. Unit `u` brings the scores from `4u` to `4u + 3`.
///
/// Ranks are found by counting, twice. The groups are ranked by their best scores, and then only the members of the
/// best `k` groups are ranked, since no other score can be among the best `k`.
#[cube]
pub(crate) fn rank_top_k(
    scores: Quad<f32>,
    best: &mut Array<u32>,
    row: usize,
    #[comptime] width: usize,
    #[comptime] k: usize,
) {
    let unit = UNIT_POS_X as usize;
    let groups = comptime![width.div_ceil(GROUP)];
    let best_groups = comptime![k.min(groups)];
    let mut half_group_max = SharedMemory::<u32>::new(comptime![2 * groups]);
    let mut finalists = SharedMemory::<u32>::new(comptime![best_groups * GROUP]);
    let mut starts = SharedMemory::<u32>::new(best_groups);

    // The padding loses every tie, by its index.
    let mut keys = Quad::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        keys[lane] = select(4 * unit + lane < width, score_order(scores[lane]), 0u32);
    }
    if unit < 2 * groups {
        half_group_max[unit] = keys[0].max(keys[1]).max(keys[2].max(keys[3]));
    }
    sync_cube();

    if unit < 2 * groups {
        let own = Candidate { key: half_group_max[unit].max(half_group_max[unit ^ 1]), index: UNIT_POS_X / 2 };
        let mut rank_of_own = 0usize.runtime();
        #[unroll(groups <= 4 * MAX_UNROLLED_GROUPS)]
        for group in 0..groups {
            let other =
                Candidate { key: half_group_max[2 * group].max(half_group_max[2 * group + 1]), index: group as u32 };
            rank_of_own += select(other.beats(own), 1usize, 0usize);
        }
        if rank_of_own < best_groups {
            #[unroll]
            for lane in 0..4usize {
                finalists[rank_of_own * GROUP + unit % 2 * 4 + lane] = keys[lane];
            }
            if unit % 2 == 0 {
                starts[rank_of_own] = 4 * UNIT_POS_X;
            }
        }
    }
    sync_cube();

    for finalist in range_stepped(unit, comptime![best_groups * GROUP], UNITS) {
        let own = Candidate { key: finalists[finalist], index: starts[finalist / GROUP] + (finalist % GROUP) as u32 };
        let mut rank_of_own = 0usize.runtime();
        #[unroll(best_groups <= MAX_UNROLLED_GROUPS)]
        for group in 0..best_groups {
            let start = starts[group];
            #[unroll]
            for member in 0..GROUP {
                let other = Candidate { key: finalists[group * GROUP + member], index: start + member as u32 };
                rank_of_own += select(other.beats(own), 1usize, 0usize);
            }
        }
        if rank_of_own < k {
            best[row * k + rank_of_own] = own.index;
        }
    }
}

/// A score's [sort key](score_order), and its index. Of equal scores, the lower index is the better.
#[derive(CubeType, Clone, Copy)]
struct Candidate {
    key: u32,
    index: u32,
}

#[cube]
impl Candidate {
    fn beats(&self, other: Candidate) -> bool {
        self.key > other.key || self.key == other.key && self.index < other.index
    }
}

/// Finds the best of every `stride`th score from `first` on, and writes it to `entry` of `best_per_unit`. Unless
/// `is_first`, only scores that are worse than `previous` count.
#[cube]
#[allow(clippy::too_many_arguments, reason = "one is settled at compile time")]
fn find_best(
    scores: &Slice<f32>,
    first: usize,
    stride: usize,
    previous: Candidate,
    is_first: bool,
    best_per_unit: &mut SharedMemory<u32>,
    entry: usize,
    #[comptime] width: usize,
) {
    let mut key = 0u32.runtime();
    let mut index = u32::MAX.runtime();
    for position in range_stepped(first, width, stride) {
        let own = Candidate { key: score_order(scores[position]), index: position as u32 };
        if (is_first || previous.beats(own)) && own.beats(Candidate { key, index }) {
            key = own.key;
            index = own.index;
        }
    }
    best_per_unit[2 * entry] = key;
    best_per_unit[2 * entry + 1] = index;
}

/// The best of the cube's entries from `first` on.
#[cube]
fn best_of_cube(best_per_unit: &SharedMemory<u32>, first: usize) -> Candidate {
    let mut key = 0u32.runtime();
    let mut index = u32::MAX.runtime();
    for entry in first..first + UNITS {
        let own = Candidate { key: best_per_unit[2 * entry], index: best_per_unit[2 * entry + 1] };
        if own.beats(Candidate { key, index }) {
            key = own.key;
            index = own.index;
        }
    }
    Candidate { key, index }
}

/// Each unit owns every 256th score, and keeps the best of those. When that one wins a rank, all units search its
/// owner's scores for the next best.
#[cube]
fn top_k_by_tournament(table: &BatchTable, scores: &Array<f32>, best: &mut Array<u32>, #[comptime] kernel: TopK) {
    let row = table.cube_row(kernel.axis);
    let unit = UNIT_POS_X as usize;
    let width = comptime![kernel.width];
    let scores = scores.slice(row * width, (row + 1) * width);
    let mut best_per_unit = SharedMemory::<u32>::new(4 * UNITS);
    find_best(&scores, unit, UNITS, Candidate { key: 0u32, index: 0u32 }, true, &mut best_per_unit, unit, width);
    for rank in 0..kernel.k {
        sync_cube();
        let winner = best_of_cube(&best_per_unit, 0usize);
        let owner = winner.index as usize % UNITS;
        find_best(&scores, owner + unit * UNITS, UNITS * UNITS, winner, false, &mut best_per_unit, UNITS + unit, width);
        sync_cube();
        if unit == owner {
            let next = best_of_cube(&best_per_unit, UNITS);
            best_per_unit[2 * unit] = next.key;
            best_per_unit[2 * unit + 1] = next.index;
            best[row * kernel.k + rank] = winner.index;
        }
    }
}

/// Sorts the *expanded rows* of a batch, which are its pairs of a row and one of that row's experts, by expert. It has
/// a cube for each expert.
///
/// Its buffers are the batch table, the chosen experts and scratch. In scratch it leaves where each expert's list
/// starts and ends, and then the lists.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SortByExpert {
    pub experts: usize,
    /// The experts that each row chooses.
    pub top_k: usize,
    pub axis: Rows,
}

impl SortByExpert {
    pub fn scratch_bytes(self, rows: usize) -> usize {
        4 * (2 * self.experts + rows * self.top_k)
    }
}

impl Kernel for SortByExpert {
    fn name(&self) -> &'static str {
        "moe_sort_by_expert"
    }

    fn describe(&self) -> String {
        format!("groups rows by {} experts", self.experts)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let chosen = definition.buffer(Access::Read);
        let sorted = definition.buffer(Access::Write);
        sort_by_expert::expand(definition.scope(), table, chosen, sorted, *self);
    }
}

#[cube]
fn sort_by_expert(table: &BatchTable, chosen: &Array<u32>, sorted: &mut Array<u32>, #[comptime] kernel: SortByExpert) {
    let expert = CUBE_POS_Y;
    let last = comptime![kernel.experts as u32 - 1];
    let expanded_rows = table.rows(kernel.axis) * kernel.top_k;
    let mut earlier = 0u32.runtime();
    let mut own = 0u32.runtime();
    for expanded_row in range_stepped(UNIT_POS_X as usize, expanded_rows, UNITS) {
        earlier += select(chosen[expanded_row].min(last) < expert, 1u32, 0u32);
        own += select(chosen[expanded_row].min(last) == expert, 1u32, 0u32);
    }
    let prefix = PrefixSum::new();
    let (_, all_earlier) = prefix.sums(earlier);
    let (before, count) = prefix.sums(own);
    let start = comptime![2 * kernel.experts as u32] + all_earlier;
    let mut next = (start + before) as usize;
    for expanded_row in range_stepped(UNIT_POS_X as usize, expanded_rows, UNITS) {
        if chosen[expanded_row].min(last) == expert {
            sorted[next] = expanded_row as u32;
            next += 1;
        }
    }
    if UNIT_POS_X < 2 {
        sorted[(2 * expert + UNIT_POS_X) as usize] = start + count * UNIT_POS_X;
    }
}
