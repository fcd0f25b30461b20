//! The scan, with its state in registers from a segment's first token to its last.
//!
//! The columns of a head's state are independent, and a team takes one or two. Its units take the key's quads in turns.
//! A unit keeps a sum for each element of a quad; those fold as a tree, and then the team does.
//!
//! The state is stored as it was before any tentative tokens. Those are logged, for the next step to replay: each column
//! keeps their corrections and decays, two tokens to a unit, and the slot keeps their keys.

mod columns;

use columns::Columns;
use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::MOST_TENTATIVE;
use tensorweld_ops::ScanShape;

use super::banks::{Banking, Banks};
use super::table::Table;
use super::team::Teams;
use crate::definition::{Definition, Kernel, Quad, Start, UNITS};
use crate::intrinsics::await_inputs;

const TEAM: usize = 8;
const _: () = assert!(MOST_TENTATIVE <= 2 * TEAM);
/// The tokens that a long scan has in flight.
const TOKENS_AHEAD: usize = 4;
/// Logged keys lie in a ring, by position. Cubes read the last step's while others write this step's, so it holds both.
const KEY_RING: usize = 2 * (MOST_TENTATIVE + 1);

/// How a GPU holds a scan's state.
pub(crate) trait Stored {
    /// A slot is `[head, column, key and log]`, and then `[position, key head, logged quads]`. Keys are padded to give
    /// every unit of a team as many quads.
    fn slot_bytes(self) -> usize;
    fn columns(self) -> usize;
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

    fn unit_quads(self) -> usize {
        self.key_width.div_ceil(4 * TEAM)
    }

    fn logged_quads(self) -> usize {
        self.unit_quads() * (1 + usize::from(self.decays_by_row))
    }
}

/// Its buffers are the table, the anchor's operands and the result. Cubes on the first axis share out the segments.
#[derive(Debug)]
pub(crate) struct Scan {
    shape: ScanShape,
    memory: Banking,
    /// The columns of a team.
    abreast: usize,
}

impl Scan {
    /// A long scan is bound by its loads of queries and keys, which two columns of a head can share.
    pub fn new(shape: ScanShape, memory: Banking, is_long: bool) -> Self {
        Self { shape, memory, abreast: if is_long && shape.value_width.is_multiple_of(2) { 2 } else { 1 } }
    }

    /// For each segment.
    pub fn cubes(&self) -> usize {
        self.shape.columns().div_ceil(self.abreast * UNITS / TEAM)
    }
}

impl Kernel for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn describe(&self) -> String {
        format!("{} floats of state in each unit's registers", 4 * self.abreast * self.shape.unit_quads())
    }

    fn start(&self) -> Start {
        Start::Busy
    }

    fn define(&self, definition: &mut Definition) {
        let (table, plane) = (Table::declare(definition), definition.target.plane);
        let [q, k] = [(); 2].map(|()| definition.buffer(Access::Read));
        let v = definition.buffer(Access::Read);
        // An operand that this form lacks is never read, so any buffer can stand for it.
        let (decay, row_decays) = match self.shape.decays_by_row {
            true => (v.clone(), definition.buffer(Access::Read)),
            false => (definition.buffer(Access::Read), k.clone()),
        };
        let beta = if self.shape.has_beta { definition.buffer(Access::Read) } else { v.clone() };
        let memory = Banks::declare(definition, self.memory, Access::Write);
        let (operands, y) = (OperandsExpand { q, k, v, decay, row_decays, beta }, definition.buffer(Access::Write));
        scan::expand(definition.scope(), table, operands, memory, y, self.shape, self.abreast, plane);
    }
}

#[derive(CubeType)]
struct Operands {
    q: Array<Quad<f32>>,
    k: Array<Quad<f32>>,
    v: Array<f32>,
    decay: Array<f32>,
    row_decays: Array<Quad<f32>>,
    beta: Array<f32>,
}

#[cube]
fn scan(
    table: &Table,
    operands: &Operands,
    memory: &mut Banks<Quad<f32>>,
    y: &mut Array<f32>,
    #[comptime] shape: ScanShape,
    #[comptime] abreast: usize,
    #[comptime] plane: usize,
) {
    let (teams, ahead) = (Teams::new(plane), comptime![if abreast > 1 { TOKENS_AHEAD } else { 1 }]);
    for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
        let start = table.start(segment);
        let (tentative, position) = (table.tentative(start), table.position(start));
        let settled = table.remaining(start) - tentative;
        let mut columns = Columns::new(table.slot(start), teams.clone(), abreast, shape);
        columns.load(memory, position, table.replay(start));
        await_inputs();
        if settled > 0 {
            columns.settle(operands, start, start + settled, y, ahead);
            columns.store(memory);
        }
        columns.attempt(operands, memory, start + settled, tentative, position + settled, y);
    }
}
