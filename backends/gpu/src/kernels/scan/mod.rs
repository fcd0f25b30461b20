//! The scan, with its state in registers from a segment's first token to its last.
//!
//! The columns of a head's state are independent. A team of eight units takes a column, or several that share their keys,
//! and its units take the key's quads in turns. In a dot product, a unit sums its even and its odd elements apart, in
//! ascending order. It adds the two, and the team folds those as a tree. [`Scan`] and [`StagedScan`] differ only in how
//! operands reach the registers, so they give the same bits.
//!
//! The state is stored as it was before any tentative tokens. Those are logged, for the next step to replay: each column
//! keeps their corrections and decays, two tokens to a unit, and the slot keeps their keys.

mod columns;
mod operands;
mod staged;

use columns::Columns;
use cubecl::prelude::*;
use operands::{Operands, key_head};
pub(crate) use staged::StagedScan;
use tensorweld_driver::Access;
use tensorweld_graph::MAX_DRAFT_TOKENS;
use tensorweld_ops::ScanShape;

use super::banks::{Banking, Banks};
use super::rows::Tail;
use super::table::Table;
use super::team::Teams;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::{await_inputs, issue_loads};

const TEAM: usize = 8;
const _: () = assert!(MAX_DRAFT_TOKENS <= 2 * TEAM);
/// The columns that a cube of [`Scan`] takes.
const CUBE_COLUMNS: usize = UNITS / TEAM;
/// Logged keys lie in a ring, by position. Cubes read the last step's while others write this step's, so it holds both.
const KEY_RING: usize = 2 * (MAX_DRAFT_TOKENS + 1);

/// How a GPU holds a scan's state.
pub(crate) trait Stored {
    /// A slot is `[head, column, key and log]`, and then `[position, key head, logged quads]`. Keys are padded to give
    /// every unit of a team as many quads.
    fn slot_bytes(self) -> usize;
    fn columns(self) -> usize;
    /// The columns that share a key head.
    fn group_columns(self) -> usize;
    fn unit_quads(self) -> usize;
    /// A unit's share of a logged key, and then of its decays if each row has its own.
    fn logged_quads(self) -> usize;
}

impl Stored for ScanShape {
    fn slot_bytes(self) -> usize {
        16 * TEAM * (self.columns() * (self.unit_quads() + 1) + KEY_RING * self.key_heads * self.logged_quads())
    }

    fn columns(self) -> usize {
        self.heads * self.value_width
    }

    fn group_columns(self) -> usize {
        self.columns() / self.key_heads
    }

    fn unit_quads(self) -> usize {
        self.key_width.div_ceil(4 * TEAM)
    }

    fn logged_quads(self) -> usize {
        self.unit_quads() * (1 + usize::from(self.decays_by_row))
    }
}

/// The scan for a few rows: a team takes one column, and reads its operands straight from device memory.
///
/// Its buffers are the table, the anchor's operands and the result. Cubes on the first axis share out the segments.
#[derive(Debug)]
pub(crate) struct Scan {
    pub shape: ScanShape,
    pub memory: Banking,
    /// Only for one row.
    pub tail: Option<Tail>,
}

impl Scan {
    /// For each segment.
    pub fn cubes(&self) -> usize {
        self.shape.columns().div_ceil(CUBE_COLUMNS)
    }
}

impl Kernel for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn describe(&self) -> String {
        let tail = self.tail.as_ref().map_or(String::new(), Tail::describe);
        format!("{} floats of state in each unit's registers{tail}", 4 * self.shape.unit_quads())
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let operands = Operands::declare(definition, self.shape);
        let memory = Banks::declare(definition, self.memory, Access::Write);
        let y = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        scan::expand(definition.scope(), table.clone(), operands, memory, y, self.shape, plane);
        if let Some(tail) = &self.tail {
            let (first, end) = own_columns::expand(definition.scope(), self.shape);
            tail.define(definition, table, first..end);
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
    table: &Table,
    operands: &Operands,
    memory: &mut Banks<Quad<f32>>,
    y: &mut Array<f32>,
    #[comptime] shape: ScanShape,
    #[comptime] plane: usize,
) {
    let teams = Teams::new(plane);
    let own = CUBE_POS_Y as usize * CUBE_COLUMNS + UNIT_POS_X as usize / TEAM;
    let column = own.min(comptime![shape.columns() - 1]);
    let mut indices = Sequence::<usize>::new();
    indices.push(column);
    let group = key_head(column / shape.value_width, shape);
    let mut columns = Columns::new(indices, group, own == column, teams, shape);
    for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
        let start = table.start(segment);
        let settled = table.remaining(start) - table.drafts(start);
        columns.load(table, memory, start);
        await_inputs();
        // With a branch between, the query is requested along with the key, and not only after the first fold.
        let first = columns.fetch(operands, start);
        issue_loads();
        if settled > 0 {
            columns.advance(&first, start, y);
        }
        for row in start + 1..start + settled {
            let token = columns.fetch(operands, row);
            columns.advance(&token, row, y);
        }
        columns.finish(table, operands, memory, start, y);
    }
}
