//! The gated delta rule, with its state in registers from a segment's first token to its last.
//!
//! The columns of a head's state are independent, and a team takes each. Its units take the key's quads in turns. A
//! unit keeps a sum for each element of a quad; those fold as a tree, and then the team does.
//!
//! The state is stored as it was before any tentative tokens. Those are logged, for the next step to replay: each column
//! keeps their corrections and decays, two tokens to a unit, and the slot keeps their keys.

use cubecl::prelude::*;
use tensorweld_devices::Access;
use tensorweld_graph::{MOST_TENTATIVE, Reduction};
use tensorweld_ops::HeadOrder;

use super::banks::{Banking, Banks};
use super::quads::{quad, quad_of_run, total, view};
use super::table::Table;
use super::team::Teams;
use crate::definition::{Definition, Kernel, Quad, UNITS};

const TEAM: usize = 8;
const _: () = assert!(MOST_TENTATIVE <= 2 * TEAM);
/// Logged keys lie in a ring, by position. Cubes read the last step's while others write this step's, so it holds both.
const KEY_RING: usize = 2 * (MOST_TENTATIVE + 1);

#[derive(Debug, Clone, Copy)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    pub key_width: usize,
    pub heads: usize,
    pub value_width: usize,
    pub order: HeadOrder,
}

impl DeltaShape {
    /// For each segment.
    pub fn cubes(self) -> usize {
        self.columns().div_ceil(UNITS / TEAM)
    }

    /// A slot is `[head, column, key and log]`, and then `[position, key head, key]`. Keys are padded to give every unit of
    /// a team as many quads.
    pub fn slot_bytes([heads, key_width, value_width]: [usize; 3], key_heads: usize) -> usize {
        let key = key_width.next_multiple_of(4 * TEAM);
        4 * (heads * value_width * (key + 4 * TEAM) + KEY_RING * key_heads * key)
    }

    fn columns(self) -> usize {
        self.heads * self.value_width
    }

    fn unit_quads(self) -> usize {
        self.key_width.div_ceil(4 * TEAM)
    }
}

/// Its buffers are the table, the anchor's operands and the result. Cubes on the first axis share out the segments.
#[derive(Debug)]
pub(crate) struct Delta {
    pub shape: DeltaShape,
    pub memory: Banking,
}

impl Kernel for Delta {
    fn name(&self) -> &'static str {
        "delta"
    }

    fn describe(&self) -> String {
        format!("{} floats of state in each unit's registers", 4 * self.shape.unit_quads())
    }

    fn define(&self, definition: &mut Definition) {
        let (table, plane) = (Table::declare(definition), definition.target.plane);
        let [q, k] = [(); 2].map(|()| definition.buffer(Access::Read));
        let [v, decay, beta] = [(); 3].map(|()| definition.buffer(Access::Read));
        let memory = Banks::declare(definition, self.memory, Access::Write);
        let (operands, y) = (OperandsExpand { q, k, v, decay, beta }, definition.buffer(Access::Write));
        scan::expand(definition.scope(), table, operands, memory, y, self.shape, plane);
    }
}

#[derive(CubeType)]
struct Operands {
    q: Array<Quad<f32>>,
    k: Array<Quad<f32>>,
    v: Array<f32>,
    decay: Array<f32>,
    beta: Array<f32>,
}

#[cube]
fn key_head(head: usize, #[comptime] shape: DeltaShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        head % shape.key_heads
    } else {
        head / comptime![shape.heads / shape.key_heads]
    }
}

/// Whether a column is the first of those that share its keys.
#[cube]
fn logs_keys(column: usize, #[comptime] shape: DeltaShape) -> bool {
    if comptime![shape.order == HeadOrder::Tiled] {
        column % shape.value_width == 0 && column / shape.value_width < shape.key_heads
    } else {
        column % comptime![shape.columns() / shape.key_heads] == 0
    }
}

/// Where a slot has this unit's first quad of a logged key.
#[cube]
fn logged_key(position: usize, column: usize, #[comptime] shape: DeltaShape) -> usize {
    let run = position % KEY_RING * shape.key_heads + key_head(column / shape.value_width, shape);
    let quads = comptime![shape.unit_quads()];
    (comptime![shape.columns() * (quads + 1)] + run * quads) * TEAM + UNIT_POS_X as usize % TEAM
}

