//! The columns of state that a team holds in registers, and what a token does to them.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;
use tensorweld_ops::ScanShape;

use super::operands::{Keyed, Operands, Token, column_of_group};
use super::{KEY_RING, Stored, TEAM};
use crate::definition::Quad;
use crate::kernels::banks::Banks;
use crate::kernels::quads::{filled, quad};
use crate::kernels::table::Table;
use crate::kernels::team::Teams;

/// A team's part of one slot's state.
#[derive(CubeType)]
pub(super) struct Columns {
    /// `[column, quad]`
    state: Array<Quad<f32>>,
    /// Each column's correction for the token that is being taken in.
    corrections: Array<f32>,
    /// This unit's part of each column's result for the last token.
    answers: Array<f32>,
    /// Where each column lies in a row of values.
    indices: Sequence<usize>,
    /// The key head that they share.
    group: usize,
    /// False for teams past the last column, which repeat it.
    is_own: bool,
    teams: Teams,
    #[cube(comptime)]
    abreast: usize,
    #[cube(comptime)]
    shape: ScanShape,
}

#[cube]
impl Columns {
    /// Several columns need planes of at least a team.
    pub fn new(
        indices: Sequence<usize>,
        group: usize,
        is_own: bool,
        teams: Teams,
        #[comptime] shape: ScanShape,
    ) -> Columns {
        let abreast = comptime![indices.len()];
        let state = Array::new(comptime![abreast * shape.unit_quads()]);
        let corrections = Array::new(abreast);
        let answers = filled::<f32>(0.0f32, abreast);
        Columns { state, corrections, answers, indices, group, is_own, teams, abreast, shape }
    }

    /// Where a slot has the first quad of a column. Its log follows its last.
    fn place(&self, #[comptime] column: usize) -> usize {
        self.indices[column] * comptime![(self.shape.unit_quads() + 1) * TEAM]
    }

    /// Where a slot has this unit's first quad of a logged key.
    fn logged_key(&self, position: usize) -> usize {
        let shape = comptime![self.shape];
        let run = position % KEY_RING * shape.key_heads + self.group;
        let state_quads = comptime![shape.columns() * (shape.unit_quads() + 1)];
        (state_quads + run * comptime![shape.logged_quads()]) * TEAM + UNIT_POS_X as usize % TEAM
    }

    /// Reads the state of the segment that begins at row `start`, and replays the logged tokens that were kept.
    pub fn load(&mut self, table: &Table, memory: &Banks<Quad<f32>>, start: usize) {
        let quads = comptime![self.shape.unit_quads()];
        let slot = table.slot(start);
        let position = table.position(start);
        let replay = table.replay(start);
        #[unroll]
        for at in 0..comptime![self.abreast * quads] {
            let first = self.place(comptime![at / quads]) + UNIT_POS_X as usize % TEAM;
            let stored = memory.read(slot, first + comptime![at % quads * TEAM]);
            self.state[at] = select(position == 0, Quad::new(0.0f32), stored);
        }
        for kept in 0..replay {
            let key = self.logged_key(position - replay + kept);
            #[unroll]
            for column in 0..self.abreast {
                let pair = memory.read(slot, self.place(column) + quads * TEAM + kept / 2);
                let correction = select(kept % 2 == 0, pair[0], pair[2]);
                let decay = select(kept % 2 == 0, pair[1], pair[3]);
                #[unroll]
                for nth in 0..quads {
                    let decays = if comptime![self.shape.decays_by_row] {
                        memory.read(slot, key + comptime![(quads + nth) * TEAM])
                    } else {
                        Quad::new(decay)
                    };
                    let at = comptime![column * quads + nth];
                    let key = memory.read(slot, key + nth * TEAM);
                    self.state[at] = fma(key, Quad::new(correction), self.state[at] * decays);
                }
            }
        }
    }

    /// Reads a token's operands from device memory.
    pub fn fetch(&self, from: &Operands, row: usize) -> Token {
        let mut token = Token::blank(self.abreast, self.shape);
        #[unroll]
        for nth in 0..comptime![self.shape.unit_quads()] {
            let at = nth * TEAM + UNIT_POS_X as usize % TEAM;
            token.query[nth] = from.quad(comptime![Keyed::Query], row, self.group, at);
            token.key[nth] = from.quad(comptime![Keyed::Key], row, self.group, at);
            if comptime![self.shape.decays_by_row] {
                token.decays[nth] = from.quad(comptime![Keyed::Decays], row, self.group, at);
            }
        }
        #[unroll]
        for column in 0..self.abreast {
            token.gates[column] = from.gates(row, self.indices[column]);
        }
        token
    }

    /// This unit's part of a column's dot product with a query or a key.
    fn dot(&self, #[comptime] column: usize, with: &Array<Quad<f32>>) -> f32 {
        let quads = comptime![self.shape.unit_quads()];
        let mut even = 0.0f32;
        let mut odd = 0.0f32;
        #[unroll]
        for nth in 0..quads {
            let state = self.state[comptime![column * quads + nth]];
            let other = with[nth];
            even = fma(state[2], other[2], fma(state[0], other[0], even));
            odd = fma(state[3], other[3], fma(state[1], other[1], odd));
        }
        even + odd
    }

