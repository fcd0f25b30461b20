//! The columns of recurrent state that a sub-warp holds in registers, and what a token does to them.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;
use tensorweld_ops::ScanShape;

use super::layout::{KEY_RING, SUBWARP, ScanLayout};
use super::operands::{KeyShaped, Operands, TokenOperands, column_of_key_head};
use crate::definition::Quad;
use crate::kernels::banks::Banks;
use crate::kernels::batch_table::BatchTable;
use crate::kernels::quads::{filled, quad};
use crate::kernels::subwarp::SubWarps;

/// A sub-warp's columns of one sequence's state.
#[derive(CubeType)]
pub(super) struct Columns {
    /// This unit's part of the state, as `[column, quad]`.
    state: Array<Quad<f32>>,
    /// Each column's delta for the current token: what the key is multiplied by before it is added to the column.
    deltas: Array<f32>,
    /// This unit's part of each column's result for the last token.
    partial_results: Array<f32>,
    /// Where each column lies in a row of values.
    indices: Sequence<usize>,
    /// The key head that the columns share.
    key_head: usize,
    /// False for sub-warps past the last column, which repeat it and store nothing.
    is_own: bool,
    subwarps: SubWarps,
    #[cube(comptime)]
    columns_per_subwarp: usize,
    #[cube(comptime)]
    shape: ScanShape,
}

#[cube]
impl Columns {
    /// Registers for the columns at `indices`. Several columns need planes that are at least a sub-warp wide.
    pub fn new(
        indices: Sequence<usize>,
        key_head: usize,
        is_own: bool,
        subwarps: SubWarps,
        #[comptime] shape: ScanShape,
    ) -> Columns {
        let columns_per_subwarp = comptime![indices.len()];
        let state = Array::new(comptime![columns_per_subwarp * shape.unit_quads()]);
        let deltas = Array::new(columns_per_subwarp);
        let partial_results = filled::<f32>(0.0f32, columns_per_subwarp);
        Columns { state, deltas, partial_results, indices, key_head, is_own, subwarps, columns_per_subwarp, shape }
    }

    /// The index in a slot of a column's first quad. The column's log of draft tokens follows its last.
    fn state_index(&self, #[comptime] column: usize) -> usize {
        self.indices[column] * comptime![(self.shape.unit_quads() + 1) * SUBWARP]
    }

    /// The index in a slot of this unit's first quad of the logged key for a position.
    fn logged_key(&self, position: usize) -> usize {
        let shape = comptime![self.shape];
        let run = position % KEY_RING * shape.key_heads + self.key_head;
        let state_quads = comptime![shape.columns() * (shape.unit_quads() + 1)];
        (state_quads + run * comptime![shape.logged_quads()]) * SUBWARP + UNIT_POS_X as usize % SUBWARP
    }

    /// Loads the state of the segment that begins at row `start`, and replays the logged draft tokens that were
    /// accepted.
    pub fn load(&mut self, table: &BatchTable, state_banks: &Banks<Quad<f32>>, start: usize) {
        let quads = comptime![self.shape.unit_quads()];
        let slot = table.slot(start);
        let position = table.position(start);
        let replay = table.replayed(start);
        #[unroll]
        for index in 0..comptime![self.columns_per_subwarp * quads] {
            let first = self.state_index(comptime![index / quads]) + UNIT_POS_X as usize % SUBWARP;
            let stored = state_banks.read(slot, first + comptime![index % quads * SUBWARP]);
            self.state[index] = select(position == 0, Quad::new(0.0f32), stored);
        }
        for accepted in 0..replay {
            let key = self.logged_key(position - replay + accepted);
            #[unroll]
            for column in 0..self.columns_per_subwarp {
                let pair = state_banks.read(slot, self.state_index(column) + quads * SUBWARP + accepted / 2);
                let delta = select(accepted % 2 == 0, pair[0], pair[2]);
                let decay = select(accepted % 2 == 0, pair[1], pair[3]);
                #[unroll]
                for nth in 0..quads {
                    let decays = if comptime![self.shape.decays_by_row] {
                        state_banks.read(slot, key + comptime![(quads + nth) * SUBWARP])
                    } else {
                        Quad::new(decay)
                    };
                    let index = comptime![column * quads + nth];
                    let key = state_banks.read(slot, key + nth * SUBWARP);
                    self.state[index] = fma(key, Quad::new(delta), self.state[index] * decays);
                }
            }
        }
    }

    /// Reads a token's operands from device memory.
    pub fn fetch(&self, from: &Operands, row: usize) -> TokenOperands {
        let mut token = TokenOperands::uninitialised(self.columns_per_subwarp, self.shape);
        #[unroll]
        for nth in 0..comptime![self.shape.unit_quads()] {
            let index = nth * SUBWARP + UNIT_POS_X as usize % SUBWARP;
            token.query[nth] = from.quad(comptime![KeyShaped::Query], row, self.key_head, index);
            token.key[nth] = from.quad(comptime![KeyShaped::Key], row, self.key_head, index);
            if comptime![self.shape.decays_by_row] {
                token.decays[nth] = from.quad(comptime![KeyShaped::Decays], row, self.key_head, index);
            }
        }
        #[unroll]
        for column in 0..self.columns_per_subwarp {
            token.gates[column] = from.gates(row, self.indices[column]);
        }
        token
    }

    /// This unit's part of a column's dot product with a query or a key.
    fn dot(&self, #[comptime] column: usize, vector: &Array<Quad<f32>>) -> f32 {
        let quads = comptime![self.shape.unit_quads()];
        let mut even = 0.0f32;
        let mut odd = 0.0f32;
        #[unroll]
        for nth in 0..quads {
            let state = self.state[comptime![column * quads + nth]];
            let other = vector[nth];
            even = fma(state[2], other[2], fma(state[0], other[0], even));
            odd = fma(state[3], other[3], fma(state[1], other[1], odd));
        }
        even + odd
    }

