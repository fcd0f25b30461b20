//! Routing: each row's best experts, and the rows of each expert.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::Rows;

use super::math::score_order;
use super::prefix::Prefix;
use super::table::Table;
use crate::definition::{Definition, Kernel, UNITS};

/// A cube takes a row, and a unit finds a score's rank by counting. Its buffers are the table, the scores and the result.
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
        top_k::expand(definition.scope(), table, scores, best, *self);
    }
}

#[cube]
fn top_k(table: &Table, scores: &Array<f32>, best: &mut Array<u32>, #[comptime] kernel: TopK) {
    let (row, width) = (table.own_row(kernel.axis), comptime![kernel.width]);
    let mut orders = SharedMemory::<u32>::new(width);
    for at in range_stepped(UNIT_POS_X as usize, width, UNITS) {
        orders[at] = score_order(scores[row * width + at]);
    }
    sync_cube();
    for at in range_stepped(UNIT_POS_X as usize, width, UNITS) {
        let (own, mut rank) = (orders[at], 0usize.runtime());
        for other in 0..width {
            rank += select(orders[other] > own || orders[other] == own && other < at, 1usize, 0usize);
        }
        if rank < kernel.k {
            best[row * kernel.k + rank] = at as u32;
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