    /// The first half of a token's work, which needs no query: decays the state and finds the corrections.
    ///
    /// A head's decay is applied after the dot product, so that it fills the wait for the team's fold.
    pub fn correct(&mut self, token: &Token) {
        let quads = comptime![self.shape.unit_quads()];
        #[unroll]
        for column in 0..self.abreast {
            let gates = token.gates[column];
            if comptime![self.shape.decays_by_row] {
                #[unroll]
                for nth in 0..quads {
                    self.state[comptime![column * quads + nth]] *= token.decays[nth];
                }
            }
            self.corrections[column] = if comptime![self.shape.has_beta] {
                let recalled = self.teams.fold(self.dot(column, &token.key), TEAM, comptime![Reduction::Sum]);
                fma(gates[1], recalled, gates[0])
            } else {
                gates[0]
            };
            if comptime![!self.shape.decays_by_row] {
                #[unroll]
                for nth in 0..quads {
                    self.state[comptime![column * quads + nth]] *= Quad::new(gates[2]);
                }
            }
        }
    }

    /// The second half: adds the corrections to the state, and finds this unit's parts of the results.
    pub fn update(&mut self, token: &Token) {
        let quads = comptime![self.shape.unit_quads()];
        #[unroll]
        for column in 0..self.abreast {
            #[unroll]
            for nth in 0..quads {
                let at = comptime![column * quads + nth];
                self.state[at] = fma(token.key[nth], Quad::new(self.corrections[column]), self.state[at]);
            }
            self.answers[column] = self.dot(column, &token.query);
        }
    }

    /// Folds the results of the last [`update`](Self::update), and stores them in `row` if they are `wanted`.
    pub fn store_results(&self, row: usize, wanted: bool, y: &mut Array<f32>) {
        let member = UNIT_POS_X as usize % TEAM;
        let mut parts = Sequence::<f32>::new();
        let mut own_column = self.indices[0];
        #[unroll]
        for column in 0..self.abreast {
            parts.push(self.answers[column]);
            own_column = select(member == column, self.indices[column], own_column);
        }
        let result = if comptime![self.abreast == 1] {
            self.teams.fold(parts[0], TEAM, comptime![Reduction::Sum])
        } else {
            fold_and_scatter(parts, 1usize)
        };
        if wanted && member < self.abreast && self.is_own {
            y[row * comptime![self.shape.columns()] + own_column] = result;
        }
    }

    /// Takes in a token, and stores its results.
    pub fn advance(&mut self, token: &Token, row: usize, y: &mut Array<f32>) {
        self.correct(token);
        self.update(token);
        self.store_results(row, true, y);
    }

    /// Ends the segment that begins at row `start`, once its settled tokens are in: stores the state, and then takes in
    /// the tentative tokens and logs them.
    pub fn finish(
        &mut self,
        table: &Table,
        operands: &Operands,
        memory: &mut Banks<Quad<f32>>,
        start: usize,
        y: &mut Array<f32>,
    ) {
        let quads = comptime![self.shape.unit_quads()];
        let member = UNIT_POS_X as usize % TEAM;
        let slot = table.slot(start);
        let drafts = table.drafts(start);
        let settled = table.remaining(start) - drafts;
        if settled > 0 && self.is_own {
            #[unroll]
            for at in 0..comptime![self.abreast * quads] {
                let place = self.place(comptime![at / quads]) + member + comptime![at % quads * TEAM];
                memory.write(slot, place, self.state[at]);
            }
        }

        let logs_keys = self.is_own && self.indices[0] == column_of_group(self.group, 0usize.runtime(), self.shape);
        let mut logged = filled::<Quad<f32>>(Quad::new(0.0f32), self.abreast);
        for nth in 0..drafts {
            let row = start + settled + nth;
            let token = self.fetch(operands, row);
            self.advance(&token, row, y);
            #[unroll]
            for column in 0..self.abreast {
                let earlier = logged[column];
                let gates = token.gates[column];
                if nth == 2 * member {
                    logged[column] = quad::<f32>(self.corrections[column], gates[2], 0.0f32, 0.0f32);
                } else if nth == 2 * member + 1 {
                    logged[column] = quad::<f32>(earlier[0], earlier[1], self.corrections[column], gates[2]);
                }
            }
            if logs_keys {
                let key = self.logged_key(table.position(row));
                #[unroll]
                for at in 0..quads {
                    memory.write(slot, key + at * TEAM, token.key[at]);
                    if comptime![self.shape.decays_by_row] {
                        memory.write(slot, key + comptime![(quads + at) * TEAM], token.decays[at]);
                    }
                }
            }
        }
        if drafts > 0 && self.is_own {
            #[unroll]
            for column in 0..self.abreast {
                memory.write(slot, self.place(column) + member + quads * TEAM, logged[column]);
            }
        }
    }
}

/// Sums each of `parts` over a team, and leaves the `n`th sum in its `n`th unit. The tree is that of [`Teams::fold`], but
/// two sums share each shuffle: a unit keeps one of them, and hands its part of the other to the unit `distance` away.
#[cube]
fn fold_and_scatter(parts: Sequence<f32>, #[comptime] distance: usize) -> f32 {
    if comptime![distance == TEAM] {
        parts[0]
    } else {
        let count = comptime![parts.len()];
        let keeps_first = UNIT_POS_X as usize & distance == 0;
        let mut sums = Sequence::<f32>::new();
        #[unroll]
        for pair in 0..comptime![count.div_ceil(2)] {
            let first = parts[comptime![2 * pair]];
            let second = parts[comptime![(2 * pair + 1).min(count - 1)]];
            let handed = plane_shuffle_xor(select(keeps_first, second, first), comptime![distance as u32]);
            sums.push(select(keeps_first, first, second) + handed);
        }
        fold_and_scatter(sums, comptime![2 * distance])
    }
}
