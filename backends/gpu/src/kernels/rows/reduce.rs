//! The passes that stage sums and maxima along an axis, and Sinkhorn's repeated sums.

use cubecl::prelude::*;

use super::Values;
use super::elements::MAX_UNROLLED_TURNS;
use super::expand::elements;
use super::schedule::ReductionOrder;
use crate::definition::{Quad, UNITS};
use crate::intrinsics::reciprocal;
use crate::kernels::quads::{filled, quad, total};
use crate::kernels::team::{combine, identity};

/// Stages all results of a reduction from `offset`. A short loop is unrolled, so that its loads are in flight together.
#[cube]
pub(super) fn reduce(values: &mut Values, #[comptime] order: ReductionOrder, #[comptime] offset: usize) {
    let runs = comptime![order.runs()];
    let turns = comptime![order.turns()];
    let teams = comptime![UNITS / order.team];
    let identity = comptime![identity(order.reduction)];
    let member = UNIT_POS_X as usize % order.team;

    for round in 0..comptime![order.results.div_ceil(teams)] {
        let own = round * teams + UNIT_POS_X as usize / order.team;
        let nth = own.min(order.results - 1);
        let first = nth / order.after * comptime![order.along * order.after] + nth % order.after;
        let mut folded = filled::<f32>(identity, order.lanes);
        let mut run = member;
        #[unroll(turns <= MAX_UNROLLED_TURNS)]
        for _ in 0..turns {
            let at = first + run.min(runs - 1) * comptime![order.lanes * order.after];
            let terms = elements(values, at, order.operand, order.lanes);
            #[unroll]
            for lane in 0..order.lanes {
                folded[lane] = combine(folded[lane], select(run < runs, terms[lane], identity), order.reduction);
            }
            run += order.team;
        }
        if comptime![order.lanes == 4] {
            let high = combine(folded[2], folded[3], order.reduction);
            folded[0] = combine(combine(folded[0], folded[1], order.reduction), high, order.reduction);
        }
        let result = values.teams.fold(folded[0], order.team, order.reduction);
        if member == 0 && own < order.results {
            values.staged[offset + own] = result;
        }
    }
}

/// Balances `matrix` in one unit's registers, a row to a quad, and stages it from `offset`.
#[cube]
pub(super) fn sinkhorn(
    values: &mut Values,
    #[comptime] matrix: usize,
    #[comptime] margin: usize,
    #[comptime] rounds: usize,
    #[comptime] offset: usize,
) {
    if UNIT_POS_X == 0 {
        let mut rows = Array::<Quad<f32>>::new(4usize);
        let margin = elements(values, 0usize, margin, 1usize)[0];
        #[unroll]
        for row in 0..4usize {
            let run = elements(values, comptime![4 * row].runtime(), matrix, 4usize);
            rows[row] = quad::<f32>(run[0], run[1], run[2], run[3]);
        }
        for round in 0..rounds {
            if round > 0 {
                #[unroll]
                for row in 0..4usize {
                    let inverse = reciprocal(total(rows[row]) + margin);
                    rows[row] *= Quad::new(inverse);
                }
            }
            let sums = (rows[0] + rows[1]) + (rows[2] + rows[3]) + Quad::new(margin);
            let inverses =
                quad::<f32>(reciprocal(sums[0]), reciprocal(sums[1]), reciprocal(sums[2]), reciprocal(sums[3]));
            #[unroll]
            for row in 0..4usize {
                rows[row] *= inverses;
            }
        }
        #[unroll]
        for at in 0..16usize {
            let row = rows[comptime![at / 4]];
            values.staged[comptime![offset + at]] = row[comptime![at % 4]];
        }
    }
}
