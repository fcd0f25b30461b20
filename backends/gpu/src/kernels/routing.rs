//! Routing: each row's best experts, and the rows of each expert.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::math::score_order;
use super::prefix::Prefix;
use super::table::Table;
use crate::definition::{Definition, Kernel, Quad, UNITS};

/// The neighbouring scores that [`rank`] rules in or out together.
const GROUP: usize = 8;
/// Up to this many groups, the loop over them is unrolled.
const MAX_UNROLLED_GROUPS: usize = 16;

/// The best of more scores than a row program [ranks](rank). A cube takes a row. Its buffers are the table, the scores and
/// the result.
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
        let table = Table::declare(definition);
        let (scores, best) = (definition.buffer(Access::Read), definition.buffer(Access::Write));
        tournament::expand(definition.scope(), table, scores, best, *self);
    }
}

/// The shared memory that [`rank`] takes.
pub(crate) fn rank_shared_bytes(width: usize, k: usize) -> usize {
    let groups = width.div_ceil(GROUP);
    (4 * 2 * groups + 4 * (GROUP + 1) * k.min(groups)).next_multiple_of(16) + 32
}

/// Stores the indices of a row's `k` best scores, best first. Each unit brings the quad of scores with its own index.
///
/// Ranks are found by counting, twice. The groups are ranked by their best scores, and then only the members of the best
/// `k` groups are ranked, since no other score can be among the best `k`.
#[cube]
pub(crate) fn rank(
    scores: Quad<f32>,
    best: &mut Array<u32>,
    row: usize,
    #[comptime] width: usize,
    #[comptime] k: usize,
) {
    let unit = UNIT_POS_X as usize;
    let groups = comptime![width.div_ceil(GROUP)];
    let chosen = comptime![k.min(groups)];
    let mut peaks = SharedMemory::<u32>::new(comptime![2 * groups]);
    let mut finalists = SharedMemory::<u32>::new(comptime![chosen * GROUP]);
    let mut starts = SharedMemory::<u32>::new(chosen);

    // The padding loses every tie, by its index.
    let mut orders = Quad::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        orders[lane] = select(4 * unit + lane < width, score_order(scores[lane]), 0u32);
    }
    if unit < 2 * groups {
        peaks[unit] = orders[0].max(orders[1]).max(orders[2].max(orders[3]));
    }
    sync_cube();

    if unit < 2 * groups {
        let own = Entrant { order: peaks[unit].max(peaks[unit ^ 1]), index: UNIT_POS_X / 2 };
        let mut place = 0usize.runtime();
        #[unroll(groups <= 4 * MAX_UNROLLED_GROUPS)]
        for group in 0..groups {
            let other = Entrant { order: peaks[2 * group].max(peaks[2 * group + 1]), index: group as u32 };
            place += select(other.beats(own), 1usize, 0usize);
        }
        if place < chosen {
            #[unroll]
            for lane in 0..4usize {
                finalists[place * GROUP + unit % 2 * 4 + lane] = orders[lane];
            }
            if unit % 2 == 0 {
                starts[place] = 4 * UNIT_POS_X;
            }
        }
    }
    sync_cube();

    for at in range_stepped(unit, comptime![chosen * GROUP], UNITS) {
        let own = Entrant { order: finalists[at], index: starts[at / GROUP] + (at % GROUP) as u32 };
        let mut place = 0usize.runtime();
        #[unroll(chosen <= MAX_UNROLLED_GROUPS)]
        for group in 0..chosen {
            let start = starts[group];
            #[unroll]
            for member in 0..GROUP {
                let other = Entrant { order: finalists[group * GROUP + member], index: start + member as u32 };
                place += select(other.beats(own), 1usize, 0usize);
            }
        }
        if place < k {
            best[row * k + place] = own.index;
        }
    }
}

/// A score's [order](score_order), and its index.
#[derive(CubeType, Clone, Copy)]
struct Entrant {
    order: u32,
    index: u32,
}

#[cube]
impl Entrant {
    fn beats(&self, other: Entrant) -> bool {
        self.order > other.order || self.order == other.order && self.index < other.index
    }
}

