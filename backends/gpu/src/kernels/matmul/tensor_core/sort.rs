//! The kernel that sorts a batch's rows by expert, for the grouped GEMM of MoE.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Rows;

use super::row_order::{RowOrder, whole_cores};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::batch_table::BatchTable;
use crate::kernels::prefix_sum::PrefixSum;
use crate::kernels::quads::quad;

/// Sorts the expanded rows of a batch by expert, in one cube. Its buffers are the batch table, the chosen experts, and
/// three that it writes:
///
/// - `blocks`: a quad with their number, and then a quad for each with its expert, its first packed row and its count;
/// - `packed_row_of`: the packed row of each expanded row;
/// - `source_rows`: the expanded row of each packed row.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SortRows {
    pub order: RowOrder,
    /// The most rows in a block.
    pub block_rows: usize,
    pub axis: Rows,
}

impl SortRows {
    /// The sizes of the three buffers that it writes, for a batch of `rows`.
    pub fn bytes(self, rows: usize) -> [usize; 3] {
        let blocks = self.order.max_blocks(rows, self.block_rows);
        [16 * (1 + blocks), 4 * rows * self.order.matrices_per_row, 4 * self.order.packed_rows(rows)]
    }
}

impl Kernel for SortRows {
    fn name(&self) -> &'static str {
        "moe_sort_rows"
    }

    fn describe(&self) -> String {
        format!("groups rows by {} experts, in blocks of {}", self.order.matrices, self.block_rows)
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let chosen = definition.buffer(Access::Read);
        let blocks = definition.buffer(Access::Write);
        let packed_row_of = definition.buffer(Access::Write);
        let source_rows = definition.buffer(Access::Write);
        sort_rows::expand(definition.scope(), table, chosen, blocks, packed_row_of, source_rows, *self);
    }
}

#[cube]
fn sort_rows(
    table: &BatchTable,
    chosen: &Array<u32>,
    blocks: &mut Array<Quad<u32>>,
    packed_row_of: &mut Array<u32>,
    source_rows: &mut Array<u32>,
    #[comptime] kernel: SortRows,
) {
    let experts = comptime![kernel.order.matrices];
    let unit_experts = comptime![experts.div_ceil(UNITS)];
    let block_rows = comptime![kernel.block_rows as u32];
    let unit = UNIT_POS_X as usize;
    let expanded_rows = table.rows(kernel.axis) * kernel.order.matrices_per_row;
    // Each expert's count of rows, and later its next free packed row.
    let counts = SharedMemory::<Atomic<u32>>::new(comptime![unit_experts * UNITS]);
    for nth in 0..unit_experts {
        counts[nth * UNITS + unit].store(0u32);
    }
    sync_cube();
    for expanded_row in range_stepped(unit, expanded_rows, UNITS) {
        counts[(chosen[expanded_row] as usize).min(experts - 1)].fetch_add(1u32);
    }
    sync_cube();

    let mut own_rows = 0u32.runtime();
    let mut own_blocks = 0u32.runtime();
    for expert in unit * unit_experts..(unit + 1) * unit_experts {
        let count = counts[expert].fetch_add(0u32);
        own_rows += whole_cores(count as usize) as u32;
        own_blocks += count.div_ceil(block_rows);
    }
    let prefix = PrefixSum::new();
    let (rows_before, _) = prefix.sums(own_rows);
    let (blocks_before, all_blocks) = prefix.sums(own_blocks);
    let mut next_row = rows_before;
    let mut next_block = blocks_before as usize + 1;
    for expert in unit * unit_experts..(unit + 1) * unit_experts {
        let count = counts[expert].swap(next_row);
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

    for expanded_row in range_stepped(unit, expanded_rows, UNITS) {
        let packed_row = counts[(chosen[expanded_row] as usize).min(experts - 1)].fetch_add(1u32);
        packed_row_of[expanded_row] = packed_row;
        source_rows[packed_row as usize] = expanded_row as u32;
    }
}
