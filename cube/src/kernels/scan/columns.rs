//! The columns of state that a team holds in registers, and what a token does to them.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;
use tensorweld_ops::{HeadOrder, ScanShape};

use super::{KEY_RING, Operands, Stored, TEAM};
use crate::definition::{Quad, UNITS};
use crate::kernels::banks::Banks;
use crate::kernels::quads::{filled, quad, quad_of_run, total, view};
use crate::kernels::team::Teams;

#[cube]
fn key_head(head: usize, #[comptime] shape: ScanShape) -> usize {
    if comptime![shape.order == HeadOrder::Tiled] {
        head % shape.key_heads
    } else {
        head / comptime![shape.heads / shape.key_heads]
    }
}

/// Whether a column is the first of those that share its keys.
#[cube]
fn logs_keys(column: usize, #[comptime] shape: ScanShape) -> bool {
    if comptime![shape.order == HeadOrder::Tiled] {
        column % shape.value_width == 0 && column / shape.value_width < shape.key_heads
    } else {
        column % comptime![shape.columns() / shape.key_heads] == 0
    }
}

/// Where a slot has this unit's first quad of a logged key.
#[cube]
fn logged_key(position: usize, column: usize, #[comptime] shape: ScanShape) -> usize {
    let run = position % KEY_RING * shape.key_heads + key_head(column / shape.value_width, shape);
    let quads = comptime![shape.unit_quads()];
    (comptime![shape.columns() * (quads + 1)] + run * comptime![shape.logged_quads()]) * TEAM
        + UNIT_POS_X as usize % TEAM
}

/// A team's part of one slot's state.
#[derive(CubeType)]
pub(super) struct Columns {
    /// `[column, quad]`
    state: Array<Quad<f32>>,
    first: usize,
    /// False for teams past the last column, which repeat it.
    is_own: bool,
    slot: usize,
    teams: Teams,
    #[cube(comptime)]
    abreast: usize,
    #[cube(comptime)]
    shape: ScanShape,
}

/// What a unit needs of a token.
#[derive(CubeType)]
struct Token {
    query: Array<Quad<f32>>,
    key: Array<Quad<f32>>,
    /// If each row has its own.
    decays: Array<Quad<f32>>,
    /// The decay, beta, and each column's value.
    scalars: Array<f32>,
}

#[cube]
impl Columns {
    /// Those of this unit's team. Its cube is the one on the second axis.
    pub fn new(slot: usize, teams: Teams, #[comptime] abreast: usize, #[comptime] shape: ScanShape) -> Columns {
        let (all, own) =
            (comptime![shape.columns()], (CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize) / TEAM * abreast);
        let state = Array::new(comptime![abreast * shape.unit_quads()]);
        Columns { state, first: own.min(all - abreast), is_own: own < all, slot, teams, abreast, shape }
    }

    /// Where a slot has this unit's first quad of a column. Its log follows its last.
    fn place(&self, #[comptime] column: usize) -> usize {
        (self.first + column) * comptime![(self.shape.unit_quads() + 1) * TEAM] + UNIT_POS_X as usize % TEAM
    }

    /// Reads the state, and replays the logged tokens that were kept.
    pub fn load(&mut self, memory: &Banks<Quad<f32>>, position: usize, replay: usize) {
        let quads = comptime![self.shape.unit_quads()];
        #[unroll]
        for at in 0..comptime![self.abreast * quads] {
            let stored = memory.read(self.slot, self.place(comptime![at / quads]) + comptime![at % quads * TEAM]);
            self.state[at] = select(position == 0, Quad::new(0.0f32), stored);
        }
        for kept in 0..replay {
            let key = logged_key(position - replay + kept, self.first, self.shape);
            #[unroll]
            for column in 0..self.abreast {
                let pair = memory.read(self.slot, (self.place(column) / TEAM + quads) * TEAM + kept / 2);
                let (correction, decay) =
                    (select(kept % 2 == 0, pair[0], pair[2]), select(kept % 2 == 0, pair[1], pair[3]));
                #[unroll]
                for nth in 0..quads {
                    let decays = if comptime![self.shape.decays_by_row] {
                        memory.read(self.slot, key + comptime![(quads + nth) * TEAM])
                    } else {
                        Quad::new(decay)
                    };
                    let (at, key) = (comptime![column * quads + nth], memory.read(self.slot, key + nth * TEAM));
                    self.state[at] = fma(key, Quad::new(correction), self.state[at] * decays);
                }
            }
        }
    }

    pub fn store(&self, memory: &mut Banks<Quad<f32>>) {
        let quads = comptime![self.shape.unit_quads()];
        if self.is_own {
            #[unroll]
            for at in 0..comptime![self.abreast * quads] {
                memory.write(
                    self.slot,
                    self.place(comptime![at / quads]) + comptime![at % quads * TEAM],
                    self.state[at],
                );
            }
        }
    }

    fn blank_token(&self) -> Token {
        let quads = comptime![self.shape.unit_quads()];
        let scalars = Array::new(comptime![2 + self.abreast]);
        Token { query: Array::new(quads), key: Array::new(quads), decays: Array::new(quads), scalars }
    }

