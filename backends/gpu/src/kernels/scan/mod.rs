//! The scan of recurrent layers (the gated delta rule, and Mamba-2), with its state in registers from a segment's first
//! token to its last.
//!
//! The columns of a head's state matrix are independent. A sub-warp of eight units takes a column, or several that
//! share their keys, and its units take the key's quads in turn. In a dot product, a unit sums its even and its odd
//! elements apart, in ascending order. It adds the two, and the sub-warp reduces those as a tree. [`Scan`] and
//! [`PrefillScan`] differ only in how operands reach the registers, so they give the same bits.
//!
//! For speculative decoding, the state is stored as it was before any draft tokens. Those are logged, so that the next
//! forward pass can replay the ones that were accepted: each column keeps their deltas and decays, two tokens to a
//! unit, and the slot keeps their keys.

mod columns;
mod layout;
mod operands;
mod prefill;

use columns::Columns;
use cubecl::prelude::*;
use layout::SUBWARP;
pub(crate) use layout::ScanLayout;
use operands::{Operands, key_head_of};
pub(crate) use prefill::PrefillScan;
use tensorweld_driver::Access;
use tensorweld_ops::ScanShape;

use super::banks::{Banking, Banks};
use super::batch_table::BatchTable;
use super::rows::RowEpilogue;
use super::subwarp::SubWarps;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::{await_inputs, issue_loads};

/// The columns that a cube of [`Scan`] takes.
const CUBE_COLUMNS: usize = UNITS / SUBWARP;
/// The scan for decode and small batches: a sub-warp takes one column, and reads its operands straight from device
/// memory.
///
/// Its buffers are the batch table, the anchor's operands and the result. Cubes on the x axis share out the segments.
#[derive(Debug)]
pub(crate) struct Scan {
    pub shape: ScanShape,
    pub state_banks: Banking,
    /// A row program to run on the result, which is possible only for one row.
    pub row_epilogue: Option<RowEpilogue>,
}

impl Scan {
    /// The cubes on the y axis, which share out the columns.
    pub fn cubes(&self) -> usize {
        self.shape.columns().div_ceil(CUBE_COLUMNS)
    }
}

impl Kernel for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn describe(&self) -> String {
        let row_epilogue = self.row_epilogue.as_ref().map_or(String::new(), RowEpilogue::describe);
        format!("{} floats of state in each unit's registers{row_epilogue}", 4 * self.shape.unit_quads())
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn define(&self, definition: &mut Definition) {
        let table = BatchTable::declare(definition);
        let operands = Operands::declare(definition, self.shape);
        let state_banks = Banks::declare(definition, self.state_banks, Access::Write);
        let output = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        scan::expand(definition.scope(), table.clone(), operands, state_banks, output, self.shape, plane);
        if let Some(row_epilogue) = &self.row_epilogue {
            let (first, end) = own_columns::expand(definition.scope(), self.shape);
            row_epilogue.define(definition, table, first..end);
        }
    }
}

/// Where this cube's columns start and end.
#[cube]
fn own_columns(#[comptime] shape: ScanShape) -> (usize, usize) {
    let first = CUBE_POS_Y as usize * CUBE_COLUMNS;
    (first, (first + CUBE_COLUMNS).min(comptime![shape.columns()]))
}

#[cube]
fn scan(
    table: &BatchTable,
    operands: &Operands,
    state_banks: &mut Banks<Quad<f32>>,
    output: &mut Array<f32>,
    #[comptime] shape: ScanShape,
    #[comptime] plane: usize,
) {
    let subwarps = SubWarps::new(plane);
    let own = CUBE_POS_Y as usize * CUBE_COLUMNS + UNIT_POS_X as usize / SUBWARP;
    let column = own.min(comptime![shape.columns() - 1]);
    let mut indices = Sequence::<usize>::new();
    indices.push(column);
    let key_head = key_head_of(column / shape.value_width, shape);
    let mut columns = Columns::new(indices, key_head, own == column, subwarps, shape);
    for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
        let start = table.segment_start(segment);
        let committed = table.remaining_in_segment(start) - table.drafts(start);
        columns.load(table, state_banks, start);
        await_inputs();
        // With a branch in between, the query is loaded along with the key, and not only after the first reduction.
        let first = columns.fetch(operands, start);
        issue_loads();
        if committed > 0 {
            columns.advance(&first, start, output);
        }
        for row in start + 1..start + committed {
            let token = columns.fetch(operands, row);
            columns.advance(&token, row, output);
        }
        columns.finish(table, operands, state_banks, start, output);
    }
}