    /// The first half of a token's work, which needs no query: decays the state and computes the deltas.
    ///
    /// A head's decay is applied after the dot product, so that it fills the wait for the sub-warp's reduction.
    pub fn compute_deltas(&mut self, token: &TokenOperands) {
        let quads = comptime![self.shape.unit_quads()];
        #[unroll]
        for column in 0..self.columns_per_subwarp {
            let gates = token.gates[column];
            if comptime![self.shape.decays_by_row] {
                #[unroll]
                for nth in 0..quads {
                    self.state[comptime![column * quads + nth]] *= token.decays[nth];
                }
            }
            self.deltas[column] = if comptime![self.shape.has_beta] {
                let recalled = self.subwarps.reduce(self.dot(column, &token.key), SUBWARP, comptime![Reduction::Sum]);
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

    /// The second half of a token's work: adds the key times each delta to the state, and computes this unit's parts of
    /// the results.
    pub fn update(&mut self, token: &TokenOperands) {
        let quads = comptime![self.shape.unit_quads()];
        #[unroll]
        for column in 0..self.columns_per_subwarp {
            #[unroll]
            for nth in 0..quads {
                let index = comptime![column * quads + nth];
                self.state[index] = fma(token.key[nth], Quad::new(self.deltas[column]), self.state[index]);
            }
            self.partial_results[column] = self.dot(column, &token.query);
        }
    }

    /// Reduces the results of the last [`update`](Self::update), and stores them in `row` if they are `wanted`.
    pub fn store_results(&self, row: usize, wanted: bool, output: &mut Array<f32>) {
        let lane_in_subwarp = UNIT_POS_X as usize % SUBWARP;
        let mut parts = Sequence::<f32>::new();
        let mut own_column = self.indices[0];
        #[unroll]
        for column in 0..self.columns_per_subwarp {
            parts.push(self.partial_results[column]);
            own_column = select(lane_in_subwarp == column, self.indices[column], own_column);
        }
        let result = if comptime![self.columns_per_subwarp == 1] {
            self.subwarps.reduce(parts[0], SUBWARP, comptime![Reduction::Sum])
        } else {
            reduce_scatter(parts, 1usize)
        };
        if wanted && lane_in_subwarp < self.columns_per_subwarp && self.is_own {
            output[row * comptime![self.shape.columns()] + own_column] = result;
        }
    }

    /// Does all of a token's work, and stores its results.
    pub fn advance(&mut self, token: &TokenOperands, row: usize, output: &mut Array<f32>) {
        self.compute_deltas(token);
        self.update(token);
        self.store_results(row, true, output);
    }

    /// Ends the segment that begins at row `start`, once its committed tokens are done: stores the state, and then runs
    /// the draft tokens and logs them.
    pub fn finish(
        &mut self,
        table: &BatchTable,
        operands: &Operands,
        state_banks: &mut Banks<Quad<f32>>,
        start: usize,
        output: &mut Array<f32>,
    ) {
        let quads = comptime![self.shape.unit_quads()];
        let lane_in_subwarp = UNIT_POS_X as usize % SUBWARP;
        let slot = table.slot(start);
        let drafts = table.drafts(start);
        let committed = table.remaining_in_segment(start) - drafts;
        if committed + table.replayed(start) > 0 && self.is_own {
            #[unroll]
            for index in 0..comptime![self.columns_per_subwarp * quads] {
                let state_index =
                    self.state_index(comptime![index / quads]) + lane_in_subwarp + comptime![index % quads * SUBWARP];
                state_banks.write(slot, state_index, self.state[index]);
            }
        }

        let logs_keys =
            self.is_own && self.indices[0] == column_of_key_head(self.key_head, 0usize.runtime(), self.shape);
        let mut logged = filled::<Quad<f32>>(Quad::new(0.0f32), self.columns_per_subwarp);
        for nth in 0..drafts {
            let row = start + committed + nth;
            let token = self.fetch(operands, row);
            self.advance(&token, row, output);
            #[unroll]
            for column in 0..self.columns_per_subwarp {
                let earlier = logged[column];
                let gates = token.gates[column];
                if nth == 2 * lane_in_subwarp {
                    logged[column] = quad::<f32>(self.deltas[column], gates[2], 0.0f32, 0.0f32);
                } else if nth == 2 * lane_in_subwarp + 1 {
                    logged[column] = quad::<f32>(earlier[0], earlier[1], self.deltas[column], gates[2]);
                }
            }
            if logs_keys {
                let key = self.logged_key(table.position(row));
                #[unroll]
                for index in 0..quads {
                    state_banks.write(slot, key + index * SUBWARP, token.key[index]);
                    if comptime![self.shape.decays_by_row] {
                        state_banks.write(slot, key + comptime![(quads + index) * SUBWARP], token.decays[index]);
                    }
                }
            }
        }
        if drafts > 0 && self.is_own {
            #[unroll]
            for column in 0..self.columns_per_subwarp {
                state_banks.write(slot, self.state_index(column) + lane_in_subwarp + quads * SUBWARP, logged[column]);
            }
        }
    }
}

/// Sums each of `parts` over a sub-warp, and leaves the `n`th sum in its `n`th unit. The tree is that of
/// [`SubWarps::reduce`], but two sums share each shuffle: a unit keeps one of them, and hands its part of the other to
/// the unit `distance` away.
#[cube]
fn reduce_scatter(parts: Sequence<f32>, #[comptime] distance: usize) -> f32 {
    if comptime![distance == SUBWARP] {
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
        reduce_scatter(sums, comptime![2 * distance])
    }
}
