//! The passes that *stage* values in shared memory, because they are too costly to compute wherever they are wanted:
//! reductions along an axis, Sinkhorn's repeated sums, and any other value tile by tile.

use cubecl::prelude::*;
use tensorweld_graph::Primitive;

use super::context::{RowContext, RowContextExpand};
use super::elements::MAX_UNROLLED_TURNS;
use super::expand::elements;
use super::jobs::Job;
use super::schedule::{ReductionOrder, RowTiling};
use super::tile::{finish_tile, own_quad, scatter};
use crate::definition::{Quad, UNITS};
use crate::intrinsics::reciprocal;
use crate::kernels::quads::{filled, quad, quad_sum};
use crate::kernels::subwarp::{combine, device_barrier, identity};

/// Expands the passes that stage a job's values, each followed by a barrier. If they `spill`, they go to device
/// memory.
pub(super) fn expand_staging(scope: &mut Scope, job: &Job, context: &RowContextExpand, spills: bool) {
    let schedule = &context.program.schedule;
    for &value in &job.staged {
        let offset = schedule.offset(value, &job.staged);
        let ready = job.staged.range(..value).copied().collect();
        let context = RowContextExpand { ready, ..context.clone() };
        match schedule.primitive(value) {
            Some(Primitive::Reduce { .. }) if schedule.order(value).subwarp > 1 => {
                reduce::expand(scope, context, schedule.order(value), offset);
            }
            Some(Primitive::Sinkhorn { rounds }) => {
                let arguments = schedule.arguments(value);
                sinkhorn::expand(scope, context, arguments[0], arguments[1], rounds, offset);
            }
            _ => stage_tiles::expand(scope, context, schedule.tiling(value), offset),
        }
        barrier::expand(scope, spills);
    }
}

#[cube]
fn barrier(#[comptime] for_device_memory: bool) {
    if for_device_memory {
        device_barrier();
    } else {
        sync_cube();
    }
}

/// Computes every row tile of a value, and stages it from `offset`.
#[cube]
fn stage_tiles(context: &mut RowContext, #[comptime] tiling: RowTiling, #[comptime] offset: usize) {
    for row_tile in 0..comptime![tiling.count()] {
        let mut sources = Sequence::<Quad<f32>>::new();
        #[unroll]
        for nth_quad in 0..comptime![tiling.quads_per_unit()] {
            let position = (4 * own_quad(row_tile, nth_quad, tiling)).min(comptime![tiling.padded_width() - 4]);
            let run = elements(context, position, tiling.source, 4usize);
            sources.push(quad::<f32>(run[0], run[1], run[2], run[3]));
        }
        let tile = finish_tile(&context.subwarps, context.row, sources, row_tile, tiling);
        scatter(&tile, &mut context.staged, offset);
    }
}

/// Stages all results of a reduction from `offset`, in its [`ReductionOrder`]. A short loop is unrolled, so that its
/// loads are in flight together.
#[cube]
fn reduce(context: &mut RowContext, #[comptime] order: ReductionOrder, #[comptime] offset: usize) {
    let runs = comptime![order.runs()];
    let iterations = comptime![order.turns()];
    let subwarp_count = comptime![UNITS / order.subwarp];
    let identity = comptime![identity(order.reduction)];
    let lane_in_subwarp = UNIT_POS_X as usize % order.subwarp;

    for round in 0..comptime![order.results.div_ceil(subwarp_count)] {
        let result_index = round * subwarp_count + UNIT_POS_X as usize / order.subwarp;
        let nth = result_index.min(order.results - 1);
        let first =
            nth / order.axis_stride * comptime![order.axis_length * order.axis_stride] + nth % order.axis_stride;
        let mut reduced = filled::<f32>(identity, order.lanes);
        let mut run = lane_in_subwarp;
        #[unroll(iterations <= MAX_UNROLLED_TURNS)]
        for _ in 0..iterations {
            let position = first + run.min(runs - 1) * comptime![order.lanes * order.axis_stride];
            let terms = elements(context, position, order.operand, order.lanes);
            #[unroll]
            for lane in 0..order.lanes {
                reduced[lane] = combine(reduced[lane], select(run < runs, terms[lane], identity), order.reduction);
            }
            run += order.subwarp;
        }
        if comptime![order.lanes == 4] {
            let high = combine(reduced[2], reduced[3], order.reduction);
            reduced[0] = combine(combine(reduced[0], reduced[1], order.reduction), high, order.reduction);
        }
        let result = context.subwarps.reduce(reduced[0], order.subwarp, order.reduction);
        if lane_in_subwarp == 0 && result_index < order.results {
            context.staged[offset + result_index] = result;
        }
    }
}

/// Runs Sinkhorn's normalisation of the 4 × 4 `matrix` in one unit's registers, a row to a quad, and stages it from
/// `offset`.
#[cube]
fn sinkhorn(
    context: &mut RowContext,
    #[comptime] matrix: usize,
    #[comptime] margin: usize,
    #[comptime] rounds: usize,
    #[comptime] offset: usize,
) {
    if UNIT_POS_X == 0 {
        let mut rows = Array::<Quad<f32>>::new(4usize);
        let margin = elements(context, 0usize, margin, 1usize)[0];
        #[unroll]
        for row in 0..4usize {
            let run = elements(context, comptime![4 * row].runtime(), matrix, 4usize);
            rows[row] = quad::<f32>(run[0], run[1], run[2], run[3]);
        }
        for round in 0..rounds {
            if round > 0 {
                #[unroll]
                for row in 0..4usize {
                    let inverse = reciprocal(quad_sum(rows[row]) + margin);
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
        for position in 0..16usize {
            let row = rows[comptime![position / 4]];
            context.staged[comptime![offset + position]] = row[comptime![position % 4]];
        }
    }
}
