//! The order in which the GEMM takes a step's rows, and the kernel that sorts them by expert.
//!
//! With a stack of matrices, every slot of every row counts as a row. Each matrix's rows are packed together, from a
//! multiple of eight. Their order among themselves changes no result.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::packed::{CORE_ROWS, whole_cores};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::prefix::Prefix;
use crate::kernels::quads::quad;
use crate::kernels::table::Table;

/// Which matrix each row meets. A plain weight is a stack of one, with one slot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowOrder {
    /// Whether a row names the matrix of each slot. Otherwise each slot has the matrix with its index.
    pub is_routed: bool,
    pub slots: usize,
    pub matrices: usize,
}

impl RowOrder {
    /// The rows of the packed activations, with their padding, as [`packed_rows`] counts them on the device.
    pub fn packed_rows(self, rows: usize) -> usize {
        let pairs = rows * self.slots;
        match self.is_routed {
            true => (pairs + (CORE_ROWS - 1) * pairs.min(self.matrices)).next_multiple_of(CORE_ROWS),
            false => self.slots * rows.next_multiple_of(CORE_ROWS),
        }
    }

    /// The most blocks of `block_rows` that they make.
    pub fn max_blocks(self, rows: usize, block_rows: usize) -> usize {
        let pairs = rows * self.slots;
        if self.is_routed {
            pairs / block_rows + pairs.min(self.matrices)
        } else {
            self.slots * rows.div_ceil(block_rows)
        }
    }
}

#[cube]
pub(super) fn packed_rows(rows: usize, #[comptime] order: RowOrder) -> usize {
    if comptime![order.is_routed] {
        let pairs = rows * order.slots;
        whole_cores(pairs + pairs.min(order.matrices) * comptime![CORE_ROWS - 1])
    } else {
        order.slots * whole_cores(rows)
    }
}

/// Sorts the slots of all rows by their expert, in one cube. Its buffers are the table, the chosen experts, and:
///
/// - the *blocks*: a quad with their number, and then one for each with its expert, first packed row and count;
/// - the *places*: the packed row of each slot of each row;
/// - the *sources*: the reverse of that.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SortRows {
    pub order: RowOrder,
    /// The most rows in a block.
    pub block_rows: usize,
    pub axis: Rows,
}

impl SortRows {
    /// The sizes of the buffers that it writes.
    pub fn bytes(self, rows: usize) -> [usize; 3] {
        let blocks = self.order.max_blocks(rows, self.block_rows);
        [16 * (1 + blocks), 4 * rows * self.order.slots, 4 * self.order.packed_rows(rows)]
    }
}

impl Kernel for SortRows {
    fn name(&self) -> &'static str {
        "sort_rows"
    }

    fn describe(&self) -> String {
        format!("groups rows by {} experts, in blocks of {}", self.order.matrices, self.block_rows)
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let chosen = definition.buffer(Access::Read);
        let blocks = definition.buffer(Access::Write);
        let [places, sources] = [(); 2].map(|()| definition.buffer(Access::Write));
        sort_rows::expand(definition.scope(), table, chosen, blocks, places, sources, *self);
    }
}

#[cube]
fn sort_rows(
    table: &Table,
    chosen: &Array<u32>,
    blocks: &mut Array<Quad<u32>>,
    places: &mut Array<u32>,
    sources: &mut Array<u32>,
    #[comptime] kernel: SortRows,
) {
    let experts = comptime![kernel.order.matrices];
    let unit_experts = comptime![experts.div_ceil(UNITS)];
    let block_rows = comptime![kernel.block_rows as u32];
    let unit = UNIT_POS_X as usize;
    let pairs = table.rows(kernel.axis) * kernel.order.slots;
    // Each expert's count, and later its next free row.
    let tallies = SharedMemory::<Atomic<u32>>::new(comptime![unit_experts * UNITS]);
    for nth in 0..unit_experts {
        tallies[nth * UNITS + unit].store(0u32);
    }
    sync_cube();
    for pair in range_stepped(unit, pairs, UNITS) {
        tallies[(chosen[pair] as usize).min(experts - 1)].fetch_add(1u32);
    }
    sync_cube();

    let mut own_rows = 0u32.runtime();
    let mut own_blocks = 0u32.runtime();
    for expert in unit * unit_experts..(unit + 1) * unit_experts {
        let count = tallies[expert].fetch_add(0u32);
        own_rows += whole_cores(count as usize) as u32;
        own_blocks += count.div_ceil(block_rows);
    }
    let prefix = Prefix::new();
    let (rows_before, _) = prefix.sums(own_rows);
    let (blocks_before, all_blocks) = prefix.sums(own_blocks);
    let mut next_row = rows_before;
    let mut next_block = blocks_before as usize + 1;
    for expert in unit * unit_experts..(unit + 1) * unit_experts {
        let count = tallies[expert].swap(next_row);
        for done in range_stepped(0u32, count, block_rows) {
            blocks[next_block] = quad::<u32>(expert as u32, next_row + done, (count - done).min(block_rows), 0u32);
            next_block += 1;
        }
        next_row += whole_cores(count as usize) as u32;
    }
    if unit == 0 {
        blocks[0] = Quad::new(all_blocks);
    }
    sync_cube();

    for pair in range_stepped(unit, pairs, UNITS) {
        let place = tallies[(chosen[pair] as usize).min(experts - 1)].fetch_add(1u32);
        places[pair] = place;
        sources[place as usize] = pair as u32;
    }
}
