//! Sums and maxima along an axis, and Sinkhorn's repeated sums.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;

use super::elements::{Values, elements};
use crate::definition::{Quad, UNITS};
use crate::kernels::quads::{filled, quad, total};
use crate::kernels::team::{combine, identity};

/// A team this wide reads a whole line of the cache at once.
const NARROWEST_TEAM: usize = 8;
/// Loops this short are unrolled, so that all their loads are in flight together.
const MOST_UNROLLED: usize = 6;

/// Folds the middle of the `lengths` of `operand`, and stages the results from `offset`.
///
/// A team takes each result. Its units take turns along the axis, four elements at a time where those are neighbours.
/// Each keeps a running result per element of the four. Those fold as a tree, and then the team does.
#[cube]
pub(super) fn reduce(
    values: &mut Values,
    #[comptime] operand: usize,
    #[comptime] lengths: [usize; 3],
    #[comptime] reduction: Reduction,
    #[comptime] offset: usize,
) {
    let (along, after, results) = (comptime![lengths[1]], comptime![lengths[2]], comptime![lengths[0] * lengths[2]]);
    let lanes = comptime![if after == 1 && along.is_multiple_of(4) { 4usize } else { 1 }];
    let runs = comptime![along / lanes];
    let team = comptime![(UNITS / results.next_power_of_two()).max(NARROWEST_TEAM).min(runs.next_power_of_two())];
    let (turns, member) = (comptime![runs.div_ceil(team)], UNIT_POS_X as usize % team);
    let identity = comptime![identity(reduction)];

    for round in 0..comptime![results.div_ceil(UNITS / team)] {
        let own = round * comptime![UNITS / team] + UNIT_POS_X as usize / team;
        let nth = own.min(results - 1);
        let first = nth / after * comptime![along * after] + nth % after;
        let (mut folded, mut run) = (filled::<f32>(identity, lanes), member);
        #[unroll(turns <= MOST_UNROLLED)]
        for _ in 0..turns {
            let terms = elements(values, first + run.min(runs - 1) * comptime![lanes * after], operand, lanes, true);
            #[unroll]
            for lane in 0..lanes {
                folded[lane] = combine(folded[lane], select(run < runs, terms[lane], identity), reduction);
            }
            run += team;
        }
        if comptime![lanes == 4] {
            let high = combine(folded[2], folded[3], reduction);
            folded[0] = combine(combine(folded[0], folded[1], reduction), high, reduction);
        }
        let result = values.teams.fold(folded[0], team, reduction);
        if member == 0 && own < results {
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
        let (mut rows, margin) = (Array::<Quad<f32>>::new(4usize), elements(values, 0usize, margin, 1usize, true)[0]);
        #[unroll]
        for row in 0..4usize {
            let run = elements(values, comptime![4 * row].runtime(), matrix, 4usize, true);
            rows[row] = quad::<f32>(run[0], run[1], run[2], run[3]);
        }
        for round in 0..rounds {
            if round > 0 {
                #[unroll]
                for row in 0..4usize {
                    let inverse = 1.0 / (total(rows[row]) + margin);
                    rows[row] *= Quad::new(inverse);
                }
            }
            let inverses = Quad::new(1.0f32) / ((rows[0] + rows[1]) + (rows[2] + rows[3]) + Quad::new(margin));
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