/// Writes to `heats[place]` the best of every `stride`th score from `first` on, if `bar` beats it or `is_open`.
#[cube]
#[allow(clippy::too_many_arguments, reason = "one is settled at compile time")]
fn run_heat(
    scores: &Slice<f32>,
    first: usize,
    stride: usize,
    bar: Entrant,
    is_open: bool,
    heats: &mut SharedMemory<u32>,
    place: usize,
    #[comptime] width: usize,
) {
    let (mut order, mut index) = (0u32.runtime(), u32::MAX.runtime());
    for at in range_stepped(first, width, stride) {
        let own = Entrant { order: score_order(scores[at]), index: at as u32 };
        if (is_open || bar.beats(own)) && own.beats(Entrant { order, index }) {
            order = own.order;
            index = own.index;
        }
    }
    heats[2 * place] = order;
    heats[2 * place + 1] = index;
}

#[cube]
fn winner(heats: &SharedMemory<u32>, first: usize) -> Entrant {
    let (mut order, mut index) = (0u32.runtime(), u32::MAX.runtime());
    for place in first..first + UNITS {
        let own = Entrant { order: heats[2 * place], index: heats[2 * place + 1] };
        if own.beats(Entrant { order, index }) {
            order = own.order;
            index = own.index;
        }
    }
    Entrant { order, index }
}

/// Each unit has a share of the scores, and its best. When one wins, all units search that share for the next best.
#[cube]
fn tournament(table: &Table, scores: &Array<f32>, best: &mut Array<u32>, #[comptime] kernel: TopK) {
    let (row, unit, width) = (table.own_row(kernel.axis), UNIT_POS_X as usize, comptime![kernel.width]);
    let (scores, mut heats) = (scores.slice(row * width, (row + 1) * width), SharedMemory::<u32>::new(4 * UNITS));
    run_heat(&scores, unit, UNITS, Entrant { order: 0u32, index: 0u32 }, true, &mut heats, unit, width);
    for rank in 0..kernel.k {
        sync_cube();
        let won = winner(&heats, 0usize);
        let share = won.index as usize % UNITS;
        run_heat(&scores, share + unit * UNITS, UNITS * UNITS, won, false, &mut heats, UNITS + unit, width);
        sync_cube();
        if unit == share {
            let next = winner(&heats, UNITS);
            heats[2 * unit] = next.order;
            heats[2 * unit + 1] = next.index;
            best[row * kernel.k + rank] = won.index;
        }
    }
}

/// Sorts the slots of all rows by their expert, with a cube for each expert.
///
/// Its buffers are the table, the chosen experts and scratch. There it leaves where each expert's slots start and end,
/// and then the slots.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ByExpert {
    pub experts: usize,
    pub slots: usize,
    pub axis: Rows,
}

impl ByExpert {
    pub fn scratch_bytes(self, rows: usize) -> usize {
        4 * (2 * self.experts + rows * self.slots)
    }
}

impl Kernel for ByExpert {
    fn name(&self) -> &'static str {
        "by_expert"
    }

    fn describe(&self) -> String {
        format!("groups rows by {} experts", self.experts)
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let (chosen, sorted) = (definition.buffer(Access::Read), definition.buffer(Access::Write));
        by_expert::expand(definition.scope(), table, chosen, sorted, *self);
    }
}

#[cube]
fn by_expert(table: &Table, chosen: &Array<u32>, sorted: &mut Array<u32>, #[comptime] kernel: ByExpert) {
    let (expert, last, slots) =
        (CUBE_POS_Y, comptime![kernel.experts as u32 - 1], table.rows(kernel.axis) * kernel.slots);
    let (mut earlier, mut own) = (0u32.runtime(), 0u32.runtime());
    for slot in range_stepped(UNIT_POS_X as usize, slots, UNITS) {
        earlier += select(chosen[slot].min(last) < expert, 1u32, 0u32);
        own += select(chosen[slot].min(last) == expert, 1u32, 0u32);
    }
    let prefix = Prefix::new();
    let (_, all_earlier) = prefix.sums(earlier);
    let (before, count) = prefix.sums(own);
    let start = comptime![2 * kernel.experts as u32] + all_earlier;
    let mut next = (start + before) as usize;
    for slot in range_stepped(UNIT_POS_X as usize, slots, UNITS) {
        if chosen[slot].min(last) == expert {
            sorted[next] = slot as u32;
            next += 1;
        }
    }
    if UNIT_POS_X < 2 {
        sorted[(2 * expert + UNIT_POS_X) as usize] = start + count * UNIT_POS_X;
    }
}
