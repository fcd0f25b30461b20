//! Sums and maxima along an axis.

use cubecl::prelude::*;
use tensorweld_graph::Reduction;

use super::elements::{Values, elements};
use crate::definition::UNITS;
use crate::kernels::quads::filled;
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
        let result = own.min(results - 1);
        let first = result / after * comptime![along * after] + result % after;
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
        let total = values.teams.fold(folded[0], team, reduction);
        if member == 0 && own < results {
            values.staged[offset + own] = total;
        }
    }
}
