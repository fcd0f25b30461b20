//! The order in which the GEMM takes a batch's rows.
//!
//! With a stack of matrices there is an *expanded row* for each row and each matrix that it meets. Each matrix's
//! expanded rows are packed together, from a multiple of eight. Their order among themselves changes no result.

use cubecl::prelude::*;

/// The rows of a core matrix, the unit in which tensor cores read shared memory.
pub(crate) const CORE_ROWS: usize = 8;

/// Which matrices each row meets. A plain weight is a stack of one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowOrder {
    /// Whether each row chooses its matrices, as it does experts. Otherwise it meets them all in order, as it does
    /// heads.
    pub is_routed: bool,
    /// The matrices that each row meets.
    pub matrices_per_row: usize,
    /// The matrices in the whole stack.
    pub matrices: usize,
}

impl RowOrder {
    /// The packed rows of a batch of `rows`, with their padding, as [`packed_rows`] counts them on the device.
    pub fn packed_rows(self, rows: usize) -> usize {
        let expanded_rows = rows * self.matrices_per_row;
        match self.is_routed {
            true => (expanded_rows + (CORE_ROWS - 1) * expanded_rows.min(self.matrices)).next_multiple_of(CORE_ROWS),
            false => self.matrices_per_row * rows.next_multiple_of(CORE_ROWS),
        }
    }

    /// The most blocks of `block_rows` that a batch of `rows` makes.
    pub fn max_blocks(self, rows: usize, block_rows: usize) -> usize {
        let expanded_rows = rows * self.matrices_per_row;
        if self.is_routed {
            expanded_rows / block_rows + expanded_rows.min(self.matrices)
        } else {
            self.matrices_per_row * rows.div_ceil(block_rows)
        }
    }
}

/// The packed rows of a batch of `rows`, with their padding.
#[cube]
pub(super) fn packed_rows(rows: usize, #[comptime] order: RowOrder) -> usize {
    if comptime![order.is_routed] {
        let expanded_rows = rows * order.matrices_per_row;
        whole_cores(expanded_rows + expanded_rows.min(order.matrices) * comptime![CORE_ROWS - 1])
    } else {
        order.matrices_per_row * whole_cores(rows)
    }
}

/// Rounds a number of rows up to whole cores.
#[cube]
pub(super) fn whole_cores(rows: usize) -> usize {
    (rows + comptime![CORE_ROWS - 1]) / CORE_ROWS * CORE_ROWS
}