/// Requests what a unit needs of a token: its quads of the query, those of the key, and `(v, decay, beta, 0)`.
#[cube]
fn fetch(from: &Operands, row: usize, column: usize, to: &mut Array<Quad<f32>>, #[comptime] shape: DeltaShape) {
    let (quads, width, head) = (comptime![shape.unit_quads()], comptime![shape.key_width], column / shape.value_width);
    let (run, gate) = (row * shape.key_heads + key_head(head, shape), row * shape.heads + head);
    #[unroll]
    for nth in 0..quads {
        let at = nth * TEAM + UNIT_POS_X as usize % TEAM;
        to[nth] = quad_of_run::<f32>(&view::<f32>(&from.q), run, at, width, comptime![quads * TEAM]);
        to[quads + nth] = quad_of_run::<f32>(&view::<f32>(&from.k), run, at, width, comptime![quads * TEAM]);
    }
    let v = from.v[row * comptime![shape.columns()] + column];
    to[2 * quads] = quad::<f32>(v, from.decay[gate], from.beta[gate], 0.0f32);
}

#[cube]
fn scan(
    table: &Table,
    operands: &Operands,
    memory: &mut Banks<Quad<f32>>,
    y: &mut Array<f32>,
    #[comptime] shape: DeltaShape,
    #[comptime] plane: usize,
) {
    let (quads, columns, teams) = (comptime![shape.unit_quads()], comptime![shape.columns()], Teams::new(plane));
    let (own, member) = ((CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize) / TEAM, UNIT_POS_X as usize % TEAM);
    let column = own.min(columns - 1);
    let (first_quad, zero) = (column * (quads + 1) * TEAM + member, Quad::new(0.0f32));
    let log = (column * (quads + 1) + quads) * TEAM;

    for segment in range_stepped(CUBE_POS_X as usize, table.segments(), CUBE_COUNT_X as usize) {
        let start = table.start(segment);
        let (end, slot, position) = (start + table.remaining(start), table.slot(start), table.position(start));
        let (settled, replay) = (end - table.tentative(start), table.replay(start));
        let (mut state, mut next) = (Array::<Quad<f32>>::new(quads), Array::<Quad<f32>>::new(comptime![2 * quads + 1]));
        #[unroll]
        for nth in 0..quads {
            state[nth] = select(position == 0, zero, memory.read(slot, first_quad + nth * TEAM));
        }
        for kept in 0..replay {
            let (pair, key) = (memory.read(slot, log + kept / 2), logged_key(position - replay + kept, column, shape));
            let (correction, decay) =
                (select(kept % 2 == 0, pair[0], pair[2]), select(kept % 2 == 0, pair[1], pair[3]));
            #[unroll]
            for nth in 0..quads {
                state[nth] *= Quad::new(decay);
                state[nth] = fma(memory.read(slot, key + nth * TEAM), Quad::new(correction), state[nth]);
            }
        }
        fetch(operands, start, column, &mut next, shape);
        let mut logged = Quad::new(0.0f32);

        for row in start..end {
            let mut token = Sequence::<Quad<f32>>::new();
            #[unroll]
            for nth in 0..comptime![2 * quads + 1] {
                token.push(next[nth]);
            }
            fetch(operands, (row + 1).min(end - 1), column, &mut next, shape);

            let scalars = token[comptime![2 * quads]];
            let (mut recalled, mut answer) = (zero, zero);
            #[unroll]
            for nth in 0..quads {
                state[nth] *= Quad::new(scalars[1]);
                recalled = fma(state[nth], token[comptime![quads + nth]], recalled);
            }
            let correction = (scalars[0] - teams.fold(total(recalled), TEAM, comptime![Reduction::Sum])) * scalars[2];
            #[unroll]
            for nth in 0..quads {
                state[nth] = fma(token[comptime![quads + nth]], Quad::new(correction), state[nth]);
                answer = fma(state[nth], token[nth], answer);
            }
            let result = teams.fold(total(answer), TEAM, comptime![Reduction::Sum]);
            if member == 0 && own < columns {
                y[row * columns + own] = result;
            }
            if row + 1 == settled && own < columns {
                #[unroll]
                for nth in 0..quads {
                    memory.write(slot, first_quad + nth * TEAM, state[nth]);
                }
            }
            if row >= settled && own < columns {
                if row - settled == 2 * member {
                    logged = quad::<f32>(correction, scalars[1], 0.0f32, 0.0f32);
                } else if row - settled == 2 * member + 1 {
                    logged = quad::<f32>(logged[0], logged[1], correction, scalars[1]);
                }
                if logs_keys(column, shape) {
                    let key = logged_key(position + row - start, column, shape);
                    #[unroll]
                    for nth in 0..quads {
                        memory.write(slot, key + nth * TEAM, token[comptime![quads + nth]]);
                    }
                }
            }
        }
        if settled < end && own < columns {
            memory.write(slot, log + member, logged);
        }
    }
}