    fn fetch(&self, from: &Operands, row: usize, to: &mut Token) {
        let shape = comptime![self.shape];
        let (quads, head) = (comptime![shape.unit_quads()], self.first / shape.value_width);
        let (run, gate) = (row * shape.key_heads + key_head(head, shape), row * shape.heads + head);
        #[unroll]
        for nth in 0..quads {
            let (at, all) = (nth * TEAM + UNIT_POS_X as usize % TEAM, comptime![quads * TEAM]);
            to.query[nth] = quad_of_run::<f32>(&view::<f32>(&from.q), run, at, shape.key_width, all);
            to.key[nth] = quad_of_run::<f32>(&view::<f32>(&from.k), run, at, shape.key_width, all);
            if comptime![shape.decays_by_row] {
                to.decays[nth] = quad_of_run::<f32>(&view::<f32>(&from.row_decays), run, at, shape.key_width, all);
            }
        }
        to.scalars[0] = if comptime![shape.decays_by_row] { 1.0f32.runtime() } else { from.decay[gate] };
        if comptime![shape.has_beta] {
            to.scalars[1] = from.beta[gate];
        }
        #[unroll]
        for column in 0..self.abreast {
            to.scalars[2 + column] = from.v[row * comptime![shape.columns()] + self.first + column];
        }
    }

    /// Takes in a token, stores its results, and gives each column's correction.
    fn advance(&mut self, token: &Token, row: usize, y: &mut Array<f32>) -> Sequence<f32> {
        let (quads, sum) = (comptime![self.shape.unit_quads()], comptime![Reduction::Sum]);
        let (member, mut corrections, mut result) = (UNIT_POS_X as usize % TEAM, Sequence::<f32>::new(), 0.0f32);
        #[unroll]
        for column in 0..self.abreast {
            let mut recalled = Quad::new(0.0f32);
            #[unroll]
            for nth in 0..quads {
                let at = comptime![column * quads + nth];
                self.state[at] *=
                    if comptime![self.shape.decays_by_row] { token.decays[nth] } else { Quad::new(token.scalars[0]) };
                if comptime![self.shape.has_beta] {
                    recalled = fma(self.state[at], token.key[nth], recalled);
                }
            }
            let value = token.scalars[2 + column];
            corrections.push(if comptime![self.shape.has_beta] {
                (value - self.teams.fold(total(recalled), TEAM, sum)) * token.scalars[1]
            } else {
                value
            });
        }
        #[unroll]
        for column in 0..self.abreast {
            let mut answer = Quad::new(0.0f32);
            #[unroll]
            for nth in 0..quads {
                let at = comptime![column * quads + nth];
                self.state[at] = fma(token.key[nth], Quad::new(corrections[column]), self.state[at]);
                answer = fma(self.state[at], token.query[nth], answer);
            }
            result = select(member == column, self.teams.fold(total(answer), TEAM, sum), result);
        }
        if member < self.abreast && self.is_own {
            y[row * comptime![self.shape.columns()] + self.first + member] = result;
        }
        corrections
    }

    /// Takes in the rows from `start` to `end`. Up to `ahead` of them are in flight.
    pub fn settle(
        &mut self,
        operands: &Operands,
        start: usize,
        end: usize,
        y: &mut Array<f32>,
        #[comptime] ahead: usize,
    ) {
        let mut tokens = Sequence::<Token>::new();
        #[unroll]
        for nth in 0..ahead {
            tokens.push(self.blank_token());
            if comptime![nth + 1 < ahead] {
                self.fetch(operands, (start + nth).min(end - 1), tokens.index_mut(nth));
            }
        }
        let whole = end - (end - start) % ahead;
        for row in range_stepped(start, whole, ahead) {
            #[unroll]
            for nth in 0..ahead {
                self.fetch(
                    operands,
                    (row + nth + comptime![ahead - 1]).min(end - 1),
                    tokens.index_mut(comptime![(nth + ahead - 1) % ahead]),
                );
                self.advance(&tokens[nth], row + nth, y);
            }
        }
        #[unroll]
        for nth in 0..comptime![ahead - 1] {
            if whole + nth < end {
                self.advance(&tokens[nth], whole + nth, y);
            }
        }
    }

    /// Takes in `count` tentative rows from `start`, and logs them.
    pub fn attempt(
        &mut self,
        operands: &Operands,
        memory: &mut Banks<Quad<f32>>,
        start: usize,
        count: usize,
        position: usize,
        y: &mut Array<f32>,
    ) {
        let (quads, member) = (comptime![self.shape.unit_quads()], UNIT_POS_X as usize % TEAM);
        let (mut token, mut logged) = (self.blank_token(), filled::<Quad<f32>>(Quad::new(0.0f32), self.abreast));
        for nth in 0..count {
            self.fetch(operands, start + nth, &mut token);
            let (corrections, decay) = (self.advance(&token, start + nth, y), token.scalars[0]);
            #[unroll]
            for column in 0..self.abreast {
                let earlier = logged[column];
                if nth == 2 * member {
                    logged[column] = quad::<f32>(corrections[column], decay, 0.0f32, 0.0f32);
                } else if nth == 2 * member + 1 {
                    logged[column] = quad::<f32>(earlier[0], earlier[1], corrections[column], decay);
                }
            }
            if self.is_own && logs_keys(self.first, self.shape) {
                let key = logged_key(position + nth, self.first, self.shape);
                #[unroll]
                for at in 0..quads {
                    memory.write(self.slot, key + at * TEAM, token.key[at]);
                    if comptime![self.shape.decays_by_row] {
                        memory.write(self.slot, key + comptime![(quads + at) * TEAM], token.decays[at]);
                    }
                }
            }
        }
        if count > 0 && self.is_own {
            #[unroll]
            for column in 0..self.abreast {
                memory.write(self.slot, self.place(column) + quads * TEAM, logged[column]);
            }
        }
    }
}
