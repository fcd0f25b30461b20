//! Computes any element of a row program's value, or any aligned four, from the inputs and the staged values.

use std::sync::Arc;

use cubecl::prelude::*;
use tensorweld_graph::{Primitive, Rows};

use super::schedule::{Operand, Schedule};
use crate::definition::Quad;
use crate::kernels::math::elementwise;
use crate::kernels::quads::{filled, pick};
use crate::kernels::team::{Teams, combine, identity};

/// The values of one row.
#[derive(CubeType)]
pub(super) struct Values {
    pub inputs: Sequence<Array<Quad<u32>>>,
    pub staged: SliceMut<f32>,
    pub row: usize,
    pub teams: Teams,
    #[cube(comptime)]
    pub schedule: Arc<Schedule>,
}

impl Schedule {
    /// Whether a value's quads can be made together.
    fn has_quads(&self, value: usize) -> bool {
        let parts_align = || self.operands(value).iter().all(Operand::keeps_quads);
        self.width(value).is_multiple_of(4) && (self.period(value).is_none() || parts_align())
    }
}

/// `lanes` elements from `at`, which is a multiple of that: one, or four. Past the value's end, its last repeats.
///
/// Unless the value `is_ready`, it is computed even if it has a place among the staged ones.
#[cube]
pub(super) fn elements(
    values: &Values,
    at: usize,
    #[comptime] value: usize,
    #[comptime] lanes: usize,
    #[comptime] is_ready: bool,
) -> Sequence<f32> {
    let schedule = comptime![values.schedule.clone()];
    let (width, primitive) = (comptime![schedule.width(value)], comptime![schedule.primitive(value)]);
    let mut run = Sequence::<f32>::new();
    if comptime![lanes > 1 && !schedule.has_quads(value)] {
        #[unroll]
        for lane in 0..lanes {
            run.push(elements(values, (at + lane).min(width - 1), value, 1usize, is_ready)[0]);
        }
    } else if comptime![primitive.is_none()] {
        let index = values.row * comptime![if schedule.types[value].rows == Rows::Shared { 0 } else { width }] + at;
        let quad = values.inputs[value][index / 4];
        #[unroll]
        for lane in 0..lanes {
            run.push(f32::reinterpret(if comptime![lanes == 1] { pick::<u32>(quad, index % 4) } else { quad[lane] }));
        }
    } else if comptime![is_ready && schedule.offset(value).is_some()] {
        #[unroll]
        for lane in 0..lanes {
            run.push(values.staged[at + comptime![schedule.offset(value).unwrap() + lane]]);
        }
    } else if comptime![schedule.period(value).is_some()] {
        let mut joined = Array::<f32>::new(lanes);
        concatenation(values, at, &mut joined, value, 0usize, lanes);
        #[unroll]
        for lane in 0..lanes {
            run.push(joined[lane]);
        }
    } else if comptime![primitive == Some(Primitive::Gather)] {
        let (source, indices) = (comptime![schedule.arguments(value)[0]], comptime![schedule.arguments(value)[1]]);
        let quad = values.inputs[indices][(values.row * width + at) / 4];
        #[unroll]
        for lane in 0..lanes {
            let index = pick::<u32>(quad, (values.row * width + at + lane) % 4) as usize;
            run.push(elements(values, index.min(comptime![schedule.width(source) - 1]), source, 1usize, true)[0]);
        }
    } else if comptime![schedule.short_reduction(value).is_some()] {
        let short = comptime![schedule.short_reduction(value).unwrap()];
        let (source, mut folded) =
            (comptime![schedule.arguments(value)[0]], filled::<f32>(comptime![identity(short.reduction)], lanes));
        for nth in 0..short.along {
            let terms = elements(
                values,
                (at / short.after * short.along + nth) * short.after + at % short.after,
                source,
                lanes,
                true,
            );
            #[unroll]
            for lane in 0..lanes {
                folded[lane] = combine(folded[lane], terms[lane], short.reduction);
            }
        }
        #[unroll]
        for lane in 0..lanes {
            run.push(folded[lane]);
        }
    } else if comptime![primitive == Some(Primitive::PairSwap)] {
        let from = if comptime![lanes == 1] { at ^ 1 } else { at };
        let swapped = elements(values, from, comptime![schedule.arguments(value)[0]], lanes, true);
        #[unroll]
        for lane in 0..lanes {
            run.push(swapped[comptime![(lane ^ 1) % lanes]]);
        }
    } else {
        let operands = comptime![schedule.operands(value)];
        let mut read = Sequence::<Sequence<f32>>::new();
        #[unroll]
        for nth in 0..comptime![operands.len()] {
            read.push(operand(values, at, comptime![operands[nth].clone()], lanes));
        }
        #[unroll]
        for lane in 0..lanes {
            let (a, b) = (read[0][lane], read[comptime![operands.len() - 1]][lane]);
            let primitive = comptime![primitive.unwrap()];
            run.push(if comptime![primitive.is_elementwise()] { elementwise(primitive, a, b) } else { a });
        }
    }
    run
}

/// Reads from whichever part holds `at`, of those from `part` on.
#[cube]
fn concatenation(
    values: &Values,
    at: usize,
    joined: &mut Array<f32>,
    #[comptime] value: usize,
    #[comptime] part: usize,
    #[comptime] lanes: usize,
) {
    let own = comptime![values.schedule.operands(value).swap_remove(part)];
    let (end, period) = (comptime![own.end], comptime![values.schedule.period(value).unwrap()]);
    if at % period < end {
        let run = operand(values, at, comptime![own.clone()], lanes);
        #[unroll]
        for lane in 0..lanes {
            joined[lane] = run[lane];
        }
    } else if comptime![end < period] {
        concatenation(values, at, joined, value, comptime![part + 1], lanes);
    }
}

/// What `lanes` elements of a result read of one operand.
#[cube]
fn operand(values: &Values, at: usize, #[comptime] operand: Operand, #[comptime] lanes: usize) -> Sequence<f32> {
    let source = comptime![operand.source];
    if comptime![lanes == 1 || operand.keeps_quads()] {
        elements(values, locate(at, operand), source, lanes, true)
    } else {
        let mut run = Sequence::<f32>::new();
        #[unroll]
        for lane in 0..lanes {
            if comptime![lane > 0 && operand.is_constant_in_quads()] {
                let same = run[0];
                run.push(same);
            } else {
                run.push(elements(values, locate(at + lane, comptime![operand.clone()]), source, 1usize, true)[0]);
            }
        }
        run
    }
}

#[cube]
fn locate(at: usize, #[comptime] operand: Operand) -> usize {
    let mut index = comptime![operand.offset.max(0) as usize].runtime();
    #[unroll]
    for nth in 0..comptime![operand.terms.len()] {
        let term = comptime![operand.terms[nth]];
        let steps = at / comptime![term.divisor];
        let steps = if comptime![term.length.is_some()] { steps % comptime![term.length.unwrap()] } else { steps };
        index += steps * comptime![term.stride];
    }
    index - comptime![operand.offset.min(0).unsigned_abs()]
}
